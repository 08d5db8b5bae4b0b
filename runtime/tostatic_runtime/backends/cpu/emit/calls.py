"""Emits calls: of the host, and of the program's own procedures."""

from __future__ import annotations

from ....ir.sizes import Atom
from ...loops.ir.statements import Binding, CallHost, CallProcedure
from ..llvm.values import I64, LLType, LLValue
from ..runtime.context import CALL_HOOK, WORDS, call_hook
from .environment import EmitEnv
from .failures import FailureEmitter
from .passing import bind_parts, flattened, part_types_of, read_record, record_words, write_record

DEPTH_LEFT = Atom("depth_left")  # how many more calls may nest


def call_host(env: EmitEnv, call: CallHost, failures: FailureEmitter) -> None:
    record = env.scratch(max(record_words(call.arguments), record_words(call.results)))
    write_record(env, record, call.arguments, gives_references=False)
    status = call_hook(env.context, CALL_HOOK, len(env.linkage.host_calls), record)
    env.linkage.host_calls.append(call)
    failures.unless_ok(env, status, call)
    read_record(env, record, call.results)


def parameter_types(arguments: list[Binding]) -> list[LLType]:
    """Any procedure but the entry is `status f(context, depth left, record of results, *parts of its arguments)`."""
    return [WORDS, I64, WORDS, *(type for binding in arguments for type in part_types_of(binding))]


def receive_parameters(env: EmitEnv, arguments: list[Binding]) -> LLValue:
    """Gives the record for the results."""
    _, depth_left, results, *parts = env.fn.arguments
    env.bind(DEPTH_LEFT, depth_left)
    for binding in arguments:
        count = len(part_types_of(binding))
        bind_parts(env, binding, binding, parts[:count])
        del parts[:count]
    return results


def call_procedure(env: EmitEnv, call: CallProcedure, failures: FailureEmitter) -> None:
    fn, results = env.fn, env.call_results(record_words(call.results))
    parts = [
        fn.coerce(part, type)
        for item, binding in zip(call.arguments, call.callee.body.arguments, strict=True)
        for part, type in zip(flattened(env, item, binding), part_types_of(binding), strict=True)
    ]
    status = fn.call(env.linkage.symbols[call.callee], I64, env.context, env.parts(DEPTH_LEFT)[0] - 1, results, *parts)
    failures.unless_ok(env, status, call)
    read_record(env, results, call.results)
