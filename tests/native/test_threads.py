import ctypes
import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.llvm.values import I64, PTR
from tostatic_runtime.backends.cpu.runtime.threads import parallel_for, thread_count

CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)


@functools.cache
def compiled():
    module = LLModule()
    with module.function("count", None, [I64.pointer, I64, I64, I64], export=True) as fn:
        cells, rounds, rows, columns = fn.arguments
        with fn.range(0, rounds), parallel_for(fn, rows, [cells, columns]) as outer:
            cells, columns = outer.captured
            with parallel_for(outer.fn, columns, [cells + outer.arguments[0] * columns]) as inner:
                inner.captured[0][inner.arguments[0]] += 1
    with module.function("each", None, [PTR, I64], export=True) as fn:
        callback, count = fn.arguments
        with parallel_for(fn, count, [callback]) as task:
            task.fn.call(task.captured[0], None, task.arguments[1])
    code = linking.load(module)
    count = code.function("count", None, ctypes.c_void_p, *[ctypes.c_int64] * 3)
    return count, code.function("each", None, CALLBACK, ctypes.c_int64)


def counts_right(rounds, rows, columns):
    cells = np.zeros(rows * columns + 1, np.int64)
    compiled()[0](cells.ctypes.data, rounds, rows, columns)
    return (cells[:-1] == rounds).all() and cells[-1] == 0


def threads_that_meet():
    """Each task waits for all the others, so every thread must take one."""
    barrier, seen = threading.Barrier(thread_count(), timeout=20), []
    time.sleep(0.05)  # The workers go to sleep.
    compiled()[1](CALLBACK(lambda thread: seen.append((thread, barrier.wait())[0])), thread_count())
    return sorted(seen)


def in_new_process(scenario, threads):
    environment = {**os.environ, "TOSTATIC_NUM_THREADS": str(threads)}
    return subprocess.run(
        [sys.executable, __file__, scenario], env=environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("shape", [(0, 1), (1, 1), (2, 1), (3, 5), (1, 7), (1000, 1)])
def test_every_task_runs_once(shape):
    assert counts_right(2000, *shape)


def many_callers():
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda rows: counts_right(3000, rows, 2), range(40)))


def sleep_and_wake():
    for _ in range(3):
        assert threads_that_meet() == list(range(thread_count()))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def fork_and_exit_while_busy():
    threading.Thread(target=counts_right, args=(2**60, 4, 1), daemon=True).start()
    assert counts_right(1000, 4, 1)
    if (child := os.fork()) == 0:
        os._exit(not (threads_that_meet() == list(range(thread_count())) and counts_right(1000, 9, 1)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("scenario", ["many_callers", "sleep_and_wake", "fork_and_exit_while_busy"])
def test_in_a_process_of_its_own(scenario, threads):
    result = in_new_process(scenario, threads)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("setting", ["0", "many"])
def test_a_bad_thread_count_is_named(setting):
    assert "TOSTATIC_NUM_THREADS must be a positive integer" in in_new_process("many_callers", setting).stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
