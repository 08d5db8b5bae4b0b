"""Lowers a `try` that a gradient goes through to branches, loops that stop, and attempts of single nodes."""
