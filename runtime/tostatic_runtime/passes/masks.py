"""Turns `a[m] = f(a[m], b[m])` into `where(m, f(a, b), a)`, which is one pass with no lists of positions."""

from __future__ import annotations

from ..ir import Block, Cost, Node, Value, rewrite_nodes
from ..ops.primitives.elementwise import power, where
from ..ops.primitives.indexing import gather, nonzero, scatter
from ..ops.primitives.stores import store_at, store_where
from ..ops.staging.replacing import staged_for


def blend_masked_writes(block: Block) -> None:
    picked: dict[Value, Value] = {}  # for each value that holds just the elements under a mask, that mask

    def blended(node: Node) -> list[Node] | None:
        if mask := _mask_of_result(node, picked):
            picked[node.output], node.checked = mask, False  # Its indices are in range, and its sizes agree.
        mask = picked.get(node.inputs[1]) if node.op in (scatter, store_at) and not node.attrs else None
        return _blended(node, mask) if mask and mask is _mask_behind(node.inputs[0], node.inputs[2:]) else None

    rewrite_nodes(block, blended)


def _mask_of_result(node: Node, picked: dict[Value, Value]) -> Value | None:
    if node.op is gather:
        return _mask_behind(node.inputs[0], node.inputs[1:])
    masks = {picked.get(x) for x in node.inputs if x.type.shape} if node.op.elementwise else set()
    return masks.pop() if len(masks) == 1 and None not in masks and _suits_every_element(node) else None


def _mask_behind(array: Value, indices: list[Value]) -> Value | None:
    finder = indices[0].producer
    is_mask = finder and finder.op is nonzero and finder.outputs == indices
    return finder.inputs[0] if finder and is_mask and finder.inputs[0].type.shape == array.type.shape else None


def _suits_every_element(node: Node) -> bool:
    """Whether it can neither fail nor cost much on the elements that the mask leaves out."""
    kind = node.output.type.dtype.kind
    if node.op is power and kind == "c":
        return node.inputs[1].constant in (2, 3)
    return node.op.cost <= (Cost.COSTLY if kind in "fb" else Cost.MODERATE)


def _blended(write: Node, mask: Value) -> list[Node]:
    wholes: dict[Value, Value] = {}

    def whole(value: Value) -> Value:
        node = value.producer
        if node is None or not value.type.shape:
            return value
        if value not in wholes and node.op is not gather:
            (wholes[value],) = staging.emit(node.op, list(map(whole, node.inputs)), node.attrs)
        return wholes.get(value, node.inputs[0])

    with staged_for(write) as staging:
        if write.op is store_at:
            store_where(write.inputs[0], whole(write.inputs[1]), mask)
        else:
            staging.give(write.output, where(mask, whole(write.inputs[1]), write.inputs[0]))
    return staging.block.nodes
