"""Turns chains of subscripts into single ones, so that `a[i][j]` costs an element and not a row.

The nodes that a chain had are kept for their errors alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..analysis.uses import UseIndex
from ..ir import Block, Edits, Kind, Node, Value, sizes
from ..ops.primitives.conversion import cast
from ..ops.primitives.indexing import ALL, SLOT, Key, assigns_to_source_of, fill, index, key_operands, scatter, update
from ..ops.primitives.shapes import filled, transpose
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Staging, Symbolic

_LONGEST_STEP = 2**31  # so that the product of two, added to a position, still has 64 bits


def join_writes(block: Block) -> None:
    """`a[i][j] = v` writes to a row and then stores the whole row. It becomes `a[i, j] = v`."""
    own, edits = set(block.nodes), Edits()
    for outer in [node for node in block.nodes if node.op is update]:
        inner = outer.inputs[1].producer
        if _stores_own_scatter(outer):
            attrs = {"dtype": outer.output.type.dtype, "kind": Kind.ARRAY}
            outer.op, outer.inputs, outer.attrs = cast, outer.inputs[1:], attrs
            continue
        if inner is None or inner not in own or inner.op is not update:
            continue
        if not assigns_to_source_of(outer, inner.inputs[0]) or not _can_join(outer, inner):
            continue
        view, new, *operands = inner.inputs
        with staged_for(inner, into=edits.before[inner]):
            part = index(view, *operands, key=inner.attrs["key"])
            if part.ndim and ValueError in inner.errors:
                new = update(filled(0, part.dtype, part.shape), new, key=(ALL,) * part.ndim).value
        with staged_for(outer, into=edits.before[outer]) as staging:
            key, slots = _joined(staging, outer, inner, part)
        if _may_be_in_range(outer.inputs[0], key, slots):
            outer.inputs, outer.attrs = [outer.inputs[0], new, *slots], {**inner.attrs, "key": key}
            outer.checked = inner.checked = False
    edits.apply([block])


def join_reads(block: Block) -> None:
    """`a[i][j]` becomes `a[i, j]`, whose gradient needs no row of zeros."""
    own, uses, edits = set(block.nodes), UseIndex(block), Edits()
    for second in [node for node in block.nodes if node.op is index and uses.count(node.output)]:
        first = second.inputs[0].producer
        if first is None or first not in own or first.op is not index or not _can_join(first, second):
            continue
        with staged_for(second, into=edits.before[second]) as staging:
            part = index(*second.inputs, **second.attrs)
            key, slots = _joined(staging, first, second, part)
        if _may_be_in_range(first.inputs[0], key, slots):
            second.inputs, second.attrs = [first.inputs[0], *slots], {**second.attrs, "key": key}
            second.checked = False
    edits.apply([block])


def _stores_own_scatter(write: Node) -> bool:
    """`a[:, positions] = v` scatters into a transpose of `a`, and then stores all of that in `a`."""
    base, value = write.inputs[:2]
    is_whole = all(entry == ALL for entry in write.attrs["key"]) and not write.attrs.get("add")
    if not is_whole or value.type.shape != base.type.shape:
        return False
    while value is not base and value.producer and value.producer.op in (transpose, scatter):
        value = value.producer.inputs[0]
    return value is base


def _can_join(first: Node, second: Node) -> bool:
    if None in (*first.attrs["key"], *second.attrs["key"]):
        return False
    pairs = zip((entry for entry in first.attrs["key"] if type(entry) is tuple), second.attrs["key"], strict=True)
    return all(ALL in pair or all(map(_goes_forwards, pair)) for pair in pairs)


def _goes_forwards(entry: Any) -> bool:
    return type(entry) is not tuple or entry[2] is None or (entry[2] != SLOT and 0 < entry[2] <= _LONGEST_STEP)


def _may_be_in_range(base: Value, key: Key, slots: list[Value]) -> bool:
    """`a[2:k][39]` fails only if it is reached, but no program may hold `a[41]` of 40 elements."""
    try:
        index.infer(base.type, *(slot.type for slot in slots), key=key)
    except IndexError:
        return False
    return True


def _entries(node: Node) -> Key:
    return fill(node.attrs["key"], map(Symbolic, key_operands(node)))


def _joined(staging: Staging, first: Node, second: Node, part: Symbolic) -> tuple[Key, list[Value]]:
    """The key and operands that pick `part`, which `second` picks from what `first` does."""
    staging.checked = False
    base, view = Symbolic(first.inputs[0]), Symbolic(second.inputs[0])
    seconds, counts = zip(_entries(second), view.shape, strict=True), iter(part.shape)
    entries, slots = [], []
    for outer, length in zip(_entries(first), base.shape, strict=True):
        if type(outer) is not tuple:
            entries.append(outer)
            continue
        inner, inner_length = next(seconds)
        entries.append(_within(outer, length, inner, inner_length, next(counts) if type(inner) is tuple else None))

    def spelt(entry: Any) -> Any:
        if isinstance(entry, Symbolic):
            slots.append(entry.value)
            return SLOT
        return tuple(map(spelt, entry)) if type(entry) is tuple else entry

    return spelt(tuple(entries)), slots


def _within(outer: Key, length: Any, inner: Any, inner_length: Any, count: Any) -> Any:
    """An entry into the slice `outer`, as one into the whole axis."""
    if _is_whole(outer) or _is_whole(inner):
        return inner if _is_whole(outer) else outer
    start, step = _start(outer, length), outer[2] or 1
    if type(inner) is not tuple:
        return start + _from_front(inner, inner_length) * step
    start, step = start + _start(inner, inner_length) * step, step * (inner[2] or 1)
    return start, start + count * step, step


def _is_whole(entry: Any) -> bool:
    """For a filled key, where `entry == ALL` would stage a comparison."""
    return type(entry) is tuple and all(part is None for part in entry)


def _start(entry: Key, length: Any) -> Any:
    start = 0 if entry[0] is None else _from_front(entry[0], length)
    if isinstance(start, int) and (start == 0 or isinstance(length, int)):
        return start and min(max(start, 0), length)
    return np.minimum(np.maximum(start, 0), length)


def _from_front(position: Any, length: Any) -> Any:
    if isinstance(position, int):
        return position + length if position < 0 else position
    return position if sizes.is_nonnegative(position.type.known) else position + length * (position < 0)
