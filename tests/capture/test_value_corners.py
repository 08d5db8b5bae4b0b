"""Odd values on which a program once gave another answer than NumPy."""

import functools
import warnings

import numpy as np
import pytest
import scipy.linalg

import tostatic as ts
from differential import X, leaf, matches, outcome, scenario

NAN = np.nan


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="native code searches as 2.4 does")
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_on_any_table(side):
    def search(table, keys):
        return np.searchsorted(table, keys, side), np.searchsorted(table, keys[0], side)

    static, rng = ts.to_static(search, input_spec=[ts.InputSpec([None], "float64")] * 2), np.random.default_rng(0)
    for _ in range(300):
        table, keys = (rng.choice([*range(9), NAN], rng.integers(*bounds)) for bounds in [(0, 90), (1, 8)])
        table = np.sort(table) if rng.random() < 0.3 else table
        np.testing.assert_equal(static(table, keys), search(table, keys))


def test_digitize_with_nans(backend):
    def answer(fn, bins):
        try:
            return fn(np.array([-1, 0.5, 1, 2.5, NAN]), bins).tolist()
        except ValueError as error:
            return str(error)

    static = ts.to_static(lambda x, bins: np.digitize(x, bins), backend=backend)
    for bins in ([0, 1, NAN], [NAN, 1, 0], [1, 1, 0], [1, 1, 1], [0, 2, 1], [NAN, 0, 1], [1, 1, NAN], [2, 0, 1]):
        assert answer(static, np.array(bins, float)) == answer(np.digitize, np.array(bins, float))


@pytest.mark.parametrize("points", [[2.0, 1.0, 0.0], [0.0, NAN, 2.0]])
def test_interp_refuses_points_that_do_not_rise(points, jit):
    static = jit(lambda points: np.interp(0.5, points, [0.0, 10.0, 20.0]))
    assert static(np.arange(3.0)) == 5
    with pytest.raises(ts.UnsupportedError, match="do not rise"):
        static(np.array(points))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cube_roots_of_cubes_are_exact(dtype):
    roots = np.arange(-250, 250, dtype=dtype)
    assert ts.to_static(lambda x: np.cbrt(x))(roots**3).tolist() == roots.tolist()


@matches(calls=[(np.array([np.inf, -np.inf, 2j]), np.array(e)) for e in (0.5, 1.5)], gradients=False)
def test_root_by_a_run_time_exponent(z, exponent):
    return z ** float(exponent), z.real.astype(np.float16) ** float(exponent), z**-1, z ** int(-2 * exponent)


@matches(calls=[(np.arange(12.0), np.array(shape)) for shape in ([3, 4], [-1, 2], [2, -1])])
def test_a_run_time_size_of_minus_one(x, shape):
    return x.reshape(int(shape[0]), int(shape[1])).sum(0)


@pytest.mark.parametrize("method", ["svd", "eigh"])
@pytest.mark.parametrize("spell", [lambda s: s * np.eye(3), lambda s: np.diag(np.array([s, 3 * s, s]))])
def test_gradient_of_a_draw_with_equal_variances(spell, method):
    def drawn(s):
        draws = np.random.default_rng(0).multivariate_normal(np.zeros(3), spell(s), 2, method=method)
        return (draws @ np.array([1.0, 2.0, 4.0])).sum()

    value, slope = ts.to_static(ts.value_and_grad(drawn), backend="numpy")(np.array(2.0))
    assert (value, slope) == pytest.approx((drawn(2.0), drawn(2.0) / 4))  # it grows as the root of `s`


@scenario
def test_a_branch_reorders_a_bounded_cache(jit):
    state = {"scale": 1.0}

    @functools.lru_cache(2)
    def scaled(k):
        return k * state["scale"]

    @jit
    def use(x):
        total = scaled(1) + scaled(2)
        if x > 0:
            total += scaled(1)
        return total

    for x in (1.0, -1.0, 1.0):
        scaled.cache_clear()
        yield use(np.array(x))
        state["scale"] += 1
        yield scaled(3), scaled(1), scaled(2)


def categories_warned(fn, *args):
    with warnings.catch_warnings(record=True, action="always") as seen:
        fn(*args)
    return [each.category for each in seen]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="it is an error from then on")
def test_cross_of_planar_vectors_warns_once_in_a_call(backend):
    def area(points):
        total = 0.0
        for point in points:
            if point[0] > 0:
                total += np.cross(point, points[0])
        return total

    static, points = ts.to_static(area, backend=backend), np.ones((100, 2))
    assert [categories_warned(static, x) for x in (points, -points, points)] == [
        [DeprecationWarning],
        [],
        [DeprecationWarning],
    ]


def test_a_filter_covers_a_function_that_is_left_to_scipy(backend, tmp_path):
    def solve(a, category=scipy.linalg.LinAlgWarning):
        with warnings.catch_warnings(action="ignore", category=category):
            return scipy.linalg.solve(a, np.ones(14), assume_a="sym")

    static, hilbert = ts.to_static(solve, backend=backend), scipy.linalg.hilbert(14)
    assert categories_warned(static, hilbert, UserWarning) == [scipy.linalg.LinAlgWarning]
    assert categories_warned(static, hilbert) == []
    ts.save(lambda a: solve(a), tmp_path / "solve.tsp", [hilbert])
    assert categories_warned(ts.load(tmp_path / "solve.tsp"), hilbert) == []


@scenario
def test_a_write_to_a_result_that_the_gradient_needs(jit):
    def leaf_and_loss(x):
        w = ts.to_tensor(x, stop_gradient=False)
        return w, (w * w).sum()

    def detached_and_loss(x):
        y = x * 2
        return y.detach(), (y * y).sum()

    def copy_and_loss(x):
        y = x * 2
        return ts.to_tensor(y), (y * y).sum()

    for fn in (leaf_and_loss, detached_and_loss, copy_and_loss):
        first, loss = jit(fn)(x := leaf())
        with ts.no_grad():
            first[0] = 9
        yield outcome(loss.backward), x.grad


@scenario
def test_value_and_grad_of_a_function_that_makes_a_leaf(jit):
    def weighted(x):
        return (ts.to_tensor(np.ones(4), stop_gradient=False) * x).sum()

    yield jit(ts.value_and_grad(weighted))(X)
    yield ts.value_and_grad(jit(weighted))(X)


@scenario
def test_handlers_take_the_errors_of_draws(jit):
    @jit
    def drawn(rng, scale):
        try:
            return rng.normal(0, scale) + rng.uniform(0, scale)
        except ValueError as error:
            print(error)
            return -1.0
        except OverflowError:
            return -2.0

    rng = np.random.default_rng(0)
    yield [drawn(rng, np.float64(scale)) for scale in (1, -1, np.inf, 2)]


@pytest.mark.parametrize("table", [[], [1], [False, True], [1, 2, 3]])
def test_searchsorted_on_small_fixed_tables(table):
    table, keys = np.array(table), np.array([[2, 0], [1, 5]])
    assert ts.to_static(lambda: np.searchsorted(table, keys))().tolist() == np.searchsorted(table, keys).tolist()
