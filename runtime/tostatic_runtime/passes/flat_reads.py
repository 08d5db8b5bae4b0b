"""Turns `a.flat[k]` into `a[i, j]`: to flatten an array that is not dense would copy all of it."""

from __future__ import annotations

from ..ir import Block, Kind, Node, rewrite_nodes, view_of
from ..ops.primitives.indexing import SLOT, fill, index, unravelled
from ..ops.primitives.shapes import broadcast, reshape
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Symbolic


def unravel_flat_reads(block: Block) -> None:
    """Rewrite the reads outside loops. In a loop, one copy may cost less than the divisions."""
    rewrite_nodes(block, _unravelled_read, enters=lambda node: not view_of(node).repeats)


def _unravelled_read(read: Node) -> list[Node] | None:
    view = read.inputs[0].producer if read.op is index and read.output.type.kind is Kind.SCALAR else None
    if view is None or view.op is not reshape or view.output.type.ndim != 1 or view.inputs[0].type.ndim < 2:
        return None
    array, length = map(Symbolic, view.inputs)
    if 0 in array.type.shape:
        return None
    with staged_for(read) as staging:
        index(broadcast(False, length), *read.inputs[1:], **read.attrs)  # for its error
        staging.checked = False
        (position,) = fill(read.attrs["key"], map(Symbolic, read.inputs[1:]))
        staging.give(read.output, index(array, *unravelled(position % length, array.shape), key=(SLOT,) * array.ndim))
    return staging.block.nodes
