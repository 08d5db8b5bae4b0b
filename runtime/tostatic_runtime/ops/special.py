"""Special functions. Those that `math` has too run without SciPy."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import FLOAT, Descriptor, DType, Op, computed
from .elementwise import broadcast_errors
from .shapes import broadcast_shapes

_SLOPE, _ROOT_TAU = 2 / math.sqrt(math.pi), math.sqrt(math.tau)


def _loop_dtype(*operands: Any) -> DType:
    return operands[0].dtype if all(x.dtype == np.float32 for x in operands) else FLOAT


def _from_math(fn: Callable[[float], float]) -> Callable[..., Any]:
    def total(x: float) -> float:
        try:
            return fn(x)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(total, otypes=[float])


def _special(name: str, slopes: Callable[..., list[Any]], fallback: Callable[[float], float] | None = None) -> Op:
    """The op for `scipy.special.<name>`, whose attributes are its first arguments."""

    def kernel(*operands: Any, **attrs: Any) -> Any:
        arrays = [np.asarray(x) for x in operands]
        if fallback and "scipy.special" not in sys.modules:
            return np.asarray(_from_math(fallback)(*arrays), _loop_dtype(*arrays))[()]
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(*attrs.values(), *arrays), _loop_dtype(*arrays))[()]

    def infer(*operands: Descriptor, **attrs: Any) -> Descriptor:
        return computed(_loop_dtype(*operands), broadcast_shapes(*(x.shape for x in operands)))

    def gradient(wanted: Any, g: Any, out: Any, *operands: Any, **attrs: Any) -> list[Any]:
        return [g * slope for slope in slopes(out, *operands, **attrs)]

    return Op(name, kernel, infer, gradient, raises=broadcast_errors, elementwise=True)


def _digamma(x: Any) -> Any:
    return polygamma(x, order=0)


erfc = _special("erfc", lambda out, x: [np.exp(-x * x) * -_SLOPE], math.erfc)
erfinv = _special("erfinv", lambda out, x: [np.exp(out * out) / _SLOPE])
gamma = _special("gamma", lambda out, x: [out * _digamma(x)], math.gamma)
gammaln = _special("gammaln", lambda out, x: [_digamma(x)], math.lgamma)
polygamma: Op = _special("polygamma", lambda out, x, order: [polygamma(x, order=order + 1)])
betaln = _special("betaln", lambda out, a, b: [_digamma(x) - _digamma(a + b) for x in (a, b)])
ndtri = _special("ndtri", lambda out, x: [np.exp(out * out / 2) * _ROOT_TAU])
log_ndtr = _special("log_ndtr", lambda out, x: [np.exp(-x * x / 2 - out) / _ROOT_TAU])
