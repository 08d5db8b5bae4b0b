"""Native code that calls NumPy's own C functions has NumPy's bits, streams and errors."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optree
import pytest

import tostatic as ts

LINEAR_ALGEBRA = {
    "solve": lambda a: np.linalg.solve(a, a[..., ::-2]),
    "solve for a vector": lambda a: np.linalg.solve(a.mT, np.ones(a.shape[-1], a.dtype)),
    "inv": np.linalg.inv,
    "det": np.linalg.det,
    "slogdet": np.linalg.slogdet,
    "cholesky": np.linalg.cholesky,
    "eigh": np.linalg.eigh,
    "eigvalsh": lambda a: np.linalg.eigvalsh(a, "U"),
}


def outcome(fn, *args):
    try:
        with np.errstate(all="ignore"):
            return [
                (type(x), np.result_type(x), np.shape(x), np.asarray(x).tobytes())
                for x in optree.tree_leaves(fn(*args))
            ]
    except (ValueError, OverflowError) as error:
        return type(error)


def left_to_numpy(static, *args):
    return str(static.explain(*args)).partition("left to NumPy: ")[2].splitlines()[0]


@pytest.mark.parametrize(("dtype", "stack"), [("float64", ()), ("float32", (None,)), ("complex64", (2, None))])
@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_lapack_is_numpys(name, dtype, stack):
    def fn(a):
        return LINEAR_ALGEBRA[name](a)

    static = ts.to_static(fn, input_spec=[ts.InputSpec((*stack, None, None), dtype)])
    for count, n, m in [(3, 4, 4), (0, 2, 2), (1, 1, 1), (2, 0, 0), (2, 3, 2), (1, 70, 70)]:
        a = np.random.default_rng(n).random([*(dim or count for dim in stack), n, m]) + n * np.eye(n, m)
        last = np.arange(a.size).reshape(a.shape) >= a.size - n * m
        for each in (a, np.where(last, 0, a), -a, np.where(last, np.nan, a)):
            assert outcome(static, each.astype(dtype)) == outcome(fn, each.astype(dtype))
    assert left_to_numpy(static, a.astype(dtype)) == "none"


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8", "c16"])
def test_sorts_are_numpys(dtype):
    def fn(x):
        orders = [np.argsort(x, axis, kind) for axis in (0, 2) for kind in (None, "stable")]
        return *orders, np.argsort(x[::-1, :, ::2], 1), np.sort(x), np.sort(x, 0), np.sort(x, 1), np.sort(x, None)

    static, rng = ts.to_static(fn, input_spec=[ts.InputSpec([None] * 3, dtype)]), np.random.default_rng(0)
    for shape in [(2, 3, 4), (300, 2, 70), (1, 1, 1), (0, 5, 2), (3, 2, 0), (1, 1, 5000)]:
        x = rng.integers(0, 9, shape).astype(dtype)
        for each in (x, np.where(x == 3, np.nan, x).astype(dtype)) if x.dtype.kind in "fc" else (x,):
            for found, expected in zip(static(each), fn(each), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)
    assert left_to_numpy(static, x) == "none"


DRAWS = {
    "random": lambda rng, a, b: (rng.random(), rng.random(3), rng.random(size=(2, 2))),
    "standard": lambda rng, a, b: (rng.standard_normal(), rng.standard_exponential(2)),
    "normal": lambda rng, a, b: (rng.normal(), rng.normal(a, b), rng.normal(scale=b, size=5), rng.normal(1, 2, ())),
    "lognormal": lambda rng, a, b: rng.lognormal(a, sigma=b),
    "exponential": lambda rng, a, b: (rng.exponential(), rng.exponential(b, 3)),
    "uniform": lambda rng, a, b: (rng.uniform(), rng.uniform(a, b), rng.uniform(high=b, size=2)),
    "integers": lambda rng, a, b: (rng.integers(9), rng.integers(a, b), rng.integers(a, b, 3), rng.integers(b)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_the_generators_own(name):
    def fn(rng, a, b):
        return DRAWS[name](rng, a, b)

    bounds = [(1, 5), (0, 1), (3, 3), (4, 0), (1, -2), (-(2**62), 2**62), (-(2**63), 2**63 - 1)]
    bounds += [] if name == "integers" else [(0.5, np.inf), (np.nan, 1.5), (0.0, np.nan), (0.0, -0.0), (-1e308, 1e308)]
    static = ts.to_static(fn)
    for bits in (np.random.PCG64, np.random.MT19937):
        ours, theirs = (np.random.Generator(bits(0)) for _ in range(2))
        for pair in bounds:
            assert outcome(static, ours, *np.array(pair)) == outcome(fn, theirs, *np.array(pair))
            assert ours.bytes(4) == theirs.bytes(4)
    assert left_to_numpy(static, ours, *np.array(bounds[0])) == "none"


@pytest.mark.parametrize("make", [np.random.RandomState, random.Random, np.random.default_rng])
def test_each_kind_of_generator_keeps_its_stream(make):
    def walk(x):
        for seed in range(40):
            rng = make(seed)
            x = x + rng.uniform(1, 2) * rng.random()
        return x

    assert ts.to_static(walk)(np.float64(0)) == pytest.approx(walk(np.float64(0)), rel=1e-14)


def test_bounds_may_be_narrow_integers():
    def draw(rng, bounds):
        return rng.integers(bounds[0], bounds[1], 3)

    found, expected = (run(np.random.default_rng(0), np.int8([-3, 5])) for run in (ts.to_static(draw), draw))
    np.testing.assert_array_equal(found, expected)


def test_a_draw_whose_type_changes():
    def pick(x):
        for _ in range(50):
            x = x + rng.choice((1.5,) * 9 + (2,))
        return x

    rng = random.Random(0)
    found = ts.to_static(pick)(np.float64(0))
    rng.seed(0)
    assert found == pick(np.float64(0)) > 75


def test_threads_that_share_a_generator_draw_each_number_once():
    rng = np.random.default_rng(0)

    @ts.to_static
    def fill(out):
        for i in range(len(out)):
            out[i] = rng.random()
        return out

    with ThreadPoolExecutor(4) as pool:
        tasks = [
            pool.submit(task, size) for _ in range(4) for task, size in [(fill, np.zeros(50_000)), (rng.random, 10**6)]
        ]
    drawn = np.concatenate([task.result() for task in tasks])
    np.testing.assert_array_equal(np.sort(drawn), np.sort(np.random.default_rng(0).random(drawn.size)))
