"""The Jacobian-vector product: puts beside each node the nodes of its tangents.

Tangents are companions of their values, so they follow every branch, loop, handler and call, and nothing is stored.
Several directions may go at once. Each tangent then has a leading axis for them, and the values are computed once.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...analysis.activity import active_values, useful_values
from ...errors import GradientError
from ...ir import BOOL, Block, Descriptor, Function, Kind, Node, Program, Tracking, Value, callee_of, loop_block
from ...ir.exits import empty_pad
from ...ir.functions import calls_in, functions_called
from ...ir.rewriter import take_as_arguments
from ...ops.backward.unused import has_pole
from ...ops.primitives.conversion import cast, track
from ...ops.primitives.lists import (
    list_concatenate,
    list_drop,
    list_get,
    list_put,
    list_stack,
)
from ...ops.primitives.shapes import filled
from ...ops.staging.symbolic import Symbolic, rule_operand
from ...passes import remove_dead_code
from ..batch.batcher import Batcher
from ..batch.builder import Unbatchable
from ..batch.row_loop import stack_rows
from ..companions import Companions
from .masks import result_masks
from .rules import READ_MASKS, Push, result_tangents


class Tangent(NamedTuple):
    value: Value
    mask: Value | None = None  # which of its elements may be other than zero; None if all may


class _Role(enum.Enum):
    TANGENT = enum.auto()
    MASK = enum.auto()


_RULES = {_Role.TANGENT: result_tangents, _Role.MASK: result_masks}
_LIST_OPS = list_get, list_put, list_drop, list_stack, list_concatenate, track


def jvp(
    block: Block,
    seeds: Mapping[Value, Tangent],
    outputs: Sequence[Value],
    directions: Value | None = None,
    *,
    is_strict: bool = False,
) -> list[Value]:
    """Add tangent code to a block, and give the tangent of each of `outputs`. `seeds` are defined before the block.

    With `directions`, every tangent has a leading axis of that length, which is at least 1. An op with no rule is
    refused now if it is sure to run or `is_strict`, and else when it runs.
    """
    active = active_values(block.nodes, seeds)
    functions = _own_functions(block, active)
    active = active_values(block.nodes, seeds) if functions else active
    moving = active & useful_values(block.nodes, outputs)
    masked = moving & useful_values(block.nodes, _before_poles([block, *(each.body for each in functions)], moving))
    forward = _Forward(functions, moving, masked, seeds, directions, None if is_strict else block)
    block.yields = list(outputs)
    forward.extend(block, [(k, _Role.TANGENT) for k in range(len(outputs))])
    forward.extend_functions()
    if directions:
        _hand_down(directions, block, functions)
    tangents, block.yields = block.yields[len(outputs) :], []
    return tangents


def _own_functions(block: Block, active: set[Value]) -> list[Function]:
    """Point the active calls at copies of their functions, which no other code calls."""
    calls = [call for call in calls_in(block) if not active.isdisjoint(call.outputs)]
    copy = Program("calls", Block(nodes=calls)).clone()
    for call, copied in zip(calls, copy.body.nodes, strict=True):
        call.attrs = copied.attrs
    return functions_called(copy.body)


def _hand_down(value: Value, block: Block, functions: Sequence[Function]) -> None:
    """Make a value that these functions read from outside a parameter of each."""
    for body in [block, *(function.body for function in functions)]:
        for call in calls_in(body):
            call.inputs += [value] * (callee_of(call) in functions)
        if body is not block:
            take_as_arguments(body, [value])


def _before_poles(blocks: Sequence[Block], moving: set[Value]) -> list[Value]:
    nodes = [node for block in blocks for node in block.walk() if not moving.isdisjoint(node.outputs)]
    rows = ((node, list(map(rule_operand, node.inputs))) for node in nodes if node.op.elementwise)
    found = [x for node, operands in rows for k, x in enumerate(node.inputs) if has_pole(node.op, operands, k)]
    return found + [x for node in nodes if node.op in READ_MASKS for x in node.inputs]


class _Forward(Companions[_Role]):
    def __init__(
        self,
        functions: Sequence[Function],
        moving: Collection[Value],
        masked: Collection[Value],
        seeds: Mapping[Value, Tangent],
        directions: Value | None,
        top: Block | None,
    ) -> None:
        """With `top`, a refusal in any other block waits until it is reached."""
        self.moving, self.masked, self.directions, self.top = moving, masked, directions, top
        self.tracking = max((seed.value.type.tracking for seed in seeds.values()), default=Tracking.PLAIN)
        super().__init__(functions)
        self.reassoc = self.finite = True
        for value, seed in seeds.items():
            self.companions |= {(value, role): x for role, x in zip(_Role, seed, strict=True) if x}

    def roles_of(self, value: Value) -> list[_Role]:
        return [_Role.TANGENT] * (value in self.moving) + [_Role.MASK] * (value in self.masked)

    def type_of(self, type: Descriptor, role: _Role) -> Descriptor:
        extra = [self.directions.type.known] if self.directions else []
        kind = Kind.ARRAY if type.shape or extra else Kind.SCALAR
        form: dict[str, Any] = {"kind": kind, "shape": (*extra, *type.shape)}
        if type.kind is Kind.LIST:  # with the directions last, a list is stacked or concatenated as its value is
            form = {"item_kind": kind, "shape": (*type.shape, *extra)}
        if role is _Role.MASK:
            return type.but(**form, dtype=BOOL, tracking=min(type.tracking, Tracking.TENSOR))
        return type.but(**form, tracking=max(type.tracking, self.tracking))

    def default(self, value: Value, role: _Role) -> Value:
        type, fill = self.type_of(value.type, role), role is _Role.MASK and value in self.moving
        extra = [Symbolic(self.directions)] if self.directions else []
        if type.kind is not Kind.LIST:
            return self._declared(filled(fill, type.dtype, (*extra, *Symbolic(value).shape)), type)
        return self._mapped(value, type, lambda item: filled(fill, type.dtype, (*item.shape, *extra)))

    def _mapped(self, value: Value, type: Descriptor, change: Callable[[Any], Any]) -> Value:
        """A list of this type, with `change(item)` in the place of each item of `value`."""
        return self._declared(self.each_item(Symbolic(value), change, type), type)

    def after_op(self, node: Node) -> None:
        for role in _Role:
            needed = [role in self.roles_of(value) for value in node.outputs]
            if not any(needed):
                continue
            try:
                is_on_list = node.op in _LIST_OPS and node.inputs[0].type.kind is Kind.LIST
                found = [self._of_list_op(node, role)] if is_on_list else self._of_op(node, role, needed)
            except GradientError as error:
                error.source = node.source
                if self.top in (None, self.block):
                    raise
                self.block.nodes.append(empty_pad(node.source))  # since no handler takes a refusal
                return self.raise_when_reached(error)
            self.source = node.source
            for value, companion in zip(node.outputs, found, strict=True):
                if companion is not None:
                    self.companions[value, role] = self._declared(companion, self.type_of(value.type, role))

    def _of_op(self, node: Node, role: _Role, needed: Sequence[bool]) -> Sequence[Any]:
        def rule(*given: Any) -> list[Any]:
            tangents, masks = given[: len(node.inputs)], given[len(node.inputs) :]
            found = _RULES[role](Push(self, node, tangents, masks, needed))
            return [x if on else None for x, on in zip(found, needed, strict=True)]

        if node.blocks:
            raise GradientError(f"`{node}` has no rule for forward mode.", "apply `ts.stop_gradient` to its results.")
        given = [self.companions.get((value, each)) for each in _Role for value in node.inputs]
        if not any(given[: len(node.inputs)]):
            return [None] * len(needed)
        return self._in_each_direction(rule, given) if self.directions else rule(*(x and Symbolic(x) for x in given))

    def _in_each_direction(self, rule: Callable[..., list[Any]], given: Sequence[Value | None]) -> list[Any]:
        assert self.directions
        with self.inside(loop_block([])) as block:
            found = rule(*(x and self._in_direction(x, Symbolic(block.args[0])) for x in given))
            block.yields = [self.lift(x) for x in found if x is not None]
        remove_dead_code(block)
        batched = iter(self._for_all_rows(block, self.directions))
        return [None if x is None else next(batched) for x in found]

    def _in_direction(self, companion: Value, k: Symbolic) -> Any:
        if (type := companion.type).kind is not Kind.LIST:
            return Symbolic(companion)[k]
        own = type.but(shape=type.shape[:-1], item_kind=Kind.ARRAY if type.shape[:-1] else Kind.SCALAR)
        return Symbolic(self._mapped(companion, own, lambda item: item[..., k]))

    def _for_all_rows(self, body: Block, count: Value) -> list[Value]:
        batcher = Batcher()
        try:
            with batcher.active():
                stacks = batcher.rows(body, 0, count)
        except Unbatchable:
            return stack_rows(self, body, count)
        self.block.nodes += batcher.block.nodes
        return stacks

    def _of_list_op(self, node: Node, role: _Role) -> Any:
        items, *rest = node.inputs
        if node.op is list_put:
            item: Any = Symbolic(self.companion(rest[1], role))
            rest[1] = self.lift(np.moveaxis(item, 0, -1) if self.directions else item)
        found = node.op(self.companion(items, role), *rest, **node.attrs)
        return np.moveaxis(found, -1, 0) if self.directions and found.kind is not Kind.LIST else found

    def _declared(self, companion: Any, type: Descriptor) -> Value:
        """As a value of this type. It has its value's sizes, which the ops that made it may not have proved."""
        value = self.lift(companion)
        if type.kind is not Kind.LIST and (value.type.kind, value.type.dtype) != (type.kind, type.dtype):
            value = self.lift(cast(value, dtype=type.dtype, kind=type.kind))
        if value.type.shape == type.shape:
            return value
        return self.append(track, [value], {"tracking": value.type.tracking}).add_output(
            value.type.but(shape=type.shape)
        )
