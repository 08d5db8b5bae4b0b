"""What a host call finds round it, and what it may keep."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import tostatic as ts


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_it_has_the_floating_point_modes_of_eager_code(backend):
    seen = []

    def note():
        seen.append(np.geterr())

    def f(x):
        ts.host_call(note)
        with np.errstate(divide="ignore", over="warn"), np.errstate(under="warn"):
            ts.host_call(note)
        ts.host_call(note)

    for fn in (f, ts.to_static(f, backend=backend)):
        for outer in ("warn", "ignore"):
            with np.errstate(all=outer):
                fn(np.ones(1))
    assert seen[6:] == seen[:6]


def stored_then_written(x, state, keep):
    state.x = x * 2
    for _ in range(int(x[0])):
        ts.host_call(keep, state)
        state.x += 1


def made_anew_on_each_trip(x, state, keep):
    for k in range(int(x[0])):
        y = x * k
        y[0] = 0
        state.x = y
        ts.host_call(keep, state)


def passed_then_written(x, state, keep):
    own = SimpleNamespace(x=[1])
    ts.host_call(keep, own)
    own.x.append(2)


def array_passed_then_written(x, state, keep):
    own = SimpleNamespace(x=x * 2)
    ts.host_call(keep, own)
    own.x[0] = 0


def passed_and_left(x, state, keep):
    own = SimpleNamespace(x=[1])
    own.x.append(2)
    ts.host_call(keep, own)
    own.x = [3]


def stored_then_appended_to(x, state, keep):
    state.x = [1]
    ts.host_call(keep, state)
    state.x.append(2)


def kept_by(fn, take):
    kept = []
    fn(np.full(2, 3.0), SimpleNamespace(x=None), lambda holder: kept.append(take(holder.x)))
    return [np.asarray(each).tolist() for each in kept]


def through_a_dead_cycle(value):
    cycle = [value]
    cycle.append(cycle)
    return copy.copy(value)


@pytest.mark.parametrize("fn", [stored_then_written, passed_then_written, array_passed_then_written])
def test_it_may_keep_only_a_copy_of_what_is_written_later(fn):
    static = ts.to_static(fn, backend="numpy")
    with pytest.raises(ts.UnsupportedError, match="keeps") as refusal:
        kept_by(static, lambda value: value)
    assert refusal.value.source.function == fn.__name__
    assert kept_by(static, copy.copy) == kept_by(fn, copy.copy)


def test_garbage_keeps_nothing():
    static = ts.to_static(passed_then_written, backend="numpy")
    assert kept_by(static, through_a_dead_cycle) == [[1]]


@pytest.mark.parametrize("fn", [made_anew_on_each_trip, passed_and_left, stored_then_appended_to])
def test_it_may_keep_what_stays_right(fn):
    assert kept_by(ts.to_static(fn, backend="numpy"), lambda value: value) == kept_by(fn, lambda value: value)
