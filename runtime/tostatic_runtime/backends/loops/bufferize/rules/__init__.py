"""How each op is lowered. A rule takes the scope and the node, appends statements, and gives what the results are."""

from . import (
    calls,
    draws,
    elementwise,
    exits,
    fourier,
    indexing,
    linalg,
    lists,
    patches,
    products,
    reductions,
    shapes,
    sorting,
    stores,
)
from .registry import rule_for

__all__ = [
    "calls",
    "draws",
    "elementwise",
    "exits",
    "fourier",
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
