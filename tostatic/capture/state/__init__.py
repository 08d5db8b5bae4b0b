"""What a capture keeps while it runs: the program so far, traced arrays, and the journal of writes."""
