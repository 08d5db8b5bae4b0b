"""Proves that parts of an array add up to the whole, so that its gradient needs no mask.

Either they are slices such as `x[:a]`, `x[a:b]` and `x[b:]`; or, as in `x[k] += y`, one is what a write replaced and
the other is what it left.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ...ir import Dim, Node, Shape
from ...ops.primitives.indexing import ALL, Key, fill, index, key_operands, update


class UsedPart(NamedTuple):
    """The elements that a key selects, or all the others."""

    key: Key
    is_rest: bool


def part_used_by(node: Node) -> UsedPart | None:
    """What an `index` or an `update` uses of its array, if all of its own result is used."""
    if node.op not in (index, update):
        return None
    bounds = [operand.type.known for operand in key_operands(node)]
    if any(bound is None for bound in bounds):
        return None
    return UsedPart(tuple(entry for entry in fill(node.attrs["key"], bounds) if entry is not None), node.op is update)


def is_whole(parts: Collection[UsedPart], shape: Shape) -> bool:
    if any(UsedPart(key, False) in parts for key, is_rest in parts if is_rest):
        return True
    keys = [key for key, is_rest in parts if not is_rest]
    return any(_reaches_end([_bounds(key, axis, n) for key in keys]) for axis, n in enumerate(shape))


_Bounds = tuple[Dim | None, Dim | None]  # a start and a stop, with None for either end of the axis


def _bounds(key: Key, axis: int, length: Dim) -> _Bounds | None:
    """What a key takes along `axis`, if it takes all of the other axes."""
    entry = key[axis]
    if isinstance(entry, int):
        entry = entry, entry + 1 or None, None
    if type(entry) is not tuple or any(other != ALL for other in key[:axis] + key[axis + 1 :]):
        return None
    start, stop, step = entry
    return (None if start == 0 else start, None if stop == length else stop) if step in (None, 1) else None


def _reaches_end(slices: Collection[_Bounds | None]) -> bool:
    """Whether a chain of slices leads from one end of the axis to the other."""
    stops: dict[Dim | None, list[Dim | None]] = {}
    for start, stop in filter(None, slices):
        stops.setdefault(start, []).append(stop)
    reached = stops.pop(None, [])
    for stop in reached:  # which grows
        reached += stops.pop(stop, [])
    return None in reached
