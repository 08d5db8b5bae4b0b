"""Batching rules of the ops that read and write parts of an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Node
from ...ops.primitives.indexing import (
    ALL,
    SLOT,
    Key,
    fill,
    gather,
    index,
    keep_axes,
    scatter,
    scatter_extreme,
    scatter_with,
    update,
)
from ...ops.primitives.shapes import iota
from .builder import BatchBuilder, Batched, RowIndex, Unbatchable, aligned
from .row_loop import dim_of
from .rules import require_uniform, rule, without


def _varies(slots: Sequence[Any]) -> bool:
    return any(isinstance(slot, Batched) for slot in slots)


@rule(index)
def _index(builder: BatchBuilder, node: Node, x: Any, *slots: Any) -> Any:
    key = node.attrs["key"]
    if not _varies(slots):
        return index(x, *slots, key=(ALL, *key))
    if (rows := _own_rows(builder, node, x, slots)) is not None:
        return rows
    if node.output in builder.barely_read:
        raise Unbatchable
    return gather(x, *_as_index_arrays(builder, x, fill(key, slots)))


def _own_rows(builder: BatchBuilder, node: Node, x: Any, slots: Sequence[Any]) -> Any:
    """`x[:, i]` for the row's index `i` is a view, if that is known to be in bounds."""
    key = node.attrs["key"]
    is_plain = [entry for entry in key if entry != ALL] == [SLOT] and isinstance(slots[0], RowIndex)
    if isinstance(x, Batched) or not is_plain:
        return None
    axis = key.index(SLOT)
    if not isinstance(builder.first, int) or x.type.shape[axis] != dim_of(builder.count.value):
        if node.errors:
            return None
        x = x[(*[slice(None)] * axis, slice(builder.first, builder.first + builder.count))]
    return np.moveaxis(x, axis, 0) if axis else x


def _as_index_arrays(builder: BatchBuilder, x: Any, entries: Key) -> list[Any]:
    """What `gather` takes for a filled key. A slice becomes its positions, unless only whole axes follow it."""
    require_uniform(*(bound for entry in entries if type(entry) is tuple for bound in entry))
    while type(entries[-1]) is tuple and all(bound is None for bound in entries[-1]):
        entries = entries[:-1]
    ndim = sum(entry is None or type(entry) is tuple for entry in entries)
    lengths, axis = iter(x.shape[isinstance(x, Batched) :]), 0
    indices = [builder.positions(ndim)] if isinstance(x, Batched) else []
    for entry in entries:
        length = None if entry is None else next(lengths)
        if type(entry) is tuple:
            indices.append(keep_axes(iota(length)[slice(*entry)], tuple(range(1, ndim - axis))))
        elif entry is not None:
            indices.append(aligned(builder.harmless(entry, 0), ndim))
        axis += entry is None or type(entry) is tuple
    return indices


@rule(update)
def _update(builder: BatchBuilder, node: Node, x: Any, new: Any, *slots: Any) -> Any:
    key, x = node.attrs["key"], builder.stacked(x)
    new = aligned(new, sum(entry is None or type(entry) is tuple for entry in key))
    if _varies(slots):
        return scatter(x, new, *_as_index_arrays(builder, x, fill(key, slots)), **without(node.attrs, "key"))
    return update(x, new, *slots, **{**node.attrs, "key": (ALL, *key)})


def _for_each_row(builder: BatchBuilder, x: Any, indices: Sequence[Any]) -> tuple[list[Any], int]:
    """The index arrays for the whole batch, and the number of axes of what they pick in a row."""
    ndim = max(each.ndim - isinstance(each, Batched) for each in indices)
    found = [builder.positions(ndim)] if isinstance(x, Batched) else []
    found += [aligned(builder.harmless(each, 0), ndim) for each in indices]
    return found, ndim + x.ndim - len(found)


@rule(gather)
def _gather(builder: BatchBuilder, node: Node, x: Any, *indices: Any) -> Any:
    return gather(x, *_for_each_row(builder, x, indices)[0])


@rule(scatter, scatter_with, scatter_extreme)
def _scatter(builder: BatchBuilder, node: Node, x: Any, new: Any, *indices: Any) -> Any:
    if builder.mask is not None and node.op is scatter_with:  # its ufunc may fail on an inactive row's values
        raise Unbatchable
    x = builder.stacked(x)
    found, ndim = _for_each_row(builder, x, indices)
    return node.op(x, aligned(new, ndim), *found, **without(node.attrs, "named_axes"))
