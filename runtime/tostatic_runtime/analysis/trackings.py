"""Finds the values that are Tensors, or need a gradient, on some paths only.

A descriptor has the highest tracking of any path, so what it claims may be false on the path that is taken.
"""

from __future__ import annotations

from collections.abc import Collection

from ..ir import (
    CALL,
    IF,
    ON_ERROR,
    TRY,
    WHILE,
    Block,
    Kind,
    LandingPad,
    Loop,
    Node,
    Tracking,
    Value,
    callee_of,
)
from ..ir.functions import functions_called
from ..ops.primitives.conversion import detach
from ..ops.primitives.effects import hook
from ..ops.primitives.lists import (
    list_concatenate,
    list_new,
    list_put,
    list_stack,
)
from .aliases import passed_along, passed_by_call

Claim = tuple[Value, Tracking]  # that the value has at least this tracking
LEVELS = Tracking.TENSOR, Tracking.GRADIENT
STACKING = list_stack, list_concatenate


class UncertainTrackings:
    """The claims that a descriptor makes, but that are false on some path. No path reads the `placeholders`."""

    def __init__(self, body: Block, placeholders: Collection[Value] = ()) -> None:
        self.body, self.placeholders = body, placeholders
        self.may_be_false: set[Claim] = set()
        self.functions = functions_called(body)
        if any(node.blocks or node.op in (list_put, CALL) for node in body.nodes):
            self._spread()

    def __contains__(self, claim: Claim) -> bool:
        return claim[0].type.tracking >= claim[1] and claim in self.may_be_false

    def _spread(self) -> None:
        has_tensors = any(value.type.tracking for node in self.body.walk() for value in node.outputs)
        for level in reversed(LEVELS) if has_tensors else ():
            self.may_be_false.update((arg, level) for arg in self.body.args if arg.type.tracking < level)
            count = None
            while count != len(self.may_be_false):
                count = len(self.may_be_false)
                for block in [self.body, *(function.body for function in self.functions)]:
                    self._visit(block, level)

    def _visit(self, block: Block, level: Tracking) -> None:
        for node in block.nodes:
            if node.op is WHILE:
                self.may_be_false.add((Loop(node).index, level))
            elif node.op is ON_ERROR:
                self.may_be_false.add((LandingPad(node).error, level))
            elif node.blocks and node.outputs and node.op not in (IF, TRY):
                raise NotImplementedError(f"the tracking of values cannot be followed through `{node}`")
            for inner in node.blocks if node.op is not hook else ():
                self._visit(inner, level)
            if joins := (passed_by_call(node) if is_followed(node) else passed_along(node)).items():
                failing = [value for value, met in joins if any((each, level) in self.may_be_false for each in met)]
            else:
                failing = [value for value in node.outputs if self._may_be_below(value, level)]
            self.may_be_false.update((value, level) for value in failing)

    def _may_be_below(self, value: Value, level: Tracking) -> bool:
        if value in self.placeholders or (value.producer and value.producer.op is list_new):
            return False
        if value.type.tracking < level:
            return True
        causes = causes_of(value, level)
        return bool(causes) and self.may_be_false.issuperset(causes)


def is_followed(node: Node) -> bool:
    """Whether it is a call whose callee was built for the trackings of its operands. Any other counts as an op."""
    pairs = zip(node.inputs, callee_of(node).parameters, strict=False) if node.op is CALL else ()
    return node.op is CALL and all(operand.type.tracking <= parameter.tracking for operand, parameter in pairs)


def causes_of(value: Value, level: Tracking) -> list[Claim]:
    """The result of an op has at least `level` if any of these holds. If there are none, it always has."""
    node = value.producer
    assert node
    if node.op is detach and node.attrs["tracking"] is Tracking.TENSOR:  # it leaves an ndarray an ndarray
        return [(x, level) for x in node.inputs if x.type.tracking]
    has_lists = any(x.type.kind is Kind.LIST for x in [value, *node.inputs])
    if "tracking" in node.attrs or (has_lists and node.op not in STACKING):
        return []
    level = Tracking.GRADIENT if value.type.kind is Kind.WEAK else level  # a Python number is a Tensor only then
    return [(x, level) for x in node.inputs if x.type.tracking >= level]
