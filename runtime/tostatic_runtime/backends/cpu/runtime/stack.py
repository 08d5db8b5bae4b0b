"""How far a recursion may go down the stack of the thread that runs it."""

from __future__ import annotations

import ctypes
import functools

from ....system import new_thread_local
from .. import platform
from ..llvm.builder import COLD, LLFunction, LLModule
from ..llvm.indices import minimum
from ..llvm.values import I64, PTR, LLValue

# Kept free for the deepest frame, and for the LAPACK routines and host calls that it makes. At most half the stack.
_RESERVE = 2**19
_new_key = functools.cache(new_thread_local)


def pointer(fn: LLFunction) -> LLValue:
    return fn.call("llvm.stacksave.p0", PTR).cast(I64)


def limit(fn: LLFunction) -> LLValue:
    """No call may start below this address. Asking the system is slow, so each thread asks once."""
    fn.module.imports["tostatic.stack_key"] = ctypes.addressof(_new_key())
    if "stack_limit" not in fn.module:
        _define(fn.module)
    return fn.call("stack_limit", I64, fn.symbol("tostatic.stack_key", I64.pointer).load())


def _define(module: LLModule) -> None:
    with module.function("stack_limit", I64, [I64], attributes=COLD) as fn:
        (key,) = fn.arguments
        with fn.when(platform.get_thread_local(key).eq(0)):
            with fn.when((bounds := platform.allocate_aligned(fn, 16).cast(I64.pointer)).eq(0)):
                fn.ret(pointer(fn))
            bounds[0], bounds[1] = platform.stack_bounds(fn)
            platform.set_thread_local(key, bounds)
        bounds, here = platform.get_thread_local(key).cast(I64.pointer), pointer(fn)
        lowest, size = bounds[0], bounds[1]
        is_inside = (here > lowest) & (here <= lowest + size)  # A coroutine library may run us on a stack of its own.
        fn.ret(fn.select(is_inside, lowest + minimum(size >> 1, _RESERVE), here - _RESERVE))
