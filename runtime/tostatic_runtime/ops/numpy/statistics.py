"""Averages, quantiles and covariances, and the reductions that leave out NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...ir import FLOAT, INT
from ..operands.dispatch import NO_VALUE, NotComposed, composes
from ..operands.queries import dtype_of
from ..primitives.indexing import keep_axes
from ..primitives.parts import partwise
from ..primitives.shapes import concatenate, filled
from .basics import (
    as_axes,
    as_floats,
    asarray,
    astype,
    composed_unless_empty,
    named_axes,
    operand,
    product,
    refuse_unless,
    require,
    reshaped,
    result_type,
    strong,
    unwrapped,
    with_rank,
)
from .matrices import diagonal
from .pointwise import clip, where
from .products import matmul
from .reducing import all_, any_, argmax, argmin, cumprod, cumsum, max_, mean, min_, prod, std, sum_, var
from .selecting import sort, take_along_axis
from .shaping import conj
from .subscripts import permuted


def _without_nan(a: Any, value: float) -> Any:
    x = strong(a)
    return where(np.isnan(x), value, x) if x.dtype.kind in "fc" else x


def _ignoring(reduction: Callable[..., Any], value: float) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False, initial=NO_VALUE, where=True: reduction(
        _without_nan(a, value), axis, dtype, keepdims=keepdims, initial=initial, where=where
    )


def _extreme(reduction: Callable[..., Any], value: float) -> Callable[..., Any]:
    def extreme(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x = strong(a)
        found = reduction(_without_nan(x, value), axis, keepdims=keepdims)
        if x.dtype.kind not in "fc":
            return found
        missing = all_(np.isnan(x), axis, keepdims=keepdims)
        if reduction in (argmax, argmin):
            require(~any_(missing), ValueError, "All-NaN slice encountered")
            return found
        return unwrapped(where(missing, math.nan, found))

    return extreme


composes(np.nansum)(_ignoring(sum_, 0))
composes(np.nanprod)(_ignoring(prod, 1))
composes(np.nancumsum)(lambda a, axis=None, dtype=None: cumsum(_without_nan(a, 0), axis, dtype))
composes(np.nancumprod)(lambda a, axis=None, dtype=None: cumprod(_without_nan(a, 1), axis, dtype))
composes(np.nanmax)(_extreme(max_, -math.inf))
composes(np.nanmin)(_extreme(min_, math.inf))
composes(np.nanargmax)(_extreme(argmax, -math.inf))
composes(np.nanargmin)(_extreme(argmin, math.inf))


def _present(x: Any, dtype: Any) -> Any:
    """A mask of what is not NaN, or True for integers."""
    if x.dtype.kind not in "fc":
        return True
    require(dtype is None or np.dtype(dtype).kind in "fc", TypeError, "If a is inexact, then dtype must be inexact")
    return ~np.isnan(x)


@composes(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return mean(a, axis, dtype, keepdims=keepdims, where=_present(strong(a), dtype))


def _spread_without_nan(measure: Callable[..., Any]) -> Callable[..., Any]:
    def spread(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
        present = _present(strong(a), dtype)
        found = measure(_without_nan(a, 0), axis, dtype, ddof=ddof, keepdims=keepdims, where=present)
        if present is True:
            return found
        return unwrapped(where(sum_(present, axis, keepdims=keepdims) > ddof, found, math.nan))

    return spread


composes(np.nanvar)(_spread_without_nan(var))
composes(np.nanstd)(_spread_without_nan(std))


@composes(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    x = asarray(a)
    if weights is None:
        result, total = mean(x, axis, keepdims=keepdims), product(x.shape[k] for k in as_axes(axis, x.ndim))
        require(result.size != 0, ZeroDivisionError, "division by zero")  # NumPy divides the sizes to count the terms
    else:
        w = _aligned_weights(x, asarray(weights), axis)
        dtype = np.result_type(x.dtype, w.dtype, *([FLOAT] if x.dtype.kind in "biu" else []))
        total = sum_(w, axis, dtype, keepdims=keepdims)
        require(all_(total != 0), ZeroDivisionError, "Weights sum to zero, can't be normalized")
        result = sum_(astype(x, dtype) * w, axis, keepdims=keepdims) / total
    return (result, unwrapped(filled(total, result.dtype, result.shape))) if returned else result


def _aligned_weights(x: Any, w: Any, axis: Any) -> Any:
    error: type[Exception]
    error, message = TypeError, "Axis must be specified when shapes of a and weights differ."
    require(w.ndim == x.ndim or axis is not None, error, message)
    axes = tuple(range(x.ndim)) if w.ndim == x.ndim else normalize_axis_tuple(axis, x.ndim)
    if axis is not None:
        error, message = ValueError, "Shape of weights must be consistent with shape of a along specified axis."
    require(len(axes) == w.ndim, error, message)
    for k, n in zip(axes, w.shape, strict=True):
        require(x.shape[k] == n, error, message)
    return keep_axes(permuted(w, tuple(map(axes.index, sorted(axes)))), tuple(set(range(x.ndim)) - set(axes)))


def _between(low: Any, high: Any, fraction: Any) -> Any:
    gap = high - low  # integers wrap round, as in NumPy
    return where(fraction >= 0.5, high - gap * (1 - fraction), low + gap * fraction)


def _order_statistic(a: Any, q: Any, axis: Any, keepdims: Any, skip_nan: bool, blend: Callable[..., Any]) -> Any:
    """`blend(low, high, fraction)` of the two sorted elements around each fraction `q` of the way along."""
    x = asarray(a)
    axes = tuple(sorted(named_axes(axis, x.ndim)))
    x = permuted(x, (*axes, *(k for k in range(x.ndim) if k not in axes)))
    rest = x.shape[len(axes) :]
    ordered = sort(reshaped(x, product(x.shape[: len(axes)]), *rest), 0)
    count = sum_(~np.isnan(ordered), 0)
    # A row at the end is what an empty axis gives.
    padded = concatenate(ordered, filled(0, ordered.dtype, (1, *rest)), axis=0)
    place = keep_axes(reshaped(q, q.size), tuple(range(1, padded.ndim))) * (count - 1)
    ends = np.floor(place), np.minimum(np.floor(place) + 1, count - 1)
    low, high = (take_along_axis(padded, astype(np.maximum(end, 0), INT), 0) for end in ends)
    result = blend(low, high, place)
    if result.dtype.kind == "f":
        result = where((count > 0) & (skip_nan | (count == ordered.shape[0])), result, math.nan)
    result = reshaped(result, *q.shape, *rest)
    return unwrapped(keep_axes(result, tuple(q.ndim + k for k in axes) if keepdims else ()))


def _median(skip_nan: bool) -> Callable[..., Any]:
    def middle(low: Any, high: Any, place: Any) -> Any:
        return where(place == np.floor(place), mean([low], 0), mean([low, high], 0))

    def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x = asarray(a)
        if x.dtype.kind == "c":
            raise NotComposed
        return _order_statistic(x, np.array(0.5), axis, keepdims, skip_nan, middle)

    return median


def _quantile(whole: int, skip_nan: bool) -> Callable[..., Any]:
    def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: Any = False) -> Any:
        x, q = asarray(a), operand(q)
        if method != "linear" or x.dtype.kind in "bc":
            raise NotComposed
        dtype, fractions = result_type(x, q / whole), asarray(np.divide(as_floats(q), whole))
        message = f"{'Percentiles' if whole == 100 else 'Quantiles'} must be in the range [0, {whole}]"
        require(all_((fractions >= 0) & (fractions <= 1)), ValueError, message)

        count = product(x.shape[k] for k in as_axes(axis, x.ndim))
        require(skip_nan or count > 0, IndexError, "index -1 is out of bounds for axis 0 with size 0")
        picks = whole == 1 and dtype_of(q).kind in "biu"  # NumPy does not interpolate at the integers 0 and 1
        if skip_nan and picks and x.dtype.kind != "f":
            raise NotComposed  # the result is an integer, or NaN for an empty array
        if skip_nan and (fractions.ndim or not (picks or dtype == (x.dtype if x.dtype.kind == "f" else FLOAT))):
            composed_unless_empty(x.size, "nanpercentile" if whole == 100 else "nanquantile")  # it is `nanmean` then

        def blend(low: Any, high: Any, place: Any) -> Any:
            return low if picks else astype(_between(low, high, astype(place - np.floor(place), dtype)), dtype)

        return _order_statistic(x, fractions, axis, keepdims, skip_nan, blend)

    return quantile


composes(np.median)(_median(False))
composes(np.nanmedian)(_median(True))
composes(np.quantile)(_quantile(1, False))
composes(np.nanquantile)(_quantile(1, True))
composes(np.percentile)(_quantile(100, False))
composes(np.nanpercentile)(_quantile(100, True))


def _variables(m: Any, rowvar: Any) -> Any:
    x = asarray(m)
    require(x.ndim <= 2, ValueError, "an array of observations has more than 2 dimensions")
    return x.T if x.ndim == 2 and not rowvar else with_rank(x, 2)


@composes(np.cov)
def cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, aweights: Any = None) -> Any:
    parts = [_variables(part, rowvar) for part in (m, y) if part is not None]
    if y is not None or parts[0].dtype.kind == "c":
        composed_unless_empty(parts[0].shape[0], "cov")
    x = concatenate(*parts, axis=0)
    x, lost = astype(x, np.result_type(x.dtype, FLOAT)), (0 if bias else 1) if ddof is None else ddof
    centre = mean(x, 1, keepdims=True) if aweights is None else average(x, 1, aweights, keepdims=True)
    centred = weighted = x - centre
    count = x.shape[1] - lost
    if aweights is not None:
        w = as_floats(aweights)
        require(all_(w >= 0), ValueError, "aweights cannot be negative")
        weighted, count = centred * w, sum_(w) - lost * sum_(w * w) / sum_(w)
    covariances, is_single = matmul(centred, conj(weighted).T) / np.maximum(count, 0), x.shape[0] == 1
    if is_single is True:
        return np.squeeze(covariances)
    cause = "The covariance of one variable has no axes, and the program is made for a matrix."
    refuse_unless(x.shape[0] != 1, cause, "pass that variable as a vector.")
    return covariances


@composes(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    c = cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(diagonal(c).real)
    return partwise(lambda part: clip(part, -1, 1), c / deviations[:, None] / deviations)
