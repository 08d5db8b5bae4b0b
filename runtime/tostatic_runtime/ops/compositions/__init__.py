"""NumPy's functions in terms of ops. Importing a module registers its compositions."""

import numpy as np

from ..dispatch import COMPOSITIONS
from . import (
    algebra,
    creation,
    joining,
    matrices,
    numbers,
    operators,
    pointwise,
    products,
    reducing,
    selecting,
    shaping,
    statistics,
    subscripts,
    ufuncs,
)

__all__ = [
    "algebra",
    "creation",
    "joining",
    "matrices",
    "numbers",
    "operators",
    "pointwise",
    "products",
    "reducing",
    "selecting",
    "shaping",
    "statistics",
    "subscripts",
    "ufuncs",
]

# The methods that take the same arguments as the function of their name.
for _name in """all any argmax argmin argpartition argsort choose clip cumprod cumsum diagonal dot max mean min nonzero
    prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var""".split():
    COMPOSITIONS[getattr(np.ndarray, _name)] = COMPOSITIONS[getattr(np, _name)]
