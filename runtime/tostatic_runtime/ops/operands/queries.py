"""What is known of any operand: an `Operand`, an ndarray, a NumPy scalar or a Python number. None reads its data."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import Dim, Dispatching, DType, Shape, Tracking
from ...ir.descriptor import WEAK_DTYPES
from .operand import Operand, ValueOperand

PLAIN = (np.ndarray, np.generic)


def dtype_of(x: Any) -> DType:
    weak = WEAK_DTYPES.get(type(x))
    return x.dtype if weak is None else weak


def is_complex(x: Any) -> bool:
    return dtype_of(x).kind == "c"


def shape_of(x: Any) -> tuple[Any, ...]:
    """Its sizes as operands: ints, or weak integers."""
    return () if type(x) in WEAK_DTYPES else x.shape


def ndim_of(x: Any) -> int:
    return 0 if type(x) in WEAK_DTYPES else x.ndim


def dims_of(x: Any) -> Shape:
    """Its sizes as a descriptor has them, so that `==` on two of them is a proof."""
    return x.type.shape if isinstance(x, ValueOperand) else shape_of(x)


def constant_of(x: Any) -> Any:
    """Its value if it is one fixed number, else None."""
    if isinstance(x, ValueOperand):
        x = x.value.constant
    return None if x is None or isinstance(x, Operand) or np.ndim(x) else x


def known_of(x: Any) -> Dim | None:
    """The value of an integer scalar, as a size."""
    if isinstance(x, ValueOperand):
        return x.type.known
    return int(x) if isinstance(x, int | np.integer) else None


def tracking_of(x: Any) -> Tracking:
    if isinstance(x, ValueOperand):
        return x.type.tracking
    if not isinstance(x, Dispatching):
        return Tracking.PLAIN
    return Tracking.TENSOR if getattr(x, "stop_gradient", True) else Tracking.GRADIENT
