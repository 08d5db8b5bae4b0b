"""Values that are Tensors, or need a gradient, on some paths only.

A descriptor has the highest tracking of any path. Where the path that is taken matters, the program also computes a
*flag*: a bool that says whether a value reaches a given level of tracking. A tensor array has a flag for each item.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..eager import Tensor
from ..eager.boxes import boxed
from ..ir import BOOL, IF, WHILE, Block, Descriptor, Kind, Node, Tracking, Value, conform, weak
from ..ir.op import InternalOp
from ..ops.primitives.conversion import cast, detach
from ..ops.primitives.lists import (
    list_attrs,
    list_concatenate,
    list_drop,
    list_get,
    list_length,
    list_new,
    list_put,
    list_stack,
)
from ..ops.staging.symbolic import Staging, Symbolic
from ..passes import remove_dead_code

Fact = tuple[Value, Tracking]  # that the value reaches this level
Flagged = Sequence[tuple[int, Tracking]]  # the output and the level that each of a program's last outputs is a flag of
_LEVELS = Tracking.TENSOR, Tracking.GRADIENT
_STACKING = list_stack, list_concatenate

# The flag of its operand, until `add_flags` puts that in its place.
reaches = InternalOp("reaches", lambda x, level: True, lambda x, level: weak(BOOL), effect=True)


class Doubts:
    """Finds the facts that a descriptor states, but that may be false. No path reads the `placeholders`."""

    def __init__(self, body: Block, placeholders: Collection[Value] = ()) -> None:
        self.body, self.placeholders = body, placeholders
        self.may_fail: set[Fact] = set()
        if any(node.blocks or node.op is list_put for node in body.nodes):
            self._spread()

    def __contains__(self, fact: Fact) -> bool:
        return fact[0].type.tracking >= fact[1] and fact in self.may_fail

    def _spread(self) -> None:
        has_tensors = any(value.type.tracking for node in self.body.walk() for value in node.outputs)
        for level in reversed(_LEVELS) if has_tensors else ():
            self.may_fail.update((arg, level) for arg in self.body.args if arg.type.tracking < level)
            count = None
            while count != len(self.may_fail):
                count = len(self.may_fail)
                self._visit(self.body, level)

    def _visit(self, block: Block, level: Tracking) -> None:
        for node in block.nodes:
            for inner in node.blocks if node.op in (IF, WHILE) else ():
                self.may_fail.update((index, level) for index in inner.args[:1])
                self._visit(inner, level)
            if joins := list(handed_on(node)):
                failing = [value for value, met in joins if any((each, level) in self.may_fail for each in met)]
            else:
                failing = [value for value in node.outputs if self._may_be_below(value, level)]
            self.may_fail.update((value, level) for value in failing)

    def _may_be_below(self, value: Value, level: Tracking) -> bool:
        if value in self.placeholders or (value.producer and value.producer.op is list_new):
            return False
        if value.type.tracking < level:
            return True
        causes = _causes(value, level)
        return bool(causes) and self.may_fail.issuperset(causes)


def handed_on(node: Node) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Each value that `node` only passes along, with the values that it, or an item of it, may be."""
    if node.op is IF:
        yield from ((value, [arm.yields[k] for arm in node.blocks]) for k, value in enumerate(node.outputs))
    elif node.op is WHILE:
        (body,), (limit, go, *starts) = node.blocks, node.inputs
        makes_a_trip = go.constant and (limit.constant or 0) > 0
        for output, arg, start, last in zip(node.outputs, body.args[1:], starts, body.yields[1:], strict=True):
            yield output, [last] if makes_a_trip else [start, last]
            yield arg, [start, last]
    elif node.op in (list_put, list_get, list_drop):
        yield node.output, [node.inputs[0], *node.inputs[2:]]


def _causes(value: Value, level: Tracking) -> list[Fact]:
    """The result of an op reaches `level` if any of these holds. If there are none, it always does."""
    node = value.producer
    assert node
    if node.op is detach and node.attrs["tracking"] is Tracking.TENSOR:  # it leaves an ndarray an ndarray
        return [(x, level) for x in node.inputs if x.type.tracking]
    has_lists = any(x.type.kind is Kind.LIST for x in [value, *node.inputs])
    if "tracking" in node.attrs or (has_lists and node.op not in _STACKING):
        return []
    level = Tracking.GRADIENT if value.type.kind is Kind.WEAK else level  # a Python number is a Tensor only then
    return [(x, level) for x in node.inputs if x.type.tracking >= level]


