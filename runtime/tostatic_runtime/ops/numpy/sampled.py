"""Functions of sampled data: padding, differences, integrals, interpolation, convolution and polynomials."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...errors import UnsupportedError
from ...ir import BOOL, FLOAT, active
from ..operands.dispatch import NO_VALUE, NotComposed, composes
from ..operands.queries import dtype_of, ndim_of
from ..primitives import signals
from ..primitives.indexing import keep_axes
from ..primitives.parts import from_parts
from ..primitives.shapes import concatenate, filled, iota
from ..primitives.sorting import is_sorted
from ..primitives.warning import warn_as
from .algebra import lstsq
from .basics import (
    as_element,
    as_floats,
    as_shape,
    as_size,
    asarray,
    astype,
    copied,
    flattened,
    inexact,
    is_sequence,
    items_of,
    named_axes,
    operand,
    refuse_unless,
    require,
    reshaped,
    result_type,
    strong,
    unwrapped,
    with_rank,
    without_gradient,
)
from .creation import zeros_like
from .operators import weak
from .pointwise import clip, where
from .reducing import any_, cumprod, cumsum, min_, sum_
from .selecting import searchsorted, take
from .shaping import conj, flip, imag, real
from .subscripts import along


def _part(x: Any, axis: int, start: Any, stop: Any = None) -> Any:
    return along(x, axis, slice(start, stop))


def _slab(value: Any, x: Any, axis: int, width: Any, dtype: Any = None) -> Any:
    """An array full of `value` that can be joined to `x` along an axis."""
    return filled(value, dtype or x.dtype, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _pairs(given: Any, ndim: int) -> list[tuple[Any, Any]]:
    """What goes before and after each axis, from anything that broadcasts to `(ndim, 2)`."""
    rows = items_of(given) if is_sequence(given) else [given]
    rows = [items_of(row) for row in rows] if is_sequence(rows[0]) else [rows]
    require(len(rows) in (1, ndim) and {len(row) for row in rows} <= {1, 2}, ValueError, "cannot broadcast to pairs")
    require(not any(is_sequence(x) for row in rows for x in row), ValueError, "cannot broadcast to pairs")
    return [(row[0], row[-1]) for row in (rows * ndim)[:ndim]]


def _reflected(k: Any, period: Any, turn: Any) -> Any:
    return np.minimum(k % period, turn - k % period)


# For each mode, where in an axis of size n the element at place k comes from.
_SOURCES: dict[str, Callable[..., Any]] = {
    "edge": lambda k, n: clip(k, 0, n - 1),
    "wrap": lambda k, n: k % n,
    "symmetric": lambda k, n: _reflected(k, 2 * n, 2 * n - 1),
    "reflect": lambda k, n: _reflected(k, weak(np.maximum, 2 * n - 2, 1), 2 * n - 2),
}


@composes(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = NO_VALUE) -> Any:
    x = original = asarray(array)
    if isinstance(pad_width, dict) or (
        mode != "constant" and (mode not in _SOURCES or constant_values is not NO_VALUE)
    ):
        raise NotComposed
    values = _pairs(0 if constant_values is NO_VALUE else constant_values, x.ndim)
    for axis, widths in enumerate(_pairs(pad_width, x.ndim)):
        (before, after), n = as_shape(widths), x.shape[axis]
        require((before >= 0) & (after >= 0), ValueError, "index can't contain negative values")
        if (before + after == 0) is True:
            continue
        if mode == "constant":
            fills = (as_element(strong(value), x.dtype) for value in values[axis])
            ends = [_slab(value, x, axis, width) for value, width in zip(fills, (before, after), strict=True)]
        else:
            require((n > 0) | (before + after == 0), ValueError, f"can't extend empty axis {axis} in mode {mode!r}")
            ends = [along(x, axis, _SOURCES[mode](k, n)) for k in (iota(before) - before, iota(after) + n)]
        x = concatenate(ends[0], x, ends[1], axis=axis)
    return copied(x) if x is original else x


@composes(np.diff)
def diff(a: Any, n: Any = 1, axis: int = -1, prepend: Any = NO_VALUE, append: Any = NO_VALUE) -> Any:
    x, n = asarray(a), operator.index(n)
    require(n >= 0, ValueError, f"order must be non-negative but got {n}")
    if not n:
        return a
    require(x.ndim, ValueError, "diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    parts = [asarray(part) for part in (prepend, x, append) if part is not NO_VALUE]
    if len(parts) > 1:
        x = concatenate(*(p if p.ndim else _slab(p, x, axis, 1, p.dtype) for p in parts), axis=axis)
    for _ in range(n):
        x = (np.not_equal if x.dtype == BOOL else np.subtract)(_part(x, axis, 1), _part(x, axis, None, -1))
    return x


@composes(np.ediff1d)
def _ediff1d(ary: Any) -> Any:
    x = flattened(asarray(ary))
    return x[1:] - x[:-1]


def _slope(f: Any, axis: int, spacing: Any) -> Any:
    too_small = "Shape of array too small to calculate a numerical gradient, at least (edge_order + 1) elements"
    require(f.shape[axis] > 1, ValueError, f"{too_small} are required.")
    if not ndim_of(spacing):
        inner, first, last = (_part(f, axis, 2) - _part(f, axis, None, -2)) / (2.0 * spacing), spacing, spacing
    else:
        fits = spacing.ndim == 1 and spacing.shape[0] == f.shape[axis]
        require(fits, ValueError, "distances must be scalars, or 1d and match the length of their dimension")
        steps = keep_axes(diff(inexact(spacing)), tuple(range(1, f.ndim - axis)))
        slopes, before, after, first, last = diff(f, 1, axis) / steps, steps[:-1], steps[1:], steps[0], steps[-1]
        inner = (_part(slopes, axis, None, -1) * after + _part(slopes, axis, 1) * before) / (before + after)
    start, end = _part(f, axis, 1, 2) - _part(f, axis, 0, 1), _part(f, axis, -1) - _part(f, axis, -2, -1)
    return reshaped(astype(concatenate(start / first, inner, end / last, axis=axis), f.dtype), *f.shape)


@composes(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    require(asarray(f).dtype != BOOL, TypeError, "booleans cannot be subtracted")
    x = inexact(f)
    axes = named_axes(axis, x.ndim)
    spacings = [operand(spacing) for spacing in varargs or [1.0]]
    spacings = spacings * len(axes) if len(spacings) == 1 and not ndim_of(spacings[0]) else spacings
    require(len(spacings) == len(axes), TypeError, "invalid number of arguments")
    slopes = tuple(_slope(x, k, spacing) for k, spacing in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _trapezoids(y: Any, x: Any, dx: Any, axis: int) -> Any:
    y = asarray(y)
    along_x, axis = axis, normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = asarray(x)
        dx = keep_axes(diff(x), tuple(range(1, y.ndim - axis))) if x.ndim == 1 else diff(x, 1, along_x)
    return operand(dx) * (_part(y, axis, 1) + _part(y, axis, None, -1)) / 2.0


@composes(np.trapezoid, "scipy.integrate.trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    return sum_(_trapezoids(y, x, dx, axis), axis)


@composes("scipy.integrate.cumulative_trapezoid")
def _cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    require(initial is None or initial == 0, ValueError, "`initial` must be `None` or `0`.")
    areas = cumsum(_trapezoids(y, x, dx, axis), axis)
    axis %= areas.ndim
    return areas if initial is None else concatenate(_slab(0, areas, axis, 1), areas, axis=axis)


@composes(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if dtype_of(operand(fp)).kind == "c":
        given = [None if part is None else operand(part) for part in (fp, left, right)]
        halves = ([None if part is None else half(part) for part in given] for half in (real, imag))
        return from_parts(*(_interp(x, xp, *half) for half in halves))
    x, xp, fp = (as_floats(part) for part in (x, xp, fp))
    require(xp.ndim == fp.ndim == 1, ValueError, "the sample points and their values must have one dimension")
    require(xp.shape[0] == fp.shape[0], ValueError, "fp and xp are not of the same length.")
    require(xp.shape[0] > 0, ValueError, "array of sample points is empty")
    cause = "The sample points of `np.interp` do not rise, or hold a NaN. NumPy's answer then means nothing."
    refuse_unless(is_sorted(without_gradient(xp)), cause, "sort them, and their values with them.", UnsupportedError)
    above = np.minimum(np.maximum(searchsorted(xp, x, "right"), 1), xp.shape[0] - 1)
    x0, x1, f0, f1 = (take(samples, k) for samples in (xp, fp) for k in (np.maximum(above - 1, 0), above))
    slope, place = (f1 - f0) / where(x1 == x0, 1, x1 - x0), clip(x, xp[0], xp[-1])
    inside, from_above = slope * (place - x0) + f0, slope * (place - x1) + f1
    # Where an infinite neighbour makes it NaN, NumPy tries from the other side, and then for equal values.
    is_flat = (x == x0) | (np.isnan(from_above) & (f0 == f1) & ((x == x) | (xp.shape[0] == 1)))
    inside = where(x == x1, f1, where(np.isnan(inside), where(is_flat, f0, from_above), inside))
    first, last = (fp[k] if end is None else astype(operand(end), FLOAT) for k, end in ((0, left), (-1, right)))
    return unwrapped(where(x < xp[0], first, where(x > xp[-1], last, inside)))


_MOST_TAPS = 12


def _stencil(a: Any, taps: Any) -> Any:
    """A full convolution as shifted products, which a program fuses into one loop."""
    m, n, zero = a.shape[0], taps.shape[0], a.dtype.type(0)
    ends, places = _slab(0, a, 0, n - 1), iota(m + n - 1)
    padded = concatenate(ends, a, ends, axis=0)
    # An infinite tap must not meet the padding.
    terms = (
        where((places >= k) & (places < m + k), padded[n - 1 - k :][: m + n - 1] * taps[k], zero) for k in range(n)
    )
    return functools.reduce(np.add, terms, zero)  # from zero, so that none is -0.0


def _sliding(a: Any, v: Any, mode: Any, late: Any = False) -> Any:
    """A convolution. `late` moves mode "same" on by one where it cannot be centred."""
    a, v = (astype(x, np.result_type(a.dtype, v.dtype)) for x in (a, v))
    require(a.ndim == v.ndim == 1, ValueError, "object too deep for desired array")
    if mode not in ("full", "same", "valid"):
        raise NotComposed
    m, n = a.shape[0], v.shape[0]
    is_stencil = active.tracer is not None and isinstance(n, int) and 0 < n <= _MOST_TAPS and (m > 0) is True
    if mode != "same" and not is_stencil:
        return signals.convolve(a, v, mode=mode)
    full = _stencil(a, v) if is_stencil else signals.convolve(a, v, mode="full")
    shorter, longer = weak(np.minimum, m, n), weak(np.maximum, m, n)
    start = (shorter - 1 + late) // 2
    return full if mode == "full" else full[start : start + longer] if mode == "same" else full[shorter - 1 : longer]


@composes(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    return _sliding(with_rank(asarray(a), 1), with_rank(asarray(v), 1), mode)


@composes(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = asarray(a), asarray(v)
    return _sliding(a, flip(conj(v)), mode, late=a.size < v.size)


@composes(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, widths = asarray(x), as_shape(window_shape)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, allow_duplicate=True)
    require(len(axes) == len(widths), ValueError, "Must provide matching length window_shape and axis")
    for k, width in zip(axes, widths, strict=True):
        require((width >= 0) & (width <= x.shape[k]), ValueError, "window shape does not fit the input array's shape")
        x = signals.windows(x, width, axis=k)
    return x


@composes(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    edges, side = asarray(bins), "left" if right else "right"
    require(result_type(edges, operand(x)).kind != "c", TypeError, "x may not be complex")
    # The first step that is not flat gives the direction. A step to or from a NaN counts as down, and breaks neither.
    before, after = edges[:-1], edges[1:]
    up, down, places, n = before < after, before > after, iota(after.shape[0]), edges.shape[0]
    first_up, first_step = (min_(where(steps, places, n), initial=n) for steps in (up, before != after))
    rising = first_up == first_step
    require(~any_(where(rising, down, up)), ValueError, "bins must be monotonically increasing or decreasing")
    found = searchsorted(where(rising, edges, edges[::-1]), x, side)
    return unwrapped(where(rising, found, edges.shape[0] - found))


@composes(np.unwrap)
def _unwrap(p: Any, *, axis: int = -1, period: Any = math.tau) -> Any:
    x = asarray(p)
    if x.dtype.kind != "f":
        raise NotComposed
    axis, half = normalize_axis_index(axis, x.ndim), period / 2
    steps = diff(without_gradient(x), 1, axis)
    wrapped = (steps + half) % period - half
    corrections = where(np.abs(steps) < half, 0, where((wrapped == -half) & (steps > 0), half, wrapped) - steps)
    return astype(concatenate(_part(x, axis, 0, 1), _part(x, axis, 1) + cumsum(corrections, axis), axis=axis), x.dtype)


@composes(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    if isinstance(p, np.poly1d) or isinstance(x, np.poly1d):
        raise NotComposed
    x = asarray(x)
    total = zeros_like(x)
    for coefficient in items_of(asarray(p)):
        total = total * x + coefficient
    return total


@composes("numpy.polynomial.polynomial.polyval")
def _polyval_rising(x: Any, c: Any) -> Any:
    c = with_rank(inexact(c), 1)
    if c.ndim > 1:
        raise NotComposed
    require(c.shape[0] > 0, IndexError, "index -1 is out of bounds for axis 0 with size 0")
    return _polyval(c[::-1], astype(operand(x), result_type(c, operand(x))))


@composes(np.vander)
def _vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    x = asarray(x)
    require(x.ndim == 1, ValueError, "x must be a one-dimensional array or sequence.")
    count = x.shape[0] if N is None else as_size(N)
    require(count >= 0, ValueError, "negative dimensions are not allowed")
    powers = cumprod(where(iota(count) == 0, 1, keep_axes(astype(x, np.promote_types(x.dtype, int)), (1,))), 1)
    return powers if increasing else copied(flip(powers, 1))


_POORLY_CONDITIONED = np.exceptions.RankWarning("Polyfit may be poorly conditioned")


@composes(np.polyfit)
def _polyfit(x: Any, y: Any, deg: Any, *, w: Any = None) -> Any:
    x, y, deg = inexact(x), inexact(y), as_size(deg)
    require(deg >= 0, ValueError, "expected deg >= 0")
    require(x.ndim == 1 and y.ndim in (1, 2), TypeError, "expected a 1D vector for x, and a 1D or 2D array for y")
    require(x.shape[0] > 0, TypeError, "expected non-empty vector for x")
    require(x.shape[0] == y.shape[0], TypeError, "expected x and y to have same length")
    design, weighted, columns = _vander(x, deg + 1), y, tuple(range(1, y.ndim))
    if w is not None:
        design, weighted = design * keep_axes(asarray(w), (1,)), y * keep_axes(asarray(w), columns)
    scale = np.sqrt(sum_(design * design, 0))
    solution, _, rank, _ = lstsq(design / scale, weighted, x.shape[0] * float(np.finfo(x.dtype).eps))
    warn_as(np.polyfit, (x, y, deg), {"w": w}, like=_POORLY_CONDITIONED, when=rank <= deg)
    return solution / keep_axes(scale, columns)
