"""Staging branches, loops and raises."""
