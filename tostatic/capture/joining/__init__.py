"""Joins: how the Python values of different paths become one, as a phi node does for IR values."""
