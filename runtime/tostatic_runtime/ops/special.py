"""Special functions. Those that `math` has too run without SciPy."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import GradientError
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


def _special(name: str, *slopes: Callable[..., Any] | None, fallback: Callable[[float], float] | None = None) -> Op:
    """The op for `scipy.special.<name>`, whose attributes are its first arguments. A slope may be missing."""

    def kernel(*operands: Any, **attrs: Any) -> Any:
        arrays = [np.asarray(x) for x in operands]
        if fallback and "scipy.special" not in sys.modules:
            return np.asarray(_from_math(fallback)(*arrays), _loop_dtype(*arrays))[()]
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(*attrs.values(), *arrays), _loop_dtype(*arrays))[()]

    def infer(*operands: Descriptor, **attrs: Any) -> Descriptor:
        return computed(_loop_dtype(*operands), broadcast_shapes(*(x.shape for x in operands)))

    def gradient(wanted: Any, g: Any, out: Any, *operands: Any, **attrs: Any) -> list[Any]:
        if any(on and slope is None for on, slope in zip(wanted, slopes, strict=True)):
            raise GradientError(
                f"`scipy.special.{name}` has a gradient in its last argument only.", "`.detach()` the others."
            )
        return [
            g * slope(out, *operands, **attrs) if on and slope else None
            for on, slope in zip(wanted, slopes, strict=True)
        ]

    return Op(name, kernel, infer, gradient, raises=broadcast_errors, elementwise=True)


def _digamma(x: Any) -> Any:
    return polygamma(x, order=0)


def _power(x: Any, y: Any, log_scale: Any) -> Any:
    """`x ** y * exp(log_scale)`, in logarithms so that neither factor overflows."""
    return np.exp(y * np.log(np.where((y == 0) & (x == 0), 1, x)) + log_scale)


def _gamma_density(out: Any, a: Any, x: Any) -> Any:
    return _power(x, a - 1, -x - gammaln(a))


def _beta_density(out: Any, a: Any, b: Any, x: Any) -> Any:
    return _power(x, a - 1, (b - 1) * np.log1p(np.where(b == 1, 0, -x)) - betaln(a, b))


def _student_density(out: Any, df: Any, t: Any) -> Any:
    return _power(1 + t * t / df, -(df + 1) / 2, -betaln(df / 2, df.dtype.type(0.5))) / np.sqrt(df)


erfc = _special("erfc", lambda out, x: np.exp(-x * x) * -_SLOPE, fallback=math.erfc)
erfinv = _special("erfinv", lambda out, x: np.exp(out * out) / _SLOPE)
gamma = _special("gamma", lambda out, x: out * _digamma(x), fallback=math.gamma)
gammaln: Op = _special("gammaln", lambda out, x: _digamma(x), fallback=math.lgamma)
polygamma: Op = _special("polygamma", lambda out, x, order: polygamma(x, order=order + 1))
betaln: Op = _special(
    "betaln", lambda out, a, b: _digamma(a) - _digamma(a + b), lambda out, a, b: _digamma(b) - _digamma(a + b)
)
ndtri = _special("ndtri", lambda out, x: np.exp(out * out / 2) * _ROOT_TAU)
log_ndtr = _special("log_ndtr", lambda out, x: np.exp(-x * x / 2 - out) / _ROOT_TAU)
gammainc = _special("gammainc", None, _gamma_density)
gammaincc = _special("gammaincc", None, lambda out, a, x: -_gamma_density(out, a, x))
betainc = _special("betainc", None, None, _beta_density)
stdtr = _special("stdtr", None, _student_density)
beta = _special(
    "beta",
    lambda out, a, b: out * (_digamma(a) - _digamma(a + b)),
    lambda out, a, b: out * (_digamma(b) - _digamma(a + b)),
)
erfcx = _special("erfcx", lambda out, x: 2 * x * out - _SLOPE)
erfcinv = _special("erfcinv", lambda out, x: np.exp(out * out) / -_SLOPE)
dawsn = _special("dawsn", lambda out, x: 1 - 2 * x * out)
exp1 = _special("exp1", lambda out, x: -np.exp(-x) / x)
expi = _special("expi", lambda out, x: np.exp(x) / x)


def _bessel(letter: str, below: float, above: float) -> dict[str, Op]:
    """A family for any order and for orders 0 and 1. A slope weighs the orders next to its own."""

    def slope(out: Any, order: Any, x: Any) -> Any:
        return below * any_order(order - 1, x) + above * any_order(order + 1, x)

    def of_order(n: int) -> Op:
        return _special(f"{letter}{n}", lambda out, x: slope(out, x.dtype.type(n), x))

    any_order = _special(f"{letter}v", None, slope)
    return {op.name: op for op in (any_order, of_order(0), of_order(1))}


BESSEL = _bessel("j", 0.5, -0.5) | _bessel("y", 0.5, -0.5) | _bessel("i", 0.5, 0.5) | _bessel("k", -0.5, -0.5)


def _fresnel_gradient(wanted: Any, g: Any, out: Any, x: Any) -> list[Any]:
    terms = [
        part * wave(x * x * (math.pi / 2)) for part, wave in zip(g, (np.sin, np.cos), strict=True) if part is not None
    ]
    return [sum(terms[1:], terms[0])]


fresnel = Op(
    "fresnel",
    lambda x: importlib.import_module("scipy.special").fresnel(x),
    lambda x: (computed(x.dtype, x.shape),) * 2,
    _fresnel_gradient,
    many=True,
)
