"""What residuals add to the forward program: stacks, counters and measured sizes.

A stack is carried through every region and call around its value, so it is flat at any depth. Its slot for one
execution of the value's block is the number of times that the block had begun before. Backward code only reads it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...analysis.nesting import Nesting
from ...ir import (
    CALL,
    CONST,
    IF,
    INT,
    TRY,
    WHILE,
    Block,
    Descriptor,
    If,
    Kind,
    Loop,
    LoopCarry,
    Node,
    Value,
    active,
    sizes,
    weak,
)
from ...ops.primitives.conversion import cast
from ...ops.primitives.lists import list_attrs, list_new, list_put, list_sizes
from ...ops.primitives.shapes import size
from ...ops.staging.symbolic import Staged, Staging, Symbolic

Advance = Callable[[Symbolic], Staged]
Put = Callable[[Staging, Symbolic, Symbolic, Symbolic], Staged]  # `list_put`, with a builder for branches


class AddedCarry(NamedTuple):
    """A value that is carried from the top level into a block and out again."""

    before: dict[Node, Value]  # each node on the way
    inside: Value  # at the start of the block
    after: dict[Node, Value]
    final: Value  # at the top level


class KeptResult(NamedTuple):
    stack: Value  # at the top level
    slot: Value


class ResidualStorage:
    """Makes each addition once, when it is first asked for."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting = nesting
        self.stacks: list[AddedCarry] = []
        self.counters: list[AddedCarry] = []  # of the slots in use
        self.tallies: list[AddedCarry] = []  # of the bytes in use
        self._lasting_counters: dict[Block, AddedCarry] = {}
        self._counters: dict[Block, AddedCarry] = {}
        self._stacks: dict[Value, Value] = {}
        self._sizes: dict[tuple[Value, int | None], Value] = {}
        self._private: dict[Value, Value] = {}
        self._local_carries: dict[tuple[Node, str], LoopCarry] = {}

    def counter(self, block: Block) -> AddedCarry:
        """How many times `block` has begun."""
        if block not in self._counters:
            self._counters[block] = self._add_count(block, 0, lambda count: count + 1)
            self.counters.append(self._counters[block])
        return self._counters[block]

    def slot_links(self, loop: Loop) -> LoopCarry:
        """For a reentrant loop, whose iterations have scattered slots: a carry of the previous iteration's slot."""
        return self._local_carry(loop, "slot", lambda: self.counter(loop.body).inside)

    def own_count(self, loop: Loop) -> Value:
        """For a reentrant loop: the iterations of this one execution."""
        return self._local_carry(
            loop, "count", lambda: self._insert(loop.body, 0, lambda: Symbolic(loop.index) + 1)
        ).result

    def _local_carry(self, loop: Loop, name: str, next: Callable[[], Value]) -> LoopCarry:
        if (loop.node, name) not in self._local_carries:
            outer = self.nesting.parent_block(loop.body)
            start = self._insert(outer, outer.nodes.index(loop.node), lambda: CONST(data=0))
            carry = self._local_carries[loop.node, name] = loop.set_carry(loop.add_carry(start, name=name), next=next())
            self.nesting.define(loop.body, carry.arg)
            self.nesting.define(outer, carry.result)
        return self._local_carries[loop.node, name]

    def slot(self, block: Block) -> Value:
        """Where the stacks keep this execution of a block.

        What follows an attempt nearly always runs, so it takes the slots of the block around it and needs no counter.
        """
        nesting = self.nesting
        while len(nesting.path(block)) > 1 and _follows_attempt(nesting.parent_op(block), block):
            block = nesting.parent_block(block)
        return self.counter(block).inside

    def is_counter(self, value: Value) -> bool:
        """Whether it is the count of the earlier executions of its own block."""
        counter = self._counters.get(self.nesting.block_of(value))
        return counter is not None and value is counter.inside

    def stack(self, value: Value) -> Value:
        """A top-level tensor array of what `value` was each time."""
        if value not in self._stacks:
            self.stacks.append(self._stack_at(value, self.slot(self.nesting.block_of(value))))
            self._stacks[value] = self.stacks[-1].final
        return self._stacks[value]

    def lasting(self, value: Value, put: Put | None = None) -> KeptResult:
        """A stack of `value` that checkpointing never drops, and its slot."""
        slot = self.lasting_count(self.nesting.block_of(value))
        return KeptResult(self._stack_at(value, slot, put).final, slot)

    def lasting_count(self, block: Block) -> Value:
        """How many times `block` has begun before. Checkpointing never sets it back."""
        if block not in self._lasting_counters:
            self._lasting_counters[block] = self._add_count(block, 0, lambda count: count + 1)
        return self._lasting_counters[block].inside

    def lasting_total(self, value: Value, measure: Callable[[], Any]) -> Value:
        """Likewise, the sum of a measure of `value` over those times."""
        return self._add_count(self.nesting.block_of(value), self._place_after(value), lambda n: n + measure()).inside

    def _stack_at(self, value: Value, slot: Value, put: Put | None = None) -> AddedCarry:
        def push(stack: Symbolic) -> Any:
            assert isinstance(builder := active.tracer, Staging)
            operands = stack, Symbolic(slot), Symbolic(value)
            return put(builder, *operands) if put else list_put(*operands)

        return self._add_stack(self.nesting.block_of(value), value.type, self._place_after(value), push)

    def _add_stack(self, block: Block, item: Descriptor, at: int, advance: Advance) -> AddedCarry:
        shape = tuple(dim if isinstance(dim, int) else sizes.RAGGED for dim in item.shape)
        type = item.but(kind=Kind.LIST, item_kind=item.kind, shape=shape)
        return self._add_carry(block, type, lambda: list_new(**list_attrs(item)), at, advance)

    def _add_count(self, block: Block, at: int, advance: Advance) -> AddedCarry:
        return self._add_carry(block, weak(INT), lambda: CONST(data=0), at, advance)

    def add_tallies(self, loops: Collection[Loop], bytes_of: Callable[[list[Value]], Any]) -> None:
        """Count the bytes that each block inside these loops has pushed."""
        bodies, stacked = {loop.body for loop in loops}, defaultdict[Block, list[Value]](list)
        for value in self._stacks:
            stacked[self.nesting.block_of(value)].append(value)
        for block, values in stacked.items():
            if not bodies.isdisjoint(self.nesting.path(block)):
                advance = functools.partial(lambda values, total: total + bytes_of(values), values)
                self.tallies.append(self._add_count(block, len(block.nodes), advance))

    # The next three add a carry that a loop hands on unchanged, until the caller gives it a `next`.

    def idle_stack(self, loop: Loop, item: Descriptor) -> AddedCarry:
        self.stacks.append(self._add_stack(loop.body, item, 0, lambda stack: stack))
        return self.stacks[-1]

    def idle_count(self, loop: Loop, among: list[AddedCarry]) -> AddedCarry:
        among.append(self._add_count(loop.body, 0, lambda count: count))
        return among[-1]

    def idle_local(self, loop: Loop, name: str) -> LoopCarry:
        """It starts at 0 in each execution."""
        return self._local_carry(loop, name, lambda: loop.args[-1])

    def results(self) -> list[Value]:
        """The top-level stacks and counts that backward code may read."""
        finals = [added.final for added in [*self.stacks, *self.counters]]
        return [*finals, *(x.result for x in self._local_carries.values() if not self.nesting.is_inner(x.result))]

    def insert_beside(self, loop: Loop, built: Block, *, after: bool) -> None:
        block = self.nesting.parent_block(loop.body)
        at = block.nodes.index(loop.node) + after
        block.nodes[at:at] = built.nodes
        self.nesting.define(block, *built.own_values())

    def at_top(self, block: Block, build: Callable[[], Staged]) -> Value:
        """A new top-level value, just before the region that has this block."""
        outermost = self.nesting.path(block)[-1]
        top = self.nesting.parent_block(outermost)
        return self._insert(top, top.nodes.index(self.nesting.parent_op(outermost)), build)

    def measured_size(self, value: Value, axis: int | None) -> Value:
        """A size of `value`, taken forwards so that its data need not be kept. With no axis, its `list_sizes`."""
        if (value, axis) not in self._sizes:
            self._sizes[value, axis] = self._insert_after(
                value, lambda: list_sizes(value) if axis is None else size(value, axis=axis)
            )
        return self._sizes[value, axis]

    def private(self, result: Value) -> Value:
        """The same result of a region, as a value that the user's code does not hold, so cannot write to or hook."""
        if result not in self._private:
            node, block = result.producer, self.nesting.block_of(result)
            assert node
            own = node.outputs[node.outputs.index(result)] = Value(result.type, node)
            attrs = {"dtype": own.type.dtype, "kind": Kind.ARRAY}
            result.producer = Node(cast, [own], attrs, [], node.source, checked=False, outputs=[result])
            block.nodes.insert(block.nodes.index(node) + 1, result.producer)
            self.nesting.define(block, own)
            self._private[result] = self._private[own] = own
        return self._private[result]

    def insert_before(self, value: Value, build: Callable[[], Staged]) -> Value:
        """A new value, just before the node that gives this one."""
        return self._insert(self.nesting.block_of(value), self._place_after(value) - 1, build)

    def _insert_after(self, value: Value, build: Callable[[], Staged]) -> Value:
        return self._insert(self.nesting.block_of(value), self._place_after(value), build)

    def _place_after(self, value: Value) -> int:
        return self.nesting.block_of(value).nodes.index(value.producer) + 1 if value.producer else 0

    def _insert(self, block: Block, at: int, build: Callable[[], Staged]) -> Value:
        staging = Staging()
        staging.checked = False
        with staging.active():
            result = build().value
        block.nodes[at:at] = staging.block.nodes
        self.nesting.define(block, *staging.block.own_values())
        return result

    def _add_carry(
        self,
        block: Block,
        type: Descriptor,
        start: Callable[[], Staged],
        at: int,
        advance: Advance,
    ) -> AddedCarry:
        """Carry a new value from the top level down into `block`, through `advance` at that place, and back up."""
        nesting = self.nesting
        outermost = nesting.path(block)[-1]
        top, region = nesting.parent_block(outermost), nesting.parent_op(outermost)
        first = self.at_top(block, start)
        threader = _Threader(nesting, type, block, at, lambda x: self._insert(block, at, lambda: advance(Symbolic(x))))
        final = threader.through_node(region, top, first)
        return AddedCarry(threader.before, threader.inside, threader.after, final)


