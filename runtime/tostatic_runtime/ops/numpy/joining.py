"""Functions that join arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...ir import Dim, active, sizes
from ..operands.dispatch import NotComposed, composes
from ..operands.operand import Operand
from ..operands.queries import ndim_of
from ..primitives import lists, shapes
from ..primitives.indexing import keep_axes
from ..staging.symbolic import Staging, Symbolic
from .basics import (
    asarray,
    astype,
    copied,
    flattened,
    is_tensor_array,
    items_of,
    operand,
    product,
    require,
    require_one_shape,
    result_type,
    store,
    with_rank,
)
from .shaping import moveaxis


def _is_whole(arrays: Any) -> bool:
    """Whether `arrays` is one operand, whose number of items may be known only at run time."""
    return isinstance(arrays, Operand)


def _parts(arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError('arrays to stack must be passed as a "sequence" type such as list or tuple.')
    return [operand(x) for x in items_of(arrays)]


def _in_dtype(x: Any, dtype: Any, casting: Any) -> Any:
    return x if dtype is None else x.astype(dtype, casting=casting, copy=False)


def _rows(arrays: Any, verb: str = "concatenate") -> Any:
    """The items of one operand, on the first axis of a new array."""
    count = lists.list_length(arrays) if is_tensor_array(arrays) else arrays.shape[0]
    require(count > 0, ValueError, f"need at least one array to {verb}")
    return lists.list_stack(arrays) if is_tensor_array(arrays) else copied(arrays)


@composes(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    if _is_whole(arrays):
        return _into(out, _in_dtype(_concatenate_items(arrays, axis), dtype, casting), casting)
    parts = _parts(arrays)
    require(parts, ValueError, "need at least one array to concatenate")
    if axis is None and out is not None:
        return _copy_in_turn(out, [asarray(x) for x in parts], None, casting)
    if axis is None:
        parts, axis = [flattened(astype(x, result_type(*parts))) for x in parts], 0
    require(all(map(ndim_of, parts)), ValueError, "zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    if out is not None:
        return _copy_in_turn(out, parts, axis, casting)
    return shapes.concatenate(*(_in_dtype(x, dtype, casting) for x in parts), axis=axis)


def _into(out: Any, result: Any, casting: Any) -> Any:
    return result if out is None else store(out, _in_dtype(result, asarray(out).dtype, casting), exact_shape=True)


def _copy_in_turn(out: Any, parts: list[Any], axis: int | None, casting: Any) -> Any:
    """As NumPy does, so a part that is a view of `out` is read with what the earlier parts have written there."""
    if not isinstance(out, Operand | np.ndarray):
        raise TypeError("'out' must be an array")
    fits = out.ndim == 1 if axis is None else all(x.ndim == out.ndim for x in parts)
    require(fits, ValueError, "Output array has wrong dimensionality")
    lengths = [x.size if axis is None else x.shape[axis] for x in parts]
    require(sum(lengths) == out.shape[axis or 0], ValueError, "Output array is the wrong shape")
    for part, bounds in zip(parts, itertools.pairwise([0, *itertools.accumulate(lengths)]), strict=True):
        place = out[(*[slice(None)] * (axis or 0), slice(*bounds))]
        _into(place, flattened(part) if axis is None else part, casting)
    return out


def _concatenate_items(arrays: Any, axis: Any) -> Any:
    if is_tensor_array(arrays) and axis == 0:
        return lists.list_concatenate(arrays)
    if is_tensor_array(arrays) and sizes.RAGGED in arrays.type.shape:
        if axis is None:
            return lists.list_concatenate(_each_item(arrays, flattened, [sizes.RAGGED]))
        axis, dims = normalize_axis_index(axis, arrays.ndim), list(arrays.type.shape)
        turned = _each_item(arrays, lambda item: moveaxis(item, axis, 0), [dims.pop(axis), *dims])
        return copied(moveaxis(lists.list_concatenate(turned), 0, axis))
    rows = _rows(arrays)
    if axis is None:
        return flattened(rows)
    require(rows.ndim > 1, ValueError, "zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, rows.ndim - 1)
    rows = moveaxis(rows, 0, axis)
    return shapes.reshape(rows, *rows.shape[:axis], product(rows.shape[axis : axis + 2]), *rows.shape[axis + 2 :])


def _each_item(items: Any, change: Callable[[Any], Any], shape: Sequence[Dim]) -> Symbolic:
    assert isinstance(staging := active.tracer, Staging), "only a program has tensor arrays"
    with staging.on_values():
        return staging.each_item(Symbolic(items.value), change, items.type.but(shape=tuple(shape)))


@composes(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if _is_whole(arrays):
        rows = _in_dtype(_rows(arrays, "stack"), dtype, casting)
        return _into(out, moveaxis(rows, 0, axis) if axis else rows, casting)
    parts = _parts(arrays)
    require(parts, ValueError, "need at least one array to stack")
    require(len(set(map(ndim_of, parts))) == 1, ValueError, "all input arrays must have the same shape")
    require_one_shape(parts, "all input arrays must have the same shape")
    axis = normalize_axis_index(axis, ndim_of(parts[0]) + 1)
    return concatenate([keep_axes(x, (axis,)) for x in parts], axis, out, dtype=dtype, casting=casting)


def _stacker(added: dict[int, tuple[int, ...]], axis: int) -> Callable[..., Any]:
    """Joins on `axis`, or on the only one, after adding the unit axes that `added` lists for each rank."""

    def join(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
        if _is_whole(tup):
            rank = tup.ndim - (not is_tensor_array(tup))
            if rank in added:
                tup = keep_axes(_rows(tup), tuple(k + 1 for k in added[rank]))
            rank += len(added.get(rank, ()))
        else:
            tup = [keep_axes(x, added.get(ndim_of(x), ())) for x in _parts(tup)]
            rank = ndim_of(tup[0]) if tup else 1
        return concatenate(tup, min(axis, rank - 1), dtype=dtype, casting=casting)

    return join


composes(np.hstack)(_stacker({0: (0,)}, 1))
composes(np.vstack)(_stacker({0: (0, 1), 1: (0,)}, 0))
composes(np.dstack)(_stacker({0: (0, 1, 2), 1: (0, 2), 2: (2,)}, 2))
composes(np.column_stack)(_stacker({0: (0, 1), 1: (1,)}, 1))


@composes(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([asarray(arr), asarray(values)], axis)


@composes(np.block)
def _block(arrays: Any) -> Any:
    def depth(x: Any) -> int:
        if isinstance(x, tuple) or (isinstance(x, list) and len(set(map(depth, x))) != 1):
            raise NotComposed
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def rank(x: Any) -> int:
        return max(map(rank, x)) if isinstance(x, list) else ndim_of(operand(x))

    def joined(x: Any) -> Any:
        return concatenate(list(map(joined, x)), -depth(x)) if isinstance(x, list) else with_rank(asarray(x), ndim)

    ndim = max(depth(arrays), rank(arrays))
    return joined(arrays) if depth(arrays) else copied(asarray(arrays))
