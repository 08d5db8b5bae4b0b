"""Def-use information: who uses each value. `liveness.py` tells where one dies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..ir import CALLER, ON_ERROR, Block, LandingPad, Node, Value


class UseIndex:
    """The uses in a block and in the blocks inside it, found in one walk. An edit of the block outdates it.

    The operands of a node that it `ignores` are not uses. A back end that knows every shape ignores `size`, so that
    asking for a size does not keep an array alive.
    """

    def __init__(self, body: Block, ignores: Callable[[Node], bool] = lambda node: False) -> None:
        self._ignores = ignores
        self._users: dict[Value, list[Node]] = defaultdict(list)
        self._yielded: Counter[Value] = Counter()
        self._visit(body)

    def users(self, value: Value) -> Sequence[Node]:
        """The nodes that take it as an operand, at any depth and in program order, once for each such operand."""
        return self._users.get(value, ())

    def count(self, value: Value) -> int:
        """How many operands and yields name it."""
        return len(self.users(value)) + self._yielded[value]

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            for value in () if self._ignores(node) else node.inputs:
                self._users[value].append(node)
            for inner in node.blocks:
                self._visit(inner)
        self._yielded.update(block.yields)


def is_aside(node: Node) -> bool:
    """Whether no value can depend on it: it has no results, and no pad in it leads to a handler."""
    return not node.outputs and all(LandingPad(each).label == CALLER for each in node.walk() if each.op is ON_ERROR)


def reads_for_results(node: Node) -> list[Value]:
    """`Node.reads`, without what only the nodes that are aside read, such as the pads that lead to the caller."""
    if is_aside(node):
        return []
    return [*node.inputs, *(value for block in node.blocks for value in block.free_values(reads_for_results))]


def single_use_runs(
    nodes: Iterable[Node], uses: UseIndex, continues: Callable[[list[Node], Node], bool] = lambda run, node: True
) -> list[list[Node]]:
    """Groups nodes into runs, in which each one's first operand is the result of the one before, and has no other use.

    A node starts a new run unless it `continues` the run so far. The runs are in the order of their last nodes.
    """
    runs: dict[Value, list[Node]] = {}  # by their results
    for node in nodes:
        base = node.inputs[0]
        joins = base in runs and uses.count(base) == 1 and continues(runs[base], node)
        runs[node.output] = [*(runs.pop(base) if joins else []), node]
    return list(runs.values())
