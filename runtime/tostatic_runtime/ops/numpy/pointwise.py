"""Elementwise functions that are not ufuncs, and comparisons of whole arrays."""

from __future__ import annotations

import functools
import math
import operator
import sys
from typing import Any

import numpy as np

from ...ir import BOOL, FLOAT, Kind
from ..operands.dispatch import NO_VALUE, NotComposed, composes
from ..operands.operand import kind_of
from ..operands.queries import constant_of, dims_of, dtype_of, ndim_of
from ..primitives import elementwise
from ..primitives.indexing import nonzero
from ..primitives.parts import partwise
from .basics import (
    asarray,
    astype,
    copied,
    inexact,
    items_of,
    must_fit,
    operand,
    require,
    result_type,
    shape_text,
    store,
    strong,
    unwrapped,
)
from .operators import as_weak, weak
from .reducing import all_
from .subscripts import getitem, setitem
from .ufuncs import call_ufunc, stand_in

_WHERE_WRAPS_INTS = np.lib.NumpyVersion(np.__version__) < "2.5.0"  # later, one that does not fit raises


@composes(np.where)
def where(condition: Any, x: Any = NO_VALUE, y: Any = NO_VALUE, /) -> Any:
    require((x is NO_VALUE) == (y is NO_VALUE), ValueError, "either both or neither of x and y should be given")
    if x is NO_VALUE:
        return nonzero(asarray(condition))
    choices = [operand(x), operand(y)]
    dtype = result_type(*choices)
    if _WHERE_WRAPS_INTS:
        choices = [astype(strong(c), dtype) if must_fit(kind_of(c), dtype_of(c), dtype) else c for c in choices]
    return elementwise.where(operand(condition), *choices)


