"""The routines that compiled programs share: memory, tensor arrays, threads, and the context of a call."""
