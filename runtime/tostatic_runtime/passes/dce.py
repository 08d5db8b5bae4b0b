"""Dead code elimination: drops the nodes, the results of regions and the loop carries that nothing needs."""

from __future__ import annotations

from collections import defaultdict

from ..ir import Block, Node, Value, view_of

Item = Value | Node


def remove_dead_code(block: Block) -> None:
    needs: dict[Item, list[Item]] = defaultdict(list)
    pending: list[Item] = list(block.yields)
    _link(block, None, needs, pending)
    live: set[Item] = set()
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += needs[item]
    _sweep(block, live)


def _link(block: Block, parent: Node | None, needs: dict[Item, list[Item]], roots: list[Item]) -> None:
    """Record what each node and value needs in order to exist."""
    for node in block.nodes:
        region = view_of(node) if node.blocks else None
        if node.op.effect or node.errors or (region and region.must_run):
            roots.append(node)
        needs[node] += region.controls() if region else node.inputs
        needs[node] += [parent] if parent else []
        for value in node.outputs:
            needs[value].append(node)
        for source, target in region.flows() if region else ():
            needs[target].append(source)
        for inner in node.blocks:
            _link(inner, node, needs, roots)


def _sweep(block: Block, live: set[Item]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if node.blocks:
            view_of(node).prune(live)
        for inner in node.blocks:
            _sweep(inner, live)
