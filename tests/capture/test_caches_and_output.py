"""Memoised calls keep their order and their keys, and a library's output on constants appears on each call."""

import functools
import types
import warnings

import numpy as np
import pytest

import tostatic as ts
from differential import scenario

X = np.ones(3)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_cached_write_cannot_overtake_an_earlier_read(is_cached, jit):
    totals = np.zeros(3)
    table = functools.cache(lambda: np.zeros(3)) if is_cached else lambda: totals

    @functools.cache
    def visit(k):
        table()[k] += 1

    def read_first(x):
        before = x @ table()
        visit(0)
        return before

    def write_first(x):
        visit(1)
        return x @ table()

    with pytest.raises(ts.UnsupportedError, match="has read"):
        jit(read_first)(X)
    assert not table().any() and jit(write_first)(X) == 1


def test_equal_keys_find_one_result(jit):
    sign = functools.cache(lambda x: np.copysign(1.0, x))
    static = jit(lambda x: sign(x[0]))
    assert [static(np.array([zero])) for zero in (-0.0, 0.0)] == [-1, -1]
    assert sign.cache_info().hits == 1


@pytest.mark.parametrize("typed", [False, True])
def test_equal_keys_of_different_types(typed, jit):
    square = functools.lru_cache(typed=typed)(lambda x: x * x)
    static = jit(lambda x: square(x[0]))
    assert type(static(np.array([3]))) is np.int64
    if typed:
        assert type(static(np.array([3.0]))) is np.float64
    else:
        with pytest.raises(ts.UnsupportedError, match="typed=True"):
            static(np.array([3.0]))


def test_a_librarys_warning_is_given_where_eager_code_gives_it(jit):
    def count_warnings(fn):
        with warnings.catch_warnings(record=True, action="always") as seen:
            return [(fn(x), [(each.category, str(each.message)) for each in seen]) for x in (-X, X, X)]

    def fn(x):
        return np.nanmax([np.nan]) > 0 if x[0] > 0 else np.False_

    assert count_warnings(jit(fn)) == count_warnings(fn)


def test_a_librarys_print_is_made_on_each_call(jit, capsys):
    def fn(x):
        if x[0] > 0:
            np.info(np.dtype)
        return x

    printed = []
    for version in (fn, jit(fn)):
        printed.append([(version(x), capsys.readouterr().out)[1] for x in (-X, X, X)])
    assert printed[0] == printed[1] and printed[0][2]


def test_the_body_of_a_new_class_is_converted(jit, capsys):
    def fn(x):
        types.new_class("Empty", exec_body=lambda namespace: print("made"))
        return x

    static = jit(fn)
    static(X), static(X)
    assert capsys.readouterr().out == "made\n" * 2


@pytest.mark.parametrize("maxsize", [0, 1, 2])
def test_a_cache_that_evicts_runs_its_function_as_often(maxsize, jit):
    def draws(convert):
        rng = np.random.default_rng(0)
        noise = functools.lru_cache(maxsize)(lambda k: rng.random())
        fn = convert(lambda: (noise(1), noise(2), noise(1)))
        return [fn() for _ in range(3)]

    assert draws(jit) == draws(lambda fn: fn)


def test_a_write_to_an_array_that_may_be_evicted_is_refused(jit):
    table = functools.lru_cache(1)(lambda k: np.zeros(2))

    def fn():
        table(0)[0] = 1
        return table(1) + table(0)

    with pytest.raises(ts.AliasError, match="cache"):
        jit(fn)()


@scenario
def test_a_key_that_is_used_again_is_the_last_to_be_evicted(jit):
    state = {"scale": 1.0}
    table = functools.lru_cache(maxsize=2)(lambda k: k * state["scale"])
    f = jit(lambda x: x * (table(1) + table(2) + table(1)))
    for _ in range(2):
        yield f(X)
        state["scale"] *= 10
        yield table(3), table(1)
