"""A persistent pool of native threads, written in generated code so that it never needs the GIL.

Every thread has a slot holding a range of tasks. It works through its own from the front, so the same
thread meets the same data in one loop after another, and then steals from the back of the others'. A task is
claimed just before it is run, so nobody waits for a thread that is asleep or descheduled and has claimed none.
"""

import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ....system import around_fork, fair_share
from .. import platform
from ..jit import linking
from ..llvm.builder import COLD, Closure, LLFunction, LLModule
from ..llvm.indices import minimum
from ..llvm.target import host_target
from ..llvm.values import BOOL, I32, I64, PTR, Index, LLValue
from . import workspace

MAX_THREADS = 256
_MAX_TASKS = 2**31 - 1
_WORKER_STACK_BYTES = 8 * 2**20
_PAUSES_PER_YIELD = 512
_YIELDS_BEFORE_SLEEP = 32  # With the above, a few hundred microseconds.

# Offsets in 64-bit words. Fields that different threads write lie 128 bytes apart.
_THREADS, _STARTED, _BUSY, _PENDING, _SLOTS = 0, 1, 16, 32, 48
_RANGE, _FUNCTION, _CONTEXT, _ASLEEP, _MONITOR = 0, 1, 2, 3, 16
_SLOT_WORDS = _MONITOR + platform.MONITOR_WORDS
_POOL_BYTES = 8 * (_SLOTS + MAX_THREADS * _SLOT_WORDS)


@functools.cache
def thread_count() -> int:
    """`TOSTATIC_NUM_THREADS`, or else this process's share of the cores. The caller counts as one."""
    setting = os.environ.get("TOSTATIC_NUM_THREADS")
    if not setting:
        return min(fair_share(), MAX_THREADS)
    if not setting.strip().isdecimal() or int(setting) < 1:
        raise ValueError(f"TOSTATIC_NUM_THREADS must be a positive integer, not {setting!r}")
    return min(int(setting), MAX_THREADS)


def running_thread_count(fn: LLFunction) -> LLValue:
    """`thread_count()`, of the process that runs the code."""
    fn.module.imports.update(_pool().addresses)
    return _field(fn, _THREADS).load()


@contextmanager
def parallel_for(fn: LLFunction, count: Index, captured: Sequence[LLValue]) -> Iterator[Closure]:
    """Run a closure for each task in `range(count)`, in any order, and wait for all.

    Its arguments are the task and the number of its thread, which is below `thread_count()` and which no other
    task of this loop has at the same time. When the pool is busy, the caller runs every task itself.
    """
    with fn.closure(captured, I64, I64) as body:
        yield body
    run_tasks(fn, body.address, body.environment, count)


def run_tasks(fn: LLFunction, function: LLValue, context: LLValue, count: Index) -> None:
    """`parallel_for` over a ready-made `void function(context, task, thread)`."""
    if isinstance(count, int) and count == 1:
        fn.call(function, None, context, 0, 0)
    else:
        fn.module.imports.update(_pool().addresses)
        fn.call("tostatic.parallel_for", None, function, context, count)


@functools.cache
def _pool() -> linking.Code:
    code = linking.library(host_target(), _define_pool)
    ctypes.c_int64.from_address(code["tostatic.pool"] + 8 * _THREADS).value = thread_count()
    # A forked child has none of the workers, so it forgets them and starts its own.
    after_count = code["tostatic.pool"] + 8 * _STARTED
    around_fork(after_in_child=lambda: ctypes.memset(after_count, 0, _POOL_BYTES - 8 * _STARTED))
    return code


def _define_pool(module: LLModule) -> None:
    module.zeroed("tostatic.pool", _POOL_BYTES, export=True)
    with module.function("drain", None, [I64]) as fn:
        _drain(fn, *fn.arguments)
    with module.function("worker", PTR, [PTR], attributes=COLD) as fn:
        _work(fn, fn.arguments[0].cast(I64))
    with module.function("tostatic.parallel_for", None, [PTR, PTR, I64], export=True, attributes=COLD) as fn:
        _dispatch(fn, *fn.arguments)


