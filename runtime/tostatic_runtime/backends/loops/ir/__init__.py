"""The loop IR: a tree of loops, branches, allocations, checks, stages and calls, over symbolic scalars and buffers."""
