"""Emits the statements that hold no body."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir import Node
from ...loops.ir.expressions import Buffer
from ...loops.ir.statements import (
    Allocate,
    CallHost,
    CallProcedure,
    Check,
    ConstantArray,
    FixedError,
    Free,
    FusedKernel,
    Intrinsic,
    Let,
    MatMul,
    Name,
    Passed,
    Retain,
    Safepoint,
    Statement,
    StoreElement,
    Unshare,
    names_in,
)
from ..llvm.values import F64, I64, LLValue
from ..math.elements import part_type, part_types, parts, store
from ..runtime import heap
from ..runtime.context import CALL_HOOK, CONSTANTS, DEPTH_LEFT, call_hook, words
from .environment import EmitEnv, FailureSite
from .expressions import address, byte_count, element, noncomplex
from .intrinsics import emit_intrinsic, emit_matmul
from .kernels import emit_kernel
from .passing import bind_block, read_record, record_words, write_record

_WORK_OF_A_CALL = 64


def emit_simple(env: EmitEnv, s: Statement) -> None:
    match s:
        case Let():
            env.bind(s.result.atom, *parts(element(env, s.value)))
        case StoreElement():
            store(address(env, s.target.view), s.target.dtype, element(env, s.value))
        case Check():
            _fail_unless(env, noncomplex(env, s.condition), s.cause, s.arguments)
        case Allocate():
            _allocate(env, s.buffer, s.on_stack)
        case Free():
            heap.release(env.context, env.block(s.buffer))
        case Retain():
            heap.retain(env.block(s.buffer))
        case Unshare():
            contents = env.block(s.source.buffer), address(env, s.source.view), byte_count(env, s.source)
            bind_block(env, s.result, env.require_block(heap.unshare(env.context, *contents)))
        case ConstantArray():
            data = words(env.context[CONSTANTS])[len(env.linkage.constants)]
            env.bind(s.buffer, data.cast(part_type(s.buffer.dtype).pointer))
            env.linkage.constants.append(s.data)
        case Safepoint():
            env.safepoint(env.index(s.work))
        case FusedKernel():
            emit_kernel(env, s)
        case MatMul():
            emit_matmul(env, s)
        case Intrinsic():
            emit_intrinsic(env, s)
        case CallHost():
            _call_host(env, s)
        case CallProcedure():
            _call_procedure(env, s)
        case _:
            raise TypeError(f"a {type(s).__name__} cannot be emitted")


def _allocate(env: EmitEnv, buffer: Buffer, on_stack: bool) -> None:
    if on_stack:
        assert isinstance(buffer.size, int)
        env.bind(buffer, env.stack(part_type(buffer.dtype), buffer.size * len(part_types(buffer.dtype))))
    else:
        size = env.byte_count(buffer.shape, buffer.dtype.itemsize)
        bind_block(env, buffer, env.require_block(heap.allocate(env.context, size)))


def _fail_unless(env: EmitEnv, holds: LLValue, cause: Node | FixedError, arguments: Sequence[Passed] = ()) -> None:
    with env.fn.when(~holds, unlikely=True):
        values: list[LLValue] = []
        positions: dict[Name, int] = {}
        for name in env.in_order(names_in(*arguments)):
            positions[name] = len(values)
            values += env.parts(name)[: 1 if isinstance(name, Buffer) else 2]
        record = env.scratch(len(values))
        for position, value in enumerate(values):
            record[position] = value.cast(F64).bitcast(I64) if value.type.kind == "f" else value.cast(I64)
        env.fn.call("tostatic.fail", None, env.context, len(env.linkage.failures), record, len(values))
        env.linkage.failures.append(FailureSite(cause, arguments, positions))
        env.fn.jump(env.exit)


def _call_host(env: EmitEnv, call: CallHost) -> None:
    record = env.scratch(max(record_words(call.arguments), record_words(call.results)))
    write_record(env, record, call.arguments, gives_references=False)
    env.require_ok(call_hook(env.context, CALL_HOOK, len(env.linkage.host_calls), record))
    env.linkage.host_calls.append(call)
    read_record(env, record, call.results)


def _call_procedure(env: EmitEnv, call: CallProcedure) -> None:
    context, depth_left = env.context, env.context[DEPTH_LEFT]
    _fail_unless(env, depth_left > 0, FixedError(RecursionError, "maximum recursion depth exceeded", call.node.source))
    arguments = env.scratch(record_words(call.arguments) + record_words(call.results))
    results = arguments + record_words(call.arguments)
    write_record(env, arguments, call.arguments, gives_references=True)
    context[DEPTH_LEFT] = depth_left - 1
    env.safepoint(_WORK_OF_A_CALL)
    env.require_ok(env.fn.call(env.linkage.symbols[call.callee], I64, context, arguments, results))
    context[DEPTH_LEFT] = depth_left
    read_record(env, results, call.results)
