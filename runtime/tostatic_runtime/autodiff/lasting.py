"""Finds the values of a loop that still lie in the array that it leaves behind, and so need no stack.

A recurrence, a substitution or a factorisation reads what earlier trips wrote, and never writes there again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..ir import IF, WHILE, Block, Dim, Node, Value
from ..ops.indexing import fill, index, key_operands, update
from .bounds import Moment, Owners


class Place(NamedTuple):
    """The part of a top-level node's result that the key of `access`, a read or a write, picks."""

    owner: Node
    position: int
    access: Node


class Lasting:
    def __init__(self, home: dict[Value, Block], owners: Owners) -> None:
        self._home, self._owners = home, owners

    def places(self, value: Value) -> Iterator[Place]:
        return filter(None, (self._follow(array, access) for array, access in self._accesses(value)))

    def _accesses(self, value: Value) -> Iterator[tuple[Value, Node]]:
        """The read that gave `value` and the writes that store it, each with the array that then holds it."""
        if value.producer and value.producer.op is index:
            yield value.producer.inputs[0], value.producer
        for node in self._home[value].nodes if value.type.dtype.kind == "f" else ():
            if node.op is update and node.inputs[1] is value and not node.attrs.get("add"):
                operands = key_operands(node)
                part = index.infer(node.output.type, *(x.type for x in operands), key=node.attrs["key"])
                if (part.kind, part.shape) == (value.type.kind, value.type.shape) and all(map(self._counts, operands)):
                    yield node.output, node

    def _counts(self, value: Value) -> bool:
        """Whether it comes of integers alone, so that finding it again cannot need what is written there."""
        node = value.producer if self._home.get(value) in self._owners else None
        return value.type.dtype.kind in "biu" and (node is None or all(map(self._counts, node.inputs)))

    def _follow(self, array: Value, access: Node) -> Place | None:
        """Goes out through the blocks round `array`, for as long as no later write can touch the part."""
        now, place = Moment(self._home, self._owners), None
        while (block := self._home.get(array)) in self._owners:
            owner = self._owners[block][0]
            ends = block.yields[owner.op is WHILE :]
            found = ((k, self._writes_between(array, end)) for k, end in enumerate(ends))
            position, writes = next(((k, writes) for k, writes in found if writes is not None), (0, None))
            if writes is None or not _all_miss(now, access, now.within(block), writes):
                return None
            if owner.op is WHILE:
                writes = self._writes_between(block.args[1 + position], ends[position])
                if writes is None or not _all_miss(now, access, now.later_trip(block), writes):
                    return None
            array, place = owner.outputs[position], Place(owner, position, access)
        return place

    def _writes_between(self, start: Value, end: Value) -> list[Node] | None:
        """The updates that may turn `start` into `end`, in the same block; None if it is made in any other way."""
        origin, writes = self._origin(end, self._home[start], start)
        return writes if origin is start else None

    def _origin(self, array: Value, block: Block, stop: Value | None = None) -> tuple[Value, list[Node]]:
        """Goes back through a block's writes to an array as far as it can, or to `stop`."""
        writes: list[Node] = []
        while array is not stop and self._home.get(array) is block and (step := self._before(array)):
            array, writes = step[0], writes + step[1]
        return array, writes

    def _before(self, array: Value) -> tuple[Value, list[Node]] | None:
        """The array that its node wrote to, and the updates in that node."""
        node = array.producer
        if node is None or node.op not in (IF, WHILE):
            return (node.inputs[0], [node]) if node and node.op is update else None
        position = node.outputs.index(array)
        if node.op is WHILE:
            (body,) = node.blocks
            writes = self._writes_between(body.args[1 + position], body.yields[1 + position])
            return None if writes is None else (node.inputs[2 + position], writes)
        (first, some), (second, others) = (self._origin(arm.yields[position], arm) for arm in node.blocks)
        return (first, some + others) if first is second else None


def _all_miss(now: Moment, access: Node, then: Moment, writes: list[Node]) -> bool:
    def ends_before(last: Dim | None, first: Dim) -> bool:
        return last is not None and now.proves(first - last - 1)

    spans = _spans(now, access) if writes else []
    return all(
        any(ends_before(a[1], b[0]) or ends_before(b[1], a[0]) for a, b in zip(spans, _spans(then, write), strict=True))
        for write in writes
    )


def _spans(moment: Moment, node: Node) -> list[tuple[Dim, Dim | None]]:
    """For each axis, the least position that a node's key may touch, and the greatest if that is known."""

    def from_front(bound: Any) -> Dim | None:
        return bound if bound is not None and moment.proves(bound) else None

    spans: list[tuple[Dim, Dim | None]] = []
    for entry in fill(node.attrs["key"], map(moment.number, key_operands(node))):
        if type(entry) is tuple:
            is_ascending = entry[2] is None or moment.proves(entry[2])
            first, stop = (from_front(entry[0]), from_front(entry[1])) if is_ascending else (None, None)
            spans.append((first or 0, None if stop is None else stop - 1))
        elif entry is not None:
            spans.append((from_front(entry) or 0, from_front(entry)))
    return spans
