"""Outer methods, attributes and caches whose state depends on the path."""

import functools

import numpy as np
import pytest

import tostatic as ts

X = np.array([1.0, 2.0, 3.0])


class Thing:
    def get(self):
        return 1


@pytest.mark.parametrize("method", [X.dot, [].append, Thing().get])
def test_an_outer_method_is_returned_as_the_same_object(method, jit):
    held = [method]
    assert jit(lambda: held[:])()[0] is method


@pytest.mark.parametrize("is_outer", [True, False])
def test_vars_is_refused_if_an_attribute_is_set_on_some_paths(is_outer, jit):
    outer = Thing()

    def count(x):
        thing = outer if is_outer else Thing()
        if x[0] > 0:
            thing.extra = x.sum()
        return len(vars(thing))

    with pytest.raises(ts.UnsupportedError, match="`extra` on some paths only"):
        jit(count)(-X)


def test_a_call_in_a_loop_evicts_a_later_key(jit):
    gain = 2
    scaled = functools.lru_cache(maxsize=1)(lambda n: gain * n)

    def evicting(x):
        for _ in range(int(x[0])):
            scaled(2)
        return scaled(3)

    scaled(3)
    gain, run = 3, jit(evicting)
    assert [run(X * 0), run(X)] == [6, 9]
