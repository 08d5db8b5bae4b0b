"""Rarer ufuncs on real numbers in terms of common ones, keeping NumPy's accuracy and its edge values.

`log2` and `log10` are absent on purpose: as a scaled `log` they would not be exact at powers of their base.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_LN2 = math.log(2)


def _odd(of_magnitude: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        y = of_magnitude(np.abs(x))
        return np.where(x > 0, y, np.where(x < 0, -y, x))

    return apply


def _half_exp(x: Any) -> Any:
    """`exp(x) / 2`, which is finite a little further than `exp(x)` is."""
    root = np.exp(x * 0.5)
    return root * 0.5 * root


def _sinh(x: Any) -> Any:
    t = np.expm1(x)
    return np.where(x < 20, (t + t / (t + 1)) * 0.5, _half_exp(x))


def _cosh(x: Any) -> Any:
    half = _half_exp(np.abs(x))
    return half + 0.25 / half


def _arcsinh(x: Any) -> Any:
    large = x > 1e8  # where the square is about to overflow, and adding 1 to it changes nothing
    return np.log1p(np.where(large, x, x + x * x / (1 + np.sqrt(x * x + 1))) - large) + large * x.dtype.type(_LN2)


def _logaddexp(x: Any, y: Any) -> Any:
    return np.where(x == y, x + _LN2, np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y))))


def _logaddexp2(x: Any, y: Any) -> Any:
    return np.where(x == y, x + 1, np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y) * _LN2)) / _LN2)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return np.where(x == 0, at_zero, np.where(x > 0, 1, np.where(x < 0, 0, x)))


FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    np.square: lambda x: x * x,
    np.float_power: np.power,
    np.exp2: lambda x: np.power(2, x),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.sinh: _odd(_sinh),
    np.cosh: _cosh,
    np.arcsinh: _odd(_arcsinh),
    np.arctanh: _odd(lambda x: np.log1p((x + x) / (1 - x)) * 0.5),
    np.logaddexp: _logaddexp,
    np.logaddexp2: _logaddexp2,
    np.fmax: lambda x, y: np.where((x >= y) | (y != y), x, y),
    np.fmin: lambda x, y: np.where((x <= y) | (y != y), x, y),
    np.heaviside: _heaviside,
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
}
