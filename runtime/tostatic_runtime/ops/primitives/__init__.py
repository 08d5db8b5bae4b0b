"""One record for each op. Importing a module registers its ops."""

from . import (
    conversion,
    draws,
    effects,
    elementwise,
    exceptions,
    generic,
    indexing,
    linalg,
    lists,
    momentum,
    reductions,
    shapes,
    signals,
    sorting,
    special,
    warning,
)

__all__ = [
    "conversion",
    "draws",
    "effects",
    "elementwise",
    "exceptions",
    "generic",
    "indexing",
    "linalg",
    "lists",
    "momentum",
    "reductions",
    "shapes",
    "signals",
    "sorting",
    "special",
    "warning",
]
