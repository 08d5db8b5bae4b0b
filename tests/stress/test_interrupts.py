"""Ctrl-C, in native code and at any moment of a first call."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tostatic as ts
from stress.processes import in_own_process
from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.ir import active

RNG = np.random.default_rng(0)


def nothing(x, go):
    while go:
        pass
    return x


def scalars(x, go):
    total = 0
    while go:
        for k in range(4000):
            total = (3 * total + k) % 7
    return x + total


def costly_small_kernels(x, go):
    while go:
        x = np.arctan2(np.tan(x), x) + np.fmod(1e300, x + 1)
    return x


def products(x, go):
    while go:
        x = np.tanh(x @ x)
    return x


def kernels(x, go):
    while go:
        x = np.sin(x) + 1
    return x


def sorts(x, go):
    while go:
        x = np.sort(x)
    return x


def callbacks(x, go):
    while go:
        x = np.partition(x, 4)
    return x


LOOPS = {
    nothing: 1,
    scalars: 1,
    costly_small_kernels: 1000,
    products: (300, 300),
    kernels: 2**20,
    sorts: 9,
    callbacks: 9,
}


@contextlib.contextmanager
def interrupted():
    """The block gets Ctrl-C from a thread, which can send it only if the block lets the GIL go."""
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.thread_time()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.thread_time() - start < 2


def endless_loops():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for loop, shape in LOOPS.items():
        static, x = ts.to_static(loop), RNG.random(shape)
        static(x, np.False_)
        with interrupted():
            static(x, np.True_)
        np.testing.assert_array_equal(static(x, np.False_), x)
    long_backward_program()


def long_backward_program():
    @ts.to_static
    def total(x, n):
        def slow_hook(g):
            for _ in range(n):
                g = np.sin(g)
            return g

        y = x * 2
        y.register_hook(slow_hook)
        return y.sum()

    x = ts.to_tensor(RNG.random(9), stop_gradient=False)
    total(x, np.int64(0)).backward()
    result = total(x, np.int64(2**60))
    with interrupted():
        result.backward()
    total(x, np.int64(0)).backward()
    assert (x.grad.numpy() == 4).all()


def test_ctrl_c_stops_native_code_which_works_afterwards():
    in_own_process(endless_loops)


WEIGHT, START, LOG = ts.Parameter(np.full(3, 0.5)), np.array([3.0, 1.0, 2.0]), []


def shrink(x):
    LOG.append(1)
    while x.max() > 1:
        x = x * WEIGHT
    return x.sum()


def slope(fn):
    return ts.grad(fn(START), [WEIGHT])[0].numpy()


def survives_interrupt(is_the_moment, backend):
    """Interrupt a first call as it enters a function whose frame `is_the_moment`. False if there was none."""

    def watch(frame, event, arg):
        if event == "call" and is_the_moment(frame):
            raise KeyboardInterrupt

    static = ts.to_static(shrink, backend=backend)
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(watch)
        try:
            slope(static)
            return False
        finally:
            sys.setprofile(None)
    assert active.tracer is None and grad_enabled()
    LOG.clear()
    np.testing.assert_allclose(slope(static), slope(shrink))
    assert LOG == [1, 1] and len(static.programs) == 1
    return True


def after_calls(count):
    """Not counting cleanups, in which Python itself drops an interrupt."""
    calls = itertools.count()

    def is_the_moment(frame):
        is_cleanup = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name in ("__exit__", "__del__")
        return not is_cleanup and next(calls) == count

    return is_the_moment


def test_ctrl_c_at_any_moment_of_the_first_call():
    count = 4
    while survives_interrupt(after_calls(count), "native"):
        count *= 2
    assert count > 10_000


def test_ctrl_c_at_the_end_of_an_inner_tracing_block():
    """The block's exit is skipped, so the one around it has to set things right."""
    places = set()

    def is_a_new_exit(frame):
        place = frame.f_back.f_code, frame.f_back.f_lineno
        is_new = frame.f_code.co_name == "__exit__" and place not in places
        if is_new and getattr(frame.f_locals["self"], "previous", None):
            places.add(place)
            return True

    while survives_interrupt(is_a_new_exit, "numpy"):
        pass
    assert places
