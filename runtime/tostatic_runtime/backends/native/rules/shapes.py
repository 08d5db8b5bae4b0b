"""Ops that make, measure and rearrange arrays."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ir
from ....ir import Dim, Node, Shape, sizes
from .. import heap as memory
from ..arrays import Array, positions
from ..frame import Frame, Held
from ..values import F64, U64
from .broadcasting import check, operand
from .registry import rule


def _given_shape(frame: Frame, node: Node, dims: Sequence[ir.Value]) -> Shape:
    extents, shape = frame.extents, []
    for described, dim in zip(node.output.type.shape, map(frame.dim, dims), strict=True):
        if not extents.holds(dim):
            check(frame, extents.value(dim) >= 0)
        shape.append(extents.define(described, dim))
    return tuple(shape)


@rule("size")
def _size(frame: Frame, node: Node) -> Held:
    return frame.extents.value(frame.unit.shapes[node.inputs[0]][node.attrs["axis"]])


@rule("iota")
def _iota(frame: Frame, node: Node) -> Held:
    return positions((frame.extents.maximum(frame.dim(node.inputs[0]), 0),), (1,))


@rule("broadcast")
def _broadcast(frame: Frame, node: Node) -> Held:
    shape = _given_shape(frame, node, node.inputs[1:])
    if not all(map(frame.extents.is_modest, shape)):
        # Nothing may ever allocate it, but counting its elements must not overflow.
        with frame.fn.when(frame.fn.value(frame.extents.byte_count(shape, 1)).cast(U64) >= 2**60, unlikely=True):
            memory.abandon(frame.heap)
    return operand(frame, node.inputs[0], shape)


@rule("contiguous")
def _contiguous(frame: Frame, node: Node) -> Held:
    return frame.values[node.inputs[0]]


@rule("transpose")
def _transpose(frame: Frame, node: Node) -> Held:
    return frame.array(node.inputs[0]).transposed(node.attrs["axes"])


@rule("reshape")
def _reshape(frame: Frame, node: Node) -> Held:
    extents, array = frame.extents, frame.array(node.inputs[0])
    shape = _given_shape(frame, node, node.inputs[1:])
    if array.size != sizes.product(shape):
        # The product of the new sizes may have wrapped round to the right number.
        rough = sizes.product(extents.value(dim).cast(F64) for dim in shape)  # type: ignore[misc]
        check(frame, extents.equal(array.size, sizes.product(shape)), rough < 2.0**63)  # type: ignore[operator]
    found = array.reshaped(shape) or frame.stored(node.inputs[0], "no strides give its new shape", dense=True).reshaped(
        shape
    )
    assert found is not None
    return found


@rule("concatenate")
def _concatenate(frame: Frame, node: Node) -> Held:
    parts, axis = [frame.array(value) for value in node.inputs], node.attrs["axis"]
    shape = [*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :]]
    others = [(k, dim) for part in parts for k, dim in enumerate(part.shape) if k != axis]
    check(frame, *(frame.extents.equal(dim, shape[k]) for k, dim in others))
    result = frame.new_buffer(parts[0].dtype, tuple(map(frame.extents.define, node.output.type.shape, shape))).whole()
    start: Dim = 0
    for part in parts:
        target = result.sliced(axis, start, part.shape[axis])
        source = Array(target.shape, part.term).transposed(range(len(shape)))
        frame.write(target, source, "its parts are joined", family=node)
        frame.flush_if_long()
        start = start + part.shape[axis]
    return result
