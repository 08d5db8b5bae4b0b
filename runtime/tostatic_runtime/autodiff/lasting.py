"""Finds the values of a loop that lie in the array that it starts with or leaves behind, and so need no stack.

A recurrence, a substitution or a factorisation reads what earlier trips wrote, and never writes there again. A sweep
also reads what no trip has written yet.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..ir import IF, WHILE, Block, Dim, Node, Shape, Value, sizes
from ..ops.primitives.indexing import Key, fill, index, key_operands, update
from .bounds import Moment, Owners, is_counted, keeps_up_with

_MOST_WASTE = 3  # how many times larger an array may be than the stack that it stands in for
_MOST_WRITES = 32  # that a read is held against, or a long body would take quadratic time
_FEWEST_SLICES = 8  # of one array in one trip, which is how an unrolled sweep shows


class Place(NamedTuple):
    """The part of `array` that the key of `access`, a read or a write, picks."""

    array: Value
    access: Node
    becomes: tuple[Node, int] | None = None  # a node and the position of a result, if the array follows the access


class Lasting:
    def __init__(self, home: dict[Value, Block], owners: Owners) -> None:
        self._home, self._owners = home, owners
        self._fixed_reads = functools.cache(_fixed_reads)

    def places(self, value: Value) -> list[Place]:
        """Those that are worth keeping, the outermost first."""
        found = [place for array, access in self._accesses(value) for place in self._ends(array, access)]
        if value.producer and value.producer.op is index:
            found += self._starts(value.producer)
        worthy = [place for place in found if self.is_result(place) or self._is_well_used(place, value)]
        return sorted(worthy, key=lambda place: len(self._blocks_round(place.array)))

    def is_result(self, place: Place) -> bool:
        """Whether it is in a result of a top-level node. To keep any other array takes a copy."""
        return place.becomes is not None and self._home[place.array] not in self._owners

    def first_state(self, array: Value) -> Value:
        """The array before its own block wrote to it."""
        return self._origin(array, self._home[array])[0]

    def _is_well_used(self, place: Place, value: Value) -> bool:
        """Whether the stacks that it saves would take nearly as much memory as its array."""
        blocks, shapes = self._blocks_round(value), (place.array.type.shape, value.type.shape)
        loops = blocks[: len(blocks) - len(self._blocks_round(place.array))]
        reads = 1 if key_operands(place.access) else len(self._fixed_reads(blocks[0])[shapes])
        is_unrolled = value.type.shape and reads >= _FEWEST_SLICES
        if not (loops or is_unrolled) or not all(is_counted(self._owners[body][0]) for body in loops):
            return False
        trips = sizes.product(map(Moment(self._home, self._owners).limit, loops))
        return keeps_up_with(_MOST_WASTE * trips * reads * sizes.product(shapes[1]), sizes.product(shapes[0]))

    def _blocks_round(self, value: Value) -> list[Block]:
        """The inner blocks that hold it, from the innermost outwards."""
        blocks = [self._home[value]]
        while blocks[-1] in self._owners:
            blocks.append(self._owners[blocks[-1]][1])
        return blocks[:-1]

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

    def _ends(self, array: Value, access: Node) -> Iterator[Place]:
        """Goes out through the blocks round `array`, for as long as no later write can touch the part."""
        now = Moment(self._home, self._owners)
        while (block := self._home.get(array)) in self._owners:
            owner = self._owners[block][0]
            ends = block.yields[owner.op is WHILE :]
            found = ((k, self._writes_between(array, end)) for k, end in enumerate(ends))
            position, writes = next(((k, writes) for k, writes in found if writes is not None), (0, None))
            if not _all_miss(now, access, now.within(block), writes):
                return
            yield Place(ends[position], access, (owner, position))
            if owner.op is WHILE and not _all_miss(now, access, now.later_trip(block), self._trip(block, position)):
                return
            yield Place(array := owner.outputs[position], access, (owner, position))

    def _starts(self, read: Node) -> Iterator[Place]:
        """Goes out through the loops round a read, for as long as no earlier write can have touched the part."""
        now, array = Moment(self._home, self._owners), read.inputs[0]
        while (block := self._home.get(array)) in self._owners:
            array, writes = self._origin(array, block)
            if len(writes) > _MOST_WRITES or not _all_miss(now, read, now.within(block), writes):
                return
            yield Place(array, read)
            if array not in block.args:
                return
            position = block.args.index(array) - 1
            trip = self._trip(block, position)
            if len(trip or ()) > _MOST_WRITES or not _all_miss(now, read, now.earlier_trip(block), trip):
                return
            yield Place(array := self._owners[block][0].inputs[2 + position], read)

    def _trip(self, body: Block, position: int) -> list[Node] | None:
        return self._writes_between(body.args[1 + position], body.yields[1 + position])

    def _writes_between(self, start: Value, end: Value) -> list[Node] | None:
        """The updates that may turn `start` into `end`, in the same block; None if it is made in any other way."""
        origin, writes = self._origin(end, self._home[start], start)
        return writes if origin is start else None

    def _origin(self, array: Value, block: Block, stop: Value | None = None) -> tuple[Value, list[Node]]:
        """Goes back through a block's writes to an array as far as it can, or to `stop`."""
        writes: list[Node] = []
        while array is not stop and self._home.get(array) is block and (step := self._before(array)):
            array = step[0]
            writes += step[1]
        return array, writes

    def _before(self, array: Value) -> tuple[Value, list[Node]] | None:
        """The array that its node wrote to, and the updates in that node."""
        node = array.producer
        if node is None or node.op not in (IF, WHILE):
            return (node.inputs[0], [node]) if node and node.op is update else None
        position = node.outputs.index(array)
        if node.op is WHILE:
            writes = self._trip(node.blocks[0], position)
            return None if writes is None else (node.inputs[2 + position], writes)
        (first, some), (second, others) = (self._origin(arm.yields[position], arm) for arm in node.blocks)
        return (first, some + others) if first is second else None


def _fixed_reads(block: Block) -> dict[tuple[Shape, Shape], set[Key]]:
    """The constant keys that a block reads with, by the shapes of the array and of the part."""
    keys: dict[tuple[Shape, Shape], set[Key]] = defaultdict(set)
    for node in block.nodes:
        if node.op is index and not key_operands(node):
            keys[node.inputs[0].type.shape, node.output.type.shape].add(node.attrs["key"])
    return keys


def _all_miss(now: Moment, access: Node, then: Moment, writes: list[Node] | None) -> bool:
    def ends_before(last: Dim | None, first: Dim) -> bool:
        return last is not None and now.proves(first - last - 1)

    spans = _spans(now, access) if writes else []
    return writes is not None and all(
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
