"""Clocks, memory gauges, and the fresh processes that they are read in."""

import concurrent.futures
import faulthandler
import multiprocessing
import os
import pathlib
import re
import resource
import statistics
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import optree

_SECONDS, _SECONDS_A_SAMPLE, _FEWEST_SAMPLES = 0.4, 0.01, 5
_MOST_SECONDS = 120  # for one process
# These hold NumPy to slower kernels, or make every import compile its source.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


class Timing(NamedTuple):
    seconds: float  # the median, once it is warm
    first: float
    answer: list


class Disagreement(Exception):
    """Two ways to compute the same thing gave different answers."""


def in_fresh_process(function, *args, cache=None):
    """`function(*args)` in a new interpreter, whose machine-code cache is `cache` or else empty."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TOSTATIC_CACHE_DIR=cache or empty):
        for name in _HANDICAPS:
            os.environ.pop(name, None)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_with_time_limit, function, *args).result()


def _with_time_limit(function, *args):
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    return function(*args)


def timed(call, repeats=1):
    """The seconds that one call takes, and the last result."""
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    return (time.perf_counter() - start) / repeats, result


def time_in_turns(*calls):
    """A `Timing` for each call. They take turns, so that a busy moment slows them alike."""
    firsts = [(seconds, summary(result)) for seconds, result in map(timed, calls)]
    repeats = [max(1, int(_SECONDS_A_SAMPLE / min(timed(call)[0] for _ in range(2)))) for call in calls]
    rounds, deadline = [], time.perf_counter() + _SECONDS * len(calls)
    while len(rounds) < _FEWEST_SAMPLES or time.perf_counter() < deadline:
        rounds.append([timed(call, count)[0] for call, count in zip(calls, repeats, strict=True)])
    samples = zip(*rounds, strict=True)
    return [Timing(statistics.median(seconds), *first) for seconds, first in zip(samples, firsts, strict=True)]


def summary(result):
    """Each array in a result, cut down to about a thousand elements spread all over it."""
    leaves = [np.ravel(x.numpy() if hasattr(x, "numpy") else np.asarray(x)) for x in optree.tree_leaves(result)]
    return [leaf[:: len(leaf) // 1000 | 1].copy() for leaf in leaves]


def check_agreement(name, answers):
    """`answers` maps each contender to its `summary`. Integers must be equal, and floats close for their precision."""
    (first, expected), *others = answers.items()
    for other, found in others:
        if len(found) != len(expected) or not all(map(_is_close, expected, found)):
            raise Disagreement(f"{first} and {other} disagree on {name}")


def _is_close(a, b):
    tolerance = max({"float32": 2e-3, "float64": 1e-7}.get(x.dtype.name, 0) for x in (a, b))
    return a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a)


def peak_memory():
    """The most bytes that this process has had resident."""
    status = pathlib.Path("/proc/self/status")
    if status.exists():  # On Linux, `ru_maxrss` starts from the parent's peak.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
