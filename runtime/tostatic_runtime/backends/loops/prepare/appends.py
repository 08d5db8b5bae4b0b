"""Preallocation: a list that a counted loop appends to, and that is then only stacked, is an array from the start.

A tensor array takes a block of memory for each item, which for a few numbers costs more than computing them.
"""

from __future__ import annotations

from typing import Any

from ....analysis.cost import likely_bytes
from ....analysis.integers import induction_step
from ....analysis.uses import UseIndex
from ....ir import INT, WHILE, Block, Edits, Kind, Loop, LoopCarry, Node, Value, sizes
from ....ops.primitives.conversion import cast
from ....ops.primitives.elementwise import maximum
from ....ops.primitives.indexing import ALL, SLOT, keep_axes, update
from ....ops.primitives.lists import list_length, list_new, list_put, list_stack
from ....ops.primitives.shapes import concatenate, filled
from ....ops.staging.replacing import staged_for
from ....ops.staging.symbolic import Symbolic

_LARGEST_ITEM = 1024  # bytes
_MOST_UNUSED = 2**26  # bytes that may be allocated for iterations which an error then prevents


def preallocate_lists(body: Block) -> None:
    loops = [Loop(node) for node in body.walk() if node.op is WHILE and Loop(node).is_counted]
    uses, edits = UseIndex(body), Edits()
    for loop in loops:
        firsts = {carry.result: items for carry in loop.carries if (items := _first_items(loop, carry)) is not None}
        chosen = [c for c in loop.carries if c.result in firsts and _is_only_stacked(loop, c, firsts, uses)]
        for carry in chosen:
            _as_array(loop, carry, firsts[carry.result], uses, edits)
    edits.apply(body.walk_blocks())


def _first_items(loop: Loop, carry: LoopCarry) -> list[Value] | None:
    """The items that a list has before the loop. None unless those are known, and each iteration appends one more."""
    items, start, write = list[Value](), carry.start.producer, carry.next.producer
    if write is None or write.op is not list_put or write.inputs[0] is not carry.arg:
        return None
    positions: list[int | None] = []
    while start and start.op is list_put:
        items.insert(0, start.inputs[2])
        positions.insert(0, start.inputs[1].constant)
        start = start.inputs[0].producer
    if start is None or start.op is not list_new or positions != list(range(len(items))):
        return None
    position = write.inputs[1]
    if position in loop.args:
        counter = loop.carry_of(position)
        return items if induction_step(counter) == 1 and counter.start.constant == len(items) else None
    return items if position is loop.index and not items else None


def _is_only_stacked(loop: Loop, carry: LoopCarry, firsts: dict[Value, list[Value]], uses: UseIndex) -> bool:
    """It may also be asked for its length, or get one last item on its way to be stacked."""

    def is_its_length(value: Value) -> bool:
        asked = value.producer.inputs[0] if value.producer and value.producer.op is list_length else None
        return asked in firsts and len(firsts[asked]) == len(firsts[carry.result])

    def is_allowed(node: Node) -> bool:
        if node.op is list_put:
            is_stacked = uses.count(node.output) == 1 and [x.op for x in uses.users(node.output)] == [list_stack]
            return is_stacked and is_its_length(node.inputs[1]) and node.inputs[2].type.shape == type.shape
        return node.op is list_length or (node.op is list_stack and (has_items or not node.errors))

    type, limit, users = carry.result.type, loop.limit.constant, uses.users(carry.result)
    has_items = bool(firsts[carry.result]) or (limit is not None and limit > 0)
    if not sizes.is_static(type.shape) or likely_bytes(type) > _LARGEST_ITEM or loop.limit.type.dtype != INT:
        return False
    if (limit is None or limit * likely_bytes(type) > _MOST_UNUSED) and any(x.errors for x in loop.body.walk()):
        return False
    is_private = uses.count(carry.arg) == uses.count(carry.next) == 1 and uses.count(carry.result) == len(users)
    return is_private and all(map(is_allowed, users))


def _iterations(loop: Loop) -> Any:
    if loop.limit.constant is not None:
        return max(int(loop.limit.constant), 0)
    return cast(maximum(loop.limit, 0), dtype=INT, kind=Kind.WEAK)


def _as_array(loop: Loop, carry: LoopCarry, firsts: list[Value], uses: UseIndex, edits: Edits) -> None:
    item, write = carry.result.type, carry.next.producer
    assert write
    with staged_for(loop.node, edits.before[loop.node]) as staging:
        staging.checked = False
        count = _iterations(loop) + len(firsts)
        start = filled(0, item.dtype, (count, *item.shape))
        for k, first in enumerate(firsts):
            start = update(start, first, key=(k, *[ALL] * item.ndim))
    arg, result = Value(start.type), Value(start.type, loop.node)
    with staged_for(write, edits.before[write]) as staging:
        staging.checked = False
        written = update(arg, write.inputs[2], write.inputs[1], key=(SLOT, *[ALL] * item.ndim))
    edits.erased.add(write)
    loop.set_carry(carry, start=start.value, arg=arg, next=written.value, result=result)
    for user in uses.users(carry.result):
        last = uses.users(user.output)[0] if user.op is list_put else user
        with staged_for(last, edits.before[last]) as staging:
            extra = [keep_axes(Symbolic(user.inputs[2]), (0,))] if user.op is list_put else []
            found = concatenate(result, *extra, axis=0) if extra else result
            staging.give(last.output, count if user.op is list_length else found)
        edits.erased |= {user, last}
