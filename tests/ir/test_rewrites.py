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


def test_a_select_overflows_only_where_its_arm_is_taken(backend):
    def count(x):
        n = int(x[0])
        return n + 1 if x[1] else n

    for x in ([7, 0], [-7, 1], [2**63 - 1, 0]):
        assert not named(optimized(count, np.array(x), backend=backend), "if")
    with pytest.raises(OverflowError):
        ts.to_static(count, backend=backend)(np.array([2**63 - 1, 1]))


def leapfrog(u, steps):
    old, u, new = u.copy(), u.copy(), u.copy()
    count = 0
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            new[i] = u[i - 1] + u[i + 1] - 0.5 * old[i]
        old, u, new = u, new, old
        count += 1
    return u.copy(), count


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_rotating_buffers_are_known_to_differ(steps, backend):
    nodes = optimized(leapfrog, np.linspace(0, 1, 100) ** 2, np.int64(steps), backend=backend)
    assert not named(named(nodes, "while")[-1].walk(), "if")


@pytest.mark.parametrize("steps", [1, 2, 3, 9, 40])
def test_a_test_on_cycling_carries_stays_if_its_answer_varies(steps, backend):
    def cycling(x, steps):
        a, b, count, u, v = 0, 2, 0, x.copy(), x.copy()
        for _ in range(steps):
            u[0] += v[0] + (a == b) + (count == 30)
            a, b, count, u = (a + 1) % 3, b, count + 1, v
        return u.copy(), v.copy()

    optimized(cycling, np.ones(2), np.int64(steps), backend=backend)


@pytest.mark.parametrize("limit", [-1.0, 1.0, np.inf])
def test_a_masked_update_needs_no_positions(limit, backend):
    def escape(z, c, limit):
        inside = np.abs(z) < limit
        z[inside] = z[inside] ** 2 + 0.5 * c[inside]

    z = np.array(EDGES).reshape(2, 4) + 0.25j
    assert not named(optimized(escape, z, z[::-1].copy(), np.float64(limit), backend=backend), "nonzero")


def test_masked_work_that_could_fail_elsewhere_keeps_its_mask(backend):
    def powers(n, other):
        n[n >= 0] = 2 ** n[n >= 0]
        other[n > 1] = n[n < 0] + n[n > 1]

    assert named(optimized(powers, np.array([3, -1, 2]), np.zeros(3, int), backend=backend), "gather")
    with pytest.raises(ValueError, match="broadcast|shape mismatch"):
        ts.to_static(powers, backend=backend)(np.array([3, -1, 2, -1, 1]), np.zeros(5, int))


def test_two_negations_cancel(backend):
    assert not named(optimized(lambda x: np.negative(-x), np.array(EDGES), backend=backend), "negative")


@pytest.mark.parametrize("seed", range(6))
def test_a_slice_of_a_slice_is_written_where_numpy_writes(seed, backend):
    rng = np.random.default_rng(seed)
    step, inner_step = (int(n) for n in rng.integers(1, 4, size=2))

    def nested(x, a, b, c, d):
        x = x.copy()
        x[a:b:step][c:d:inner_step] += 100.0
        x[1:-1][c:][:d] *= 2.0
        x[-3:][1:] = x[a:][:2]
        x[a::step][c] = -1.0
        return x

    static, x = ts.to_static(nested, backend=backend), np.arange(12.0)
    for bounds in rng.integers(-14, 14, size=(25, 4)):
        ts.testing.assert_static_matches_eager(static, x, *bounds, gradients=False)
    writes = [node for node in optimize(static.programs[0]).body.walk() if node.op.name == "update"]
    assert all(node.output.type.shape == x.shape or node.errors for node in writes)
