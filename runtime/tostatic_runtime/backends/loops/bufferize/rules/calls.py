"""Calls of the program's own functions."""

from __future__ import annotations

from .....ir import CALL, Node, callee_of
from ...ir.statements import CallProcedure, Passed
from ..carries import Crossing, hand_over, receive
from ..scope import BlockScope
from .registry import rule


@rule(CALL)
def _call(scope: BlockScope, node: Node) -> list[Passed]:
    arguments = hand_over(scope, node.inputs, [Crossing() for _ in node.inputs])
    received = [receive(scope, value.type, Crossing(is_shared=True)) for value in node.outputs]
    callee = scope.lowering.procedures[callee_of(node)]
    scope.builder.append(CallProcedure(callee, arguments, [binding for binding, _ in received], node))
    return [held for _, held in received]
