"""One record for each op, and NumPy's functions written in terms of them."""

from . import conversion, effects, elementwise, indexing, lists, reductions, shapes

__all__ = ["conversion", "effects", "elementwise", "indexing", "lists", "reductions", "shapes"]
