"""Emission: walks scheduled procedures, and writes their LLVM.

It makes only the choices that are the CPU's: vector lanes, streaming stores, where work is counted, and outlining.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...loops.ir.statements import CallProcedure, MatMul, Procedure, Statement
from ..llvm.builder import LLFunction, LLModule
from ..llvm.values import I64, LLValue
from ..runtime import heap, stack, workspace
from ..runtime.context import RECURSION_LIMIT, STACK_LIMIT, STATUS, WORDS, Status
from . import bodies
from .calls import DEPTH_LEFT, parameter_types, receive_parameters
from .environment import EmitEnv, Linkage, SharedFrame
from .passing import read_record, write_record

ENTRY = "entry"


def emit_procedures(module: LLModule, procedures: Sequence[Procedure], *, stops_anywhere: bool = True) -> Linkage:
    """The first is exported as `ENTRY`. No symbol has a name that the user chose."""
    symbols = {procedure: f"procedure.{k}" if k else ENTRY for k, procedure in enumerate(procedures)}
    linkage = Linkage(symbols, stops_anywhere)
    for procedure, symbol in symbols.items():
        parameters = [WORDS] * 3 if symbol == ENTRY else parameter_types(procedure.body.arguments)
        with module.function(symbol, I64, parameters, export=symbol == ENTRY) as fn:
            _emit_procedure(fn, procedure, linkage)
    return linkage


def _emit_procedure(fn: LLFunction, procedure: Procedure, linkage: Linkage) -> None:
    env, emitter, body = EmitEnv(fn, linkage), bodies.BodyEmitter(), procedure.body
    statements = [statement for root in procedure.roots() for statement in root.walk()]
    frame, frame_size, block = SharedFrame(), f"{linkage.symbols[procedure]}.frame_size", None
    if len(statements) > bodies.LONGEST_BODY:
        with fn.when((block := heap.allocate(env.context, fn.symbol(frame_size, WORDS).load())).eq(0), unlikely=True):
            fn.ret(env.context[STATUS])
        env.frame = frame, heap.data_of(block)
    if any(isinstance(statement, MatMul) for statement in statements):
        env.fail_if(workspace.find(fn).eq(0), Status.NO_MEMORY)
    is_entry = linkage.symbols[procedure] == ENTRY
    results = _enter(env, procedure, statements) if is_entry else receive_parameters(env, body.arguments)
    emitter.body(env, body)
    write_record(env, results, body.yields, gives_references=True)
    env.finish(block)
    if env.frame:
        fn.module.table(frame_size, I64, [frame.size])
    for name, piece, attributes in emitter.pieces:
        fn.module.definitions[name] = piece.fn.definition(name, attributes)


def _enter(env: EmitEnv, entry: Procedure, statements: Sequence[Statement]) -> LLValue:
    """Gives the record for the results."""
    context, arguments, results = env.fn.arguments
    read_record(env, arguments, entry.body.arguments)
    if any(isinstance(statement, CallProcedure) for statement in statements):
        context[STACK_LIMIT] = stack.limit(env.fn)
        env.bind(DEPTH_LEFT, context[RECURSION_LIMIT])
    return results
