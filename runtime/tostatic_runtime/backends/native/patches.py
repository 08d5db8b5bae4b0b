"""Gathers a run of writes, each to most of one array or of one row of it, into a node that takes one pass.

The gradient of a stencil is such a run: it adds to the array once for each neighbour.
"""

from __future__ import annotations

import math
from collections import Counter

from ...ir import Block, Node, Shape, Value
from ...ir.op import InternalOp, structural
from ...ops.primitives.indexing import ALL, SLOT, Key, key_operands, update
from ...ops.primitives.shapes import broadcast
from .extents import guess

_MOST_WRITES = 32
_MOST_AXES, _SHORTEST_AXIS = 2, 32  # Past these, too many elements lie near an edge, where loads are slow.

# `patched(x, *parts, *operands, writes)`: `x` after one `update` for each part, with the attributes in `writes`.
patched = InternalOp("patched", structural, structural)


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
        continues = uses[base] == 1 and 0 < len(runs.get(base, ())) < _MOST_WRITES and _row(runs[base][0]) == _row(node)
        runs[node.output] = [*(runs.pop(base, []) if continues else []), node]
    absorbed = set()
    for run in (run for run in runs.values() if len(run) > 1 or _writes_to_fill(run[0])):
        *earlier, last = run
        last.inputs = [run[0].inputs[0], *(node.inputs[1] for node in run), *key_operands(last)]
        last.op, last.attrs = patched, {"writes": [node.attrs for node in run]}
        absorbed.update(earlier)
    block.nodes = [node for node in block.nodes if node not in absorbed]


def row_key(key: Key) -> Key:
    """The key with whole axes in the place of its slices."""
    return tuple(ALL if type(entry) is tuple else entry for entry in key)


def _row(write: Node) -> tuple[Key, list[Value]]:
    return row_key(write.attrs["key"]), key_operands(write)


def _writes_to_fill(write: Node) -> bool:
    """Then even one write would take two passes."""
    maker = write.inputs[0].producer
    return maker is not None and maker.op is broadcast and is_most(write.attrs["key"], write.output.type.shape)


def _is_patch(node: Node) -> bool:
    if node.op is not update or node.errors or node.output.type.dtype.char not in "fd" or None in node.attrs["key"]:
        return False
    slices = [pair for pair in zip(node.attrs["key"], node.output.type.shape, strict=True) if type(pair[0]) is tuple]
    key, shape = tuple(entry for entry, _ in slices), tuple(dim for _, dim in slices)
    return 0 < len(shape) <= _MOST_AXES and min(map(guess, shape)) >= _SHORTEST_AXIS and is_most(key, shape)
