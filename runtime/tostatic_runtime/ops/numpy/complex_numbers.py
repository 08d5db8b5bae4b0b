"""`cmath`, on Python's complex numbers."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import COMPLEX, FLOAT
from ..operands.dispatch import composes
from ..primitives.parts import from_parts
from .basics import require
from .numbers import DOMAIN_ERROR, RANGE_ERROR, as_number
from .operators import either, negation, weak


def _function(ufunc: np.ufunc, *, has_poles: bool = False) -> Callable[..., Any]:
    """It raises where it makes a NaN, or an infinity of a finite number: that is a pole, or else an overflow."""

    def apply(z: Any, /) -> Any:
        z = as_number(z, COMPLEX)
        result = weak(ufunc, z)
        is_bounded = either(negation(weak(np.isinf, result)), negation(weak(np.isfinite, z)))
        require(is_bounded, *((ValueError, DOMAIN_ERROR) if has_poles else (OverflowError, RANGE_ERROR)))
        require(either(negation(weak(np.isnan, result)), weak(np.isnan, z)), ValueError, DOMAIN_ERROR)
        return result

    return apply


def _test(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda z, /: weak(ufunc, as_number(z, COMPLEX))


_log, _length = _function(np.log, has_poles=True), _function(np.absolute)
_CMATH: dict[str, Callable[..., Any]] = {
    **{name: _function(getattr(np, name)) for name in ("exp", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": _function(getattr(np, f"arc{name}")) for name in ("sin", "cos", "sinh", "cosh")},
    **{f"a{name}": _function(getattr(np, f"arc{name}"), has_poles=True) for name in ("tan", "tanh")},
    **{name: _test(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    "log10": _function(np.log10, has_poles=True),
}
for _name, _composition in _CMATH.items():
    composes(getattr(cmath, _name))(_composition)


@composes(cmath.log)
def _log_in_base(z: Any, base: Any = None, /) -> Any:
    if base is None:
        return _log(z)
    require((divisor := _log(base)) != 0, ValueError, DOMAIN_ERROR)
    return _log(z) / divisor


@composes(cmath.phase)
def _phase(z: Any, /) -> Any:
    z = as_number(z, COMPLEX)
    return weak(np.arctan2, z.imag, z.real)


composes(cmath.polar)(lambda z, /: (_length(z), _phase(z)))


@composes(cmath.rect)
def _rect(r: Any, phi: Any, /) -> Any:
    r, phi = as_number(r, FLOAT), as_number(phi, FLOAT)
    require(negation(weak(np.isinf, phi) & (r != 0) & (r == r)), ValueError, DOMAIN_ERROR)
    angle = np.where((r == 0) & negation(weak(np.isfinite, phi)), 0.0, phi)
    return as_number(from_parts(r * np.cos(angle), np.where(angle == 0, np.sign(r), r) * np.sin(angle)), COMPLEX)
