"""Gathers a run of writes, each to most of one array, into a node that makes the result in one pass.

The gradient of a stencil is such a run: it adds to the array once for each neighbour.
"""

from __future__ import annotations

import math
from collections import Counter

from ...ir import Block, Node, Op, Shape, Value
from ...ir.graph import structural
from ...ops.indexing import SLOT, Key, update
from ...ops.shapes import broadcast
from .extents import guess

_MOST_WRITES = 32
_EDGES = 6  # About this many elements along each axis take the slow, masked way.


class _OwnOp(Op):
    def __post_init__(self) -> None:
        """No program that is printed or saved has it, so it stays out of the registry."""


# `patched(x, *parts, writes)`: `x` after one `update` for each part, with the attributes in `writes`.
patched = _OwnOp("patched", structural, structural)


def is_most(key: Key, shape: Shape) -> bool:
    """Whether a key is fixed slices without steps, which are likely to take more than half of an array."""
    if not all(type(entry) is tuple and SLOT not in entry and entry[2] in (None, 1) for entry in key):
        return False
    lengths = [guess(dim) for dim in shape]
    taken = [len(range(n)[slice(*entry)]) for n, entry in zip(lengths, key, strict=True)]
    return 2 * math.prod(taken) > math.prod(lengths)


def gather_patches(block: Block) -> None:
    writes = [node for node in block.nodes if _is_patch(node)]
    if not writes:
        return
    uses = Counter([*block.yields, *(value for node in block.nodes for value in node.reads())])
    runs: dict[Value, list[Node]] = {}  # by their results
    for node in writes:
        base = node.inputs[0]
        continues = uses[base] == 1 and len(runs.get(base, ())) < _MOST_WRITES
        runs[node.output] = [*(runs.pop(base, []) if continues else []), node]
    absorbed = set()
    for *earlier, last in (run for run in runs.values() if len(run) > 1 or _is_fill(run[0].inputs[0])):
        run = [*earlier, last]
        last.inputs = [run[0].inputs[0], *(node.inputs[1] for node in run)]
        last.op, last.attrs = patched, {"writes": [node.attrs for node in run]}
        absorbed.update(earlier)
    block.nodes = [node for node in block.nodes if node not in absorbed]


def _is_fill(value: Value) -> bool:
    """Whether even one write to it would take two passes."""
    return value.producer is not None and value.producer.op is broadcast


def _is_patch(node: Node) -> bool:
    if node.op is not update or node.errors or node.output.type.dtype.char not in "fd":
        return False
    shape = node.output.type.shape
    is_mostly_inside = 2 * math.prod(max(guess(dim) - _EDGES, 0) for dim in shape) > math.prod(map(guess, shape))
    return bool(shape) and is_mostly_inside and is_most(node.attrs["key"], shape)
