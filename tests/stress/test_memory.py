"""Resident memory stays flat, and an allocation that cannot succeed is a MemoryError."""

import contextlib
import gc
import itertools
import math
import resource
import sys

import numpy as np
import pytest

import tostatic as ts
from stress.processes import in_own_process, status_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

W = ts.Parameter(np.random.default_rng(0).normal(size=(32, 32)) / 6)
X = np.random.default_rng(1).normal(size=(32, 32))
MB = 2**20


def refuse(x):
    raise KeyError(x.shape)


@ts.to_static
def states(x, fault):
    """Each `fault` from 1 to 4 raises in a way of its own, with arrays and a list alive."""
    found = []
    for _ in range(2 + fault % 2):
        x = np.tanh(x @ W)
        found.append(x)
    if fault == 1:
        raise ValueError(f"the corner is {x[0, 0].item()}")
    if fault == 2:
        ts.host_call(refuse, x)
    if fault == 3:
        x = x + np.linalg.cholesky(-np.eye(32) * fault)
    return (np.stack(found)[fault // 4 * 9] * x).sum()


def call(fault=0):
    return states(X, np.int64(fault))


def failing(fault, error):
    with contextlib.suppress(error):
        call(fault)
        raise AssertionError("it did not raise")


_numbers = itertools.count()
CALLS = {
    "backward": lambda: call().backward(),
    "dropped": call,
    "retained": lambda: call().backward(retain_graph=True),
    "second order": lambda: ts.grad(call(), [W], create_graph=True)[0].sum().backward(),
    "raise": lambda: failing(1, ValueError),
    "host call": lambda: failing(2, KeyError),
    "callback": lambda: failing(3, np.linalg.LinAlgError),
    "native check": lambda: failing(4, IndexError),
}


def short_lived():
    table, offset = ts.Parameter(X), next(_numbers) % 4
    ts.to_static(lambda x: (x * table + offset).sum())(X).backward()


def growth(step, count):
    """In resident bytes and in Python's objects, after a fifth as many steps to warm up."""
    readings = []
    for steps in (count // 5, count):
        for _ in range(steps):
            step()
        while gc.collect():  # A finaliser can leave garbage of its own, as closing LLVM's engine does on Python 3.14.
            pass
        readings.append(np.array([status_bytes("VmRSS"), len(gc.get_objects())]))
    return readings[1] - readings[0]


def repeat_everything():
    for name, step, count in [*((name, step, 300) for name, step in CALLS.items()), ("functions", short_lived, 30)]:
        resident, objects = growth(step, count)
        assert resident < MB and objects < count / 2, (name, resident, objects)


def test_memory_is_flat():
    """A leaked array would show as 2 MB. `python -m benchmarks.endurance` makes 100,000 calls of each kind."""
    in_own_process(repeat_everything)


@contextlib.contextmanager
def headroom(size):
    """As under `ulimit -v`."""
    gc.collect()  # or what a later collection frees would be more room
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def square(n):
    return np.ones((n, n))


def doubled(n):
    x = X[0]
    for _ in range(n):
        x = np.concatenate([x, x])
    return x


def listed(n):
    return np.stack([X * k for k in range(n)])


def taped(n):
    x = X * W
    for _ in range(n):
        x = np.tanh(x * W)
    return x.sum()


def run_out_of_memory():
    for fn in (square, doubled, listed, taped):
        static = ts.to_static(fn, gradient_memory=math.inf)
        expected = static(np.int64(2)).tolist()
        with headroom(40 * MB):
            for n in (2**20, 2**32, 2**62):  # the last two overflow when they are multiplied
                with pytest.raises(MemoryError, match=f"array in `{fn.__name__}`"):
                    static(np.int64(n))
                np.ones(20 * MB, np.uint8)  # what the call took has been given back
            assert static(np.int64(2)).tolist() == expected


def compile_without_memory():
    static = ts.to_static(lambda x: np.tanh(x) + np.cos(x))
    with headroom(2 * MB), pytest.raises(MemoryError):
        static(X)
    np.testing.assert_allclose(static(X), np.tanh(X) + np.cos(X), atol=1e-14)


def start_no_workers():
    static, x = ts.to_static(lambda x: np.sin(x).sum(), input_spec=[ts.InputSpec([None], "f8")]), np.ones(2**20)
    static(x[:9])
    threads = status_bytes("Threads")
    with headroom(4 * MB):
        assert np.isclose(static(x), np.sin(1) * len(x))
    assert status_bytes("Threads") == threads


def under_a_limit():
    start_no_workers()
    compile_without_memory()
    run_out_of_memory()


def test_an_allocation_that_cannot_succeed_is_a_memory_error():
    in_own_process(under_a_limit, TOSTATIC_NUM_THREADS="4")


def squares(x):
    for _ in range(50):
        x = x * x
    return np.sum(x)


def give_back_a_nested_calls_heap():
    large, small, x = ts.to_static(ts.value_and_grad(squares)), ts.to_static(np.sum), np.ones(1_200_000)

    def call_large():
        for _ in range(3):
            large(x)

    ts.to_static(lambda: ts.host_call(call_large))()
    kept = status_bytes("VmRSS")
    for _ in range(70):
        small(x[:9])
    assert kept - status_bytes("VmRSS") > 100 * MB


def test_a_heap_that_no_call_uses_any_more_is_trimmed():
    in_own_process(give_back_a_nested_calls_heap)


def shots(speed, count):
    total = 0.0
    for shot in range(count):
        wave, time = speed * shot, 0.0
        while time < 1000:
            wave, time = np.sin(wave) * speed + 0.1, time + 1 + 1e-9 * wave[0]
        total += wave.sum()
    return total


def differentiate_under_a_limit():
    """To keep every step would take 800 MB, and one shot 400 MB."""
    speed = np.linspace(0.1, 0.9, 50_000)
    stored = ts.to_static(ts.grad(shots), gradient_memory=math.inf)
    expected = stored(speed[[0, -1]], np.int64(2))
    with headroom(200 * MB):
        np.testing.assert_allclose(ts.to_static(ts.grad(shots))(speed, np.int64(2))[[0, -1]], expected)
        with pytest.raises(MemoryError, match=r"390\.6 KB .* holds \d+\.\d MB.*test_memory\.py:.*gradient_memory"):
            stored(speed, np.int64(2))


def test_by_default_nested_loops_are_differentiated_in_the_memory_that_is_left():
    in_own_process(differentiate_under_a_limit)
