"""The gradient rules of NumPy's ufuncs: for each operand, a function of `(g, out, *operands)`.

An operand may be a Python number, whose `/` and `**` can raise; `g` never is. At kinks the first derivatives are
torch's, and a `cusp` keeps such a convention from passing for the truth in a higher one. `COMPLEX_RULES` says what a
rule means on complex numbers. On a branch cut, the slope is that of the side which the result belongs to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import ComplexRule, Op, Schema, Tracking, active
from ..operands.queries import constant_of, is_complex, tracking_of
from .parts import conjugated, from_parts

Partial = Callable[..., Any] | None
_LN2, _LN10 = math.log(2), math.log(10)


def rule_from(*partials: Partial) -> Callable[..., Sequence[Any]]:
    """An op's gradient rule from one function for each operand, of which only the wanted ones run."""

    def gradient(wanted: Sequence[bool], g: Any, out: Any, *operands: Any, **attrs: Any) -> list[Any]:
        return [partial(g, out, *operands) if partial and wanted[k] else None for k, partial in enumerate(partials)]

    return gradient


def _cusp_gradient(g: Any, out: Any, gradient: Any, x: Any, at: Any) -> Any:
    return np.where(at & (g != 0), np.nan, np.zeros_like(g))


# Its first operand, a gradient for `x`. Where `at` holds, its own slope in any direction that moves `x` is NaN.
cusp = Op(
    "cusp",
    lambda gradient, x, at: gradient,
    lambda gradient, x, at: gradient,
    rule_from(lambda g, *_: g, _cusp_gradient, None),
    decomposition=lambda gradient, x, at: gradient,
    elementwise=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("NNN"),
)


def with_cusp(gradient: Any, x: Any, at: Callable[[], Any]) -> Any:
    """Mark where `gradient` is only a convention, if it may be differentiated in turn."""
    return cusp(gradient, x, at()) if active.tracer or tracking_of(x) is Tracking.GRADIENT else gradient


def _same(g: Any, *_: Any) -> Any:
    return g


def _flat(g: Any, *_: Any) -> Any:
    return np.zeros_like(g)


def _as_computed(x: Any, out: Any) -> Any:
    """A real operand of a complex op as the op took it, so that a negative number has a logarithm."""
    return from_parts(x, 0) if is_complex(out) and not is_complex(x) else x


def _power_base(g: Any, out: Any, x: Any, y: Any) -> Any:
    exponent, x = constant_of(y), _as_computed(x, out)
    if exponent is None or np.imag(exponent):
        return g * y * np.power(x, np.where((y == 0) & (x == 0), 1, y) - 1.0)
    exponent = float(np.real(exponent))
    if exponent in (0, 1):
        return g if exponent else _flat(g)
    return g * exponent * (x if exponent == 2 else np.power(x, exponent - 1))


def _power_exponent(g: Any, out: Any, x: Any, y: Any) -> Any:
    log = np.log(np.where(x == 0, 1.0, _as_computed(x, out)))
    return with_cusp(g * out * log, x, lambda: (x == 0) & (np.real(y) <= 1))


def _absolute(g: Any, out: Any, x: Any) -> Any:
    """Where `g` is 0 too, as in `abs(x) ** 2`, there may be no kink, and so a true second derivative."""
    if not is_complex(x):
        return with_cusp(g * np.sign(x), x, lambda: (x == 0) & (g == 0))
    length = np.where(out == 0, np.inf, out)
    return with_cusp(from_parts(g * (x.real / length), g * (x.imag / length)), x, lambda: (x == 0) & (g == 0))


def _sign(g: Any, out: Any, x: Any) -> Any:
    """That of a complex number is `x / abs(x)`, which turns as `x` does."""
    if not is_complex(x):
        return _flat(g)
    return out * from_parts(0, np.imag(g * np.conjugate(out)) / np.where(x == 0, np.inf, np.abs(x)))


def _over_root(square: Callable[[Any], Any], slope_of_inverse: Callable[[Any], Any]) -> Callable[..., Any]:
    """The rule `g / sqrt(square(x))` of an inverse function. Its result says which complex root is meant."""

    def partial(g: Any, out: Any, x: Any) -> Any:
        root = np.sqrt(square(x))
        if is_complex(x):
            root = np.where(np.real(root * np.conjugate(slope_of_inverse(out))) < 0, -root, root)
        return g / root

    return partial


_arccos_negated = _over_root(lambda x: (1 - x) * (1 + x), np.sin)


def _leg(g: Any, out: Any, x: Any) -> Any:
    return with_cusp(g * x / np.where(out == 0, 1, out), x, lambda: out == 0)


def _turn(g: Any, leg: Any, y: Any, x: Any) -> Any:
    """`g * leg / (x * x + y * y)`, without the squares, which vanish in the tail of a Gaussian in single precision."""
    length = np.hypot(x, y)
    return g * (leg / length) / length


def _shared(g: Any, x: Any, y: Any, loses: Any) -> Any:
    return np.where(loses, 0, np.where(x == y, g * 0.5, g))


def _share_of_sum(exp: np.ufunc) -> tuple[Partial, Partial]:
    def first(g: Any, out: Any, x: Any, y: Any) -> Any:
        return g * exp(np.where(np.isinf(out) & (x == out), 0, x - out))

    return first, lambda g, out, x, y: first(g, out, y, x)


