"""Emits the statements that hold no body, and have no error path."""

from __future__ import annotations

from ...loops.ir.expressions import Buffer
from ...loops.ir.statements import (
    Allocate,
    ConstantArray,
    CountWork,
    Free,
    FusedKernel,
    Intrinsic,
    Let,
    MatMul,
    Retain,
    Statement,
    StoreElement,
    Unshare,
)
from ..math.elements import part_type, part_types, parts, store
from ..runtime import heap
from ..runtime.context import CONSTANTS, words
from .environment import EmitEnv
from .expressions import address, byte_count, element
from .intrinsics import emit_intrinsic, emit_matmul
from .kernels import emit_kernel
from .passing import bind_block


def emit_simple(env: EmitEnv, s: Statement) -> None:
    match s:
        case Let():
            env.bind(s.result.atom, *parts(element(env, s.value)))
        case StoreElement():
            store(address(env, s.target.view), s.target.dtype, element(env, s.value))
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
            data = words(data)[0] if s.buffer.dtype.hasobject else data
            env.bind(s.buffer, data.cast(part_type(s.buffer.dtype).pointer))
            env.linkage.constants.append(s.data)
        case CountWork():
            env.count_work(env.index(s.work))
        case FusedKernel():
            emit_kernel(env, s)
        case MatMul():
            emit_matmul(env, s)
        case Intrinsic():
            emit_intrinsic(env, s)
        case _:
            raise TypeError(f"a {type(s).__name__} cannot be emitted")


def _allocate(env: EmitEnv, buffer: Buffer, on_stack: bool) -> None:
    if on_stack:
        assert isinstance(buffer.size, int)
        env.bind(buffer, env.stack(part_type(buffer.dtype), buffer.size * len(part_types(buffer.dtype))))
    else:
        size = env.byte_count(buffer.shape, buffer.dtype.itemsize)
        bind_block(env, buffer, env.require_block(heap.allocate(env.context, size)))
