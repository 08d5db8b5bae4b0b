"""Special functions that NumPy lacks, one line each. Those that `math` has too run without SciPy."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import GradientError
from ...ir import ComplexRule, Cost, Descriptor, DType, Op, Schema, computed
from ...ir.schema import is_count
from .shapes import broadcast_errors, broadcast_shapes

Slope = Callable[..., Any] | None
SCIPY_NAMES: dict[str, Op] = {}  # the ops that a call of `scipy.special.<name>` stands for
_HOLOMORPHIC = ComplexRule.HOLOMORPHIC
_SLOPE, _ROOT_TAU = 2 / math.sqrt(math.pi), math.sqrt(math.tau)


def real_function(
    name: str,
    kernel: Callable[..., Any],
    *slopes: Slope,
    decomposition: Any = None,
    cost: Cost = Cost.HEAVY,
    schema: Schema | None = None,
    on_complex: ComplexRule = ComplexRule.NONE,
) -> Op:
    """An elementwise op that computes in floats, with one operand for each of `slopes`.

    A slope is a function of `(result, *operands)` in ordinary NumPy code, or None if there is no such gradient.
    A `decomposition` spells the op in simpler ones, so that native code fuses it and ONNX can hold it.
    Only an op with attributes needs a `schema`. `on_complex` may say that the slopes hold for complex numbers.
    """

    def in_floats(*operands: Any, **attrs: Any) -> Any:
        dtype = _float_dtype(*map(np.asarray, operands))
        return np.asarray(kernel(*(np.asarray(x, dtype) for x in operands), **attrs), dtype)[()]

    def infer(*operands: Descriptor, **attrs: Any) -> Descriptor:
        return computed(_float_dtype(*operands), broadcast_shapes(*(x.shape for x in operands)))

    def gradient(wanted: Any, g: Any, out: Any, *operands: Any, **attrs: Any) -> list[Any]:
        pairs = list(zip(wanted, slopes, strict=True))
        for position, (on, slope) in enumerate(pairs, start=1):
            if on and slope is None:
                raise GradientError(f"`{name}` has no gradient in its argument {position}.", "use `ts.stop_gradient`.")
        return [g * slope(out, *operands, **attrs) if on and slope else None for on, slope in pairs]

    def operand_dtypes(*operands: Descriptor, **attrs: Any) -> list[DType]:
        return [_float_dtype(*operands)] * len(operands)

    return Op(
        name,
        in_floats,
        infer,
        gradient,
        decomposition=decomposition,
        raises=broadcast_errors,
        operand_dtypes=operand_dtypes,
        cost=cost,
        elementwise=True,
        on_complex=on_complex,
        schema=schema or Schema("N" * len(slopes)),
    )


def _float_dtype(*operands: Any) -> DType:
    return np.result_type(np.float16, *(x.dtype for x in operands))


def _special(name: str, *slopes: Slope, fallback: Callable[[float], float] | None = None, **facts: Any) -> Op:
    SCIPY_NAMES[name] = real_function(name, lambda *operands: _kernel(name, fallback)(*operands), *slopes, **facts)
    return SCIPY_NAMES[name]


@functools.cache
def _kernel(name: str, fallback: Callable[[float], float] | None = None) -> Any:
    if fallback is None or importlib.util.find_spec("scipy"):
        return getattr(importlib.import_module("scipy.special"), name)

    def total(x: float) -> float:
        try:
            return fallback(x)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(total, otypes=[float])


def _logistic(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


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


# As a composition, its gradient would be inf / inf far to the left.
expit = SCIPY_NAMES["expit"] = real_function(
    "expit", _logistic, lambda out, x: out * (1 - out), decomposition=_logistic
)
erf = _special(
    "erf", lambda out, x: np.exp(-x * x) * _SLOPE, fallback=math.erf, cost=Cost.COSTLY, on_complex=_HOLOMORPHIC
)
erfc = _special("erfc", lambda out, x: np.exp(-x * x) * -_SLOPE, fallback=math.erfc, on_complex=_HOLOMORPHIC)
erfinv = _special("erfinv", lambda out, x: np.exp(out * out) / _SLOPE)
gamma = _special("gamma", lambda out, x: out * _digamma(x), fallback=math.gamma)
gammaln: Op = _special("gammaln", lambda out, x: _digamma(x), fallback=math.lgamma)
polygamma: Op = real_function(
    "polygamma",
    lambda x, order: _kernel("polygamma")(order, x),
    lambda out, x, order: polygamma(x, order=order + 1),
    schema=Schema("N", {"order": is_count}),
)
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
erfcx = _special("erfcx", lambda out, x: 2 * x * out - _SLOPE, on_complex=_HOLOMORPHIC)
erfcinv = _special("erfcinv", lambda out, x: np.exp(out * out) / -_SLOPE)
dawsn = _special("dawsn", lambda out, x: 1 - 2 * x * out, on_complex=_HOLOMORPHIC)
exp1 = _special("exp1", lambda out, x: -np.exp(-x) / x, on_complex=_HOLOMORPHIC)
expi = _special("expi", lambda out, x: np.exp(x) / x, on_complex=_HOLOMORPHIC)


def _bessel(letter: str, below: float, above: float) -> None:
    """A family for any order and for orders 0 and 1. A slope weighs the orders next to its own."""

    def slope(out: Any, order: Any, x: Any) -> Any:
        return below * any_order(order - 1, x) + above * any_order(order + 1, x)

    any_order = _special(f"{letter}v", None, slope)
    _special(f"{letter}0", lambda out, x: slope(out, x.dtype.type(0), x))
    _special(f"{letter}1", lambda out, x: slope(out, x.dtype.type(1), x))


_bessel("j", 0.5, -0.5)
_bessel("y", 0.5, -0.5)
_bessel("i", 0.5, 0.5)
_bessel("k", -0.5, -0.5)


def _fresnel_gradient(wanted: Any, g: Any, out: Any, x: Any) -> list[Any]:
    terms = [
        part * wave(x * x * (math.pi / 2)) for part, wave in zip(g, (np.sin, np.cos), strict=True) if part is not None
    ]
    return [sum(terms[1:], terms[0])]


fresnel = Op(
    "fresnel",
    lambda x: _kernel("fresnel")(x),
    lambda x: (computed(x.dtype, x.shape),) * 2,
    _fresnel_gradient,
    many=True,
    schema=Schema("N"),
)
