"""Gives backward code the forward values that it reads.

A value of a top-level block is simply in scope. One made inside an `if` or a `while` is read from an array in which
it lasts, or recomputed if that is cheap, or else pushed on a stack of its own. A stack is threaded through every
block around the value, so it is flat at any depth, and is only read backwards: at the number of times that the
value's block had run before.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import CONST, INT, WHILE, Attrs, Block, Cost, Descriptor, Dim, Kind, Node, Op, Value, clone_node, sizes, weak
from ..ops.primitives.conversion import cast
from ..ops.primitives.effects import hook
from ..ops.primitives.indexing import gather, index, key_operands, scatter, update
from ..ops.primitives.lists import list_attrs, list_get, list_new, list_put, list_sizes
from ..ops.primitives.shapes import broadcast, reshape, size, transpose
from ..ops.staging.chains import join_reads, join_writes
from ..ops.staging.symbolic import Staged, Staging, Symbolic
from .bounds import outer_size, sized_like
from .lasting import Lasting, Place
from .parts import small_parts

_CACHED_BYTES = 32 * 1024  # below this, reading a stored result beats computing an exponential again
_DEEPEST_RECOMPUTATION = 8
_TYPICAL_SIZE, _TYPICAL_SLICE = 32, 8


@dataclass(frozen=True)
class Threaded:
    """A carry added to the forward program, as seen from the node that owns a block."""

    before: Value
    inside: Value
    after: Value
    final: Value  # in the top-level block


class Forward:
    """The forward blocks, with what has been added to them for the sake of gradients."""

    def __init__(self, top: Sequence[Block], copied: Collection[Value] = ()) -> None:
        """`copied` are the inputs that a step scope has to copy if backward code reads them."""
        self.home: dict[Value, Block] = {}
        self.owner: dict[Block, tuple[Node, Block]] = {}
        self.reached: dict[Node, set[int]] = {}  # the outputs that have a gradient whenever their node is reversed
        self._counters: dict[Block, Threaded] = {}
        self._stacks: dict[Value, Value] = {}
        self._measures: dict[tuple[Op, Value, int | None], Value] = {}
        self._recomputed: dict[Value, bool] = {}
        self._places: dict[Value, Place | None] = {}
        self._finals: dict[tuple[Node, int], Value] = {}
        self._shares: dict[Value, Value] = {}
        self._lasting = Lasting(self.home, self.owner)
        # A hook must see every gradient of its value, so none may take a short cut round it.
        inner = (node for block in top for owner in block.nodes for body in owner.blocks for node in body.walk())
        self._has_hooks = any(node.op is hook for node in inner)
        for block in top:
            self._survey(block)
        self._small_parts = small_parts(top, copied)

    def _survey(self, block: Block) -> None:
        if block in self.owner and not self._has_hooks:
            join_writes(block)
            join_reads(block)
        self.home.update(dict.fromkeys(block.own_values(), block))
        for node in block.nodes:
            for inner in node.blocks:
                self.owner[inner] = node, block
                self._survey(inner)

    def counter(self, block: Block) -> Threaded:
        """How many times `block` has run."""
        if block not in self._counters:
            self._counters[block] = self._thread(
                block, weak(INT), lambda: CONST(data=0), lambda count: self._insert(block, 0, lambda: count + 1)
            )
        return self._counters[block]

    def stack(self, value: Value) -> Value:
        """A top-level tensor array of what `value` was each time."""
        if value not in self._stacks:
            block, item = self.home[value], value.type
            position = self.counter(block).inside
            shape = tuple(dim if isinstance(dim, int) else sizes.RAGGED for dim in item.shape)
            self._stacks[value] = self._thread(
                block,
                item.but(kind=Kind.LIST, item_kind=item.kind, shape=shape),
                lambda: list_new(**list_attrs(item)),
                lambda stack: self._insert_after(value, lambda: list_put(stack, position, value)),
            ).final
        return self._stacks[value]

    def measure(self, op: Op, value: Value, attrs: Attrs) -> Value:
        """A size of `value`, taken forwards so that its data need not be kept."""
        key = op, value, attrs.get("axis")
        if key not in self._measures:
            self._measures[key] = self._insert_after(value, lambda: op(value, **attrs))
        return self._measures[key]

    def place(self, value: Value) -> Place | None:
        """Where to read it back from, if anywhere."""
        if value not in self._places:
            found = () if self._has_hooks else self._lasting.places(value)
            self._places[value] = next(filter(self._is_sound, found), None)
        return self._places[value]

    def _is_sound(self, place: Place) -> bool:
        """A later array must have a gradient anyway: else a second derivative would go through all its writes."""
        if place.becomes is None:
            return True
        node, position = place.becomes
        return position in self.reached.get(node, ())

    def array(self, place: Place) -> Value:
        """The array of a place. A result becomes one that the user's code does not hold, so cannot write to or hook."""
        if not (place.becomes and self._lasting.is_result(place)):
            return place.array
        node, position = place.becomes
        if (node, position) not in self._finals:
            held = node.outputs[position]
            block, own = self.home[held], Value(held.type, node)
            copy = Node(
                cast,
                [own],
                {"dtype": own.type.dtype, "kind": Kind.ARRAY},
                [],
                node.source,
                checked=False,
                outputs=[held],
            )
            block.nodes.insert(block.nodes.index(node) + 1, copy)
            node.outputs[position], held.producer, self.home[own] = own, copy, block
            self._finals[node, position] = own
        return self._finals[node, position]

    def whole_views(self, node: Node) -> list[Node]:
        """The transposes and reshapes, in its own inner block, through which a node reads or writes a part."""
        views: list[Node] = []
        block = self.home.get(node.outputs[0]) if node.op in (index, update, gather, scatter) else None
        while block in self.owner and not self._has_hooks:
            value = (views[-1] if views else node).inputs[0]
            if not (value.producer and value.producer.op in (transpose, reshape) and self.home[value] is block):
                break
            views.append(value.producer)
        return views

    def can_measure_backwards(self, value: Value) -> bool:
        """Whether its sizes follow from its operands' sizes, and from a key that costs nothing to have backwards."""
        node = value.producer
        if node is None or self.home[value] not in self.owner:
            return False
        return not self._sources(key_operands(node), 0) if node.op is index else node.op.elementwise

    def is_recomputed(self, value: Value) -> bool:
        if value not in self._recomputed:
            self._recomputed[value] = value not in self._stacks and value not in self._to_store(value, 0)
        return self._recomputed[value]

    def _to_store(self, value: Value, depth: int) -> set[Value]:
        """The least to push to have `value` backwards. A tie goes to its sources, which others may share."""
        if outer_size(value, self.home, self.owner):
            return set()
        if value in self._small_parts:
            return {value}
        if place := self.place(value):
            return self._share(place, value) | self._sources(key_operands(place.access), depth)
        node = value.producer
        is_cheap = node is not None and node.op.cost <= Cost.MODERATE
        is_large = node is not None and node.op.cost is Cost.COSTLY and _bytes(value) >= _CACHED_BYTES
        if node is None or depth > _DEEPEST_RECOMPUTATION or not (is_cheap or is_large):
            return {value}
        sources = self._sources(node.inputs, depth)
        return sources if sum(map(_bytes, sources)) <= _bytes(value) * (1.25 if is_cheap else 0.5) else {value}

    def _share(self, place: Place, value: Value) -> set[Value]:
        """Stands for one trip's share of a kept array. A sweep leaves what the next starts with, so both are one."""
        if self._lasting.is_result(place) or place.array in self._stacks:
            return set()
        return {self._shares.setdefault(self._lasting.first_state(place.array), Value(value.type))}

    def _sources(self, values: Sequence[Value], depth: int) -> set[Value]:
        return {source for v in set(values) if not self._is_free(v) for source in self._to_store(v, depth + 1)}

    def _is_free(self, value: Value) -> bool:
        block = self.home[value]
        known = value in self._stacks or self._recomputed.get(value) or value in block.args[:1]
        return bool(known) or value.constant is not None or block not in self.owner

    def _insert_after(self, value: Value, build: Callable[[], Staged]) -> Value:
        block = self.home[value]
        return self._insert(block, block.nodes.index(value.producer) + 1 if value.producer else 0, build)

    def _insert(self, block: Block, at: int, build: Callable[[], Staged]) -> Value:
        staging = Staging()
        staging.checked = False
        with staging.active():
            result = build().value
        block.nodes[at:at] = staging.block.nodes
        self.home.update(dict.fromkeys(staging.block.own_values(), block))
        return result

    def _thread(
        self, block: Block, type: Descriptor, start: Callable[[], Staged], advance: Callable[[Symbolic], Value]
    ) -> Threaded:
        """Carry a new value from the top level down into `block`, through `advance`, and back up."""
        chain = [block]
        while (parent := self.owner[chain[0]][1]) in self.owner:
            chain.insert(0, parent)
        entering = [self._insert(parent, parent.nodes.index(self.owner[chain[0]][0]), start)]
        for inner in chain:
            node, current = self.owner[inner][0], entering[-1]
            if node.op is WHILE:
                node.inputs.append(current)
                current = inner.add_arg(type)
                self.home[current] = inner
            entering.append(current)
        leaving = [advance(Symbolic(entering[-1]))]
        for inner, before in zip(reversed(chain), reversed(entering[:-1]), strict=True):
            node, parent = self.owner[inner]
            for each in node.blocks:
                each.yields.append(leaving[-1] if each is inner else before)
            leaving.append(node.add_output(type))
            self.home[leaving[-1]] = parent
        return Threaded(entering[-2], entering[-1], leaving[1], leaving[-1])


