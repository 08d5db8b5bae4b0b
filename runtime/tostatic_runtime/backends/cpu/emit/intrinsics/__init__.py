"""The routines that the loop IR names, and leaves to the machine."""

from . import draws, fourier, lists, numpy_loops, products, searching
from .products import emit_matmul
from .registry import emit_intrinsic

__all__ = ["draws", "emit_intrinsic", "emit_matmul", "fourier", "lists", "numpy_loops", "products", "searching"]
