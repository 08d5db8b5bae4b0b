"""Alias analysis: the values that regions and tensor arrays pass along, and so may be the very same object."""

from __future__ import annotations

from ..ir import CALL, WHILE, Loop, Node, Value, sources_of
from ..ir.functions import call_flows
from ..ops.primitives.lists import list_drop, list_get, list_put
from .reachability import reachable


def passed_along(node: Node) -> dict[Value, list[Value]]:
    """Each value that `node` only passes along, with the values that it, or an item of it, may be."""
    if node.op in (list_put, list_get, list_drop):
        items, _, *item = node.inputs
        return {node.output: [items, *item]}
    found = sources_of(node)
    if node.op is WHILE:  # A result looks past its argument, and cannot be the start if the loop is sure to run.
        loop = Loop(node)
        must_iterate = loop.condition.constant and (loop.limit.constant or 0) > 0
        found |= {carry.result: [carry.next] if must_iterate else found[carry.arg] for carry in loop.carries}
    return found


def passed_by_call(node: Node) -> dict[Value, list[Value]]:
    """Each parameter and result of a call, with the operand or the yielded value that it is."""
    return {target: [source] for source, target in call_flows(node)} if node.op is CALL else {}


def aliases_of(value: Value, nodes: list[Node]) -> set[Value]:
    """The values of these nodes, at any depth, that may be passed along to become `value` or an item of it."""
    sources = {target: some for top in nodes for node in top.walk() for target, some in passed_along(node).items()}
    return reachable([value], sources.get)
