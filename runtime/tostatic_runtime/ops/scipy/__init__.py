"""SciPy's functions in terms of ops. Importing a module registers its compositions."""

from . import distributions, fft, functions

__all__ = ["distributions", "fft", "functions"]
