"""Python's own semantics on traced values: the operators that converted code calls.

Calls, attributes and subscripts are defined in terms of one another, as in Python, so these modules import each other.
"""