def _bytes(value: Value) -> int:
    return value.type.dtype.itemsize * math.prod(map(_likely_size, value.type.shape))


def _likely_size(dim: Dim) -> int:
    """A slice of unknown length may be any part of its array, so the whole must never seem as cheap to keep."""
    if isinstance(dim, int):
        return dim
    return _TYPICAL_SLICE if any(atom.name == "slice" for atoms, _ in dim.terms for atom in atoms) else _TYPICAL_SIZE


def _stand_in(value: Value) -> Any:
    """An array of the same shape, which needs none of its data."""
    return broadcast(False, *Symbolic(value).shape)


@dataclass(frozen=True)
class _Frame:
    """A forward block that is being reversed."""

    block: Block
    depth: int  # of its backward block among the open ones
    position: Value
    index: Value | None  # a loop's own index


class Backward(Staging):
    """A builder whose ops may take any forward value as an operand."""

    def __init__(self, forward: Forward, open_blocks: Sequence[Block]) -> None:
        super().__init__()
        self.open, self.forward = list(open_blocks), forward
        self.checked, self.reassoc, self.finite = False, True, True
        self._frames: list[_Frame] = []
        self._fetched: dict[Value, tuple[Value, Block]] = {}
        self._stand_ins: dict[Value, tuple[Value, Block]] = {}

    @contextlib.contextmanager
    def reversing(self, block: Block, position: Value, index: Value | None = None) -> Iterator[None]:
        """The innermost open block undoes the run of `block` that had `position` runs before it."""
        self._frames.append(_Frame(block, len(self.open) - 1, position, index))
        try:
            yield
        finally:
            self._frames.pop()

    def stage(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Value]:
        if op in (size, list_sizes) and (value := super().lift(operands[0])) in self.forward.home:
            if op is list_sizes:
                return [self.lift(self.forward.measure(op, value, attrs))]
            return [self._size(*sized_like(value, attrs["axis"], self.forward.home, self.forward.owner))]
        return super().stage(op, operands, attrs)

    def _size(self, value: Value, axis: int) -> Value:
        node = value.producer
        if node is None or not self.forward.can_measure_backwards(value):
            return self.lift(self.forward.measure(size, value, {"axis": axis}))
        if value not in self._stand_ins or self._stand_ins[value][1] not in self.open:
            if node.op is index:
                stand_in = index(_stand_in(node.inputs[0]), *key_operands(node), key=node.attrs["key"])
            else:
                stand_in = functools.reduce(np.logical_or, [_stand_in(x) for x in node.inputs if x.type.shape])
            self._stand_ins[value] = stand_in.value, self.block
        return size(self._stand_ins[value][0], axis=axis).value  # type: ignore[no-any-return]

    def lift(self, operand: Any) -> Value:
        value = super().lift(operand)
        home = self.forward.home.get(value)
        if home is not None and value.constant is not None:
            return self.const(value.constant)
        level = next((k for k, frame in enumerate(self._frames) if frame.block is home), None)
        if level is None:
            return value
        if value not in self._fetched or self._fetched[value][1] not in self.open:
            # As deep as can be, so that a skipped region skips it too, but outside any loop that is nested deeper.
            deeper = self._frames[level + 1 :]
            with self.inside(self.open[deeper[0].depth - 1] if deeper else self.block) as target:
                self._fetched[value] = self._restore(value, self._frames[level]), target
        return self._fetched[value][0]

    def _restore(self, value: Value, frame: _Frame) -> Value:
        if frame.index is not None and value is frame.block.args[0]:
            return frame.index
        if measured := outer_size(value, self.forward.home, self.forward.owner):
            return self._size(*measured)
        if self.forward.is_recomputed(value) and (place := self.forward.place(value)):
            inputs = [*map(self.lift, [self.forward.array(place), *key_operands(place.access)])]
            return self.append(index, inputs, place.access.attrs).add_output(value.type, value.name)
        if value.producer and self.forward.is_recomputed(value):
            node = clone_node(value.producer, {v: self.lift(v) for v in value.producer.inputs})
            node.checked = False
            self.block.nodes.append(node)
            return node.output
        node = self.append(list_get, [self.forward.stack(value), frame.position], {})
        return node.add_output(value.type, value.name)  # it is the same value, so the same facts hold
