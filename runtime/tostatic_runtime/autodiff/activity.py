"""Which values depend, differentiably, on the ones that a gradient is taken against."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..ir import IF, WHILE, Node, Value
from ..ops.primitives.conversion import detach


def active_values(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    active = set(sources)
    _spread(nodes, active)
    return active


def _spread(nodes: Sequence[Node], active: set[Value]) -> None:
    def flow(origins: Sequence[Value], targets: Sequence[Value]) -> None:
        active.update(target for origin, target in zip(origins, targets, strict=True) if origin in active)

    for node in nodes:
        if node.op is IF:
            for block in node.blocks:
                _spread(block.nodes, active)
                flow(block.yields, node.outputs)
        elif node.op is WHILE:
            (body,), count = node.blocks, -1
            flow(node.inputs[2:], body.args[1:])
            while count != (count := len(active.intersection(body.args))):
                _spread(body.nodes, active)
                flow(body.yields[1:], body.args[1:])
            flow(body.args[1:], node.outputs)
        elif node.op is not detach and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.type.dtype.kind in "fc")
