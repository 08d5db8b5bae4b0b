"""One record for each op, and NumPy's and SciPy's functions written in terms of them."""

from . import numpy, primitives, scipy
from .operands.dispatch import call_numpy, has_composition
from .operands.operand import Operand

__all__ = ["Operand", "call_numpy", "has_composition", "numpy", "primitives", "scipy"]
