"""The cache of programs: its limits, what it holds on to, threads, and `.explain()`."""

import concurrent.futures
import gc
import itertools
import weakref

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X


def halve(x):
    while np.abs(x).max() > 0.5:
        x = np.tanh(x) / 2
    return x


class Scaler:
    def __init__(self):
        self.w = np.ones(4)

    @ts.to_static(backend="numpy")
    def apply(self, x):
        return x * self.w


def test_new_data_reuses_the_program(jit):
    static = jit(halve)
    for x in [*VECTORS, X[::-1], np.tile(X, 2)[::2]]:
        np.testing.assert_allclose(static(x), halve(x))
    assert len(static.programs) == 1


def test_loop_over_an_endless_iterator_is_refused(jit):
    def f(x):
        for step in itertools.cycle([np.sin, np.cos]):
            x = step(x)
            if x[0] > 0.7:
                return x

    with pytest.raises(ts.UnsupportedError, match="iterator"):
        jit(f)(X)


def test_cache_holds_no_instance_argument_or_result():
    scaler, x = Scaler(), X.copy()
    watched = [weakref.ref(each) for each in (scaler, scaler.w, x, scaler.apply(x))]
    del scaler, x
    gc.collect()
    assert [each() for each in watched] == [None] * 4


def test_instances_share_one_program():
    for k in range(5):
        scaler = Scaler()
        scaler.w *= k
        np.testing.assert_array_equal(scaler.apply(X), X * k)
    assert len(Scaler.apply.programs) == 1


def test_converted_function_dies_with_its_programs_and_its_closure(backend):
    def make():
        table = np.ones(4)
        static = ts.to_static(lambda x: x * table, backend=backend)
        static(X)
        return [weakref.ref(each) for each in (static, static.programs[0], table)]

    watched = make()
    gc.collect()
    assert [each() for each in watched] == [None] * 3


def test_threads_capture_different_functions_at_once(jit):
    def work(k):
        return jit(lambda x: halve(x * k) + halve(x))(X)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose(list(pool.map(work, range(8))), [halve(X * k) + halve(X) for k in range(8)])


def test_explain_says_why_each_program_was_captured(jit):
    settings = {"mode": "a"}
    static = jit(lambda x: x * 2 if settings["mode"] == "a" else x)
    static(X)
    settings["mode"] = "b"
    static(X)
    static(X.astype("f4"))
    reasons = [line for line in static.explain().splitlines() if "captured because" in line]
    assert len(reasons) == 3
    assert "first call" in reasons[0] and "settings['mode'] is 'a'" in reasons[1] and "x is float64[4]" in reasons[2]


def test_explain_does_not_run_the_function(jit, capsys):
    log, x = [], X.copy()

    @jit
    def f(x):
        x += 1
        log.append(1)
        print("ran")

    assert "1 program" in f.explain(x) and "1 program" in f.explain(x)
    assert (log, capsys.readouterr().out, x.tolist()) == ([], "", X.tolist())


def test_explain_lists_what_is_left_to_numpy():
    assert "left to NumPy: none" in ts.to_static(halve).explain(X)
    assert "i0" in ts.to_static(lambda x: np.i0(x)).explain(X).partition("left to NumPy")[2]
