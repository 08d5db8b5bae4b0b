"""Functions that make arrays, or tell what one is."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import HostCallCure, UnsupportedError
from ...ir import FLOAT, INT, MAX_INT, DType, Kind, Tracking, active, conform
from ..operands.dispatch import NotComposed, composes
from ..operands.operand import Operand, kind_of, unknown_layout
from ..operands.queries import dims_of, dtype_of, ndim_of, shape_of, tracking_of
from ..primitives.conversion import cast, track, transfer
from ..primitives.elementwise import where
from ..primitives.indexing import keep_axes
from ..primitives.shapes import contiguous, filled, iota, transpose
from ..staging.symbolic import Staged
from .basics import (
    as_axes,
    as_element,
    as_shape,
    as_size,
    asarray,
    astype,
    copied,
    numeric_dtype,
    operand,
    product,
    refuse_unless,
    require,
    result_type,
    store,
    strong,
    with_rank,
)
from .operators import as_weak, either, weak


def reversed_axes(x: Any) -> Any:
    return transpose(x, axes=tuple(range(x.ndim))[::-1])


def _laid_out(x: Any, order: Any, dtype: Any = None) -> Any:
    """A copy in this memory order, which decides whether a reshape of it is a view."""
    require(order in (None, *"CFKAcfka"), ValueError, "order must be one of 'C', 'F', 'A', or 'K'")
    if ndim_of(x) < 2 or order in ("C", "c"):
        return copied(x, dtype)
    if order in ("F", "f"):
        return reversed_axes(copied(reversed_axes(x), dtype))
    return cast(x, dtype=x.dtype if dtype is None else numeric_dtype(dtype), kind=Kind.ARRAY, order="K")


@composes(np.array)
def array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    x = operand(object, None if dtype is None else numeric_dtype(dtype))
    dtype = dtype_of(x) if dtype is None else numeric_dtype(dtype)
    reusable = x is object and kind_of(x) is Kind.ARRAY and x.dtype == dtype
    require(order in (None, *"CFKAcfka"), ValueError, "order must be one of 'C', 'F', 'A', or 'K'")
    if (
        x is not object
        and copy is not False
        and isinstance(x, Operand)
        and x.kind is Kind.ARRAY
        and x.dtype == dtype
        and order in (None, "K")
    ):
        return with_rank(x, ndmin)  # made from a sequence just now
    if not copy and reusable:
        ordered = _in_order(x, order)
        if ordered is x or copy is None or not isinstance(x, Staged):
            return with_rank(ordered, ndmin)
        if x._axes_in_memory()[1] is None or not all(isinstance(n, int) for n in dims_of(x)):
            raise unknown_layout()
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return with_rank(asarray(_laid_out(x, order, dtype)), ndmin)


def _contiguous(x: Any, order: str) -> Any:
    """`x` itself where it has this layout, and else a copy."""
    if order not in ("F", "f") or x.ndim < 2:
        return contiguous(x) if x.ndim else x
    turned = reversed_axes(x)
    return x if (dense := contiguous(turned)) is turned else reversed_axes(dense)


@composes(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


composes(np.ascontiguousarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
composes(np.asfortranarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))
composes(np.copy)(lambda a, order="K": array(a, order=order))
composes(np.ndarray.copy)(lambda a, /, order="C": _laid_out(a, order))


@composes(np.ndarray.astype)
def _astype(
    x: Any, /, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: Any = True, copy: Any = True
) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        np.empty(0, x.dtype).astype(dtype, casting=casting)  # raises
    return _laid_out(x, order, dtype) if copy or x.dtype != dtype else _in_order(x, order)


def _in_order(x: Any, order: Any) -> Any:
    return _contiguous(x, order) if order in ("C", "c", "F", "f") else x


composes(np.astype)(lambda x, dtype, /, *, copy=True: _astype(x, dtype, copy=copy))


@composes(np.ndarray.view)
def _view(x: Any, /, dtype: Any = None) -> Any:
    if dtype is not None and dtype is not np.ndarray and np.dtype(dtype) != x.dtype:
        raise UnsupportedError(
            "A view in another dtype is not supported.", HostCallCure("use `astype`, or `ts.host_call`.")
        )
    return x[...] if kind_of(x) is Kind.ARRAY else x


def _fill_value(given: Any) -> Any:
    """A Python int must fit the array that it fills, but a Python float is cast as an array would be."""
    value = operand(given)
    return strong(value) if dtype_of(value).kind == "f" else value


@composes(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    value = _fill_value(fill_value)
    x = filled(value, dtype_of(value) if dtype is None else numeric_dtype(dtype), as_shape(shape))
    return _laid_out(x, order) if order in ("F", "f") else x


@composes(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    a = operand(a)
    value = astype(_fill_value(fill_value), dtype_of(a) if dtype is None else numeric_dtype(dtype))
    if tracking_of(a) > Tracking.PLAIN and tracking_of(value) == Tracking.PLAIN:
        # What is made like a Tensor is one, so that Tensors can be written into it.
        value = a._tracked_alike(value) if active.tracer else a._apply(track, [value], {"tracking": Tracking.TENSOR})
        if active.tracer and (device := a.value.type.device):
            value = transfer(value, device=device)
    return full(shape_of(a) if shape is None else shape, value, None, order)


def _constant(value: int) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": full(shape, value, FLOAT if dtype is None else dtype, order)


def _constant_like(value: int) -> Callable[..., Any]:
    return lambda a, dtype=None, order="K", *, shape=None: full_like(a, value, dtype, order, shape=shape)


zeros = composes(np.zeros, np.empty)(_constant(0))
ones = composes(np.ones)(_constant(1))
zeros_like = composes(np.zeros_like, np.empty_like)(_constant_like(0))
ones_like = composes(np.ones_like)(_constant_like(1))


@composes(np.ndarray.fill)
def _fill(x: Any, value: Any, /) -> None:
    value = operand(value)
    require(not ndim_of(value), ValueError, "setting an array element with a sequence.")
    store(x, as_element(value, x.dtype))


@composes(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    if stop is None and start is None:
        raise TypeError("arange() requires stop to be specified.")
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    ends = start, stop, step = [operand(x) for x in (start, stop, 1 if step is None else step)]
    common = np.result_type(INT, *map(dtype_of, ends))
    dtype = common if dtype is None else numeric_dtype(dtype)
    if common.kind == "c" or dtype.kind == "b" or any(map(ndim_of, ends)) or (common.kind == "f" and dtype != FLOAT):
        raise NotComposed
    if common.kind == "f":
        count = as_weak(weak(np.ceil, as_weak(stop - start, FLOAT) / as_weak(step, FLOAT)), INT)
        # NumPy steps by the difference of its first two elements.
        return iota(count) * as_weak((start + step) - start, FLOAT) + as_weak(start, FLOAT)
    start, stop, step = (as_weak(x, INT) for x in ends)
    if (step == 1) is not True:
        require(step != 0, ZeroDivisionError, "division by zero")
        count = -((start - stop) // step)
        points = iota(count) * step + start
    else:
        count = stop if (start == 0) is True else stop - start
        points = iota(count) if (start == 0) is True else iota(count) + start
    _refuse_wrapping(ends, start, stop, step, count)
    for k in range(2) if dtype.kind in "iu" and dtype != INT else ():  # NumPy converts two and counts on from them
        holds = either(count <= k, _all_fit(dtype, start + k * step))
        require(holds, OverflowError, f"Python integer out of bounds for {dtype}")
    return astype(points, dtype)


def _all_fit(dtype: DType, *numbers: Any) -> Any:
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, MAX_INT)
    return functools.reduce(operator.and_, [(n >= low) & (n <= high) for n in numbers])


def _refuse_wrapping(given: list[Any], start: Any, stop: Any, step: Any, count: Any) -> None:
    """NumPy takes `stop - start` and `start + step` in the types that it is given, which may be too narrow."""
    cause = "In the type of its bounds, the length or the step of this `arange` wraps round."
    cure = "pass `int()` of each."
    of_span, of_step = result_type(*given[:2]), result_type(*given[::2])
    if of_span.kind in "iu" and of_span != INT and not (type(given[0]) is int and given[0] == 0):
        refuse_unless(_all_fit(of_span, start, stop, stop - start), cause, cure, UnsupportedError)
    if of_step.kind in "iu" and of_step != INT:
        refuse_unless(either(count < 2, _all_fit(of_step, start, step, start + step)), cause, cure, UnsupportedError)


@composes(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop, num = operand(start), operand(stop), as_size(num)
    require(num >= 0, ValueError, "Number of samples, ", num, ", must be non-negative.")
    common = result_type(start, stop, 1.0)
    start, stop = astype(start, common), astype(stop, common)
    intervals = num - 1 if endpoint else num
    step = (stop - start) / weak(np.maximum, intervals, 1)
    k = keep_axes(iota(num), tuple(range(1, 1 + step.ndim)))
    points = astype(k, common) * step + start
    if endpoint:
        points = where((k == intervals) & (k > 0), stop, points)
    points = np.moveaxis(points, 0, axis) if axis else points
    if dtype is not None:
        points = astype(np.floor(points) if numeric_dtype(dtype).kind in "iu" else points, dtype)
    if not retstep:
        return points
    return points, math.nan if (intervals > 0) is False else where(intervals > 0, step, math.nan)[()]


@composes(np.logspace)
def _logspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None) -> Any:
    if ndim_of(operand(base)):
        raise NotComposed
    return asarray(np.power(base, linspace(start, stop, num, endpoint)), dtype)


@composes(np.geomspace)
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True) -> Any:
    start, stop = strong(start), strong(stop)
    if start.ndim or stop.ndim or result_type(start, stop).kind == "c":
        raise NotComposed
    require((start != 0) & (stop != 0), ValueError, "Geometric sequence cannot include zero")
    start, stop, k = astype(start, FLOAT), astype(stop, FLOAT), iota(as_size(num))
    sign = np.sign(start)
    start, stop = start * sign, stop * sign
    points = 10 ** linspace(np.log10(start), np.log10(stop), num, endpoint)
    return sign * where(k == 0, start, where(k == as_size(num) - 1, stop, points) if endpoint else points)


def diagonal_offsets(rows: Any, columns: Any) -> Any:
    """Which diagonal each element of a matrix lies on."""
    rows, columns = as_size(rows), as_size(rows if columns is None else columns)
    return iota(columns) - keep_axes(iota(rows), (1,))


@composes(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    for n in (N, M):
        require(n is None or as_size(n) >= 0, ValueError, "negative dimensions are not allowed")
    return astype(diagonal_offsets(N, M) == k, np.dtype(dtype))


composes(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))
composes(np.tri)(lambda N, M=None, k=0, dtype=float: astype(diagonal_offsets(N, M) <= k, np.dtype(dtype)))

composes(np.shape)(lambda a: shape_of(operand(a)))
composes(np.ndim)(lambda a: ndim_of(operand(a)))
composes(np.iscomplexobj)(lambda x: dtype_of(operand(x)).kind == "c")
composes(np.isrealobj)(lambda x: dtype_of(operand(x)).kind != "c")
composes(np.isscalar)(lambda element: kind_of(element) in (Kind.WEAK, Kind.SCALAR) or np.isscalar(element))
composes(np.iterable)(lambda y: y.ndim > 0 or y.kind is Kind.LIST if isinstance(y, Operand) else np.iterable(y))


@composes(np.size)
def size(a: Any, axis: Any = None) -> Any:
    shape = shape_of(operand(a))
    return product(shape[k] for k in as_axes(axis, len(shape)))


def _about_types(fn: Callable[..., Any]) -> None:
    def stand_in(x: Any) -> Any:
        return conform(np.zeros((), x.dtype), x.kind) if isinstance(x, Operand) else x

    composes(fn)(lambda *args, **kwargs: fn(*map(stand_in, args), **kwargs))


for _fn in (np.result_type, np.can_cast, np.common_type, np.finfo, np.iinfo):
    _about_types(_fn)
