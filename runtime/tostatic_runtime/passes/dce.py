"""Dead code elimination: drops the nodes, the results of regions and the loop carries that nothing needs."""

from __future__ import annotations

from collections import defaultdict

from ..ir import ON_ERROR, SAFEPOINT, Block, Node, Try, Value, view_of
from ..ir.exits import inherits_cover, needs_cover

Item = Value | Node | Block


def remove_dead_code(block: Block) -> None:
    graph = _Needs()
    pending: list[Item] = list(block.yields)
    graph.link(block, None, None, pending)
    live: set[Item] = set()
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += graph.needs[item]
    _sweep(block, live)


class _Needs:
    """What each node and value needs in order to exist."""

    def __init__(self) -> None:
        self.needs: dict[Item, list[Item]] = defaultdict(list)

    def link(self, block: Block, parent: Node | None, cover: Node | None, roots: list[Item]) -> None:
        """`roots` gains the nodes that must run if the block does."""
        needs = self.needs
        for node in block.nodes:
            region = view_of(node) if node.blocks else None
            if node.op.effect or node.errors or (region and region.must_run):
                roots.append(node)
            needs[node] += region.controls() if region else node.inputs
            needs[node] += [parent] if parent else []
            needs[node] += [cover] if cover and needs_cover(node) else []
            if node.op is SAFEPOINT:  # no reason by itself to keep a loop
                (needs[parent] if parent else roots).append(node)
            for value in node.outputs:
                needs[value].append(node)
            for source, target in region.flows() if region else ():
                needs[target].append(source)
            for inner in node.blocks:
                if inherits_cover(node, inner):
                    self.link(inner, node, cover, roots)
                else:
                    self._link_error_path(node, inner)
            cover = node if node.op is ON_ERROR else cover

    def _link_error_path(self, node: Node, block: Block) -> None:
        """A pad runs only if a node that it covers is live, and a handler only if one of its pads is."""
        self.link(block, node, None, self.needs[block])
        for way_in in [node] if node.op is ON_ERROR else [pad.node for pad in Try(node).pads]:
            self.needs[way_in].append(block)


def _sweep(block: Block, live: set[Item]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if node.blocks:
            view_of(node).prune(live)
        for inner in node.blocks:
            _sweep(inner, live)
