"""Activity analysis: which values depend, differentiably, on those that a derivative is taken against."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..ir import CALL, Block, Flow, Node, Value, callee_of, flows
from ..ir.functions import call_flows, functions_called
from ..ops.primitives.conversion import detach, overwrite
from .reachability import reachable

_CallRule = Callable[[Node, set[Value]], None]


def active_values(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    """The values that depend on `sources`, in these nodes at any depth and in the functions that they call."""
    active = set(sources)
    _spread(nodes, active, _enter)
    return active


def useful_values(nodes: Sequence[Node], outputs: Iterable[Value]) -> set[Value]:
    """The values on which `outputs` depend differentiably, in these nodes and in the functions that they call."""
    block, sources = Block(nodes=list(nodes)), defaultdict[Value, list[Value]](list)
    for node in (node for each in [block, *(f.body for f in functions_called(block))] for node in each.walk()):
        for source, target in flows(node) if node.blocks else call_flows(node) if node.op is CALL else ():
            sources[target].append(source)
        if not node.blocks and node.op not in (CALL, detach):
            operands = [x for x in node.inputs[: 1 if node.op is overwrite else None] if x.type.dtype.kind in "fc"]
            sources.update(dict.fromkeys(node.outputs, operands))
    return reachable(outputs, sources.get)


def _spread(nodes: Sequence[Node], active: set[Value], at_call: _CallRule) -> None:
    for node in nodes:
        if node.blocks:
            _spread_through(node, active, at_call)
        elif node.op is CALL:
            at_call(node, active)
        elif node.op is not detach and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.type.dtype.kind in "fc")


def _enter(call: Node, active: set[Value]) -> None:
    """An outermost call has a fixed point of its own, so that it does not take its activity from another."""
    inner, count = active.intersection(call.inputs), 0
    functions = functions_called(Block(nodes=[call])) if inner else []
    while count != (count := len(inner)):
        _pass(call, inner)
        for function in functions:
            _spread(function.body.nodes, inner, _pass)
    active |= inner


def _pass(call: Node, active: set[Value]) -> None:
    if active.isdisjoint(call.inputs):
        return
    if len(callee_of(call).body.yields) == len(call.outputs):
        _follow(call_flows(call), active)
    else:  # its body is still being built
        active.update(value for value in call.outputs if value.type.dtype.kind in "fc")


def _spread_through(region: Node, active: set[Value], at_call: _CallRule) -> None:
    """Visits the blocks until no more of their arguments become active."""
    edges = flows(region)
    _follow(edges, active)
    while True:
        for block in region.blocks:
            _spread(block.nodes, active, at_call)
        if _follow(edges, active).issubset(region.outputs):
            return


def _follow(edges: Sequence[Flow], active: set[Value]) -> set[Value]:
    """Gives the targets that it has made active."""
    added: set[Value] = set()
    while reached := {target for source, target in edges if source in active and target not in active}:
        active |= reached
        added |= reached
    return added
