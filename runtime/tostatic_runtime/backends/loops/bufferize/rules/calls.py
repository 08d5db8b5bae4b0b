"""Calls of the program's own functions."""

from __future__ import annotations

from .....ir import CALL, Node, callee_of
from ...ir.statements import CallProcedure, Passed
from ..carries import PassingMode, pass_values, receive
from ..scope import BlockScope
from .registry import rule


@rule(CALL)
def _call(scope: BlockScope, node: Node) -> list[Passed]:
    arguments = pass_values(scope, node.inputs, [PassingMode() for _ in node.inputs])
    received = [receive(scope, value.type, PassingMode(is_shared=True)) for value in node.outputs]
    callee = scope.lowering.procedures[callee_of(node)]
    scope.builder.append(CallProcedure(callee, arguments, [binding for binding, _ in received], node))
    return [held for _, held in received]
