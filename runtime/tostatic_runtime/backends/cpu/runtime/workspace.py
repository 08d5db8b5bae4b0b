"""Memory that each thread keeps for packing the operands of products, since its stack may be small."""

import ctypes
import functools

from ....system import new_thread_local
from .. import platform
from ..llvm.builder import LLFunction
from ..llvm.values import I64, U8, LLType, LLValue

BYTES = 640 * 1024
_new_key = functools.cache(new_thread_local)


def find(fn: LLFunction) -> LLValue:
    """This thread's workspace, which is freed when the thread ends. Null if the first use finds no memory."""
    found = fn.variable(platform.get_thread_local(_key(fn)))
    with fn.when(found.value.eq(0), unlikely=True):
        found.value = platform.allocate_aligned(fn, BYTES)
        platform.set_thread_local(_key(fn), found.value)
    return found.value


def part(fn: LLFunction, element: LLType, count: int, *, offset: int = 0) -> LLValue:
    """`count` elements, from `offset` bytes on. A program that needs any has called `find` first, and checked."""
    assert offset + count * element.size <= BYTES
    return (find(fn) + offset).cast(element.pointer)


def keep_on_stack(fn: LLFunction) -> None:
    """For a worker of the pool, whose stack is large and which never ends."""
    platform.set_thread_local(_key(fn), fn.stack(U8, BYTES))


def _key(fn: LLFunction) -> LLValue:
    fn.module.imports["tostatic.workspace_key"] = ctypes.addressof(_new_key())
    return fn.symbol("tostatic.workspace_key", I64.pointer).load()
