"""Liveness, in which a node that may fail also reads what its landing pad does."""

from __future__ import annotations

from collections.abc import Callable

from ..ir import ON_ERROR, Block, LandingPad, Node, Value
from ..ir.exits import each_with_cover
from ..ir.functions import may_reach_pad


class Liveness:
    """What each node and block reads, and where each value dies. An edit of the block outdates it.

    A pad reads nothing where it stands. Its free values count as read by the last node that it covers in each block,
    unless `follows_errors` is off. The operands of a node that it `ignores` are not read.
    """

    def __init__(
        self, body: Block, ignores: Callable[[Node], bool] = lambda node: False, *, follows_errors: bool = True
    ) -> None:
        self._ignores = ignores
        self._covers = dict(each_with_cover(body)) if follows_errors else {}
        self.pads: dict[Node, LandingPad] = {}  # for each covered node that may fail
        self._reads: dict[Node, list[Value]] = {}
        self._free: dict[Block, list[Value]] = {}
        self._visit(body)

    def reads(self, node: Node) -> list[Value]:
        return self._reads[node]

    def free_values(self, block: Block) -> list[Value]:
        return self._free[block]

    def last_readers(self, block: Block) -> dict[Value, Node | None]:
        """For each value that the block reads, the last of its nodes to do so; None if it is yielded."""
        return {value: node for node in block.nodes for value in self._reads[node]} | dict.fromkeys(block.yields)

    def _visit(self, block: Block) -> None:
        last_covered: dict[Node, Node] = {}
        for node in block.nodes:
            for inner in node.blocks:
                self._visit(inner)
            if node.op is ON_ERROR:
                self._reads[node] = []
                continue
            operands = () if self._ignores(node) else node.inputs
            self._reads[node] = [*operands, *(value for inner in node.blocks for value in self._free[inner])]
            if (cover := self._covers.get(node)) and may_reach_pad(node):
                self.pads[node], last_covered[cover] = LandingPad(cover), node
        for pad, node in last_covered.items():
            self._reads[node] += self._free[LandingPad(pad).body]
        self._free[block] = block.free_values(self.reads)
