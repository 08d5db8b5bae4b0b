"""A value means the same whether it is a constant of the program or one of its inputs."""

import math

import numpy as np
import pytest

from differential import X, assert_same_steps, matches, outcome, scenario
from numpy_versions import needs_numpy

X32, BYTES = X.astype(np.float32), np.array([200, 100, 3], np.uint8)
USES_OF_AN_INT = {
    "wraps_in_an_array": lambda n: BYTES * n,
    "exponent": lambda n: (X32**n, 2.0**n, np.arange(3) ** n),
    "power_of_a_mask": lambda n: (X > 0) ** n,
    "negative_exponent": lambda n: 2**n,
    "slice_bounds": lambda n: (X[:n], X[n:], X[-n:]),
    "slice_step": lambda n: X[::n],
    "arange": lambda n: (np.arange(n), np.arange(0, 5, 1 + abs(n)), np.linspace(0, 1, abs(n))),
    "filled": lambda n: (np.full(2, n), np.array(n), np.asarray([n, 1.5]), np.where(X > 0, n, X32)),
    "eye_and_triangle": lambda n: (np.eye(3, k=n), np.triu(np.outer(X, X), n), np.diag(X, n)),
    "roll_repeat_pad": lambda n: (np.roll(X, n), np.repeat(X, abs(n)), np.pad(X, abs(n))),
    "differences": lambda n: np.diff(X, n),
    "decimals": lambda n: (np.round(X * 1.2345, n), round(1.2345, n)),
    "norm": lambda n: np.linalg.norm(X, n),
    "sections": lambda n: np.array_split(X, n),
    "reshape": lambda n: X.reshape(n, -1),
    "text": lambda n: ("ab" * n, f"layer{n}", str(n).zfill(3)),
    "key": lambda n: {1: "one", 2: np.ones(2)}.get(n),
    "tuple_of_mixed_items": lambda n: (1, 2.5, "a", None)[n],
    "branches_of_two_types": lambda n: X32 if n > 1 else X,
    "branches_of_two_ranks": lambda n: X.sum() if n == 2 else X,
    "identity": lambda n: (n is None, isinstance(n, int), type(n) is int),
    "caught": lambda n: _reciprocal(n),
}
USES_OF_A_FLOAT = {
    "weak": lambda a: (X32 * a, a - X32[0], np.maximum(X32, a), np.clip(X32, -a, a), BYTES + a),
    "compared_in_float32": lambda a: np.float32(0.1) == a,
    "exponent": lambda a: np.abs(X32) ** a,
    "root_of_a_negative": lambda a: (-8.0) ** a,
    "through_numpy": lambda a: (np.sqrt(a), np.float32(a), X32 * np.exp(a), X32 * math.exp(a)),
    "stored": lambda a: np.full(2, a * 3, int),
    "quantile": lambda a: np.quantile(X32, a),
    "steps": lambda a: np.arange(0, 1, a),
    "as_a_size": lambda a: np.zeros(a),
    "as_an_index": lambda a: X[a],
    "text": lambda a: (str(a), f"{a:g}"),
}


def _reciprocal(n):
    try:
        return 1 / n
    except ZeroDivisionError:
        return math.inf


def each_argument(use, values):
    def steps(jit):
        static = jit(use)
        return (outcome(static, value) for value in values)

    return steps


@pytest.mark.parametrize("name", USES_OF_AN_INT)
def test_int_argument_that_has_varied(name, jit):
    assert_same_steps(each_argument(USES_OF_AN_INT[name], [1, 2, 3, 0, -1, 2]), jit)


@needs_numpy("2.3", "`np.power` and `**` disagree on an exponent of a half")
def test_an_exponent_that_has_varied_at_minus_infinity_and_minus_zero(jit):
    assert_same_steps(each_argument(lambda a: np.array([-np.inf, -0.0]) ** a, [2.0, 1.0, 0.1, 0.5, 0.0]), jit)


@pytest.mark.parametrize("name", USES_OF_A_FLOAT)
def test_float_argument_that_has_varied(name, jit):
    assert_same_steps(each_argument(USES_OF_A_FLOAT[name], [2.0, 1.0, 0.1, 0.5, 0.0]), jit)


@matches
def test_big_ints_in_a_loop_of_known_length(x):
    factorial = 1
    for k in range(1, 41):
        factorial *= k
        x = x + 1 / factorial
    return x


@matches
def test_hash_in_a_loop_of_known_length(x):
    state = 12345
    for _ in range(50):
        state = (state * 6364136223846793005 + 1) % 2**64
        x = x + state / 2**64
    return x


@matches
def test_halving_step_in_a_loop_of_known_length(x):
    for k in range(70):
        x = x + 2**-k
    return x


@matches(calls=[X32, -X32], gradients=False)
def test_scalar_promotion_does_not_reach_an_array(x):
    scale = 1.0 if x[0] > 0 else 0.5
    return x * scale, x * max(0, float(x[1]))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "c8", "c16"])
def test_every_dtype_goes_round_a_loop_and_into_a_list(dtype, backend, jit):
    def f(x):
        seen, top = [], x[0]
        for k in range(int(abs(x[2])) + 40):
            x = np.roll(x, 1) * x[k % 3] + x if k % 7 == 0 and k < 20 else x
            top = x[1] if abs(x[1]) > abs(top) else top
            seen.append(x)
        return np.stack(seen), top

    def steps(convert):
        yield convert(f)(np.array([1, 0, 1]).astype(dtype))

    assert_same_steps(steps, lambda fn: jit(fn, backend=backend))


@scenario
def test_constants_handed_to_a_library_are_not_changed_behind_the_trace(jit):
    @jit
    def f(x):
        table = np.arange(4.0)
        np.fill_diagonal(square := np.zeros((2, 2)), 1)
        table.sort()
        table[::-1].cumsum(out=table)
        return x * table + square.sum(), np.polyfit([0, 1, 2], table[:3], 1)

    yield f(X), f(X)


@scenario
def test_empty_strided_and_broadcast_arguments(jit):
    f = jit(lambda m: (m.sum(0), m.T @ m, m.ravel()))
    m = np.outer(X, X[:3])
    for given in (m, np.asfortranarray(m), m[::-1], np.broadcast_to(X[:3], (4, 3)), m[:0]):
        yield f(given)
