"""Materialization: replaces each abstract residual by the nodes that its plan calls for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...ir import Block, Forwarded, Loop, Node, Replacement, Rewriter, Value, callee_of, clone_node
from ...ir.lifting import lift_free_values
from ...ops.primitives.indexing import index, key_operands
from ...ops.primitives.lists import list_get
from ...ops.primitives.shapes import broadcast, size
from ...ops.staging.symbolic import Staging, Symbolic
from ..residual_nodes import REQUESTS, call_number, iteration_count, mark, residual_size, reversal_of
from .planning import ResidualPlan
from .storage import ResidualStorage


class BackwardLoop(NamedTuple):
    """A backward loop, with what checkpointing needs to know of it. The values are those of backward code."""

    node: Node
    parent: Block
    forward: Loop
    iteration: Value | None  # the forward index, if its body reads that
    slot: Value | None  # likewise
    first_slot: Value  # of this execution
    first_snapshot: Value


def materialize(
    backward: Block, plan: ResidualPlan, storage: ResidualStorage, checkpointed: Collection[Loop]
) -> list[BackwardLoop]:
    """Gives the backward loops of those that are `checkpointed`, each after those inside it."""
    materializer = _Materializer(plan, storage, {loop.node for loop in checkpointed})
    with materializer.builder.active():
        materializer.block(backward)
    return materializer.loops


class _Reversing(NamedTuple):
    """An open backward block that reverses a forward one."""

    forward: Block
    backward: Block
    parent: Node  # of the backward block
    depth: int  # of the backward block among the open ones


class _Materializer(Rewriter):
    def __init__(self, plan: ResidualPlan, storage: ResidualStorage, checkpointed: Collection[Node]) -> None:
        super().__init__()
        self.checkpointed, self.loops = checkpointed, list[BackwardLoop]()
        self.plan, self.storage, self.nesting, self.builder = plan, storage, storage.nesting, Staging()
        self._reversing: list[_Reversing] = []
        # For forward values: a backward value, and the block that defines it.
        self._restored: dict[Value, tuple[Value, Block]] = {}
        self._stand_ins: dict[Value, tuple[Value, Block]] = {}

    def block(self, block: Block) -> None:
        with self.builder.inside(block):
            super().block(block)

    def rewrite(self, node: Node) -> Replacement | None:
        if node.op in REQUESTS:
            self.builder.imitate(node)
            return Forwarded([self._answer(node)])
        if (reversal := reversal_of(node)) is None:
            return super().rewrite(node)
        mark(node, None)
        bodies = [(forward.body, backward.body) for forward, backward in reversal.functions.items()]
        for forward, backward in [*zip(reversal.forward.blocks, node.blocks, strict=True), *bodies]:
            self._reversing.append(_Reversing(forward, backward, node, len(self.builder.open)))
            self.block(backward)
            self._reversing.pop()
        if bodies:  # which read the stacks, and the invariant operands
            lift_free_values(node)
        if reversal.forward in self.checkpointed:
            self.builder.imitate(node)
            self.loops.append(self._described(node, Loop(reversal.forward)))
        return None

    def _described(self, backward: Node, loop: Loop) -> BackwardLoop:
        counter = self.storage.counter(loop.body)
        index, slot = (self._restored.get(value, [None])[0] for value in (loop.index, counter.inside))
        first_slot = self._restore(counter.before[loop.node]) if slot else self.builder.const(0)
        first_snapshot = self._restore(self.storage.idle_local(loop, "first").result)
        return BackwardLoop(backward, self.builder.block, loop, index, slot, first_slot, first_snapshot)

    def _answer(self, request: Node) -> Value:
        if request.op is iteration_count:
            return self._iteration_count(Loop(request.attrs["of"]))
        if request.op is call_number:
            return self._restore(self.storage.counter(callee_of(request.attrs["of"]).body).before[request.attrs["of"]])
        if request.op is residual_size:
            return self._size(request.attrs["of"], request.attrs["axis"])
        return self._restore(request.attrs["of"])

    def _iteration_count(self, loop: Loop) -> Value:
        if self.nesting.is_reentrant(loop):
            return self._restore(self.storage.own_count(loop))
        counter = self.storage.counter(loop.body)
        after, before = (Symbolic(self._restore(counts[loop.node])) for counts in (counter.after, counter.before))
        return self.builder.lift(after - before)

    def _restore(self, value: Value) -> Value:
        """A backward value that equals a forward one, as it was in the execution that is being reversed."""
        value = self.nesting.outside(value)
        if value.constant is not None:
            return self.builder.const(value.constant)
        if not self.nesting.is_inner(value):
            return value
        if value not in self._restored or self._restored[value][1] not in self.builder.open:
            loop = self.nesting.loop_of(block := self.nesting.block_of(value))
            is_position = (loop is not None and value is loop.index) or self.storage.is_counter(value)
            with self._at_level_of(block, outermost=is_position):
                restored = self._position(value, loop) if is_position else self._as_planned(value)
                self._restored[value] = restored, self.builder.block
        return self._restored[value][0]

    @contextlib.contextmanager
    def _at_level_of(self, forward: Block, *, outermost: bool) -> Iterator[None]:
        """Build in the backward code of this block, outside that of any block inside it.

        Unless `outermost`, that is as deep as can be, so that a live bit which skips the use skips the restoring too.
        """
        blocks, reversing = self.builder.open, self._reversing
        level = [each.forward for each in reversing].index(forward)
        deepest = reversing[level + 1].depth if level + 1 < len(reversing) else len(blocks)
        self.builder.open = blocks[: reversing[level].depth + 1 if outermost else deepest]
        self._reversing = reversing[: level + 1]
        yield
        self.builder.open, self._reversing = blocks, reversing

    def _position(self, value: Value, loop: Loop | None) -> Value:
        """A function's counter is passed in. A loop's index and counter follow from the backward loop's index."""
        if loop is None:
            return self._reversing[-1].backward.args[0]
        if value is not loop.index and self.nesting.is_reentrant(loop):
            return self._linked_slot(loop)
        if value is not loop.index:
            earlier = self._restore(self.storage.counter(loop.body).before[loop.node])
            return self.builder.lift(Symbolic(self._restore(loop.index)) + Symbolic(earlier))
        backward = Loop(self._reversing[-1].parent)
        found = self.builder.lift(Symbolic(backward.limit) - 1 - Symbolic(backward.index))
        found.type = found.type.but(known=value.type.known)  # so that sizes are as they were forwards
        return found

    def _linked_slot(self, loop: Loop) -> Value:
        """The backward loop starts at the last slot, and finds in each the one before."""
        links, backward = self.storage.slot_links(loop), Loop(self._reversing[-1].parent)
        slot = backward.add_carry(self._restore(links.result))
        earlier = self.builder.emit(list_get, [self.storage.stack(links.arg), slot.arg], {})[0]
        return backward.set_carry(slot, next=earlier).arg

    def _as_planned(self, value: Value) -> Value:
        """The plan does not know the counters and sizes that storage adds. Those are stored."""
        if found := self.plan.read_back.get(value):
            array = self.storage.private(found.array) if found.is_final else found.array
            inputs = [*map(self._restore, [array, *key_operands(found.access)])]
            return self.builder.append(index, inputs, found.access.attrs).add_output(value.type, value.name)
        if (node := value.producer) and value in self.plan.recomputed:
            if node.op is size:
                return self._size(node.inputs[0], node.attrs["axis"])
            copy = clone_node(node, dict(zip(node.inputs, map(self._restore, node.inputs), strict=True)))
            copy.checked = False
            self.builder.block.nodes.append(copy)
            return copy.output
        slot = self._restore(self.storage.slot(self.nesting.block_of(value)))
        return self.builder.append(list_get, [self.storage.stack(value), slot], {}).add_output(value.type, value.name)

    def _size(self, array: Value, axis: int | None) -> Value:
        if axis is not None:
            array, axis = self.nesting.size_origin(array, axis)
        if array not in self.plan.derived_sizes:
            return self._restore(self.storage.measured_size(array, axis))
        if array not in self._stand_ins or self._stand_ins[array][1] not in self.builder.open:
            assert array.producer
            self._stand_ins[array] = self._stand_in(array.producer), self.builder.block
        return self.builder.lift(size(self._stand_ins[array][0], axis=axis))

    def _stand_in(self, node: Node) -> Value:
        """An array with the shape of the result of an `index` or an elementwise op, and none of its data."""

        def like(array: Value) -> Any:
            dims = enumerate(array.type.shape)
            return broadcast(False, *(dim if isinstance(dim, int) else self._size(array, k) for k, dim in dims))

        if node.op is index:
            whole = like(node.inputs[0])
            return self.builder.lift(index(whole, *map(self._restore, key_operands(node)), key=node.attrs["key"]))
        return self.builder.lift(functools.reduce(np.logical_or, [like(x) for x in node.inputs if x.type.shape]))
