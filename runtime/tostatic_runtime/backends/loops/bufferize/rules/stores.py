"""Loads and stores on the caller's memory. A load is a view, so a store first copies what must outlive it."""

from __future__ import annotations

from .....ir import BOOL, Node
from .....ops.primitives import stores
from ...ir.arrays import LazyArray
from ...ir.expressions import Uniform, immediate
from ...ir.statements import Passed
from ...machine import Machine
from ..scope import BlockScope
from .broadcasting import operand
from .indexing import can_write, checked_scatter, scatter_into, selected_for_write, without_overlap, write_part
from .registry import rule


@rule(stores.load)
def _load(scope: BlockScope, node: Node) -> LazyArray:
    return scope.array(node.inputs[0])


@rule(stores.snapshot)
def _snapshot(scope: BlockScope, node: Node) -> LazyArray:
    """Isolated, or what reads the copy could be fused with it."""
    why = "a loop works on a copy, and stores what has changed"
    return scope.copy(scope.array(node.inputs[0]), why, is_isolated=True)


@rule(stores.is_contiguous)
def _is_contiguous(scope: BlockScope, node: Node) -> Uniform:
    return immediate(scope.array(node.inputs[0]).is_dense, BOOL)


@rule(stores.expose)
def _expose(scope: BlockScope, node: Node) -> list[Passed]:
    scope.preserve_readers(scope.array(node.inputs[0]).buffer)
    return []


def _can_store(node: Node, machine: Machine) -> bool:
    return can_write(node, machine) and not (node.attrs.get("part") or node.attrs.get("function"))


@rule(stores.store, when=_can_store)
def _store(scope: BlockScope, node: Node) -> list[Passed]:
    part, target = selected_for_write(scope, node), scope.array(node.inputs[0])
    scope.preserve_readers(target.buffer)
    write_part(scope, node, target, part)
    return []


@rule(stores.store_at, when=_can_store)
def _store_at(scope: BlockScope, node: Node) -> list[Passed]:
    shape, target = checked_scatter(scope, node), scope.array(node.inputs[0])
    scope.preserve_readers(target.buffer)
    scatter_into(scope, node, target, shape)
    return []


@rule(stores.store_where, when=_can_store)
def _store_where(scope: BlockScope, node: Node) -> list[Passed]:
    target = scope.array(node.inputs[0])
    scope.preserve_readers(target.buffer)
    new, mask = (without_overlap(scope, operand(scope, value, target.shape), target) for value in node.inputs[1:])
    scope.write(
        target, scope.mapped("where", mask, new, target), "it is written in place, under a mask", is_masked=True
    )
    return []
