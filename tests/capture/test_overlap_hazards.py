"""The test for NumPy reading its own writes follows every kind of view, and views that a branch has chosen."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tostatic as ts


def square():
    return np.arange(25.0).reshape(5, 5)


def is_refused(static, assign, *args):
    """It must be, just if a copy of the source would change NumPy's answer."""
    eager, from_copy, converted = square(), square(), square()
    assign(eager, eager, *args)
    assign(from_copy, from_copy.copy(), *args)
    if np.array_equal(eager, from_copy):
        static(converted, *args)
        np.testing.assert_array_equal(converted, eager)
        return False
    with pytest.raises(ts.UnsupportedError, match="unequal strides"):
        static(converted, *args)
    return True


TARGETS = [lambda m: np.einsum("ii->i", m), lambda m: m[1], lambda m: m[None, :, 3][0], lambda m: m.ravel()[4:21:4]]
SOURCES = [
    np.diagonal,
    lambda m: m[:, ::-1].diagonal(),
    lambda m: m[1:2, None].reshape(5),
    lambda m: sliding_window_view(m.ravel(), 5)[4],
    lambda m: np.broadcast_to(m[1, 1:2], 5),
]


def test_diagonals_windows_and_new_axes(jit):
    count = 0
    for target, source in itertools.product(TARGETS, SOURCES):

        def assign(m, other, target=target, source=source):
            target(m)[:] = source(other)

        count += is_refused(jit(lambda m, assign=assign: assign(m, m)), assign)
    assert count


def chosen_source(m, other, k):
    line = other[1] if k == 0 else other[:, 1] if k == 1 else other[4]
    m[:, 3] = line


def chosen_target(m, other, k):
    line = m[:, 3] if k == 0 else m[0] if k == 1 else m[:, 0]
    line[:] = other[1]


def chosen_base(m, other, k):
    base = other if k == 0 else other + 0
    m[:, 3] = base[1]


@pytest.mark.parametrize("assign", [chosen_source, chosen_target, chosen_base])
def test_views_that_a_branch_has_chosen(assign, jit):
    static = jit(lambda m, k: assign(m, m, k))
    assert [is_refused(static, assign, k) for k in np.arange(3)] == [True, False, False]


def test_arguments_that_overlap(jit):
    def assign(target, source):
        target[:] = source

    x = np.arange(8.0)
    with pytest.raises(ts.UnsupportedError, match="unequal strides"):
        jit(assign)(x[::2], x[:4])
    jit(assign)(x[:4], x[::2])
    assert x[:4].tolist() == [0, 2, 4, 6]


def test_placing_an_arrays_own_elements(jit):
    def place(m, values_of):
        np.place(m, m > 6, values_of(m[1]))

    with pytest.raises(ts.UnsupportedError, match="`np.place` takes its values"):
        jit(place)(square(), np.asarray)
    eager, converted = square(), square()
    place(eager, np.copy), jit(place)(converted, np.copy)
    np.testing.assert_array_equal(converted, eager)
