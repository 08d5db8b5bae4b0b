"""Random subscripts of every kind, read and written, against NumPy."""

import numpy as np
import pytest

from ops.harness import assert_same, outcome, traced
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.eager import Tensor

SHAPE = (3, 3, 3, 3)


def random_entry(rng):
    choices = [
        lambda: int(rng.integers(-3, 3)),
        lambda: slice(*(rng.choice([None, *options]) for options in ([-4, -1, 1], [-1, 2, 5], [-2, -1, 2]))),
        lambda: slice(None),
        lambda: None,
        lambda: ...,
        lambda: np.array(rng.integers(3)),
        lambda: rng.integers(-3, 3, [(2,), (1,), (3, 1), (3, 2)][rng.integers(4)]),
        lambda: rng.permutation([True, True, False]),
        lambda: np.diag([True, False, True]),
        lambda: True,
    ]
    return choices[rng.integers(len(choices))]()


def read_and_write(x, key, new):
    part = x[key]
    kept = part.copy()
    x[key] = new
    return kept, x


def as_program(x, key, new):
    return interpret(traced(lambda x, new: read_and_write(x, key, new), (x, new), run_time_sizes=True))(x, new)


@pytest.mark.parametrize("seed", range(8))
def test_random_subscripts(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        x, key = rng.normal(size=SHAPE), tuple(random_entry(rng) for _ in range(rng.integers(1, 5)))
        part = outcome(x.__getitem__, key)
        shape = () if isinstance(part, Exception) else part[0].shape
        new = np.asarray(rng.normal(size=shape[rng.integers(len(shape) + 1) :]))

        expected = outcome(read_and_write, x.copy(), key, new)
        assert_same(outcome(read_and_write, Tensor(x), key, new), expected)
        assert_same(outcome(as_program, x, key, new), expected)
        if shape:
            tensor = Tensor(x)
            assert np.shares_memory(tensor[key]._data, tensor._data) == np.shares_memory(part[0], x)
