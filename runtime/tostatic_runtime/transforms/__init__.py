"""Transforms: from a program to one that computes something else, such as its gradient."""
