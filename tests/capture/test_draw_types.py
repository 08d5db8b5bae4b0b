"""The type of a draw is found from sample arguments, whose errors are never the program's."""

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps, scenario


def with_positives(count):
    return np.append(np.full(count, 1 / count), -1.0)


@scenario
def test_minibatch_at_a_second_length(jit):
    batch = jit(lambda x: np.random.choice(x, 64, replace=False))
    np.random.seed(0)
    for n in (200, 300, 64):
        yield batch(np.arange(float(n)))


DRAWS = {
    "population": (200, lambda g, x: g.choice(np.flatnonzero(x > 0), 64, replace=False)),
    "grid": (200, lambda g, x: g.choice(np.flatnonzero(x > 0), (9, 9), replace=False)),
    "count": (6000, lambda g, x: g.choice((x > 0).sum(), 5000, replace=False)),
    "few": (2, lambda g, x: g.choice(3, (x > 0).sum(), replace=False)),
    "weights": (3, lambda g, x: g.choice(3, p=x[x > 0])),
    "size": (2, lambda g, x: g.normal(x[x > 0], 1, size=(4, 2))),
    "mean": (2, lambda g, x: g.multivariate_normal(x[x > 0], np.eye(2))),
    "mean and count": (2, lambda g, x: g.multivariate_normal(x[x > 0], np.eye(2), (x < 0).sum() + 4)),
    "exponent": (2, lambda g, x: g.zipf(x[0] + 2)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_valid_draw_with_run_time_arguments(jit, name):
    count, fn = DRAWS[name]

    def steps(jit):
        yield jit(fn)(np.random.default_rng(0), with_positives(count))

    assert_same_steps(steps, jit)


def test_invalid_draw_raises_the_error_of_its_real_arguments(jit):
    with pytest.raises(ValueError, match="larger sample than population"):
        jit(lambda g, x: g.choice(x, 64, replace=False))(np.random.default_rng(0), np.ones(5))


def test_valid_draw_that_accepts_no_sample_is_refused(jit):
    draw = jit(lambda g, x: g.triangular(-3.0, x[0], -1.0))
    with pytest.raises(ts.UnsupportedError, match="accepted no sample"):
        draw(np.random.default_rng(0), np.array([-2.0]))


@scenario
def test_subclass_of_generator(jit):
    class Seeded(np.random.Generator):
        def __init__(self):
            super().__init__(np.random.PCG64(1))

    draw, generator = jit(lambda g: g.normal(size=2)), Seeded()
    yield draw(generator), draw(generator)
