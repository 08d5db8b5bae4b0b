"""The scenarios of `tests/stress` at full size: memory over many calls, and time on long programs and tapes.

    PYTHONPATH=tests python -m benchmarks.endurance [memory] [programs] [tape]

Times are CPU time. Programs are compiled with an empty cache, and the longest take minutes.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tostatic as ts
from stress import long_programs, test_memory

from .report import duration, table


def timed(run, *args):
    start = time.process_time()
    return run(*args), time.process_time() - start


def memory():
    steps = [*((name, step, 100_000) for name, step in test_memory.CALLS.items())]
    for name, step, count in [*steps, ("new functions", test_memory.short_lived, 1000)]:
        resident, objects = test_memory.growth(step, count)
        yield {"Calls": f"{count:,} x {name}", "Resident growth": f"{resident / 1e3:,.0f} KB", "Objects": str(objects)}


def long_program(form, ops, folder):
    fn, x = form(ops), ts.to_tensor(long_programs.X, stop_gradient=False)
    static, times = ts.to_static(fn), {}
    result, times["First call"] = timed(static, x)
    (slope,), times["First backward"] = timed(ts.grad, result.sum(), [x])
    _, times["Later, both"] = timed(lambda: ts.grad(static(x).sum(), [x]))
    (expected,), times["Eager, both"] = timed(lambda: ts.grad(fn(x).sum(), [x]))
    _, times["Save"] = timed(ts.save, static, folder / "long.tsp")
    _, times["Load"] = timed(ts.load, folder / "long.tsp")
    np.testing.assert_allclose(result.numpy(), fn(x).numpy(), 1e-6)
    np.testing.assert_allclose(slope.numpy(), expected.numpy(), 1e-6, 1e-300)
    return {"Form": form.__name__, "Ops": f"{ops:,}", **{title: duration(each) for title, each in times.items()}}


def programs():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOSTATIC_CACHE_DIR"] = folder
        for form in long_programs.FORMS:
            yield from (long_program(form, ops, Path(folder)) for ops in (2000, 20_000))


def chained(x, nodes):
    for _ in range(nodes):
        x = x * 1.00001
    return [x.sum()]


def tape():
    x = ts.to_tensor(np.ones(4), stop_gradient=False)
    for nodes in (10_000, 100_000):
        ends, built = timed(chained, x, nodes)
        ran, freed = timed(ends.pop().backward)[1], timed(chained(x, nodes).clear)[1]
        yield {"Nodes": f"{nodes:,}", "Build": duration(built), "Backward": duration(ran), "Free": duration(freed)}


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (memory, programs, tape)}
    for name in sys.argv[1:] or suites:
        print(table(list(suites[name]())), end="\n\n", flush=True)
