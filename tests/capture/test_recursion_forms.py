"""Textbook recursions, as people write them."""

import functools

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps

EDGES = np.random.default_rng(0).random((6, 6)) < 0.3
WORTHS = np.random.default_rng(1).normal(size=70)


def reachable(u, seen=None):
    if seen is None:
        seen = set()
    seen.add(u)
    for v in np.flatnonzero(EDGES[u]):
        if v not in seen:
            reachable(v, seen)
    return len(seen)


def permute(a, k, out):
    if k == len(a):
        out.append(a.copy())
    for i in range(k, len(a)):
        a[k], a[i] = a[i], a[k]
        permute(a, k + 1, out)
        a[k], a[i] = a[i], a[k]
    return out


def quicksort(items):
    if not items:
        return []
    pivot, *rest = items
    return quicksort([x for x in rest if x < pivot]) + [pivot] + quicksort([x for x in rest if x >= pivot])


def integral(f, a, b):
    middle = (a + b) / 2
    if abs(f(a) + f(b) - 2 * f(middle)) < 0.05:
        return (b - a) * f(middle)
    return integral(f, a, middle) + integral(f, middle, b)


def best_spaced_sum(x):
    @functools.cache
    def best(i):
        return 0.0 if i >= len(x) else max(best(i + 1), x[i] + best(i + 2))

    return best(0)


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


FORMS = {
    "a default that the first call replaces": lambda x: reachable(x[:6].argmax()),
    "a list of copies of a written array": lambda x: np.array(permute(x[:4][x[:4] < 9], 0, [])),
    "a starred target": lambda x: quicksort(list(x[x > 1])),
    "a double integral": lambda x: integral(lambda s: integral(lambda t: x[0] * s * t * t, 0.0, 1.0), 0.0, 1.0),
    "a cache that the function makes": lambda x: best_spaced_sum(x[x < 9]),
    "a cache from outside": lambda x: fibonacci(len(x[x < 9])),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_converts(form):
    def steps(jit):
        yield jit(FORMS[form])(WORTHS)

    assert_same_steps(steps, functools.partial(ts.to_static, backend="numpy"))


def test_a_memoised_recursion_with_an_effect_is_refused():
    def twice(n):
        @functools.cache
        def down(n):
            depth = 0 if n == 0 else 1 + down(n - 1)
            print(n)
            return depth

        return down(n), down(n)

    with pytest.raises(ts.UnsupportedError, match="would not repeat"):
        ts.to_static(lambda x: twice(int(x[0])))(np.array([3]))


def test_a_generator_that_data_ends_is_refused_by_name():
    def orders(items):
        if not items:
            yield []
        for i in range(len(items)):
            for rest in orders(items[:i] + items[i + 1 :]):
                yield [items[i], *rest]

    with pytest.raises(ts.LimitError, match="`orders` calls itself"):
        ts.to_static(lambda x: list(orders(list(x[x > 0]))))(np.ones(3))
