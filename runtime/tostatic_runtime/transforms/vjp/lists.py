"""Gradient rules of tensor arrays.

A tensor array has one gradient array, in which a slot that nothing reached is empty. A read adds into slot i.
A write hands slot i to the written value and empties it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...analysis.integers import induction_step
from ...ir import BOOL, Descriptor, Kind, Loop, LoopCarry, Node
from ...ops.primitives.conversion import cast, track
from ...ops.primitives.lists import (
    list_attrs,
    list_concatenate,
    list_drop,
    list_get,
    list_has,
    list_length,
    list_new,
    list_put,
    list_sizes,
    list_stack,
)
from ...ops.primitives.shapes import filled
from ...ops.staging.symbolic import Staging, Symbolic

# A contribution to a gradient array: a whole array, or a function that adds itself to the one so far.
Addition = Callable[[Symbolic], Symbolic]


def _item_kind(type: Descriptor) -> Kind:
    return Kind.ARRAY if type.shape else Kind.SCALAR


def empty(like: Descriptor) -> Symbolic:
    return list_new(**{**list_attrs(like), "kind": _item_kind(like)})  # type: ignore[no-any-return]


def add(builder: Staging, total: Symbolic | None, contribution: Symbolic | Addition, like: Descriptor) -> Symbolic:
    if not isinstance(contribution, Symbolic):
        return contribution(empty(like) if total is None else total)
    if total is None:
        return contribution

    def add_slot(i: Symbolic, total: Symbolic) -> list[Symbolic]:
        added = builder.choose(
            list_has(contribution, i), lambda: _add_at(builder, total, i, list_get(contribution, i)), lambda: total
        )
        return [added]

    return builder.repeat(list_length(contribution), [total], add_slot)[0]


def all_used(builder: Staging, gradient: Symbolic) -> Symbolic:
    """The mask of a gradient array whose items are all wholly used."""
    type = gradient.type.but(dtype=BOOL, item_kind=_item_kind(gradient.type))
    return builder.each_item(gradient, lambda item: filled(True, BOOL, item.shape), type)


def append_of(loop: Loop, items: LoopCarry) -> Node | None:
    """The one write of a loop to a carried tensor array, if it goes to the next slot in each iteration."""
    write = items.next.producer
    if write is None or write.op is not list_put:
        return None
    target, slot, _ = write.inputs
    return write if target is items.arg and slot in loop.args and induction_step(loop.carry_of(slot)) == 1 else None


def _add_at(builder: Staging, total: Symbolic, i: Any, gradient: Any) -> Symbolic:
    if gradient.kind is not _item_kind(total.type):
        gradient = cast(gradient, dtype=gradient.dtype, kind=_item_kind(total.type))
    summed = builder.choose(list_has(total, i), lambda: list_get(total, i) + gradient, lambda: gradient)
    return list_put(total, i, summed)  # type: ignore[no-any-return]


def gradient_of_read(builder: Staging, node: Node, g: Symbolic) -> Symbolic | Addition:
    """What the gradient `g` of a node's result gives to the tensor array that is its first operand."""
    items, *rest = map(Symbolic, node.inputs)
    if node.op is track:
        return g
    if node.op is list_get:
        return lambda total: _add_at(builder, total, rest[0], g)
    if node.op is list_stack:
        return lambda total: builder.repeat(g.shape[0], [total], lambda i, t: [_add_at(builder, t, i, g[i])])[0]
    if node.op is list_concatenate:
        lengths = list_sizes(items)

        def add_piece(i: Symbolic, total: Symbolic, start: Symbolic) -> Sequence[Symbolic]:
            stop = start + cast(lengths[i], dtype=lengths.dtype, kind=Kind.WEAK)
            return _add_at(builder, total, i, g[start:stop]), stop

        return lambda total: builder.repeat(lengths.shape[0], [total, 0], add_piece)[0]
    return list_drop(g, rest[0])  # type: ignore[no-any-return]  # a write or a drop hides what the slot held
