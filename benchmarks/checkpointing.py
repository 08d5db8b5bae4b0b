"""Gradients whose history does not fit: a long wave simulation in 1 GB, and `sweeps` within the size of a cache.

python -m benchmarks.checkpointing [wave] [sweeps]
"""

import math
import resource
import sys

import numpy as np

import tostatic as ts

from .measure import in_fresh_process, peak_memory, time_in_turns, timed
from .report import duration, megabytes, ratio, table
from .slice_writes import sweeps

SIDE, STEPS, SHORT_STEPS, LIMIT = 500, 5000, 200, 10**9


def waves(speed, start, steps):
    u, previous = start.copy(), start.copy()
    for _ in range(steps):
        centre, following = u[1:-1, 1:-1], np.zeros_like(u)
        curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * centre
        following[1:-1, 1:-1] = 2.0 * centre - previous[1:-1, 1:-1] + 0.1 * speed[1:-1, 1:-1] * curvature
        u, previous = following, u
    return np.sum(u**2)


def wave_gradient(steps, repeats, limit=None):
    """The time for a step, and the peak of resident memory. With no `limit` for `ulimit -v`, everything is stored."""
    if limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    slope = ts.to_static(ts.value_and_grad(waves), gradient_memory=None if limit else math.inf)
    speed, start = np.random.default_rng(0).random((2, SIDE, SIDE))
    assert np.isfinite(slope(speed, start, steps)[1]).all()
    best = min(timed(lambda: slope(speed, start, steps))[0] for _ in range(repeats))
    return best / steps, peak_memory()


def wave():
    stored = in_fresh_process(wave_gradient, SHORT_STEPS, 10)
    limited = in_fresh_process(wave_gradient, STEPS, 2, LIMIT)
    rows = {f"{SHORT_STEPS} steps, all stored": stored, f"{STEPS:,} steps, default settings, `ulimit -v` 1 GB": limited}
    return [
        {"Wave gradient": name, "A step": duration(time), "Ratio": ratio(time / stored[0]), "Peak": megabytes(peak)}
        for name, (time, peak) in rows.items()
    ]


def sweeps_in_blocks():
    u = np.random.default_rng(0).random((1000, 1000))
    budgets = {"all stored": math.inf, "128 MB": 2**27, "32 MB": 2**25}
    functions = [
        ts.to_static(sweeps),
        *(ts.to_static(ts.value_and_grad(sweeps), gradient_memory=x) for x in budgets.values()),
    ]
    forward, *times = (timing.seconds for timing in time_in_turns(*(lambda fn=fn: fn(u) for fn in functions)))
    return [
        {"`sweeps` gradient": name, "Time": duration(time), "Of the forward run": ratio(time / forward)}
        for name, time in zip(budgets, times, strict=True)
    ]


if __name__ == "__main__":
    parts = {"wave": wave, "sweeps": sweeps_in_blocks}
    for name in sys.argv[1:] or parts:
        print(table(parts[name]()), end="\n\n")
