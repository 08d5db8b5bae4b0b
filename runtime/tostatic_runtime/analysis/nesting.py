"""The nesting of blocks: the defining block of each value, and the parent op of each block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..ir import CALL, WHILE, Block, Function, Kind, Loop, Node, Value
from ..ops.primitives.shapes import size
from .recursions import RecursiveGroup

Axis = tuple[Value, int]  # an array, and the number of one of its axes


class Nesting:
    """Looks upwards from the inner blocks of some top-level ones. Whoever adds a value to a block must `define` it.

    The functions of each of the `recursions` count as inner blocks, with its entry for their parent op.
    """

    def __init__(self, top: Iterable[Block], recursions: Iterable[RecursiveGroup] = ()) -> None:
        self._entered = {recursion.entry: recursion for recursion in recursions}
        self._invariant = {x: outer for each in self._entered.values() for x, outer in each.invariant.items()}
        self._call_blocks: dict[Node, Block] = {}
        self._blocks: dict[Value, Block] = {}
        self._parents: dict[Block, tuple[Node, Block]] = {}
        for block in top:
            self._visit(block)

    def _visit(self, block: Block) -> None:
        self.define(block, *block.own_values())
        for node in block.nodes:
            if node.op is CALL:
                self._call_blocks[node] = block
            for inner in [*node.blocks, *(function.body for function in self.functions_entered(node))]:
                self._parents[inner] = node, block
                self._visit(inner)

    def functions_entered(self, node: Node) -> Sequence[Function]:
        """The functions of the recursion whose entry this is, if it is one."""
        return self._entered[node].functions if node in self._entered else ()

    def define(self, block: Block, *values: Value) -> None:
        self._blocks.update(dict.fromkeys(values, block))

    def __contains__(self, value: Value) -> bool:
        return value in self._blocks

    def block_of(self, value: Value) -> Block:
        return self._blocks[value]

    def is_inner(self, value: Value) -> bool:
        """Whether it is defined in the block of a region op, and so may take many values in one run, or none."""
        return self._blocks.get(value) in self._parents

    def parent_op(self, block: Block) -> Node:
        return self._parents[block][0]

    def parent_block(self, block: Block) -> Block:
        return self._parents[block][1]

    def loop_of(self, block: Block) -> Loop | None:
        """The loop whose body it is, if it is one."""
        return Loop(self.parent_op(block)) if block in self._parents and self.parent_op(block).op is WHILE else None

    def path(self, block: Block) -> list[Block]:
        """The block and those around it, from the innermost outwards, without the top-level one."""
        blocks = []
        while block in self._parents:
            blocks.append(block)
            block = self.parent_block(block)
        return blocks

    def recursion_of(self, block: Block) -> RecursiveGroup | None:
        """The innermost recursion that has this block in one of its functions."""
        return next(filter(None, (self._entered.get(self.parent_op(each)) for each in self.path(block))), None)

    def is_reentrant(self, loop: Loop) -> bool:
        """Whether it may start again before it has ended, from a call in its own body."""
        recursion = self.recursion_of(loop.body)
        return recursion is not None and any(loop.body in self.path(self._call_blocks[c]) for c in recursion.calls)

    def ways_to(self, block: Block) -> dict[Block, set[Node]]:
        """For each block, those of its nodes that may run `block`: the regions around it, and the calls on the way."""
        ways: dict[Block, set[Node]] = defaultdict(set)
        for inner in self.path(block):
            ways[self.parent_block(inner)].add(parent := self.parent_op(inner))
            for call in self._entered[parent].calls if parent in self._entered else ():
                ways[self._call_blocks[call]].add(call)
                for around in self.path(self._call_blocks[call]):
                    ways[self.parent_block(around)].add(self.parent_op(around))
        return ways

    def outside(self, value: Value) -> Value:
        """The value itself, or for an invariant parameter the one from outside its recursion that it always is."""
        while value in self._invariant:
            value = self._invariant[value]
        return value

    def size_origin(self, array: Value, axis: int) -> Axis:
        """The earliest axis that is proved to have the same size as this one."""
        while True:
            array = self.outside(array)
            dim = array.type.shape[axis]
            node = array.producer or (self.parent_op(self.block_of(array)) if self.is_inner(array) else None)
            if array.producer is None and node in self._entered:  # a parameter's sizes belong to one call
                return array, axis
            alike = [x for x in (node.inputs if node else ()) if x.type.kind is Kind.ARRAY and dim in x.type.shape]
            if not alike:
                return array, axis
            array, axis = alike[0], alike[0].type.shape.index(dim)

    def is_invariant_size(self, value: Value) -> bool:
        """Whether it is a `size` that some top-level array has too."""
        node = value.producer
        if node is None or node.op is not size:
            return False
        return not self.is_inner(self.size_origin(node.inputs[0], node.attrs["axis"])[0])
