"""The nesting of blocks: the defining block of each value, and the parent op of each block."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import WHILE, Block, Kind, Loop, Node, Value
from ..ops.primitives.shapes import size

Axis = tuple[Value, int]  # an array, and the number of one of its axes


class Nesting:
    """Looks upwards from the inner blocks of some top-level ones. Whoever adds a value to a block must `define` it."""

    def __init__(self, top: Iterable[Block]) -> None:
        self._blocks: dict[Value, Block] = {}
        self._parents: dict[Block, tuple[Node, Block]] = {}
        for block in top:
            self._visit(block)

    def _visit(self, block: Block) -> None:
        self.define(block, *block.own_values())
        for node in block.nodes:
            for inner in node.blocks:
                self._parents[inner] = node, block
                self._visit(inner)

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

    def size_origin(self, array: Value, axis: int) -> Axis:
        """The earliest axis that is proved to have the same size as this one."""
        dim = array.type.shape[axis]
        while True:
            node = array.producer or (self.parent_op(self.block_of(array)) if self.is_inner(array) else None)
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
