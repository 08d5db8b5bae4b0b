"""Sinks writes to where their results are needed.

A write before a read of the old contents would have to copy them. Pushing on a list would make the stages that compute
the item run, and so cut a kernel in two.
"""

from __future__ import annotations

from ....ir import ON_ERROR, Block, Node, Value
from ....ops.primitives.effects import host
from ....ops.primitives.indexing import scatter, update
from ....ops.primitives.lists import list_drop, list_put


def sink_writes(block: Block) -> None:
    last_read = {value: node for node in block.nodes for value in node.inputs}
    ordered: list[Node] = []
    waiting: dict[Node, None] = {}
    for node in block.nodes:
        if _can_wait(node, last_read):
            waiting[node] = None
            continue
        is_barrier = node.op is host or (node.blocks and node.op is not ON_ERROR)
        needed = list(waiting) if is_barrier else _ancestors(node, waiting)
        for earlier in needed:
            del waiting[earlier]
        ordered += [*needed, node]
    block.nodes = [*ordered, *waiting]


def _can_wait(node: Node, last_read: dict[Value, Node]) -> bool:
    is_read_later = node.op in (update, scatter, list_drop) and last_read[node.inputs[0]] is not node
    return (is_read_later or node.op is list_put) and not node.errors


def _ancestors(node: Node, waiting: dict[Node, None]) -> list[Node]:
    wanted: set[Node | None] = {value.producer for value in node.reads() if value.producer in waiting}
    found = []
    for earlier in reversed(waiting) if wanted else ():
        if earlier in wanted:
            found.append(earlier)
            wanted.update(value.producer for value in earlier.inputs)
    return found[::-1]