@composes(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = items_of(condlist), [operand(x) for x in items_of(choicelist)]
    require(0 < len(conditions) == len(choices), ValueError, "list of cases must be same length as list of conditions")
    dtype = result_type(*choices, operand(default))
    result = astype(strong(default), dtype)  # a Python int that does not fit wraps round
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        require(dtype_of(operand(condition)) == BOOL, TypeError, "invalid entry in condlist: should be boolean ndarray")
        result = where(condition, astype(strong(choice), dtype), result)
    return result


@composes(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """An element that equals a bound keeps all of its gradient, as in torch."""
    x = strong(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if x.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    bounds = [(beyond, operand(b)) for beyond, b in ((np.less, low), (np.greater, high)) if b is not None]
    x = astype(x, result_type(x, *(bound for _, bound in bounds)))
    for beyond, bound in bounds:
        value = bound
        if must_fit(kind_of(bound), dtype_of(bound), x.dtype):
            value = astype(strong(bound), x.dtype)  # if it wraps round, no element lies beyond it
            limits = np.iinfo(x.dtype)
            is_past = np.greater(bound, x.dtype.type(limits.max)) if beyond is np.less else np.less(bound, limits.min)
            require(~is_past, OverflowError, f"Python integer out of bounds for {x.dtype}")
        may_be_nan = dtype_of(bound).kind in "fc" and (constant_of(bound) is None or np.isnan(constant_of(bound)))
        x = where(beyond(x, bound) | np.isnan(bound) if may_be_nan else beyond(x, bound), value, x)
    x = unwrapped(x if bounds else copied(x))
    return x if out is None else call_ufunc(np.maximum, x, x, out=out)  # a ufunc's way to broadcast and cast


@composes(np.round, np.around)
def _round(a: Any, decimals: Any = 0) -> Any:
    x, decimals = strong(a), operator.index(decimals)
    if x.dtype.kind == "b" or abs(decimals) > sys.float_info.max_10_exp:
        raise NotComposed
    if x.dtype.kind == "c":
        return partwise(lambda part: _round(part, decimals), x)
    if x.dtype.kind in "iu" and decimals >= 0:
        return unwrapped(copied(x))
    if not decimals:
        return np.rint(x)
    scale = 10.0 ** abs(decimals)
    return astype(np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale, x.dtype)


composes(np.fix)(lambda x: np.trunc(operand(x)))
composes(np.isposinf)(lambda x: np.isinf(operand(x)) & ~np.signbit(operand(x)))
composes(np.isneginf)(lambda x: np.isinf(operand(x)) & np.signbit(operand(x)))


@composes(np.angle)
def _angle(z: Any, deg: Any = False) -> Any:
    z = strong(z)
    return np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real) * (180 / math.pi if deg else 1)


@composes(np.modf)
def _modf(x: Any, /) -> tuple[Any, Any]:
    whole = np.trunc(np.copysign(x, x))
    return np.copysign(where(np.isinf(whole), 0, x - whole), whole), whole


@composes(np.sinc)
def _sinc(x: Any) -> Any:
    angle = math.pi * inexact(x)
    small = np.abs(angle) < 1e-3  # where the quotient's derivatives would cancel to nothing
    safe, square = where(small, 1, angle), angle * angle
    return unwrapped(where(small, 1 - square / 6 * (1 - square / 20), np.sin(safe) / safe))


@composes(np.asarray_chkfinite)
def _asarray_chkfinite(a: Any, dtype: Any = None) -> Any:
    x = asarray(a, dtype)
    require(all_(np.isfinite(x)), ValueError, "array must not contain infs or NaNs")
    return x


@composes(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = asarray(x)
    if x.dtype.kind == "c":
        if not copy:
            raise NotComposed
        return partwise(lambda part: _nan_to_num(part, True, nan, posinf, neginf), x)
    if x.dtype.kind != "f":
        return unwrapped(copied(x) if copy else x)
    limits, result = np.finfo(x.dtype), x
    ends = (limits.max if posinf is None else posinf), (limits.min if neginf is None else neginf)
    for found, value in zip((np.isnan(x), x == math.inf, x == -math.inf), (nan, *ends), strict=True):
        result = where(found, astype(operand(value), x.dtype), result)
    return unwrapped(result if copy else store(x, result, fresh=True))


@composes(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    a, b = operand(a), operand(b)
    b = b if dtype_of(b).kind in "fc" else as_weak(b, FLOAT) if kind_of(b) is Kind.WEAK else astype(b, FLOAT)
    near = np.less_equal(np.abs(np.subtract(a, b)), operand(atol) + operand(rtol) * abs(b)) & np.isfinite(b)
    close = near | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@composes(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return as_weak(all_(isclose(a, b, rtol, atol, equal_nan)), BOOL)


@composes(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    a, b = asarray(a1), asarray(a2)
    alike = [m == n for m, n in zip(a.shape, b.shape, strict=False)]
    if a.ndim != b.ndim or any(same is False for same in alike):
        return False
    if dims_of(a) != dims_of(b):
        common = tuple(slice(weak(np.minimum, m, n)) for m, n in zip(a.shape, b.shape, strict=True))
        a, b = getitem(a, common), getitem(b, common)
    equal = as_weak(all_((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b), BOOL)
    return functools.reduce(operator.and_, (same for same in alike if same is not True), equal)


def _require_fit(dst: Any, x: Any, name: str) -> None:
    for k in range(-ndim_of(x), 0) if ndim_of(x) <= dst.ndim else ():
        if dims_of(x)[k] not in (1, dims_of(dst)[k]):
            shapes = *shape_text(x.shape), " into shape ", *shape_text(dst.shape)
            fits = (x.shape[k] == dst.shape[k]) | (x.shape[k] == 1)
            require(fits, ValueError, f"could not broadcast {name} from shape ", *shapes)


@composes(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = operand(src)
    np.copyto(np.empty(0, dst.dtype), stand_in(src), casting)
    src = astype(src, dst.dtype)
    if where is not True:
        _require_fit(dst, src, "input array")
        _require_fit(dst, operand(where), "where mask")
    setitem(dst, ..., src if where is True else elementwise.where(operand(where), src, dst))
