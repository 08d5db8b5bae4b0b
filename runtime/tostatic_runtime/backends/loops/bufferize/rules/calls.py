"""Calls of the program's own functions."""

from __future__ import annotations

from .....ir import BOOL, CALL, Node, callee_of
from ...ir.statements import CallProcedure, FixedError, Passed
from ..carries import PassingMode, pass_values, receive
from ..scope import BlockScope
from .registry import rule


@rule(CALL)
def _call(scope: BlockScope, node: Node) -> list[Passed]:
    too_deep = FixedError(RecursionError, "maximum recursion depth exceeded", node.source)
    scope.builder.check(scope.intrinsic("has_room_to_call", BOOL), too_deep)
    pad = scope.usage.live.pads.get(node)
    with scope.keeping(scope.usage.live.free_values(pad.body) if pad else ()):
        arguments = pass_values(scope, node.inputs, [PassingMode() for _ in node.inputs])
    received = [receive(scope, value.type, PassingMode(is_shared=True)) for value in node.outputs]
    callee = scope.lowering.procedures[callee_of(node)]
    scope.builder.append(CallProcedure(callee, arguments, [binding for binding, _ in received]))
    return [held for _, held in received]
