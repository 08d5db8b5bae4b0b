"""Keeps in a scalar what a gradient's loop adds to the same element on every trip, and stores it afterwards."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..ir import WHILE, Block, Node, Value
from ..ops.primitives.elementwise import UFUNCS
from ..ops.primitives.indexing import key_operands, update
from ..ops.staging.replacing import staged_for


def total_in_scalars(block: Block) -> None:
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for inner in node.blocks:
            total_in_scalars(inner)
        before: list[Node] = []
        after: list[Node] = []
        for position, write in _fixed_sums(node) if node.op is WHILE and node.inputs[1].constant else ():
            start, store = _take_out(node, position, write)
            before, after = before + start, store + after
        block.nodes += [*before, node, *after]


def _fixed_sums(loop: Node) -> list[tuple[int, Node]]:
    """The additions to one element of a carry that is only ever added to, each with the carry's position."""
    (body,), found = loop.blocks, []
    own, uses = set(body.own_values()), Counter([*body.yields, *(v for node in body.nodes for v in node.reads())])
    for position, (arg, end) in enumerate(zip(body.args[1:], body.yields[1:], strict=True)):
        chain = []
        while end in own and uses[end] == 1 and (node := end.producer) and _adds_to_gradient(node):
            chain.append(node)
            end = node.inputs[0]
        if end is arg and uses[arg] == 1:
            fixed = (node for node in chain if own.isdisjoint(key_operands(node)) and not node.inputs[1].type.shape)
            found += [(position, node) for node in fixed]
    return found


def _adds_to_gradient(node: Node) -> bool:
    return node.op is update and node.reassoc and bool(node.attrs.get("add")) and node.output.type.dtype.kind == "f"


def _take_out(loop: Node, position: int, write: Node) -> tuple[list[Node], list[Node]]:
    """Give the loop a total in the place of this write. Returns the nodes to go before the loop, and after it."""
    (body,), (base, term, *operands) = loop.blocks, write.inputs
    with staged_for(write) as before:
        zero = before.lift(term.type.dtype.type(-0.0))
    with staged_for(write) as inside:
        body.yields.append(UFUNCS[np.add](body.add_arg(zero.type.but()), term).value)
        inside.give(write.output, base)
    at = body.nodes.index(write)
    body.nodes[at : at + 1] = inside.block.nodes
    loop.inputs.append(zero)
    total, result = loop.add_output(zero.type.but()), loop.outputs[position]
    array = loop.outputs[position] = Value(result.type, loop)
    with staged_for(write) as after:
        has_run = UFUNCS[np.greater](loop.inputs[0], 0, weak=True)  # or the key may be out of range
        after.give(result, after.choose(has_run, lambda: update(array, total, *operands, **write.attrs), lambda: array))
    return before.block.nodes, after.block.nodes
