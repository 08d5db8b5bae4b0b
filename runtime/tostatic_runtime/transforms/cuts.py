"""Cuts, for the outputs of a program that its other outputs depend on, as a loss does on a hidden state.

The caller may ask for the gradient of such an output, or put a hook on it. So the program reads it through a *cut*: a
node that copies it, and at which a backward program can stop.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.activity import active_values
from ..analysis.aliases import aliases_of, passed_along
from ..analysis.uses import reads_for_results
from ..ir import CALL, Block, Edits, Kind, Node, Program, Value, rename
from ..ops.primitives.conversion import track
from ..ops.primitives.effects import hook
from .leaves import inner_leaves


def insert_cuts(body: Block, active: set[Value]) -> list[Node]:
    """Put a cut after each such output, and give the cuts in the order of the program."""
    read = {value for node in body.nodes if not active.isdisjoint(node.outputs) for value in reads_for_results(node)}
    outputs = {value for value in body.yields if value in active and value in read and value.type.kind is not Kind.LIST}
    edits, cuts, copies = Edits(), [], {}
    for node in body.nodes:
        for value in filter(outputs.__contains__, node.outputs):
            cuts.append(cut := Node(track, [value], {"tracking": value.type.tracking}, [], node.source))
            copies[value] = cut.add_output(value.type)
            edits.after[node].append(cut)
    for node in body.walk() if cuts else ():
        if node.op is not hook:  # which is to see the whole gradient, the caller's share too
            node.inputs = rename(node.inputs, copies)
        for block in node.blocks:
            block.yields = rename(block.yields, copies)
    edits.apply([body])
    return cuts


def dependents_past_cuts(program: Program, needs_gradient: Sequence[bool], position: int) -> set[int]:
    """The outputs that may depend on the one at `position` in a region, a function or a list, where no cut is.

    A list is among its own, if one of its items may depend on another.
    """
    body = program.clone().body
    output = body.yields[position]
    inputs = [arg for arg, needed in zip(body.args, needs_gradient, strict=True) if needed]
    active = active_values(body.nodes, [*inputs, *inner_leaves(body)])
    cuts = [cut for cut in insert_cuts(body, active) if cut.inputs[0] is output]
    aliases = aliases_of(output, body.nodes) & active
    calls = [value.producer for value in aliases if value.producer and value.producer.op is CALL]
    siblings = active.intersection(result for call in calls for result in call.outputs)
    reached = active_values([node for node in body.nodes if node not in cuts], aliases | siblings)
    found = {k for k, value in enumerate(body.yields) if value in reached and value is not output}
    makers = [value.producer for value in aliases if value.producer and not passed_along(value.producer)]
    is_chained = output.type.kind is Kind.LIST and any(not reached.isdisjoint(node.inputs) for node in makers)
    return found | {position} if is_chained else found
