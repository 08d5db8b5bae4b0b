"""Rewrites that change how a program is laid out: each must happen, and must keep NumPy's answers and errors."""

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.passes import optimize

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, -2.0, 0.3, 7.0]


def optimized(fn, *args, backend="numpy"):
    """The nodes that run for `fn`, once it is seen to do what it does unconverted."""
    static = ts.to_static(fn, backend=backend)
    ts.testing.assert_static_matches_eager(static, *args, gradients=False)
    return list(optimize(static.programs[0]).body.walk())


def named(nodes, name):
    return [node for node in nodes if node.op.name == name]


def gradient_nodes(fn, x, backend):
    static = ts.to_static(ts.value_and_grad(fn), backend=backend)
    step = 1e-6 * np.random.default_rng(1).random(x.shape)
    assert np.vdot(static(x)[1], step) == pytest.approx((fn(x + step) - fn(x - step)) / 2, rel=1e-6)
    return list(optimize(static.programs[0]).body.walk())


def test_a_stencils_gradient_writes_each_part_once(backend):
    def diffusion(u):
        u = u.copy()
        for _ in range(100):
            u[1:-1] += 0.2 * (u[2:] - 2.0 * u[1:-1] + u[:-2])
        return np.sum(u**2)

    nodes = gradient_nodes(diffusion, np.random.default_rng(0).random(30), backend)
    assert len(named(named(nodes, "while")[-1].walk(), "update")) == 3


def chained(a, i, j):
    a = a.copy()
    a[i][j][1] = 5.0
    a[:, i][j] += 2.0
    a[0][j:, i] *= 3.0
    return a


@pytest.mark.parametrize(("i", "j"), [(1, 2), (-1, -3), (0, 0)])
def test_chained_subscripts_write_the_whole_array_directly(i, j, backend):
    a = np.arange(60.0).reshape(3, 4, 5)
    writes = named(optimized(chained, a, np.int64(i), np.int64(j), backend=backend), "update")
    assert [node.output.type.shape for node in writes] == [a.shape] * 3


@pytest.mark.parametrize(("i", "j"), [(3, 0), (0, 4), (0, -5), (0, 3)])
def test_chained_subscripts_keep_their_errors(i, j, backend):
    args = np.zeros((3, 4, 5)), np.int64(i), np.int64(j)
    with pytest.raises(IndexError) as expected:
        chained(*args)
    with pytest.raises(IndexError, match=str(expected.value)):
        ts.to_static(chained, backend=backend)(*args)


@pytest.mark.parametrize("a", EDGES)
def test_a_light_branch_becomes_a_select(a, backend):
    def light(x):
        return min(x[0], x[1]), max(x[1], x[0]), -x[0] if x[0] < x[1] else x[0] * 2.0

    assert not named(optimized(light, np.array([a, 0.0]), backend=backend), "if")


def test_a_branch_that_guards_a_failure_stays(backend):
    def guarded(x, i):
        n = int(i)
        return x[i] if i < len(x) else x[0], n * n if n < 10 else n

    assert len(named(optimized(guarded, np.ones(3), np.int64(2**40), backend=backend), "if")) == 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exponent", [-1.5, -0.5, 1.5, 2.5])
def test_half_powers_take_a_root(exponent, dtype, backend):
    limits = np.finfo(dtype)
    x = np.array([*EDGES, limits.smallest_subnormal, *np.geomspace(limits.tiny, limits.max / 2, 60)], dtype)
    static = ts.to_static(lambda x: x**exponent, backend=backend)
    with np.errstate(all="ignore"):
        found, expected = static(x), x**exponent
    np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=2 * limits.smallest_subnormal, strict=True)
    assert not np.signbit(found[found == 0]).any()
    assert not named(optimize(static.programs[0]).body.walk(), "power")


def test_two_negations_cancel(backend):
    assert not named(optimized(lambda x: np.negative(-x), np.array(EDGES), backend=backend), "negative")
