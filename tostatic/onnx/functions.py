"""Exponentials, logarithms and their kin. Those that ONNX or its runtime lacks keep their dtype's precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.ir import FLOAT, REGISTRY

from .arithmetic import elementwise, is_negative, maximum, minimum, with_sign
from .arrays import is_inf, where
from .graph import Wire, constant, loop, op

_exp, _log, _sqrt = (functools.partial(op, kind) for kind in ("Exp", "Log", "Sqrt"))
_ERF_TERMS, _ERF_SPLIT = 60, 2.0  # enough terms for the series below the split, and for the fraction above it


def _in_float64(function: Callable[..., Wire]) -> Callable[..., Wire]:
    return lambda *operands: function(*(x.cast(FLOAT) for x in operands))


def _native_in_float32(kind: str, function: Callable[[Wire], Wire]) -> Callable[[Wire], Wire]:
    return lambda x: op(kind, x) if x.dtype == np.float32 else function(x)


def _log1p(x: Wire) -> Wire:
    """The ratio makes up for the rounding of 1 + x."""
    total = x + 1
    return where(total.equals(1) | total.equals(math.inf), x, _log(total) * (x / (total - 1)))


def _logarithm(base: int, x: Wire) -> Wire:
    """Exact at the powers of the base, which a scaled `Log` alone is not."""
    scaled = _log(x) / math.log(base)
    whole = op("Round", scaled)
    return where(op("Pow", constant(base, FLOAT), whole).equals(x), whole, scaled)


def _cbrt(x: Wire) -> Wire:
    size = abs(x)
    root = op("Pow", size, constant(1 / 3, FLOAT))
    refined = root - (root - size / (root * root)) / 3
    return where(size.equals(0) | is_inf(x), x, with_sign(refined, x < 0))


def _ratio(a: Wire, b: Wire) -> Wire:
    """The smaller of two magnitudes over the larger; 0 for two zeros, and 1 for two infinities."""
    return where(a.equals(b), (a > 0).cast(a.dtype), minimum(a, b) / maximum(a, b))


def _hypot(x: Wire, y: Wire) -> Wire:
    ratio = _ratio(abs(x), abs(y))
    return where(is_inf(x) | is_inf(y), math.inf, maximum(abs(x), abs(y)) * _sqrt(ratio * ratio + 1))


def _arctan2(y: Wire, x: Wire) -> Wire:
    """float32's angle, plus the tangent of what that misses, which is too small to differ from its own angle."""
    ratio = _ratio(abs(x), abs(y))
    rough = op("Atan", ratio.cast(np.float32)).cast(FLOAT)
    sin, cos = op("Sin", rough), op("Cos", rough)
    angle = rough + (ratio * cos - sin) / (cos + ratio * sin)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign(where(is_negative(x), math.pi - angle, angle), is_negative(y))


def _other_leg(x: Wire) -> Wire:
    return _sqrt((1 - x) * (1 + x))


def _arccosh(x: Wire) -> Wire:
    excess = x - 1
    return where(x > 1e8, _log(x) + math.log(2), _log1p(excess + _sqrt(excess) * _sqrt(x + 1)))


def _erf_and_erfc(x: Wire) -> tuple[Wire, Wire]:
    """Of `x >= 0`: erf by its series of positive terms, and erfc by Laplace's continued fraction."""
    square = x * x

    def step(iteration: Wire, state: Any) -> Any:
        series, fraction = state
        n = (_ERF_TERMS - iteration).cast(FLOAT)
        return True, (series * square / (n + 0.5) + 1, n * 0.5 / fraction + x), ()

    (series, fraction), _ = loop(_ERF_TERMS, True, (constant(1.0), x), step)
    weight, is_near = _exp(-square) / math.sqrt(math.pi), x < _ERF_SPLIT
    near, tail = weight * x * series * 2, weight / fraction
    return where(is_near, near, 1 - tail), where(is_near, 1 - near, tail)


def _erfc(x: Wire) -> Wire:
    tail = _erf_and_erfc(abs(x))[1]
    return where(x < 0, 2 - tail, tail)


def _ldexp(x: Wire, exponent: Wire) -> Wire:
    """In three steps, since the whole power of two may be out of range where the result is not."""
    exponent = op("Clip", exponent, constant(-2200.0), constant(2200.0))
    third = op("Round", exponent / 3)
    step, rest = (op("Pow", constant(2.0), part) for part in (third, exponent - third * 2))
    return x * step * step * rest


_FUNCTIONS: dict[str, Callable[..., Wire]] = {
    **{name: functools.partial(op, name.title()) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")},
    "expm1": _in_float64(lambda x: op("Tanh", x * 0.5) * (_exp(x) + 1)),
    "log1p": _log1p,
    "log2": _in_float64(functools.partial(_logarithm, 2)),
    "log10": _in_float64(functools.partial(_logarithm, 10)),
    "cbrt": _in_float64(_cbrt),
    "hypot": _hypot,
    "ldexp": _in_float64(_ldexp),
    "arctan2": _in_float64(_arctan2),
    "arctan": _native_in_float32("Atan", lambda x: _arctan2(x, constant(1.0))),
    "arcsin": _native_in_float32("Asin", lambda x: _arctan2(x, _other_leg(x))),
    "arccos": _native_in_float32("Acos", lambda x: _arctan2(_other_leg(x), x)),
    "arccosh": _native_in_float32("Acosh", _arccosh),
    "erf": _native_in_float32("Erf", lambda x: with_sign(_erf_and_erfc(abs(x))[0], is_negative(x))),
    "erfc": _in_float64(_erfc),
}
for _name, _function in _FUNCTIONS.items():
    elementwise(REGISTRY[_name], _function)
