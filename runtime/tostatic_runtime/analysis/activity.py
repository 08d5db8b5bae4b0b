"""Activity analysis: which values depend, differentiably, on those that a derivative is taken against."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..ir import Flow, Node, Value, flows
from ..ops.primitives.conversion import detach


def active_values(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    active = set(sources)
    _spread(nodes, active)
    return active


def _spread(nodes: Sequence[Node], active: set[Value]) -> None:
    for node in nodes:
        if node.blocks:
            _spread_through(node, active)
        elif node.op is not detach and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.type.dtype.kind in "fc")


def _spread_through(region: Node, active: set[Value]) -> None:
    """Visits the blocks until no more of their arguments become active."""
    edges = flows(region)
    _follow(edges, active)
    while True:
        for block in region.blocks:
            _spread(block.nodes, active)
        if _follow(edges, active).issubset(region.outputs):
            return


def _follow(edges: Sequence[Flow], active: set[Value]) -> set[Value]:
    """Gives the targets that it has made active."""
    added: set[Value] = set()
    while reached := {target for source, target in edges if source in active and target not in active}:
        active |= reached
        added |= reached
    return added