def add_flags(doubts: Doubts, written: Collection[int]) -> Flagged:
    """Give the program an output for each doubt about one of its outputs. A write leaves its target's class alone."""
    body = doubts.body
    facts = ((k, level) for k in range(len(body.yields)) for level in _LEVELS[k in written :])
    flagged = [(k, level) for k, level in facts if (body.yields[k], level) in doubts]
    if flagged or any(node.op is reaches for node in body.walk()):
        _Flags(doubts).extend(body, [(body.yields[k], level) for k, level in flagged])
        remove_dead_code(body)
    return flagged


class _Flags(Staging):
    """Computes a flag for every doubt. Most of them are dead code."""

    def __init__(self, doubts: Doubts) -> None:
        super().__init__()
        self.doubts, self.checked = doubts, False
        self.flags: dict[Fact, Value] = {}

    def extend(self, block: Block, yielded: Sequence[Fact]) -> None:
        nodes, block.nodes = block.nodes, []
        with self.inside(block), self.active():
            for node in nodes:
                self.source = node.source
                self._add(node)
            block.yields = [*block.yields, *map(self._flag, yielded)]

    def _add(self, node: Node) -> None:
        facts = [(k, level) for k, v in enumerate(node.outputs) for level in _LEVELS if (v, level) in self.doubts]
        if node.op is reaches:
            flag = self._flag((node.inputs[0], node.attrs["level"]))
            node.op, node.inputs, node.attrs = cast, [flag], {"dtype": BOOL, "kind": Kind.WEAK}
        elif node.op is IF:
            for arm in node.blocks:
                self.extend(arm, [(arm.yields[k], level) for k, level in facts])
        elif node.op is WHILE:
            facts = self._carry(node)
        self.block.nodes.append(node)
        for k, level in facts:
            value = node.outputs[k]
            is_yielded = node.op in (IF, WHILE)
            self.flags[value, level] = node.add_output(_flag_type(value)) if is_yielded else self._of_op(value, level)

    def _carry(self, loop: Node) -> list[tuple[int, Tracking]]:
        (body,) = loop.blocks
        args, starts, lasts = body.args[1:], loop.inputs[2:], body.yields[1:]
        facts = [(k, level) for k, arg in enumerate(args) for level in _LEVELS if (arg, level) in self.doubts]
        for k, level in facts:
            loop.inputs.append(self._flag((starts[k], level)))
            self.flags[args[k], level] = body.add_arg(_flag_type(args[k]))
        self.extend(body, [(lasts[k], level) for k, level in facts])
        return facts

    def _of_op(self, value: Value, level: Tracking) -> Value:
        node = value.producer
        assert node
        if node.op in (list_put, list_get, list_drop):
            items, position, *item = node.inputs
            flags = [self._flag((x, level)) for x in [items, *item]]
            return self.emit(node.op, [flags[0], position, *flags[1:]], {})[0]
        first, *others = (Symbolic(self._flag(cause)) for cause in _causes(value, level))
        if node.op in _STACKING:
            (first,) = self.repeat(list_length(first), [False], lambda i, seen: [seen | list_get(first, i)])
        for other in others:
            first = first | other
        return first.value

    def _flag(self, fact: Fact) -> Value:
        if fact in self.doubts:
            return self.flags[fact]
        value, level = fact
        holds = value.type.tracking >= level
        if value.type.kind is not Kind.LIST:
            return self.const(holds)
        empty = list_new(**list_attrs(weak(BOOL)))
        if value.producer and value.producer.op is list_new:
            return self.lift(empty)
        return self.repeat(list_length(value), [empty], lambda i, flags: [list_put(flags, i, holds)])[0].value


def _flag_type(value: Value) -> Descriptor:
    return Descriptor(Kind.LIST, BOOL, item_kind=Kind.WEAK) if value.type.kind is Kind.LIST else weak(BOOL)


def lower(outputs: list[Any], values: Sequence[Value], flagged: Flagged, *, has_boxes: bool) -> None:
    """Take the flags off `outputs`, and make each what they say. A box keeps its gradient, as a NumPy value does."""
    for k, level in reversed(flagged):
        flag = outputs.pop()
        if kind := values[k].type.item_kind:
            pairs = zip(outputs[k], flag, strict=True)
            outputs[k] = [x if holds else _below(level, x, kind, has_boxes) for x, holds in pairs]
        elif not flag:
            outputs[k] = _below(level, outputs[k], values[k].type.kind, has_boxes)


def _below(level: Tracking, x: Any, kind: Kind, has_boxes: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    if has_boxes and not x.stop_gradient:
        return boxed(x, kind) if level is Tracking.TENSOR else x
    if level is Tracking.GRADIENT and kind is not Kind.WEAK:
        return x.detach()
    return conform(np.asarray(x.numpy()), kind)  # a copy, since the backward program may read the Tensor
