"""Passes remove work, and change no answer, error or effect."""

import numpy as np
import pytest

import tostatic as ts
from differential import X, matches
from tostatic_runtime import passes


def optimized(fn):
    static = ts.to_static(fn, backend="numpy")
    static.explain(X)
    return passes.optimize(static.programs[0]).body


def names(block):
    return [node.op.name for node in block.walk() if node.op.name != "const"]


def test_equal_work_is_shared_and_unused_work_dropped():
    assert names(optimized(lambda x: (np.exp(x), np.sin(x) + np.sin(x * 1))[1])) == ["sin", "add"]


def test_small_constants_are_folded():
    assert names(optimized(lambda x: x + np.exp(np.ones(4) * 2).sum() * np.float64(3))).count("add") == 1
    assert "exp" not in names(optimized(lambda x: x + np.exp(np.array([1.0, 2, 3, 4]))))


def test_invariants_leave_a_loop_and_unused_carries_go():
    def f(x):
        y = spare = x
        while y[0] < 9:
            y, spare = y + np.exp(x), np.cos(spare)
        return y

    body = optimized(f)
    (loop,) = (node for node in body.nodes if node.op.name == "while")
    assert "exp" in names(body) and "exp" not in names(loop.blocks[0]) and "cos" not in names(body)


def test_the_captured_program_is_left_as_it_is():
    static = ts.to_static(lambda x: np.exp(x * 1), backend="numpy")
    static(X)
    assert names(static.programs[0].body) == ["multiply", "exp"]
    assert names(passes.optimize(static.programs[0]).body) == ["exp"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_tempting_identities_keep_the_answers_of_numpy(dtype, backend):
    def identities(x):
        near = [x * 0, x + 0, 0 + x, x - 0, 0 - x, x * 1, x / 1, x // 1, x**1, x**0, x * 1.0, x**3, x**0.5, x / x]
        return [*near, x == x, x + 0.0, x + -0.0, x.astype(np.float16).astype(x.dtype), np.maximum(x, x), x * -1]

    with np.errstate(all="ignore"):
        x = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 100.1, -1.5] if "f" in dtype else [0, 1, 100]).astype(dtype)
        for k, (found, wanted) in enumerate(
            zip(ts.to_static(identities, backend=backend)(x), identities(x), strict=True)
        ):
            np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True, err_msg=str(k))
            assert np.array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0])), k


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "uint64"])
def test_integers_meet_a_python_int_exactly(dtype, backend):
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62)

    def compared(x):
        return [test for n in (low - 1, low, 5, high, high + 1) for test in (x < n, n <= x, x == n, x.astype(int) > n)]

    x = np.array([low, 4, 5, high], dtype)
    np.testing.assert_array_equal(ts.to_static(compared, backend=backend)(x), compared(x))


def test_small_integers_are_compared_as_they_are():
    assert names(optimized(lambda x: x.astype("uint8") > 3)) == ["cast", "greater"]


@matches
def test_equal_results_are_two_arrays(x):
    a, b = np.sin(x), np.sin(x)
    a[0] = 9
    return a, b


@matches
def test_equal_prints_both_happen(x):
    print(x[0])
    print(x[0])


@matches
def test_list_read_stays_in_a_loop_that_makes_no_trip(x):
    kept, total = [x * v for v in x if v > 0], x * 0
    for _ in range(len(kept)):
        total = total + kept[0]
    return total


@matches
def test_division_stays_in_a_loop_that_makes_no_trip(x):
    n, total = int(x[0]), 0
    for _ in range(n):
        total += 12 // n
    return total


@matches
def test_unused_loop_keeps_its_checks(x):
    for k in range(int(x[0] * 2)):
        x[k]


@matches
def test_unused_results_still_raise(x):
    np.linalg.cholesky(np.diag(x + 1.6))
    x[x > 0].max()
    x[x > 0] + x[:3]
    return x


@matches
def test_first_of_two_errors_is_the_one_raised(x):
    n = int(x[0] < 1)
    a = x[n * 9]
    return 1 // (n - 1) + a
