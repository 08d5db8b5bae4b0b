"""What residuals add to the forward program: stacks, counters and measured sizes. Nothing else here edits it.

A stack is carried through every region around its value, so it is flat at any depth. Its slot for one execution of the
value's block is the number of times that the block had run before. Backward code only reads it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...analysis.nesting import Nesting
from ...ir import CONST, IF, INT, Block, Descriptor, If, Kind, LoopCarry, Node, Value, sizes, weak
from ...ops.primitives.conversion import cast
from ...ops.primitives.lists import list_attrs, list_new, list_put, list_sizes
from ...ops.primitives.shapes import size
from ...ops.staging.symbolic import Staged, Staging, Symbolic


class AddedCarry(NamedTuple):
    """A value that is carried from the top level into a block and out again."""

    before: Value  # the block's parent op
    inside: Value  # at the start of the block
    after: Value  # the parent op
    final: Value  # at the top level


class ResidualStorage:
    """Makes each addition once, when it is first asked for."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting = nesting
        self._counters: dict[Block, AddedCarry] = {}
        self._stacks: dict[Value, Value] = {}
        self._sizes: dict[tuple[Value, int | None], Value] = {}
        self._private: dict[Value, Value] = {}

    def counter(self, block: Block) -> AddedCarry:
        """How many times `block` has run."""
        if block not in self._counters:
            self._counters[block] = self._add_carry(
                block, weak(INT), lambda: CONST(data=0), lambda count: self._insert(block, 0, lambda: count + 1)
            )
        return self._counters[block]

    def is_counter(self, value: Value) -> bool:
        """Whether it is the count of the earlier executions of its own block."""
        counter = self._counters.get(self.nesting.block_of(value))
        return counter is not None and value is counter.inside

    def stack(self, value: Value) -> Value:
        """A top-level tensor array of what `value` was each time."""
        if value not in self._stacks:
            block, item = self.nesting.block_of(value), value.type
            slot = self.counter(block).inside
            shape = tuple(dim if isinstance(dim, int) else sizes.RAGGED for dim in item.shape)
            self._stacks[value] = self._add_carry(
                block,
                item.but(kind=Kind.LIST, item_kind=item.kind, shape=shape),
                lambda: list_new(**list_attrs(item)),
                lambda stack: self._insert_after(value, lambda: list_put(stack, slot, value)),
            ).final
        return self._stacks[value]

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

    def _insert_after(self, value: Value, build: Callable[[], Staged]) -> Value:
        block = self.nesting.block_of(value)
        return self._insert(block, block.nodes.index(value.producer) + 1 if value.producer else 0, build)

    def _insert(self, block: Block, at: int, build: Callable[[], Staged]) -> Value:
        staging = Staging()
        staging.checked = False
        with staging.active():
            result = build().value
        block.nodes[at:at] = staging.block.nodes
        self.nesting.define(block, *staging.block.own_values())
        return result

    def _add_carry(
        self, block: Block, type: Descriptor, start: Callable[[], Staged], advance: Callable[[Symbolic], Value]
    ) -> AddedCarry:
        """Carry a new value from the top level down into `block`, through `advance`, and back up."""
        nesting, path = self.nesting, self.nesting.path(block)
        top = nesting.parent_block(path[-1])
        value = self._insert(top, top.nodes.index(nesting.parent_op(path[-1])), start)
        entering: dict[Block, Value] = {}
        carries: dict[Block, LoopCarry] = {}
        for inner in reversed(path):
            entering[inner] = value
            if loop := nesting.loop_of(inner):
                carries[inner] = loop.add_carry(value, type)
                nesting.define(inner, value := carries[inner].arg)
        leaving = [advance(Symbolic(value))]
        for inner in path:
            if loop := nesting.loop_of(inner):
                leaving.append(loop.set_carry(carries[inner], next=leaving[-1]).result)
            else:
                branch = nesting.parent_op(inner)
                assert branch.op is IF, f"no residual can be carried through `{branch}`"
                choices = [leaving[-1] if arm is inner else entering[inner] for arm in branch.blocks]
                leaving.append(If(branch).add_result(choices, type))
            nesting.define(nesting.parent_block(inner), leaving[-1])
        return AddedCarry(entering[block], value, leaving[1], leaving[-1])
