"""One record for each op, and NumPy's functions written in terms of them."""

from . import (
    compositions,
    conversion,
    effects,
    elementwise,
    generic,
    gradients,
    indexing,
    linalg,
    lists,
    momentum,
    queries,
    reductions,
    shapes,
    signals,
    sorting,
    special,
)
from .dispatch import call_numpy, has_composition
from .operand import Operand

__all__ = [
    "Operand",
    "call_numpy",
    "compositions",
    "conversion",
    "effects",
    "elementwise",
    "generic",
    "gradients",
    "has_composition",
    "indexing",
    "linalg",
    "lists",
    "momentum",
    "queries",
    "reductions",
    "shapes",
    "signals",
    "sorting",
    "special",
]
