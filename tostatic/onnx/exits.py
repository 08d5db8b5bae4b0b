"""Removes what a program does after an error. A failed run of an ONNX model gives nothing, and cannot go on."""

from __future__ import annotations

from tostatic_runtime import passes
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import (
    CALL,
    ON_ERROR,
    SAFEPOINT,
    TRY,
    Forwarded,
    Node,
    Program,
    Try,
    inline_calls,
    rewrite_nodes,
)
from tostatic_runtime.ir.functions import calls_in
from tostatic_runtime.ops.primitives.warning import warnings_of


def without_exits(program: Program) -> Program:
    """A copy with no call, warning, safepoint, landing pad or `try`. Refuses recursion, and a handler that may run."""
    program = inline_calls(program).clone()
    rewrite_nodes(program.body, lambda node: [] if node.op in (SAFEPOINT, warnings_of) else None)
    ops = {node.op for node in program.body.walk()}
    if CALL in ops or TRY in ops:
        _refuse_calls_and_handlers(passes.optimize(program))
    rewrite_nodes(program.body, _without_error_path)
    return program


def _without_error_path(node: Node) -> list[Node] | Forwarded | None:
    if node.op is TRY:
        return Forwarded(Try(node).body.yields, Try(node).body.nodes)
    return [] if node.op is ON_ERROR else None


def _refuse_calls_and_handlers(optimized: Program) -> None:
    if call := next((call for function in optimized.functions for call in calls_in(function.body)), None):
        cure = "write it as a loop, or ship it with `ts.save`."
        raise UnsupportedError("ONNX has no recursion.", cure, source=call.source)
    if pad := next((pad for node in optimized.body.walk() if node.op is TRY for pad in Try(node).pads), None):
        raise UnsupportedError(
            "This may raise an error that a `try` or a `with` would catch, and ONNX cannot go on after an error.",
            "test for the case with `if`, or ship it with `ts.save`.",
            source=pad.node.source,
        )
