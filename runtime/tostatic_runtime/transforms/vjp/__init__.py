"""Differentiation in reverse mode. It reads the forward program and never edits it."""