def _follows_attempt(region: Node, block: Block) -> bool:
    test = If(region).condition.producer if region.op is IF and block is If(region).then else None
    return test is not None and test.op is TRY


class _Threader:
    """Threads one new value through every node that may run a block."""

    def __init__(
        self, nesting: Nesting, type: Descriptor, block: Block, at: int, advance: Callable[[Value], Value]
    ) -> None:
        self.nesting, self.type, self.block, self.at, self.advance = nesting, type, block, at, advance
        self.ways = nesting.ways_to(block)
        self.before: dict[Node, Value] = {}
        self.after: dict[Node, Value] = {}

    def through_block(self, block: Block, value: Value) -> Value:
        steps: dict[float, Node | None] = {block.nodes.index(node): node for node in self.ways.get(block, ())}
        if block is self.block:
            self.inside, steps[self.at - 0.5] = value, None
        for node in map(steps.get, sorted(steps)):
            value = self.through_node(node, block, value) if node else self.advance(value)
        return value

    def through_node(self, node: Node, block: Block, value: Value) -> Value:
        self.before[node] = value
        if node.op is WHILE:
            carry = Loop(node).add_carry(value, self.type)
            result = Loop(node).set_carry(carry, next=self._through_body(Loop(node).body, carry.arg)).result
        elif node.op is CALL:
            for function in self.nesting.functions_entered(node):
                function.add_result(self._through_body(function.body, function.add_parameter(self.type)), self.type)
            node.inputs.append(value)
            result = node.add_output(self.type)
        else:
            assert node.op is IF, f"no residual can be carried through `{node}`"
            result = If(node).add_result([self.through_block(arm, value) for arm in node.blocks], self.type)
        self.nesting.define(block, result)
        self.after[node] = result
        return result

    def _through_body(self, body: Block, arg: Value) -> Value:
        self.nesting.define(body, arg)
        return self.through_block(body, arg)
