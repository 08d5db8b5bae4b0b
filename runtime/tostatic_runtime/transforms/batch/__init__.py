"""Batching: rewrites a loop over independent rows as ops on all the rows at once."""
