"""Merges writes, so that they touch less memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from ..ir import Block, Node, Value
from ..ops.primitives.elementwise import UFUNCS
from ..ops.primitives.indexing import update
from ..ops.staging.chains import join_writes
from ..ops.staging.replacing import staged_for

Edits = dict[Node, list[Node]]


def merge_writes(body: Block) -> None:
    blocks = [body, *(block for node in body.walk() for block in node.blocks)]
    uses = Counter(value for node in body.walk() for value in node.inputs)
    uses.update(value for block in blocks for value in block.yields)
    for block in blocks:
        edits = _merge_sums(block, uses)
        block.nodes = [new for node in block.nodes for new in edits.get(node, [node])]
        join_writes(block)


def _merge_sums(block: Block, uses: Counter[Value]) -> Edits:
    """A gradient is often set or added to several times in one part. The terms are summed, and written once."""
    edits: Edits = {}
    for chain in _chains(block, uses):
        if len(set(map(_part, chain))) == len(chain):
            continue
        firsts: dict[Hashable, Node] = {}
        totals: dict[Node, Value] = {}
        for node in chain:
            first = firsts.setdefault(_part(node), node)
            with staged_for(node) as staging:
                totals[first] = _sum(totals.get(first), node.inputs[1])
            edits[node] = staging.block.nodes
        with staged_for(chain[-1]) as staging:
            result = chain[0].inputs[0]
            for first, total in totals.items():
                result = update(result, total, *first.inputs[2:], **first.attrs).value
            staging.give(chain[-1].output, result)
        edits[chain[-1]] += staging.block.nodes
    return edits


def _sum(total: Value | None, term: Value) -> Value:
    """Adding to the zero that a write left behind would change only the sign of a gradient that is zero."""
    if total is None or (not total.type.shape and total.constant == 0):
        return term
    return UFUNCS[np.add](total, term).value  # type: ignore[no-any-return]


def _part(write: Node) -> Hashable:
    return write.attrs["key"], *write.inputs[2:]


def _chains(block: Block, uses: Counter[Value]) -> Iterator[list[Node]]:
    """Runs of writes to a gradient or a mask, where each adds to the one before and is alone in reading it."""
    by_result: dict[Value, list[Node]] = {}
    for node in block.nodes:
        if node.op is update and node.reassoc and node.output.type.dtype.kind in "fb":
            continues = node.attrs.get("add") and uses[node.inputs[0]] == 1
            by_result[node.output] = [*(by_result.pop(node.inputs[0], []) if continues else []), node]
    yield from by_result.values()
