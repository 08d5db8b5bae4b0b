"""Elementwise functions that networks need and NumPy lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import Descriptor, DType, Op, computed


def _float_dtype(dtype: DType) -> DType:
    return np.exp.resolve_dtypes((dtype, None))[-1]


def _activation(name: str, kernel: Callable[[Any], Any], slope: Callable[[Any, Any], Any], **fields: Any) -> Op:
    def in_floats(x: Any) -> Any:
        dtype = _float_dtype(np.result_type(x))
        return np.asarray(kernel(np.asarray(x, dtype)), dtype)[()]

    def infer(x: Descriptor) -> Descriptor:
        return computed(_float_dtype(x.dtype), x.shape)

    return Op(
        name,
        in_floats,
        infer,
        lambda wanted, g, out, x: [g * slope(out, x)],
        operand_dtypes=lambda x: [_float_dtype(x.dtype)],
        elementwise=True,
        **fields,
    )


@functools.cache
def _fastest_erf() -> Callable[[Any], Any]:
    try:
        from scipy.special import erf
    except ImportError:
        return np.vectorize(math.erf, otypes=[float])
    return erf  # type: ignore[no-any-return]


def _logistic(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


erf = _activation("erf", lambda x: _fastest_erf()(x), lambda out, x: 2 / math.sqrt(math.pi) * np.exp(-x * x))

# The logistic function. As a composition, its gradient would be inf / inf far to the left.
expit = _activation("expit", _logistic, lambda out, x: out * (1 - out), lowering=_logistic)
