"""Emission: walks scheduled procedures, and writes their LLVM.

It makes only the choices that are the CPU's: vector lanes, streaming stores, where safepoints go, and outlining.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...loops.ir.statements import MatMul, Procedure
from ..llvm.builder import LLFunction, LLModule
from ..llvm.values import I64
from ..runtime import heap, workspace
from ..runtime.context import WORDS, Status
from . import bodies
from .environment import EmitEnv, Linkage, SharedFrame
from .passing import read_record, write_record

ENTRY = "entry"


def emit_procedures(module: LLModule, procedures: Sequence[Procedure]) -> Linkage:
    """The first is exported as `ENTRY`. No symbol has a name that the user chose."""
    linkage = Linkage({procedure: f"procedure.{k}" if k else ENTRY for k, procedure in enumerate(procedures)})
    for procedure, symbol in linkage.symbols.items():
        with module.function(symbol, I64, [WORDS, WORDS, WORDS], export=symbol == ENTRY) as fn:
            _emit_procedure(fn, procedure, linkage)
    return linkage


def _emit_procedure(fn: LLFunction, procedure: Procedure, linkage: Linkage) -> None:
    env, emitter, body = EmitEnv(fn, linkage), bodies.BodyEmitter(), procedure.body
    context, arguments, results = fn.arguments
    frame_size = f"{linkage.symbols[procedure]}.frame_size"
    if is_long := bodies.length_of(body) > bodies.LONGEST_BODY:
        frame = SharedFrame()
        block = env.require_block(heap.allocate(context, fn.symbol(frame_size, WORDS).load()))
        env.frame = frame, heap.data_of(block)
    if any(isinstance(statement, MatMul) for statement in body.walk()):
        env.fail_if(workspace.find(fn).eq(0), Status.NO_MEMORY)
    read_record(env, arguments, body.arguments)
    emitter.body(env, body)
    write_record(env, results, body.yields, gives_references=True)
    if is_long:
        heap.release(context, block)
        fn.module.table(frame_size, I64, [frame.size])
    env.finish()
    for name, piece, attributes in emitter.pieces:
        fn.module.definitions[name] = piece.fn.definition(name, attributes)
