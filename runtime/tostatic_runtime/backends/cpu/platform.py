"""All that generated code asks of the operating system. This is for POSIX; `system.py` has what Python code asks."""

from __future__ import annotations

import ctypes
import mmap
import time

from .llvm.builder import LLFunction
from .llvm.values import I32, I64, PTR, Index, LLValue

MONITOR_WORDS = 32  # a mutex and a condition variable
_CONDITION = 16
_ALIGNMENT = 64
_HUGE_BYTES = 4 * 2**20  # From here on NumPy asks for huge pages too.


# Memory and time, in generated code


def allocate_aligned(fn: LLFunction, size: Index) -> LLValue:
    """Memory that starts on a cache line, or null."""
    found = fn.stack(PTR)
    failed = fn.call("posix_memalign", I32, found, _ALIGNMENT, size).ne(0)
    return fn.select(failed, fn.constant(PTR, 0), found[0])


def free_aligned(memory: LLValue) -> None:
    memory.fn.call("free", None, memory)


def can_allocate(fn: LLFunction, size: Index) -> LLValue:
    """Whether `malloc` has this much to give at present."""
    slot = fn.stack(PTR)
    fn.line(f"store volatile {(memory := fn.call('malloc', PTR, size))}, {slot}")  # or LLVM would assume that it has
    fn.call("free", None, memory)
    return memory.cast(I64).ne(0)


def prefer_huge_pages(memory: LLValue, size: LLValue) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with (fn := memory.fn).when(size >= _HUGE_BYTES):
            page = (memory.cast(I64) + mmap.PAGESIZE) & -mmap.PAGESIZE
            fn.call("madvise", I32, page.cast(PTR), size - mmap.PAGESIZE, fn.constant(I32, mmap.MADV_HUGEPAGE))


def monotonic_nanoseconds(fn: LLFunction) -> LLValue:
    clock = fn.stack(I64, 2)
    fn.call("clock_gettime", I32, fn.constant(I32, time.CLOCK_MONOTONIC), clock)
    return clock[0] * 10**9 + clock[1]


# Threads, in generated code


def start_thread(function: LLValue, argument: LLValue, stack_bytes: int) -> None:
    """Nothing happens if the system refuses."""
    fn = function.fn
    handle, attributes = fn.stack(PTR), fn.stack(I64, 16)
    fn.call("pthread_attr_init", I32, attributes)
    fn.call("pthread_attr_setstacksize", I32, attributes, stack_bytes)
    fn.call("pthread_create", I32, handle, attributes, function, argument)
    fn.call("pthread_attr_destroy", I32, attributes)


def yield_thread(fn: LLFunction) -> None:
    fn.call("sched_yield", I32)


def stack_bounds(fn: LLFunction) -> tuple[LLValue, LLValue]:
    """The lowest address and the size of this thread's stack; the size is 0 if the system does not tell."""
    thread = fn.call("pthread_self", PTR)
    if not hasattr(ctypes.CDLL(None), "pthread_getattr_np"):  # macOS
        size = fn.call("pthread_get_stacksize_np", I64, thread)
        return fn.call("pthread_get_stackaddr_np", I64, thread) - size, size
    attributes, bounds = fn.stack(I64, 16), fn.stack(I64, 2)
    bounds[0] = bounds[1] = 0
    with fn.when(fn.call("pthread_getattr_np", I32, thread, attributes).eq(0)):
        fn.call("pthread_attr_getstack", I32, attributes, bounds, bounds + 1)
        fn.call("pthread_attr_destroy", I32, attributes)
    return bounds[0], bounds[1]


def get_thread_local(key: LLValue) -> LLValue:
    return key.fn.call("pthread_getspecific", PTR, key)


def set_thread_local(key: LLValue, pointer: LLValue) -> None:
    key.fn.call("pthread_setspecific", I32, key, pointer)


class Monitor:
    """A mutex and its condition variable, in `MONITOR_WORDS` words."""

    def __init__(self, words: LLValue) -> None:
        self.fn, self.mutex, self.condition = words.fn, words, words + _CONDITION

    def initialize(self) -> None:
        self.fn.call("pthread_mutex_init", I32, self.mutex, self.fn.constant(PTR, 0))
        self.fn.call("pthread_cond_init", I32, self.condition, self.fn.constant(PTR, 0))

    def lock(self) -> None:
        self.fn.call("pthread_mutex_lock", I32, self.mutex)

    def try_lock(self) -> LLValue:
        return self.fn.call("pthread_mutex_trylock", I32, self.mutex).eq(0)

    def unlock(self) -> None:
        self.fn.call("pthread_mutex_unlock", I32, self.mutex)

    def wait(self) -> None:
        self.fn.call("pthread_cond_wait", I32, self.condition, self.mutex)

    def notify(self) -> None:
        self.fn.call("pthread_cond_signal", I32, self.condition)
