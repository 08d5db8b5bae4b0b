"""The overlap test against brute force, and the pairs that it has to tell apart."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tostatic_runtime.analysis.accesses import are_disjoint, key_spans, view_spans
from tostatic_runtime.analysis.ranges import Ranges
from tostatic_runtime.ir import sizes

N, I, K = map(sizes.function_of, "nik")  # noqa: E741
CHEAPLY = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def in_a_loop():
    ranges = Ranges()
    ranges.assume_index(I, N)
    return ranges


def views_are_disjoint(a, b):
    ranges = in_a_loop()
    return are_disjoint(view_spans(*a, ranges), view_spans(*b, ranges), ranges)


def entries_are_disjoint(a, b):
    ranges = in_a_loop()
    return are_disjoint(key_spans([a], (N,), ranges), key_spans([b], (N,), ranges), ranges)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((I * K, (K,), (1,)), ((I + 1) * K, (K,), (1,))),
        ((0, (N,), (2,)), (1, (N,), (2,))),
        ((2 * K, (N, K), (4 * K, 2)), (1, (N,), (6,))),
        ((N - 1, (N,), (-1,)), (N, (K,), (1,))),
        ((I, (), ()), (N, (), ())),
    ],
)
def test_views_that_must_be_told_apart(a, b):
    assert views_are_disjoint(a, b) and views_are_disjoint(b, a) and not views_are_disjoint(a, a)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (I, I + 1),
        (I, (None, I, None)),
        (I, (I + 1, None, None)),
        (-1, (None, -1, None)),
        (-1 - I, (N - I, None, None)),
        ((None, None, 2), (1, None, 2)),
        (2 * I, 2 * K + 1),
        (I + 1, (I, None, -1)),
    ],
)
def test_keys_that_must_be_told_apart(a, b):
    assert entries_are_disjoint(a, b) and entries_are_disjoint(b, a) and not entries_are_disjoint(a, a)


def test_one_axis_is_enough():
    ranges = in_a_loop()
    assert are_disjoint(*(key_spans(key, (N, N), ranges) for key in [(K, None, I), (0, I + 1)]), ranges)


# Each number is `c + a * i + b * n`.
SMALLS = st.integers(-3, 3)
NUMBERS = st.tuples(SMALLS, st.sampled_from([0, 0, 1, -1, 2]), st.sampled_from([0, 0, 0, 1, -1]))
BOUNDS = st.none() | NUMBERS
ENTRIES = NUMBERS | st.lists(BOUNDS, min_size=3, max_size=3)
VIEWS = st.tuples(NUMBERS, st.lists(st.tuples(NUMBERS, NUMBERS), max_size=2))
POINTS = [(i, n) for n in range(1, 6) for i in range(n)]


def at(entry, i, n):
    if isinstance(entry, list):
        return tuple(at(bound, i, n) for bound in entry)
    return entry and entry[0] + entry[1] * i + entry[2] * n


def picked(entry, n):
    try:
        return set(range(n)[slice(*entry)]) if isinstance(entry, tuple) else {range(n)[entry]}
    except (IndexError, ValueError):
        return set()


@CHEAPLY
@given(st.lists(ENTRIES, min_size=4, max_size=4))
def test_disjoint_keys_share_no_element(entries):
    for a, b in itertools.combinations(entries, 2):
        if entries_are_disjoint(at(a, I, N), at(b, I, N)):
            assert not any(picked(at(a, i, n), n) & picked(at(b, i, n), n) for i, n in POINTS)


def view_at(view, i, n):
    return at(view[0], i, n), [at(x, i, n) for x, _ in view[1]], [at(x, i, n) for _, x in view[1]]


def covered(offset, shape, strides):
    return {offset + sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, shape))}


@CHEAPLY
@given(st.lists(VIEWS, min_size=3, max_size=3))
def test_disjoint_views_share_no_element(views):
    for a, b in itertools.combinations(views, 2):
        if views_are_disjoint(view_at(a, I, N), view_at(b, I, N)):
            assert not any(covered(*view_at(a, *point)) & covered(*view_at(b, *point)) for point in POINTS)
