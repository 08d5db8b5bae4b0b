"""A list that a counted loop fills, and that is only stacked, is written straight into an array."""

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import optimized, statements
from tostatic_runtime.backends.loops.ir.statements import Intrinsic


def paths(x, n):
    states, totals = [x, 2 * x], []
    for k in range(n):
        x = np.sin(x) + k
        states.append(x)
        totals.append(float(x.sum()))
    return np.stack(states), np.array(totals), len(states)


def read_back(x, n):
    states = [x]
    for _ in range(n):
        states.append(np.sin(states[-1]))
    return (np.stack(states),)


@pytest.mark.parametrize(("fn", "has_list"), [(paths, False), (read_back, True)])
def test_lists_of_any_length(fn, has_list):
    static, x = ts.to_static(fn), np.array([0.5, -1.0])
    for n in map(np.int64, (5, 1, 0, -3, 100)):
        for found, expected in zip(static(x, n), fn(x, n), strict=True):
            np.testing.assert_allclose(found, expected, strict=True)
    intrinsics = statements(optimized(static, x, np.int64(5)), Intrinsic)
    assert any(each.name == "list_join" for each in intrinsics) == has_list


def test_an_empty_list_still_cannot_be_stacked():
    static = ts.to_static(lambda x, n: np.stack([x * k for k in range(n)]))
    assert static(np.ones(2), np.int64(3)).tolist() == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(ValueError, match="need at least one array"):
        static(np.ones(2), np.int64(0))
