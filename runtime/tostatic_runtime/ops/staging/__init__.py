"""Runs NumPy code on IR values, so that it adds nodes to a program."""
