"""Loop-invariant code motion: moves work that is the same in every iteration out of its loop."""

from __future__ import annotations

from ..ir import CONST, WHILE, Block, Cost, Kind, Loop, Node, rewrite_nodes, sizes


def hoist_invariants(block: Block) -> None:
    rewrite_nodes(block, lambda node: [*_take_invariants(Loop(node).body), node] if node.op is WHILE else None)


def _take_invariants(body: Block) -> list[Node]:
    varying, invariant = set(body.args), []
    for node in body.nodes:
        if _may_move(node) and varying.isdisjoint(node.inputs):
            invariant.append(node)
        else:
            varying.update(node.outputs)
    wanted, taken = set(), set()
    for node in reversed(invariant):
        # Views and fills cost nothing where they stand, and would have to be stored if they were moved.
        if node.op.cost is not Cost.FREE or not node.output.type.shape or node.output in wanted:
            taken.add(node)
            wanted.update(node.inputs)
    body.nodes = [node for node in body.nodes if node not in taken]
    return [node for node in invariant if node in taken]


def _may_move(node: Node) -> bool:
    """Whether it is safe to run even if the loop makes no iteration. An unchecked node is safe only in place."""
    if node.blocks or node.op.effect or node.op.many or node.op.raises(node):
        return False
    type = node.output.type
    return node.op is CONST or (type.kind is not Kind.LIST and sizes.is_static(type.shape))
