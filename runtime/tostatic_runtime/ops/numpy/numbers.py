"""Python's numbers: the builtins that make them, and the `math` module, with Python's errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import BOOL, COMPLEX, FLOAT, INT, DType, Kind
from ..operands.dispatch import NotComposed, composes
from ..operands.operand import Operand, kind_of
from ..operands.queries import dtype_of, is_complex, ndim_of
from ..primitives import special
from ..primitives.conversion import cast, round_decimal
from ..primitives.parts import from_parts
from ..primitives.shapes import reshape
from .basics import as_size, asarray, is_sequence, items_of, operand, require, require_one_element
from .operators import as_weak, checked_power, either, negation, weak

DOMAIN_ERROR, RANGE_ERROR = "math domain error", "math range error"


def as_number(x: Any, dtype: DType) -> Any:
    if not isinstance(x, Operand | np.ndarray | np.generic | int | float | complex):
        raise NotComposed
    if ndim_of(x):
        if dtype != BOOL:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        require_one_element(x)
        x = reshape(x)
    if dtype_of(x).kind == "c" and dtype.kind not in "cb" and kind_of(x) is not Kind.SCALAR:
        raise TypeError("must be a real number, not complex")
    return as_weak(x, dtype)


def _float(x: Any) -> Any:
    return as_number(x, FLOAT)


composes(float)(lambda x=0.0, /: _float(x))
composes(int)(lambda x=0, /: as_number(x, INT))
composes(bool)(lambda x=False, /: as_number(x, BOOL))
composes(float.is_integer)(lambda x, /: weak(np.isfinite, _float(x)) & (weak(np.floor, _float(x)) == _float(x)))


@composes(complex)
def _complex(real: Any = 0, imag: Any = None) -> Any:
    if imag is None:
        return as_number(real, COMPLEX)
    a, b = as_number(real, COMPLEX), as_number(imag, FLOAT if kind_of(imag) is Kind.ARRAY else COMPLEX)
    parts = a.real - b.imag if is_complex(imag) else a.real, b.real + a.imag if is_complex(real) else b.real
    return as_number(from_parts(*parts), COMPLEX)


def _numpy_scalar(dtype: DType) -> Callable[..., Any]:
    def convert(x: Any = 0, imag: Any = None, /) -> Any:
        require(imag is None or dtype.kind == "c", TypeError, f"{dtype}() takes at most 1 argument")
        x = operand(x if imag is None else _complex(x, imag), dtype)
        return asarray(x, dtype) if ndim_of(x) else cast(x, dtype=dtype, kind=Kind.SCALAR)

    return convert


for _code in "?bhilqBHILQefdFD":
    composes(np.dtype(_code).type)(_numpy_scalar(np.dtype(_code)))


def _to_integer(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    def convert(x: Any, /) -> Any:
        # Python makes a float of an integer of NumPy's that lacks the method, which rounds a large one.
        is_whole = dtype_of(x).kind in "biu" and (kind_of(x) is Kind.WEAK or hasattr(x.dtype.type, method))
        return as_number(x if is_whole else weak(ufunc, _float(x)), INT)

    return convert


for _name in ("floor", "ceil", "trunc"):
    composes(getattr(math, _name))(_to_integer(getattr(np, _name), f"__{_name}__"))


@composes(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if kind_of(number) is Kind.ARRAY or dtype_of(number).kind == "c":
        raise TypeError("neither an array nor a complex number defines __round__")
    if ndigits is None:
        return _to_integer(np.rint, "__round__")(number)
    return round_decimal(number, ndigits) if kind_of(number) is Kind.WEAK else np.round(number, ndigits)


def _function(
    compute: Callable[..., Any], outside: Callable[..., Any] | None = None, overflows: bool = False
) -> Callable[..., Any]:
    """A function of floats that raises where `outside` holds, and perhaps where a finite argument gives infinity."""

    def apply(*args: Any) -> Any:
        floats = [_float(x) for x in args]
        if outside:
            require(negation(outside(*floats)), ValueError, DOMAIN_ERROR)
        result = weak(compute, *floats) if isinstance(compute, np.ufunc) else _float(compute(*floats))
        if overflows:
            require(either(negation(_is_infinite(result)), _is_infinite(floats[0])), OverflowError, RANGE_ERROR)
        return result

    return apply


def _is_infinite(x: Any) -> Any:
    return weak(np.isinf, x)


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (weak(np.floor, x) == x)


def _log_gamma(x: Any) -> Any:
    return special.gammaln(np.where(x == -math.inf, math.inf, x))


_log = _function(np.log, lambda x: x <= 0)
_MATH: dict[str, Callable[..., Any]] = {
    **{name: _function(getattr(np, name)) for name in ["tanh", "fabs", "cbrt", "degrees", "radians", "copysign"]},
    **{name: _function(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    **{name: _function(getattr(np, name), _is_infinite) for name in ("sin", "cos", "tan")},
    **{name: _function(getattr(np, name), overflows=True) for name in ("exp", "exp2", "expm1", "sinh", "cosh")},
    **{name: _function(getattr(np, name), lambda x: x <= 0) for name in ("log2", "log10")},
    "log": lambda x, base=None, /: _log(x) if base is None else _log(x) / _log(base),
    "log1p": _function(np.log1p, lambda x: x <= -1),
    "sqrt": _function(np.sqrt, lambda x: x < 0),
    "asin": _function(np.arcsin, lambda x: abs(x) > 1),
    "acos": _function(np.arccos, lambda x: abs(x) > 1),
    "atan": _function(np.arctan),
    "atan2": _function(np.arctan2),
    "asinh": _function(np.arcsinh),
    "acosh": _function(np.arccosh, lambda x: x < 1),
    "atanh": _function(np.arctanh, lambda x: abs(x) >= 1),
    "fmod": _function(np.fmod, lambda x, y: ((y == 0) & (x == x)) | (_is_infinite(x) & (y == y))),
    "erf": _function(special.erf),
    "erfc": _function(special.erfc),
    "lgamma": _function(_log_gamma, lambda x: _is_pole(x) & (x > -math.inf), overflows=True),
    "gamma": _function(special.gamma, _is_pole, overflows=True),
}
for _name, _composition in _MATH.items():
    composes(getattr(math, _name))(_composition)


@composes(math.pow)
def _pow(x: Any, y: Any, /) -> Any:
    x, y = _float(x), _float(y)
    has_no_root = (x < 0) & (x > -math.inf) & (weak(np.floor, y) < y)
    require(negation(has_no_root | ((x == 0) & (y < 0) & (y > -math.inf))), ValueError, DOMAIN_ERROR)
    return checked_power(x, y, RANGE_ERROR)


@composes(math.hypot)
def _hypot(*coordinates: Any) -> Any:
    first, *others = map(_float, coordinates or [0.0])
    return functools.reduce(lambda a, b: weak(np.hypot, a, b), others, first) if others else abs(first)


@composes(math.dist)
def _dist(p: Any, q: Any, /) -> Any:
    require(len(items_of(p)) == len(items_of(q)), ValueError, "both points must have the same number of dimensions")
    return _hypot(*(_float(a) - _float(b) for a, b in zip(items_of(p), items_of(q), strict=True)))


@composes(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b, rel_tol, abs_tol = map(_float, (a, b, rel_tol, abs_tol))
    require(negation((rel_tol < 0) | (abs_tol < 0)), ValueError, "tolerances must be non-negative")
    gap = abs(a - b)
    return (a == b) | ((gap < math.inf) & ((gap <= rel_tol * abs(a)) | (gap <= rel_tol * abs(b)) | (gap <= abs_tol)))


@composes(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    if isinstance(iterable, Operand) and iterable.kind is Kind.ARRAY and is_sequence(iterable):
        return start * iterable.prod(0, iterable.dtype)
    return functools.reduce(lambda a, b: a * b, items_of(iterable), start)


@composes(math.gcd)
def _gcd(*integers: Any) -> Any:
    return functools.reduce(lambda a, b: weak(np.gcd, a, b), map(as_size, integers), 0)


@composes(int.bit_count)
def _bit_count(n: Any, /) -> Any:
    require(dtype_of(n).kind in "biu" and kind_of(n) is not Kind.ARRAY, AttributeError, "only an integer has bits")
    return as_weak(np.bitwise_count(n), INT)
