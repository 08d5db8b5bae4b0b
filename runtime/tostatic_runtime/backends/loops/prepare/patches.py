"""Gathers a run of writes, each to most of one array or of one row of it, into a node that takes one pass.

The gradient of a stencil is such a run: it adds to the array once for each neighbour.
"""

from __future__ import annotations

from ....analysis.cost import likely_size
from ....analysis.uses import UseIndex, single_use_runs
from ....ir import Block, Edits, Node, Value
from ....ops.primitives.indexing import Key, key_operands, update
from ....ops.primitives.shapes import broadcast
from ..fused_ops import is_most, patched, row_key

_MOST_WRITES = 32
_MOST_AXES, _SHORTEST_AXIS = 2, 32  # Past these, too many elements lie near an edge, where loads are slow.


def gather_patches(block: Block, uses: UseIndex) -> None:
    runs = single_use_runs(filter(_is_patch, block.nodes), uses, _continues)
    edits = Edits()
    for run in (run for run in runs if len(run) > 1 or _writes_to_fill(run[0])):
        *earlier, last = run
        inputs = [run[0].inputs[0], *(node.inputs[1] for node in run), *key_operands(last)]
        edits.replace(last, op=patched, inputs=inputs, attrs={"writes": [node.attrs for node in run]})
        edits.erased.update(earlier)
    edits.apply([block])


def _continues(run: list[Node], write: Node) -> bool:
    return len(run) < _MOST_WRITES and _row(run[0]) == _row(write)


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
    return 0 < len(shape) <= _MOST_AXES and min(map(likely_size, shape)) >= _SHORTEST_AXIS and is_most(key, shape)
