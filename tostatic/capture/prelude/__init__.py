"""Library functions written in plain Python, so that conversion stages them as it does the user's own code."""
