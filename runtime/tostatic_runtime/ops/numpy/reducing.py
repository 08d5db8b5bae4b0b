"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...ir import BOOL, FLOAT, INT, Op, real_dtype
from ..operands.dispatch import NO_VALUE, NotComposed, composes
from ..primitives import reductions
from ..primitives.indexing import keep_axes
from ..primitives.parts import squared_magnitude
from ..primitives.shapes import broadcast, filled
from .basics import as_axes, asarray, astype, flattened, named_axes, operand, product, require, store, strong, with_rank
from .operators import as_weak
from .ufuncs import accumulate, reduce


def _accumulating(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False, initial=NO_VALUE, where=True: reduce(
        ufunc, a, axis, dtype, None, keepdims, initial, where
    )


def _choosing(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False, initial=NO_VALUE, where=True: reduce(
        ufunc, a, axis, None, None, keepdims, initial, where
    )


sum_ = composes(np.sum)(_accumulating(np.add))
prod = composes(np.prod)(_accumulating(np.multiply))
max_ = composes(np.max, np.amax)(_choosing(np.maximum))
min_ = composes(np.min, np.amin)(_choosing(np.minimum))
any_ = composes(np.any)(_choosing(np.logical_or))
all_ = composes(np.all)(_choosing(np.logical_and))


@composes(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    largest = max_(a, axis, keepdims=keepdims)
    if out is None:
        return np.subtract(largest, min_(a, axis, keepdims=keepdims))
    return np.subtract(store(out, largest, exact_shape=True), min_(a, axis, keepdims=keepdims), out=out)


@composes(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    count = sum_(astype(operand(a), BOOL), axis, keepdims=keepdims)
    is_python_int = axis is None and not keepdims and not hasattr(np.count_nonzero([]), "dtype")  # before NumPy 2.3
    return as_weak(count, INT) if is_python_int else count


def on_one_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """The array and the axis for a function that takes None to mean the flattened array."""
    x = with_rank(asarray(a), 1)
    return (flattened(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def _locating(op: Op) -> Callable[..., Any]:
    def locate(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        a = strong(a)
        x, k = on_one_axis(a, axis)
        return keep_axes(op(x, axis=k), as_axes(axis, a.ndim) if keepdims else ())

    return locate


argmax = composes(np.argmax)(_locating(reductions.argmax))
argmin = composes(np.argmin)(_locating(reductions.argmin))


def _scanning(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None: accumulate(ufunc, *on_one_axis(a, axis), dtype)


def _scanning_from_identity(ufunc: np.ufunc) -> Callable[..., Any]:
    def scan(x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        if axis is None and asarray(x).ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        x, axis = on_one_axis(x, axis)
        x = accumulate(ufunc, x, axis, dtype)
        first = filled(ufunc.identity, x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return np.concatenate([first, x], axis) if include_initial else x

    return scan


for _ufunc, _scan in reductions.SCANS.items():  # A scan stands for NumPy's function of its name, if there is one.
    if hasattr(np, _scan.name):
        composes(getattr(np, _scan.name))(_scanning(_ufunc))
cumsum, cumprod = _scanning(np.add), _scanning(np.multiply)
composes("numpy.cumulative_sum")(_scanning_from_identity(np.add))
composes("numpy.cumulative_prod")(_scanning_from_identity(np.multiply))


def _count(x: Any, axis: Any, keepdims: Any, mask: Any) -> Any:
    if mask is True:
        return product(x.shape[k] for k in named_axes(axis, x.ndim))
    return sum_(broadcast(operand(mask), *x.shape), axis, keepdims=keepdims)


def _per(total: Any, count: Any) -> Any:
    """`total / count`, in the dtype of `total`."""
    exact = total.dtype.kind in "fc" and total.dtype != np.float16
    return (
        np.divide(total, astype(count, total.dtype)) if exact else astype(np.divide(total, strong(count)), total.dtype)
    )


@composes(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *, keepdims: Any = False, where: Any = True
) -> Any:
    x = strong(a)
    if dtype is None and x.dtype == np.float16:
        result = mean(x, axis, np.float32, out, keepdims=keepdims, where=where)
        return astype(result, x.dtype) if out is None else out
    dtype = FLOAT if dtype is None and x.dtype.kind in "biu" else dtype
    return _sum_per(x, _count(x, axis, keepdims, where), axis, dtype, out, keepdims, where)


def _sum_per(x: Any, count: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, where: Any) -> Any:
    """NumPy keeps the sum in `out`, so it is truncated or wraps there before it is divided."""
    quotient = _per(reduce(np.add, x, axis, dtype, out, keepdims, NO_VALUE, where), count)
    return quotient if out is None else store(out, quotient)


_mean = mean


def _deviations(
    a: Any, axis: Any, dtype: Any, keepdims: Any, ddof: Any, where: Any, mean: Any, correction: Any
) -> tuple[Any, Any]:
    """Each element's distance from the mean, and the degrees of freedom."""
    x = strong(a)
    centre = _mean(x, axis, dtype, keepdims=True, where=where) if mean is None else mean
    count, lost = _count(x, axis, keepdims, where), ddof if correction is None else correction
    return x - centre, count if (lost == 0) is True else np.maximum(count - lost, 0)


@composes(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    gaps, freedom = _deviations(a, axis, dtype, keepdims, ddof, where, mean, correction)
    return _sum_per(squared_magnitude(gaps), freedom, axis, dtype, out, keepdims, where)


def length(x: Any, axes: tuple[int, ...], divisor: Any = 1) -> Any:
    """`sqrt(sum(abs(x) ** 2) / divisor)` of floats."""
    return reductions.norm(x, divisor, axes=tuple(sorted(axes)))


def require_inexact(dtype: Any) -> None:
    """For a deviation. In integers NumPy truncates a scalar one, and raises for an array."""
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise NotComposed


@composes(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
    out: Any = None,
) -> Any:
    require_inexact(dtype)
    gaps, freedom = _deviations(a, axis, dtype, False, ddof, where, mean, correction)
    axes = as_axes(axis, gaps.ndim)
    if gaps.dtype.kind in "fc" if dtype is None else gaps.dtype.kind == np.dtype(dtype).kind == "f":
        gaps = gaps if where is True else np.where(broadcast(operand(where), *gaps.shape), gaps, 0)
        gaps = astype(gaps, np.dtype(dtype or gaps.dtype))
        deviation = length(gaps, axes, astype(freedom, np.promote_types(real_dtype(gaps.dtype), np.float32)))
    else:
        deviation = np.sqrt(_per(sum_(squared_magnitude(gaps), axis, dtype, where=where), freedom))
    deviation = keep_axes(deviation, axes if keepdims else ())
    require(out is None or out.dtype.kind in "fc", TypeError, "a standard deviation cannot be stored as integers")
    return deviation if out is None else store(out, deviation, exact_shape=True)
