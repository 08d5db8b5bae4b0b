"""NumPy's elementwise ops on scalars and vectors in registers."""
