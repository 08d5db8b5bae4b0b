"""Functions that pick, repeat, place and order elements."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...ir import BOOL, INT
from ..operands.dispatch import NotComposed, composes
from ..operands.operand import Flat, Operand
from ..operands.queries import dims_of, dtype_of, ndim_of
from ..primitives import sorting
from ..primitives.indexing import along_axis, keep_axes, nonzero
from ..primitives.shapes import broadcast, concatenate, filled, iota, reshape
from .basics import (
    as_floats,
    as_shape,
    as_size,
    asarray,
    astype,
    copied,
    flattened,
    holds_operand,
    items_of,
    operand,
    product,
    require,
    reshaped,
    result_type,
    store,
    with_rank,
)
from .operators import weak
from .reducing import all_, cumsum, max_, on_one_axis, sum_
from .shaping import broadcast_arrays, moveaxis
from .subscripts import along, cycled, getitem, if_any, replaced, setitem

composes(np.nonzero)(lambda a: tuple(nonzero(asarray(a))))
flatnonzero = composes(np.flatnonzero)(lambda a: nonzero(flattened(asarray(a)))[0])


@composes(np.argwhere)
def _argwhere(a: Any) -> Any:
    x = asarray(a)
    return np.stack(nonzero(with_rank(x, 1)), 1)[:, : x.ndim]


def _integers_only(x: Any) -> None:
    """NumPy takes floats for some counts and places and not for others: let it say which."""
    if dtype_of(operand(x)).kind not in "biu":
        raise NotComposed


def _indices(indices: Any, n: Any, mode: str) -> Any:
    found = asarray(indices, None if isinstance(indices, (np.ndarray, np.generic)) or holds_operand(indices) else INT)
    _integers_only(found)
    require(mode in ("raise", "wrap", "clip"), ValueError, "clipmode must be one of 'clip', 'raise', or 'wrap'")
    found = astype(found, INT)
    return asarray(found if mode == "raise" else found % n if mode == "wrap" else np.clip(found, 0, n - 1))


@composes(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    x, axis = on_one_axis(a, axis)
    if not (isinstance(length := x.shape[axis], int) and length):
        taken = product([*x.shape[:axis], *x.shape[axis + 1 :], np.size(operand(indices))])
        require((length > 0) | (taken == 0), IndexError, "cannot do a non-empty take from an empty axes.")
    return along(x, axis, _indices(indices, length, mode))


def _along(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    require(indices.dtype.kind in "iu", IndexError, "`indices` must be an integer array")
    require(arr.ndim == indices.ndim, ValueError, "`indices` and `arr` must have the same number of dimensions")
    return tuple(along_axis(arr.shape, indices, axis))


@composes(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, axis = on_one_axis(arr, axis)
    return getitem(x, _along(x, indices, axis))


@composes(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        raise NotComposed
    setitem(arr, _along(arr, indices, normalize_axis_index(axis, arr.ndim)), values)


@composes(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    places = flattened(_indices(ind, a.size, mode))
    require((a.size > 0) | (places.size == 0), IndexError, "cannot replace elements of an empty array")
    values = asarray(v, a.dtype)  # a bad number is reported before a bad index
    setitem(Flat(a), if_any(places, values), values)


@composes(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    chosen, values = reshaped(asarray(mask), *a.shape), operand(values)
    if ndim_of(values):
        chosen, values = np.logical_and(chosen, values.size > 0), cycled(values, reshape(iota(a.size), *a.shape))
    store(a, np.where(chosen, astype(values, a.dtype), a), fresh=True)


@composes(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    places = flatnonzero(reshaped(asarray(mask), *arr.shape))
    require((asarray(vals).size > 0) | (places.size == 0), ValueError, "Cannot insert from an empty array!")
    _put(arr, places, vals)


@composes(np.trim_zeros)
def _trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if not isinstance(filt, Operand) or filt.ndim != 1 or trim.lower() not in ("f", "b", "fb", "bf"):
        raise NotComposed
    front, back = (sum_(cumsum(x != 0) == 0) for x in (filt, filt[::-1]))
    return filt[front if "f" in trim.lower() else 0 : filt.shape[0] - back if "b" in trim.lower() else None]


@composes(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    require(asarray(condition).ndim == 1, ValueError, "condition must be a 1-d array")
    return take(a, flatnonzero(condition), axis)


composes(np.ndarray.compress)(lambda a, /, condition, axis=None: _compress(condition, a, axis))
composes(np.extract)(lambda condition, arr: take(arr, flatnonzero(condition)))


@composes(np.choose)
def _choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = items_of(choices)
    require(dtype_of(operand(a)) != np.uint64, TypeError, "indices cannot be cast from uint64 to int64 safely")
    dtype = result_type(*map(operand, options))
    picks, *options = broadcast_arrays(_indices(a, len(options), mode), *(astype(asarray(x), dtype) for x in options))
    require(all_((picks >= 0) & (picks < len(options))), ValueError, "invalid entry in choice array")
    return getitem(take_along_axis(np.stack(options), keep_axes(picks, (0,)), 0), 0)


@composes(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (x, axis), counts = on_one_axis(a, axis), operand(repeats)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    _integers_only(counts)
    if not ndim_of(counts):
        copies = filled(keep_axes(x, (axis + 1,)), x.dtype, (*before, n, as_size(counts), *after))
        return reshape(copies, *before, n * as_size(counts), *after)
    if not isinstance(counts, Operand) and isinstance(n, int):
        return along(x, axis, np.repeat(np.arange(n), counts))
    counts = broadcast(_indices(counts, 0, "raise"), n)
    require(all_(counts >= 0), ValueError, "repeats may not contain negative values.")
    return along(x, axis, sorting.searchsorted(cumsum(counts), iota(as_size(sum_(counts))), side="right"))


@composes(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = as_shape(reps)
    x = with_rank(asarray(A), len(counts))
    pairs = list(zip([1] * (x.ndim - len(counts)) + list(counts), x.shape, strict=True))
    copies = filled(keep_axes(x, tuple(range(0, 2 * x.ndim, 2))), x.dtype, [n for pair in pairs for n in pair])
    return reshaped(copies, *(m * n for m, n in pairs))


@composes(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    shape = as_shape(new_shape)
    return reshape(cycled(a, iota(product(shape))), *shape)


@composes(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = asarray(a)
    _integers_only(shift)
    if axis is None:
        return reshaped(roll(flattened(x), shift, 0), *x.shape)
    shifts, axes = as_shape(shift), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    count = np.broadcast_shapes((len(shifts),), (len(axes),))[0]
    for by, k in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        shape, cut = x.shape, -(by if isinstance(by, int) and abs(by) == 1 else by % weak(np.maximum, x.shape[k], 1))
        x = reshaped(concatenate(along(x, k, slice(cut, None)), along(x, k, slice(cut)), axis=k), *shape)
    return x


@composes(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = on_one_axis(arr, axis)
    if isinstance(x.shape[axis], int) and not holds_operand(
        [obj.start, obj.stop, obj.step] if type(obj) is slice else obj
    ):
        return along(x, axis, np.delete(np.arange(x.shape[axis]), obj))
    if type(obj) is not slice and dtype_of(operand(obj)) == BOOL:
        fits = ndim_of(mask := operand(obj)) == 1 and mask.shape[0] == x.shape[axis]
        require(fits, ValueError, "boolean array argument obj to delete must be one dimensional and match the axis")
    return along(x, axis, replaced(filled(True, BOOL, (x.shape[axis],)), obj, False))


@composes(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, axis = on_one_axis(arr, axis)
    if isinstance(obj, slice) or dtype_of(operand(obj)).kind not in "iu":
        raise NotComposed
    places, n = operand(obj), x.shape[axis]
    shown = ["index"] if ndim_of(places) else ["index ", places]
    require(
        all_((places >= -n) & (places <= n)), IndexError, *shown, f" is out of bounds for axis {axis} with size ", n
    )
    values = asarray(values, x.dtype)
    if dims_of(places) in ((), (1,)):
        values = with_rank(values, x.ndim) if ndim_of(places) else moveaxis(with_rank(values, x.ndim), 0, axis)
        cut = getitem(places, 0) if ndim_of(places) else places
        new = broadcast(values, *x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :])
        return concatenate(along(x, axis, slice(cut)), new, along(x, axis, slice(cut, None)), axis=axis)
    new = broadcast(values, *x.shape[:axis], places.shape[0], *x.shape[axis + 1 :])
    ranks = concatenate(np.where(places < 0, places + n, places), iota(n), axis=0)
    return along(concatenate(new, x, axis=axis), axis, sorting.argsort(ranks, axis=0, algorithm="stable"))


@composes(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    np.sort([], kind=kind, stable=stable)
    x = asarray(a)
    x, axis = on_one_axis(x, None if axis is None else normalize_axis_index(axis, x.ndim))
    return sorting.sort(x, axis=axis)


@composes(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    np.argsort([], kind=kind, stable=stable)
    x, axis = on_one_axis(a, axis)
    return sorting.argsort(x, axis=axis, algorithm="stable" if stable else kind or "quicksort")


def _kth(kth: Any) -> Any:
    require(dtype_of(found := operand(kth)).kind in "biu", TypeError, "Partition index must be integer")
    return found


@composes(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    x, axis = on_one_axis(a, axis)
    return sorting.argpartition(x, _kth(kth), axis=axis)


@composes(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    x, axis = on_one_axis(a, axis)
    return sorting.partition(x, _kth(kth), axis=axis)


@composes(np.ndarray.sort)
def _sort_in_place(a: Any, /, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    store(a, sort(a, operator.index(axis), kind, stable=stable), fresh=True)


@composes(np.ndarray.partition)
def _partition_in_place(a: Any, /, kth: Any, axis: int = -1) -> None:
    store(a, _partition(a, kth, operator.index(axis)), fresh=True)


@composes(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    np.searchsorted([], 0, side)  # type: ignore[call-overload]
    require(asarray(a).ndim == 1, ValueError, "the array to search must have one dimension")
    if sorter is not None:
        fits = asarray(sorter).ndim == 1 and asarray(sorter).shape[0] == asarray(a).shape[0]
        require(fits, ValueError, "sorter.size must equal a.size")
    edges = asarray(a) if sorter is None else take(a, sorter)
    return sorting.searchsorted(edges, operand(v), side=side)


@composes(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    bins, least = _indices(x, 0, "raise"), as_size(minlength)
    require(bins.ndim == 1, ValueError, "the array to count must have one dimension")
    require(least >= 0, ValueError, "'minlength' must not be negative")
    require(all_(bins >= 0), ValueError, "'list' argument must have no negative elements")
    require(weights is None or asarray(weights).ndim == 1, ValueError, "the weights must have one dimension")
    weights = np.int64(1) if weights is None else as_floats(weights)
    if weights.ndim:
        require(weights.shape[0] == bins.shape[0], ValueError, "The weights and list don't have the same length.")
    if (bins.shape[0] == 0) is True:  # NumPy ignores the weights then
        return filled(0, INT, (least,))
    return replaced(filled(0, weights.dtype, (as_size(max_(bins, initial=least - 1) + 1),)), bins, weights, add=True)


@composes(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    places, shape = _indices(indices, 0, "raise"), as_shape(shape)
    require(all_((places >= 0) & (places < product(shape))), ValueError, "index is out of bounds for this shape")
    return tuple(places // product(shape[k + 1 :]) % n for k, n in enumerate(shape))


@composes(np.meshgrid)
def meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: str = "xy") -> tuple[Any, ...]:
    require(indexing in ("xy", "ij"), ValueError, "Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [keep_axes(flattened(asarray(x)), tuple(set(axes) - {axis})) for x, axis in zip(xi, axes, strict=True)]
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(copied, grids) if copy else grids)


@composes(np.indices)
def _grid_indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    shape = as_shape(dimensions)
    for n in () if sparse else shape:
        require(n >= 0, ValueError, "negative dimensions are not allowed")
    grids = meshgrid(*(astype(iota(n), dtype) for n in shape), sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


@composes(np.ix_)
def _ix(*args: Any) -> Any:
    require(all(asarray(x).ndim == 1 for x in args), ValueError, "Cross index must be 1 dimensional")
    lines = [flatnonzero(x) if x.dtype == BOOL else x for x in map(asarray, args)]
    return meshgrid(*lines, copy=False, sparse=True, indexing="ij")
