"""Whole programs as their authors would write them: values on both back ends, and gradients to second order."""

import numpy as np
import pytest

import tostatic as ts
from programs import algorithms, learning, physics, statistics

PROGRAMS = {
    name: fn
    for module in (algorithms, learning, physics, statistics)
    for name, fn in vars(module).items()
    if hasattr(fn, "make_arguments")
}
SMOOTH = [name for name, fn in PROGRAMS.items() if fn.is_smooth]
STEP = 1e-6


def calls(fn, count):
    return [fn.make_arguments(np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name, backend):
    static = ts.to_static(PROGRAMS[name], backend=backend)
    for args in calls(PROGRAMS[name], 3):
        ts.testing.assert_static_matches_eager(static, *args, gradients=False)
    assert len(static.programs) == 1


def loss(fn, x, rest):
    result = fn(x.copy(), *(each.copy() for each in rest))
    first = result[0] if isinstance(result, tuple) else result
    return np.sum(np.cos(np.arange(np.size(first))).reshape(np.shape(first)) * first)


@pytest.mark.parametrize("name", SMOOTH)
def test_slope_and_curvature_of_the_first_result_in_the_first_argument(name, jit):
    fn, static = PROGRAMS[name], jit(PROGRAMS[name])

    def derivatives(x, order):
        t = ts.to_tensor(x, stop_gradient=False)
        value = loss(static, t, rest)
        for left in reversed(range(order)):
            (g,) = [None] if value.stop_gradient else ts.grad(value, [t], create_graph=left > 0, allow_unused=True)
            if g is None:
                return 0.0
            value = np.sum(g * direction)
        return value.item()

    def difference(measure):
        return pytest.approx((measure(x + STEP * direction) - measure(x - STEP * direction)) / (2 * STEP), 1e-4, 1e-6)

    for x, *rest in calls(fn, 2):  # noqa: B007
        direction = np.random.default_rng(9).normal(size=x.shape)
        assert derivatives(x, 1) == difference(lambda at: loss(fn, at, rest))  # noqa: B023
        assert derivatives(x, 2) == difference(lambda at: derivatives(at, 1))
