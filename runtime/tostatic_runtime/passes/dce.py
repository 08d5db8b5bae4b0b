"""Dead code elimination: drops the nodes, the results of regions and the loop carries that nothing needs."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.reachability import reachable
from ..ir import ON_ERROR, SAFEPOINT, TRY, Block, Function, Node, Program, Try, Value, callee_of, view_of
from ..ir.exits import each_with_cover, needs_cover
from ..ir.functions import calls_in
from ..ir.regions import keep_only

Item = Value | Node | Block | tuple[Function, int]  # the last is a result, by position


def remove_dead_code(block: Block) -> None:
    graph = _Needs()
    pending: list[Item] = list(block.yields)
    graph.link_body(block, pending)
    _sweep(block, reachable(pending, graph.needs.get))


def narrow_signatures(program: Program) -> None:
    """Remove dead code from all of a program's functions, with each parameter and result that no call needs."""
    if not (functions := program.functions):
        return
    graph, bodies = _Needs(), program.bodies
    pending: list[Item] = list(program.outputs)
    calls = [call for body in bodies for call in calls_in(body)]
    for body in bodies:
        graph.link_body(body, pending)
    for call in calls:
        graph.link_call(call)
    live = reachable(pending, graph.needs.get)
    kept = {f: ([x in live for x in f.body.args], [(f, k) in live for k in range(len(f.results))]) for f in functions}
    for call in calls:
        parameters, results = kept[callee_of(call)]
        call.inputs, call.outputs = keep_only(call.inputs, parameters), keep_only(call.outputs, results)
    for function, (parameters, results) in kept.items():
        body, function.results = function.body, keep_only(function.results, results)
        body.args, body.yields = keep_only(body.args, parameters), keep_only(body.yields, results)
    for body in bodies:
        _sweep(body, live)


class _Needs:
    """What each node and value needs in order to exist."""

    def __init__(self) -> None:
        self.needs: dict[Item, list[Item]] = defaultdict(list)

    def link_body(self, body: Block, roots: list[Item]) -> None:
        """Add the needs of a body's nodes and values. `roots` gains the nodes that must run if the body does."""
        self._link(body, None, roots)
        for node, cover in each_with_cover(body):
            if cover and needs_cover(node):
                self.needs[node].append(cover)

    def _link(self, block: Block, parent: Node | None, roots: list[Item]) -> None:
        needs = self.needs
        for node in block.nodes:
            region = view_of(node) if node.blocks else None
            if node.op.effect or node.errors or (region and region.must_run):
                roots.append(node)
            needs[node] += region.controls() if region else node.inputs
            needs[node] += [parent] if parent else []
            if node.op is SAFEPOINT:  # no reason by itself to keep a loop
                (needs[parent] if parent else roots).append(node)
            for value in node.outputs:
                needs[value].append(node)
            for source, target in region.flows() if region else ():
                needs[target].append(source)
            for inner in node.blocks:
                if node.op is ON_ERROR or (node.op is TRY and inner is Try(node).handler):
                    self._link_error_path(node, inner)
                else:
                    self._link(inner, node, roots)

    def link_call(self, call: Node) -> None:
        """Make an operand needed only if its parameter is, and what the callee yields only if that result is."""
        callee, needs = callee_of(call), self.needs
        needs[call] = [item for item in needs[call] if not isinstance(item, Value)]
        for parameter, operand in zip(callee.body.args, call.inputs, strict=True):
            needs[parameter].append(operand)
        for k, (result, yielded) in enumerate(zip(call.outputs, callee.body.yields, strict=True)):
            needs[result].append((callee, k))
            needs[callee, k].append(yielded)

    def _link_error_path(self, node: Node, block: Block) -> None:
        """A pad runs only if a node that it covers is live, and a handler only if one of its pads is."""
        self._link(block, node, self.needs[block])
        for way_in in [node] if node.op is ON_ERROR else [pad.node for pad in Try(node).pads]:
            self.needs[way_in].append(block)


def _sweep(block: Block, live: set[Item]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if node.blocks:
            view_of(node).prune(live)
        for inner in node.blocks:
            _sweep(inner, live)
