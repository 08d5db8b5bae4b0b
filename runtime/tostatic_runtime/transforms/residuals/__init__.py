"""Residuals: the forward values that backward code reads, and how it comes by each of them."""
