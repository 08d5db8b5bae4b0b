"""Calls of the program's own functions."""

from __future__ import annotations

from .....ir import BOOL, CALL, Node, callee_of
from ...ir.statements import CallProcedure, CountWork, FixedError, Passed
from ..carries import PassingMode, pass_values, receive
from ..scope import BlockScope
from .registry import rule

_WORK_OF_A_CALL = 128


@rule(CALL)
def _call(scope: BlockScope, node: Node) -> list[Passed]:
    _require_room(scope, node)
    usage, pad = scope.usage, scope.usage.live.pads.get(node)
    if pad and not callee_of(node).errors:  # so the pad's arrays need not outlive the check
        pad = scope.builder.error_path = None
    values = [value for value in node.inputs if value not in usage.references]
    with scope.keeping(usage.live.free_values(pad.body) if pad else ()):
        passed = iter(pass_values(scope, values, [PassingMode(may_be_part=True) for _ in values]))
        for memory in usage.stores_of(node):
            scope.preserve_readers(scope.lowering.donated[memory])
    arguments = [scope.array(value) if value in usage.references else next(passed) for value in node.inputs]
    received = [receive(scope, value.type, PassingMode(is_shared=True)) for value in node.outputs]
    callee = scope.lowering.procedures[callee_of(node)]
    scope.builder.append(CallProcedure(callee, arguments, [binding for binding, _ in received]))
    return [held for _, held in received]


def _require_room(scope: BlockScope, node: Node) -> None:
    """All the calls of one activation start from the same depth, so only the first on each path asks."""
    if not any(outer.has_room_to_call for outer in scope.enclosing()):
        scope.has_room_to_call = True
        too_deep = FixedError(RecursionError, "maximum recursion depth exceeded", node.source)
        scope.builder.check(scope.intrinsic("has_room_to_call", BOOL), too_deep)
        scope.builder.append(CountWork(_WORK_OF_A_CALL))
