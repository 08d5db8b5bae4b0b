"""Iterators, ranges and text follow Python when what they read is changed, or when reading has effects."""

import collections
import functools
import itertools
import types

import numpy as np
import pytest

import tostatic as ts
from differential import outcome


def interpreted(fn):
    return ts.to_static(fn, backend="numpy")


def values_are_read_late(x):
    totals = {"a": x[0], "b": x[1], "c": x[2]}
    for _, value in totals.items():  # noqa: PERF102
        totals["c"] += value
    return totals


def values_under_run_time_keys(x):
    table, total = {int(value): value for value in x}, 0.0
    for value in table.values():
        table[int(x[2])] = 7.0
        total += value
    return float(total)


def removed_before_a_break(x):
    pending = {"a": 1, "b": 2}
    for key in pending:
        if x[0] > 0:
            del pending[key]
            break
    return len(pending)


def removed_while_iterating(x):
    pending = {"a": 1, "b": 2}
    for key, _ in pending.items():  # noqa: PERF102
        del pending[key]


def queue_grows(x):
    queue = collections.deque([1, 2])
    for item in queue:
        queue.append(item)


def product_copies_first(x):
    for a, b in itertools.product(x, x):
        x[1] = a + b
    return x.tolist()


def product_keeps_rows(x):
    rows = np.outer(x[x > 0], x)
    for (k, row), scale in itertools.product(enumerate(rows), [1, 2]):
        rows[k] += row * scale
    return rows.tolist()


def flat_sees_writes(x):
    grid = np.outer(x, x[:2])
    for value in grid.T.flat:
        grid[-1, -1] += value
    return grid.tolist()


def strict_until_the_end(x):
    for a, _ in zip(x, x[x > 0], strict=True):
        if a > 2:
            return a
    return None


def drawn_by(consume):
    def draws(x):
        rng = np.random.default_rng(0)
        return list(consume((rng.random() for _ in range(5)), x)), rng.random()

    return draws


def bound(x):
    return range(int(abs(x[2])))


CASES = [values_are_read_late, removed_before_a_break, removed_while_iterating, queue_grows, product_copies_first]
CASES += [values_under_run_time_keys, product_keeps_rows, flat_sees_writes, strict_until_the_end]
CASES += [
    drawn_by(lambda draws, x: zip(draws, x[x > 0], strict=False)),
    drawn_by(lambda draws, x: itertools.pairwise(enumerate(draws))),
    drawn_by(lambda draws, x: itertools.product(draws, [1, 2])),
    drawn_by(lambda draws, x: itertools.islice(draws, 1, 3)),
    drawn_by(lambda draws, x: itertools.islice(draws, int(abs(x[0])), 4, 2)),
    drawn_by(lambda draws, x: itertools.islice((draw for draw in draws if draw < abs(x[0]) / 2), 2)),
    lambda x: (type(zip(x, strict=False)), isinstance(map(abs, x), map), type(iter([x])), filter(None, x).__class__),
    lambda x: (hasattr(enumerate(x), "items"), hasattr(bound(x), "__len__"), bound(x).stop, bound(x).count(3)),
    lambda x: (bound(x) == range(3), str(bound(x)[::-1]), list(bound(x)[1:-1])),
    lambda x: list(iter([0, x[0], x[1]].pop, 0)),
    lambda x: (x[0] == None, x[0] != None),  # noqa: E711
    lambda x: "{0}{}".format(*x),  # noqa: F525, UP030
    lambda x: "{:{0}}".format(1, 3),  # noqa: F523, F525
    lambda x: np.array(np.outer(x, x).T, copy=False, order="C"),
    lambda x: np.asarray([x[0]], copy=False),
    lambda x: (np.asarray(x, order="k") is x, np.array(x, copy=False, order="F") is x),
]


@pytest.mark.parametrize("fn", CASES)
def test_it_does_what_python_does(fn):
    static = interpreted(fn)
    for x in ([1.0, -2.0, 3.0], [-1.0, 2.0, 4.0], [3.0, 1.0, -5.0]):
        assert repr(outcome(static, np.array(x))) == repr(outcome(fn, np.array(x)))


def test_pairwise_refuses_an_item_that_has_been_overwritten():
    def smooth(x, items):
        for k, (a, b) in enumerate(itertools.pairwise(items)):
            x[k + 1] = a + b

    with pytest.raises(ts.UnsupportedError, match="pairwise"):
        interpreted(lambda x: smooth(x, x))(np.ones(3))
    interpreted(lambda x: smooth(x, x.copy()))(x := np.ones(3))
    assert x.tolist() == [1, 2, 2]


def test_the_text_of_a_partial_follows_what_it_holds():
    state = types.SimpleNamespace()
    shown = interpreted(lambda: str(functools.partial(max, state)))
    for state.step in range(3):
        assert shown() == str(functools.partial(max, state))


def test_a_record_is_returned_as_the_view_that_it_is():
    first, second = np.zeros(2, [("mass", "f8")])
    same = interpreted(lambda record: record)
    assert same(first) is first and same(second) is second
