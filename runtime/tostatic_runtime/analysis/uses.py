"""Def-use information: who uses each value, what each block reads from outside, and where a value dies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ..ir import Block, Node, Value


class UseIndex:
    """The uses in a block and in the blocks inside it, found in one walk. An edit of the block outdates it.

    The operands of a node that it `ignores` are not uses. A back end that knows every shape ignores `size`, so that
    asking for a size does not keep an array alive.
    """

    def __init__(self, body: Block, ignores: Callable[[Node], bool] = lambda node: False) -> None:
        self._ignores = ignores
        self._users: dict[Value, list[Node]] = defaultdict(list)
        self._yielded: Counter[Value] = Counter()
        self._free: dict[Block, list[Value]] = {}
        self._visit(body)

    def users(self, value: Value) -> Sequence[Node]:
        """The nodes that take it as an operand, at any depth and in program order, once for each such operand."""
        return self._users.get(value, ())

    def count(self, value: Value) -> int:
        """How many operands and yields name it."""
        return len(self.users(value)) + self._yielded[value]

    def free_values(self, block: Block) -> list[Value]:
        """The values of enclosing blocks that it reads, in order of first use."""
        return self._free[block]

    def reads(self, node: Node) -> list[Value]:
        """Its operands, and the free values of its blocks."""
        return [*self._operands(node), *(value for block in node.blocks for value in self._free[block])]

    def last_readers(self, block: Block) -> dict[Value, Node | None]:
        """Liveness: for each value that the block reads, the last of its nodes to do so; None if it is yielded."""
        return {value: node for node in block.nodes for value in self.reads(node)} | dict.fromkeys(block.yields)

    def _operands(self, node: Node) -> Sequence[Value]:
        return () if self._ignores(node) else node.inputs

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            for value in self._operands(node):
                self._users[value].append(node)
            for inner in node.blocks:
                self._visit(inner)
        self._yielded.update(block.yields)
        own = set(block.own_values())
        self._free[block] = [value for value in self.last_readers(block) if value not in own]