def _dispatch(fn: LLFunction, function: LLValue, context: LLValue, count: LLValue) -> None:
    threads = _field(fn, _THREADS).load()
    with fn.when((count > 1) & (count <= _MAX_TASKS) & (threads > 1)), fn.when(_swap_if(_field(fn, _BUSY), 0, 1)):
        with fn.when(_field(fn, _STARTED).load().eq(0), unlikely=True):
            _start_workers(fn, threads)
        _publish(_field(fn, _PENDING), count)
        sharers = minimum(threads, count)
        with fn.range(sharers - 1, -1, -1) as thread:
            slot = _slot(fn, thread)
            slot[_FUNCTION], slot[_CONTEXT] = function.cast(I64), context.cast(I64)
            _publish(slot + _RANGE, (count * (thread + 1) // sharers) << 32 | count * thread // sharers)
            _wake(fn, slot)
        fn.call("drain", None, 0)
        with fn.loop() as leave_if:
            with fn.range(0, 8 * _PAUSES_PER_YIELD):
                leave_if(_observe(_field(fn, _PENDING)).eq(0))
                _pause(fn)
            platform.yield_thread(fn)
        _publish(_field(fn, _BUSY), 0)
        fn.ret()
    with fn.range(0, count) as task:
        fn.call(function, None, context, task, 0)


def _drain(fn: LLFunction, thread: LLValue) -> None:
    """Run tasks until no slot has any."""
    threads = _field(fn, _THREADS).load()
    with fn.range(thread, thread + threads) as position:
        slot = _slot(fn, fn.select(position < threads, position, position - threads))
        is_own = position.eq(thread)
        finished = fn.variable(0)
        with fn.loop() as leave_if:
            tasks = _observe(slot + _RANGE)
            first, stop = _ends(tasks)
            leave_if(first >= stop)
            # The job cannot end while a claimed task is pending, so its function and context stay put.
            with fn.when(_swap_if(slot + _RANGE, tasks, tasks + fn.select(is_own, 1, -(1 << 32)))):
                task = fn.select(is_own, first, stop - 1)
                fn.call(slot[_FUNCTION].cast(PTR), None, slot[_CONTEXT].cast(PTR), task, thread)
                finished.value += 1
        with fn.when(finished.value > 0):
            fn.instruction(I64, f"atomicrmw sub {_field(fn, _PENDING)}, {finished.value} release")


def _work(fn: LLFunction, thread: LLValue) -> None:
    slot = _slot(fn, thread)
    workspace.keep_on_stack(fn)
    with fn.loop():
        with fn.loop() as leave_if:
            with fn.range(0, _YIELDS_BEFORE_SLEEP):
                with fn.range(0, _PAUSES_PER_YIELD):
                    leave_if(_has_tasks(slot))
                    _pause(fn)
                platform.yield_thread(fn)
            _sleep(fn, slot)
        fn.call("drain", None, thread)


def _sleep(fn: LLFunction, slot: LLValue) -> None:
    monitor = platform.Monitor(slot + _MONITOR)
    monitor.lock()
    _publish(slot + _ASLEEP, 1)
    with fn.loop() as leave_if:
        leave_if(_has_tasks(slot) | _observe(slot + _ASLEEP).eq(0))
        monitor.wait()
    _publish(slot + _ASLEEP, 0)
    monitor.unlock()


def _wake(fn: LLFunction, slot: LLValue) -> None:
    """Never block: a worker caught on its way to sleep misses this job, and the others take its tasks."""
    monitor = platform.Monitor(slot + _MONITOR)
    with fn.when(_observe(slot + _ASLEEP).ne(0)), fn.when(monitor.try_lock()):
        _publish(slot + _ASLEEP, 0)
        monitor.unlock()
        monitor.notify()


def _start_workers(fn: LLFunction, threads: LLValue) -> None:
    """A worker that the system refuses to start is one more that never claims a task."""
    with fn.range(1, threads) as thread:
        platform.Monitor(_slot(fn, thread) + _MONITOR).initialize()
        platform.start_thread(fn.symbol("worker"), thread.cast(PTR), _WORKER_STACK_BYTES)
    _field(fn, _STARTED).store(1)


def _field(fn: LLFunction, offset: Index) -> LLValue:
    return fn.symbol("tostatic.pool", I64.pointer) + offset


def _slot(fn: LLFunction, thread: LLValue) -> LLValue:
    return _field(fn, _SLOTS + thread * _SLOT_WORDS)


def _ends(tasks: LLValue) -> tuple[LLValue, LLValue]:
    return tasks & 0xFFFFFFFF, tasks >> 32


def _has_tasks(slot: LLValue) -> LLValue:
    first, stop = _ends(_observe(slot + _RANGE))
    return first < stop


def _observe(word: LLValue) -> LLValue:
    return word.fn.instruction(I64, f"load atomic i64, {word} acquire, align 8")


def _publish(word: LLValue, new: Index) -> None:
    word.fn.line(f"store atomic {word.fn.value(new)}, {word} release, align 8")


def _swap_if(word: LLValue, expected: Index, new: Index) -> LLValue:
    fn = word.fn
    pair = fn.instruction(I64, f"cmpxchg {word}, {fn.value(expected)}, {fn.value(new)} acq_rel acquire")
    return fn.instruction(BOOL, f"extractvalue {{i64, i1}} {pair.text}, 1")


def _pause(fn: LLFunction) -> None:
    if fn.module.target.is_x86:
        fn.call("llvm.x86.sse2.pause", None)
    else:
        fn.call("llvm.aarch64.isb", None, fn.constant(I32, 15))
