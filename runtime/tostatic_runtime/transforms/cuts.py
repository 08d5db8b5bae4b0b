"""Cuts, for the outputs of a program that its other outputs depend on, as a loss does on a hidden state.

The caller may ask for the gradient of such an output, or put a hook on it. So the program reads it through a *cut*: a
node that copies it, and at which a backward program can stop.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.activity import active_values
from ..analysis.aliases import aliases_of, passed_along
from ..ir import Block, Kind, Node, Program, Value
from ..ops.primitives.conversion import track
from ..ops.primitives.effects import hook
from .leaves import inner_leaves


def insert_cuts(body: Block, active: set[Value]) -> list[Node]:
    """Put a cut after each such output, and give the cuts in the order of the program."""
    read = {value for node in body.nodes if not active.isdisjoint(node.outputs) for value in node.reads()}
    outputs = {value for value in body.yields if value in active and value in read and value.type.kind is not Kind.LIST}
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    cuts = []
    for node in body.nodes:
        for inner in node.walk() if copies else ():
            if inner.op is not hook:  # which is to see the whole gradient, the caller's share too
                inner.inputs = [copies.get(value, value) for value in inner.inputs]
            for block in inner.blocks:
                block.yields = [copies.get(value, value) for value in block.yields]
        nodes.append(node)
        for value in filter(outputs.__contains__, node.outputs):
            cut = Node(track, [value], {"tracking": value.type.tracking}, [], node.source)
            copies[value] = cut.add_output(value.type)
            nodes.append(cut)
            cuts.append(cut)
    body.nodes[:] = nodes
    return cuts


def dependents_past_cuts(program: Program, needs_gradient: Sequence[bool], position: int) -> set[int]:
    """The outputs that may depend on the one at `position` inside a branch, a loop or a list, where no cut is.

    A list is among its own, if one of its items may depend on another.
    """
    body = program.clone().body
    output = body.yields[position]
    inputs = [arg for arg, needed in zip(body.args, needs_gradient, strict=True) if needed]
    active = active_values(body.nodes, [*inputs, *inner_leaves(body)])
    cuts = [cut for cut in insert_cuts(body, active) if cut.inputs[0] is output]
    aliases = aliases_of(output, body.nodes) & active
    reached = active_values([node for node in body.nodes if node not in cuts], aliases)
    found = {k for k, value in enumerate(body.yields) if value in reached and value is not output}
    makers = [value.producer for value in aliases if value.producer and not passed_along(value.producer)]
    is_chained = output.type.kind is Kind.LIST and any(not reached.isdisjoint(node.inputs) for node in makers)
    return found | {position} if is_chained else found
