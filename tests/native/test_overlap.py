"""Writes to parts of one array share a loop only where the parts are proved to lie apart."""

import itertools

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import optimized, stages
from tostatic_runtime.backends.loops.ir.arrays import lie_apart
from tostatic_runtime.backends.loops.ir.expressions import Access, Ownership

COUNTED = Ownership.COUNTED


def test_views_that_are_said_to_lie_apart_share_no_element():
    rng, proved = np.random.default_rng(0), 0

    def view():
        shape = tuple(rng.integers(1, 4, 2).tolist())
        read = Access(None, int(rng.integers(24)), tuple(rng.choice([-4, 0, 1, 2, 4, 6], 2).tolist()))
        return (read, shape), {read.offset + np.dot(at, read.strides) for at in itertools.product(*map(range, shape))}

    for _ in range(3000):
        (a, in_a), (b, in_b) = view(), view()
        if lie_apart(*a, *b):
            proved += 1
            assert not in_a & in_b, (a, b)
    assert proved > 1000


def columns(y):
    y[:, 0] += y[:, 1]
    y[:, 1] -= y[:, 0] * y[:, 2]


def colours(y):
    y[1:-1:2] = y[:-2:2] + y[2::2]
    y[2:-1:2] = y[1:-2:2] * y[3::2]


def rows(y):
    for i in range(1, len(y) - 1):
        old = y[i].copy()
        y[i] = 0.0
        y[i + 1] += old
        y[i - 1] -= old


@pytest.mark.parametrize(("fn", "shape"), [(columns, (70_001, 3)), (colours, (200_001,)), (rows, (41, 77))])
def test_parts_that_lie_apart_are_written_without_a_copy(fn, shape):
    found = np.random.default_rng(0).random(shape)
    expected, static = found.copy(), ts.to_static(fn)
    fn(expected)
    static(found)
    np.testing.assert_allclose(found, expected)
    temporaries = {stage.output for stage in stages(optimized(static, found)) if stage.output.ownership is COUNTED}
    assert len(temporaries) <= (fn is rows)  # `old`