PARTIALS: dict[np.ufunc, tuple[Partial, ...]] = {
    np.add: (_same, _same),
    np.subtract: (_same, lambda g, out, x, y: -g),
    np.multiply: (lambda g, out, x, y: g * y, lambda g, out, x, y: g * x),
    np.divide: (lambda g, out, x, y: g / y, lambda g, out, x, y: -(g / y) * out),
    np.power: (_power_base, _power_exponent),
    np.float_power: (_power_base, _power_exponent),
    np.remainder: (_same, lambda g, out, x, y: -g * np.floor_divide(x, y)),
    np.fmod: (_same, lambda g, out, x, y: -g * np.rint(np.divide(x - out, y))),
    np.maximum: (lambda g, out, x, y: _shared(g, x, y, x < y), lambda g, out, x, y: _shared(g, x, y, y < x)),
    np.minimum: (lambda g, out, x, y: _shared(g, x, y, x > y), lambda g, out, x, y: _shared(g, x, y, y > x)),
    np.fmax: (lambda g, out, x, y: _shared(g, x, y, x != out), lambda g, out, x, y: _shared(g, x, y, y != out)),
    np.fmin: (lambda g, out, x, y: _shared(g, x, y, x != out), lambda g, out, x, y: _shared(g, x, y, y != out)),
    np.arctan2: (lambda g, out, y, x: _turn(g, x, y, x), lambda g, out, y, x: _turn(-g, y, y, x)),
    np.hypot: (lambda g, out, x, y: _leg(g, out, x), lambda g, out, x, y: _leg(g, out, y)),
    np.logaddexp: _share_of_sum(np.exp),
    np.logaddexp2: _share_of_sum(np.exp2),
    np.copysign: (lambda g, out, x, y: g * np.sign(x) * np.sign(out), _flat),
    np.heaviside: (_flat, lambda g, out, x, y: np.where(x == 0, g, 0)),
    np.ldexp: (lambda g, out, x, n: np.ldexp(g, n), None),
    np.nextafter: (_same, _flat),
    np.floor_divide: (_flat, _flat),
    np.negative: (lambda g, out, x: -g,),
    np.positive: (_same,),
    np.conjugate: (lambda g, out, x: conjugated(g),),
    np.absolute: (_absolute,),
    np.fabs: (_absolute,),
    np.square: (lambda g, out, x: g * (x + x),),
    np.reciprocal: (lambda g, out, x: -g * out * out,),
    np.sqrt: (lambda g, out, x: g / (out + out),),
    np.cbrt: (lambda g, out, x: g / (3 * out * out),),
    np.exp: (lambda g, out, x: g * out,),
    np.exp2: (lambda g, out, x: g * out * _LN2,),
    np.expm1: (lambda g, out, x: g * (out + 1),),
    np.log: (lambda g, out, x: g / x,),
    np.log2: (lambda g, out, x: g / (x * _LN2),),
    np.log10: (lambda g, out, x: g / (x * _LN10),),
    np.log1p: (lambda g, out, x: g / (x + 1),),
    np.sin: (lambda g, out, x: g * np.cos(x),),
    np.cos: (lambda g, out, x: -g * np.sin(x),),
    np.tan: (lambda g, out, x: g * (1 + out * out),),
    np.arcsin: (_over_root(lambda x: (1 - x) * (1 + x), np.cos),),
    np.arccos: (lambda g, out, x: _arccos_negated(-g, out, x),),
    np.arctan: (lambda g, out, x: g / (1 + x * x),),
    np.sinh: (lambda g, out, x: g * np.cosh(x),),
    np.cosh: (lambda g, out, x: g * np.sinh(x),),
    np.tanh: (lambda g, out, x: g * (1 - out * out),),
    np.arcsinh: (_over_root(lambda x: x * x + 1, np.cosh),),
    np.arccosh: (_over_root(lambda x: (x - 1) * (x + 1), np.sinh),),
    np.arctanh: (lambda g, out, x: g / ((1 - x) * (1 + x)),),
    **dict.fromkeys([np.deg2rad, np.radians], (lambda g, out, x: g * (math.pi / 180),)),
    **dict.fromkeys([np.rad2deg, np.degrees], (lambda g, out, x: g * (180 / math.pi),)),
    np.sign: (_sign,),
    **dict.fromkeys([np.floor, np.ceil, np.trunc, np.rint, np.spacing], (_flat,)),
}

COMPLEX_RULES: dict[np.ufunc, ComplexRule] = {
    **dict.fromkeys([np.add, np.subtract, np.negative, np.positive, np.rint], ComplexRule.REAL_SLOPES),
    **dict.fromkeys([np.maximum, np.minimum, np.fmax, np.fmin], ComplexRule.REAL_SLOPES),
    **dict.fromkeys([np.absolute, np.conjugate, np.sign], ComplexRule.ADJOINT),
    **dict.fromkeys([np.multiply, np.divide, np.reciprocal, np.square, np.sqrt], ComplexRule.HOLOMORPHIC),
    **dict.fromkeys([np.power, np.float_power, np.exp, np.exp2, np.expm1], ComplexRule.HOLOMORPHIC),
    **dict.fromkeys([np.log, np.log2, np.log10, np.log1p], ComplexRule.HOLOMORPHIC),
    **dict.fromkeys([np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan], ComplexRule.HOLOMORPHIC),
    **dict.fromkeys([np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh], ComplexRule.HOLOMORPHIC),
}
