"""Guesses at what batching costs. They decide only speed and memory."""

from __future__ import annotations

from collections.abc import Sequence

from ...analysis.cost import likely_elements
from ...ir import BOOL, Block, Cost, If, Kind, Loop, Node, Value, weak

WASTE_PER_ROUND = 4  # the iterations that it takes about as long to compact a batch
_FEW = 16  # rows or iterations, of which little can be wasted
_FREE_COPIES = 4
_LIGHT_WORK = 64


def elements(value: Value) -> int:
    return 1 if value.type.kind in (Kind.LIST, Kind.OBJECT) else likely_elements(value.type.shape)


def _work(node: Node) -> int:
    """The elements that it touches."""
    if node.blocks or not node.op.reads_elements:
        return 0
    if node.op.updates:
        return max(map(elements, node.inputs[1:]))
    is_part = node.op.linear and node.op.combiner is None  # as a subscript is, which reads only what it gives
    return max(map(elements, [*node.outputs, *([] if is_part else node.inputs)]), default=0)


def is_worth_copying(copied: int, body: Block) -> bool:
    """Whether a loop's body does enough to pay for this many copies. One that writes a few elements does not."""
    return copied <= _FREE_COPIES + sum(map(_work, body.walk()))


def is_worth_compacting(loop: Loop, count: Value, read: Sequence[Value]) -> bool:
    """For `count` rows, in a divergent loop that reads these batched values."""
    are_few = (isinstance(n := value.type.known, int) and n <= _FEW for value in (count, loop.limit))
    return not any(are_few) and all(value.type.kind is not Kind.LIST for value in read)


def is_light(arm: Block) -> bool:
    """Whether an arm may as well run when no row takes it. An unchecked node is safe only where it stands."""
    return not any(
        node.blocks or node.op.raises(node) or (node.op.cost is Cost.HEAVY and _work(node) > _LIGHT_WORK)
        for node in arm.nodes
    )


def is_connective(branch: If) -> bool:
    """Whether it is a light `and` or `or`, which as a branch would only keep the kernels round it from fusing."""
    return [value.type for value in branch.results] == [weak(BOOL)] and all(map(is_light, branch.node.blocks))
