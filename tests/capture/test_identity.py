"""`is`, `id`, and the identity by which a container finds a NaN."""

import math
import operator
import sys
import types

import numpy as np
import pytest

import tostatic as ts
from differential import X, matches, refused, refused_scenario, scenario

NANS = np.array([np.nan, 1.0, np.nan, 2.0])


@matches
def test_singletons(x):
    n = int((x > 0).sum())
    return (x[0] > 0) is np.True_, (x[0] > 0) is True, (x[0] > 0) is (x[1] > 0), n is len("ab"), n is int(x.argmax())


@matches(calls=[X, NANS], gradients=False)
def test_new_numbers_are_only_themselves(x):
    a, b = x[0], x[0]
    return a is a, a is b, operator.is_not(a, b), x[0] is np.nan, float(a) is np.nan, a + 0 is a


@matches(calls=[X, NANS], gradients=False)
def test_containers_find_the_same_nan(x):
    a, b = x[0], x[2]
    return a in [b, a], a in [b], [a, b, a].count(a), [b, 1.0, a].index(a), (a, 1) == (a, 1), (a, 1) == (b, 1), a in x


def safe_log(v):
    return math.log(v) if v > 0 else np.nan


@refused_scenario(ts.UnsupportedError, step=1)
def test_is_on_a_joined_number_is_answered_while_the_values_differ(jit):
    fn = jit(lambda x: safe_log(x[0]) is np.nan)
    yield fn(X)
    yield fn(-X)


@refused(ts.UnsupportedError)
def test_is_on_a_chosen_item(x):
    items = list(x)
    best = max(items)
    return sum(item for item in items if item is not best)


@pytest.mark.parametrize(
    "search",
    [lambda v: np.nan in v, lambda v: v.count(np.nan), lambda v: len(set(v + v)), lambda v: v == v[::-1][::-1]],
)
def test_joined_nans_are_found_or_refused(jit, search):
    def fn(x):
        return search([safe_log(x[0]), safe_log(x[1])] if x[2] > 0 else [safe_log(x[1])])

    static = jit(fn)
    assert static(abs(X)) == fn(abs(X))
    try:
        assert static(X) == fn(X)
    except ts.UnsupportedError as error:
        assert "math.isnan" in error.cure


@scenario
def test_is_on_arguments(jit):
    fn, pair = jit(lambda p: p is np.inf), jit(lambda a, b: a is b)
    for p in (1.0, 2.0, np.inf, float("inf"), np.inf, 3.0):
        yield fn(p), pair(p, p), pair(p, p * 1)
    for text in ("ab", "".join("ab"), "ab"):
        yield pair(text, "ab")


@scenario
def test_a_constant_nan_keeps_its_identity(jit):
    tests = [jit(fn) for fn in (lambda k: k is np.nan, lambda k: k in [np.nan], lambda k: {np.nan: 1}.get(k))]
    for k in (np.nan, float("nan"), np.nan):
        yield [fn(k) for fn in tests]


@matches
def test_ids_tell_new_objects_apart(x):
    y, z = x * 2, x * 2
    return len({id(y), id(z), id(y)})


@refused(ts.UnsupportedError)
def test_an_id_cannot_leave_as_a_key(x):
    y = x * 2
    return y, {(id(y), 0): "a"}


@refused(ts.UnsupportedError)
def test_an_id_cannot_be_chosen_at_run_time(x):
    a, b = [], []
    return a, b, id(a) if x[0] > 0 else id(b)


@refused(ts.UnsupportedError)
def test_an_id_that_differs_in_each_iteration(x):
    seen = set()
    while x.sum() < 100:
        x = abs(x) * 2
        seen.add(id(x + 1))
    return len(seen)


def test_an_import_follows_sys_modules(jit, monkeypatch):
    def from_import():
        from replaced_settings import k

        return k

    def plain_import():
        import os.path

        import replaced_settings as settings

        return settings.k + len(os.path.sep) - 1

    functions = jit(from_import), jit(plain_import)
    for k in (1, 5):
        monkeypatch.setitem(sys.modules, "replaced_settings", module := types.ModuleType("replaced_settings"))
        module.k = k
        assert [fn() for fn in functions] == [k, k]


@pytest.mark.parametrize(
    "fn",
    [
        lambda: str(np.array("now", "M8[s]")),
        lambda: str(np.array(["Today"]).astype("M8[D]")),
        lambda: np.busday_count("2020-01-01", "today"),
    ],
)
def test_numpys_clock_is_refused(jit, fn):
    with pytest.raises(ts.UnsupportedError):
        jit(fn)()


@scenario
def test_other_uses_of_the_clocks_words_convert(jit):
    yield jit(lambda: (np.array(["now", "then"]).size, str(np.array("2020-01-01", "M8[D]"))))()


@scenario
def test_longlong_is_not_int64(jit):
    fn = jit(lambda a: (a.dtype.char, type(a[0]).__name__, a + 1))
    for char in "lql":
        yield fn(np.arange(3, dtype=char))
