"""Python's own semantics on traced values: calls, attributes, subscripts, iteration, operators and text."""
