"""Loads and stores on the caller's memory. A load is a view, so a store first copies what must outlive it."""

from __future__ import annotations

from ....ir import BOOL, Node
from .. import arithmetic
from ..arithmetic import Operation
from ..arrays import applied
from ..frame import Frame, Held
from ..schedule import Stage
from .broadcasting import operand
from .indexing import can_write, checked_scatter, scatter_into, selected_for_write, without_overlap, write_part
from .registry import rule


@rule("load")
def _load(frame: Frame, node: Node) -> Held:
    return frame.array(node.inputs[0])


@rule("snapshot")
def _snapshot(frame: Frame, node: Node) -> Held:
    copy = frame.copy(frame.array(node.inputs[0]), "a loop works on a copy, and stores what has changed")
    frame.flush()  # or what reads the copy could be fused with it
    return copy


@rule("is_contiguous")
def _is_contiguous(frame: Frame, node: Node) -> Held:
    return frame.fn.value(frame.array(node.inputs[0]).is_dense)


def _can_store(node: Node) -> bool:
    return can_write(node) and not (node.attrs.get("part") or node.attrs.get("function"))


@rule("store", when=_can_store)
def _store(frame: Frame, node: Node) -> list[Held]:
    part, target = selected_for_write(frame, node), frame.array(node.inputs[0])
    frame.preserve_readers(target.buffer)
    write_part(frame, node, target, part)
    return []


@rule("store_at", when=_can_store)
def _store_at(frame: Frame, node: Node) -> list[Held]:
    shape, target = checked_scatter(frame, node), frame.array(node.inputs[0])
    frame.preserve_readers(target.buffer)
    scatter_into(frame, node, target, shape)
    return []


def _choice(node: Node) -> Operation | None:
    return arithmetic.operation("where", [BOOL, *[node.inputs[0].type.dtype] * 2])


@rule("store_where", when=lambda node: _can_store(node) and _choice(node))
def _store_where(frame: Frame, node: Node) -> list[Held]:
    target, choice = frame.array(node.inputs[0]), _choice(node)
    assert choice is not None
    frame.preserve_readers(target.buffer)
    new, mask = (without_overlap(frame, operand(frame, value, target.shape), target) for value in node.inputs[1:])
    if target.size != 0:
        source = applied(choice, target.dtype, mask, new, target)
        frame.enqueue(Stage(target, source, node, "it is written in place, under a mask", is_masked=True))
    return []
