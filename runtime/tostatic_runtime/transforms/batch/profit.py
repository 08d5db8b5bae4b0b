"""Guesses at what batching costs. They decide only speed and memory."""

from __future__ import annotations

from ...analysis.cost import likely_elements
from ...ir import Block, Cost, Kind, Node, Value

_COPIES_PER_WORK = 4  # about what vector lanes gain
_FREE_COPIES = 32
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
    return copied <= _FREE_COPIES + _COPIES_PER_WORK * sum(map(_work, body.walk()))


def is_light(arm: Block) -> bool:
    """Whether an arm may as well run when no row takes it. An unchecked node is safe only where it stands."""
    return not any(
        node.blocks or node.op.raises(node) or (node.op.cost is Cost.HEAVY and _work(node) > _LIGHT_WORK)
        for node in arm.nodes
    )
