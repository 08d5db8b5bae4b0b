"""Memory that each thread keeps for packing the operands of products, since its stack may be small."""

import ctypes
import functools

from .emit import Function
from .values import I32, I64, PTR, U8, Type, Value

BYTES = 640 * 1024


def find(fn: Function) -> Value:
    """This thread's workspace, which is freed when the thread ends. Null if the first use finds no memory."""
    found = fn.variable(fn.call("pthread_getspecific", PTR, _key(fn)))
    with fn.when(found.value.eq(0), unlikely=True):
        found.value = fn.call("aligned_alloc", PTR, 64, BYTES)
        fn.call("pthread_setspecific", I32, _key(fn), found.value)
    return found.value


def part(fn: Function, element: Type, count: int, *, offset: int = 0) -> Value:
    """`count` elements, from `offset` bytes on. A program that needs any has called `find` first, and checked."""
    assert offset + count * element.size <= BYTES
    return (find(fn) + offset).cast(element.pointer)


def keep_on_stack(fn: Function) -> None:
    """For a worker of the pool, whose stack is large and which never ends."""
    fn.call("pthread_setspecific", I32, _key(fn), fn.stack(U8, BYTES))


def _key(fn: Function) -> Value:
    fn.module.imports["tostatic.workspace_key"] = ctypes.addressof(_new_key())
    return fn.symbol("tostatic.workspace_key", I64.pointer).load()


@functools.cache
def _new_key() -> ctypes.c_int64:
    key, libc = ctypes.c_int64(), ctypes.CDLL(None)
    if error := libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise OSError(error, "no key is left for thread-specific data")
    return key
