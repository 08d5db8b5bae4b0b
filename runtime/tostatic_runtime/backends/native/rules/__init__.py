"""How each op becomes native code. A rule takes the frame and the node, and gives what the results are."""

from . import draws, elementwise, indexing, linalg, lists, patches, products, reductions, shapes, sorting, stores
from .registry import rule_for

__all__ = [
    "draws",
    "elementwise",
    "indexing",
    "linalg",
    "lists",
    "patches",
    "products",
    "reductions",
    "rule_for",
    "shapes",
    "sorting",
    "stores",
]
