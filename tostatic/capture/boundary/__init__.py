"""Where a program meets Python: inputs, guards, results and host calls."""
