"""What stands in for an ndarray, and how NumPy's calls on one find their compositions."""
