"""Special functions. Those that `math` has too run without SciPy."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..ir import FLOAT, Descriptor, DType, Op, computed

_SLOPE = 2 / math.sqrt(math.pi)


def _loop_dtype(dtype: DType) -> DType:
    """SciPy has loops for float32 and float64, and takes the first that holds the operand."""
    return dtype if dtype == np.float32 or dtype.kind == "c" else FLOAT


def _from_math(fn: Callable[[float], float]) -> Callable[[float], float]:
    def total(x: float) -> float:
        try:
            return fn(x)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(total, otypes=[float])


def _special(name: str, derivative: Callable[..., Any], fallback: Callable[[float], float] | None = None) -> Op:
    def kernel(x: Any, **attrs: Any) -> Any:
        x = np.asarray(x)
        x = x.astype(_loop_dtype(x.dtype), copy=False)
        if fallback and ("scipy.special" not in sys.modules and x.size < 1000 or not find_spec("scipy")):
            return np.asarray(_from_math(fallback)(x), x.dtype)[()]
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(*attrs.values(), x), x.dtype)[()]

    def infer(x: Descriptor, **attrs: Any) -> Descriptor:
        return computed(_loop_dtype(x.dtype), x.shape)

    return Op(
        name,
        kernel,
        infer,
        lambda wanted, g, out, x, **attrs: [g * derivative(out, x, **attrs)],
        operand_dtypes=lambda x, **_: [_loop_dtype(x.dtype)],
        elementwise=True,
    )


erfc = _special("erfc", lambda out, x: np.exp(-x * x) * -_SLOPE, math.erfc)
gammaln = _special("gammaln", lambda out, x: polygamma(x, order=0), math.lgamma)
gamma = _special("gamma", lambda out, x: out * polygamma(x, order=0), math.gamma)
polygamma = _special("polygamma", lambda out, x, order: polygamma(x, order=order + 1))
erfinv = _special("erfinv", lambda out, x: np.exp(out * out) / _SLOPE)
ndtri = _special("ndtri", lambda out, x: np.exp(out * out / 2) * math.sqrt(math.tau))
log_ndtr = _special("log_ndtr", lambda out, x: np.exp(-x * x / 2 - out) / math.sqrt(math.tau))
