"""Recomputes, in backward code, the values of top-level blocks that `ts.checkpoint` has marked.

Those of inner blocks are the residual planner's.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...analysis.reachability import reachable
from ...ir import Block, Node, Value, clone_node, rename, rename_in
from ...ops.primitives.effects import HookView, hook
from ..residuals.planning import is_marked_for_recomputing


def recompute_marked(backward: Block, top: Sequence[Block], sources: Collection[Value]) -> list[Value]:
    """Put a copy of each marked node before the first backward node that needs it. Gives their results.

    A second derivative goes round a value that is copied, so none is whose own gradient may be looked at.
    """
    hooked = (HookView(node).operand for block in top for node in block.nodes if node.op is hook)
    seen = {*sources, *hooked, *(value for block in top for value in block.yields)}
    marked = (node for block in top for node in block.nodes if is_marked_for_recomputing(node))
    order = {node.output: k for k, node in enumerate(marked) if node.output.type.shape and node.output not in seen}
    copies: dict[Value, Value] = {}

    def missing(values: Sequence[Value]) -> list[Value]:
        return [value for value in values if value in order and value not in copies]

    nodes: list[Node] = []
    for node in backward.nodes if order else ():
        needed = reachable(
            missing(node.reads()), lambda value: missing(value.producer.inputs if value.producer else ())
        )
        for value in sorted(needed, key=order.__getitem__):
            assert value.producer
            nodes.append(clone_node(value.producer, copies))
            nodes[-1].checked = False
        node.inputs = rename(node.inputs, copies)
        for block in node.blocks:
            rename_in(block, copies)
        nodes.append(node)
    backward.nodes = nodes or backward.nodes
    return list(copies)
