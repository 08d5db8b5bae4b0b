"""Run-time sizes in normal form."""

import numpy as np
import pytest

from tostatic_runtime.ir import INT, sizes, weak
from tostatic_runtime.ops.staging.symbolic import trace

M, N = sizes.fresh(), sizes.fresh()
SIGNED = sizes.fresh(nonnegative=False)


def test_equal_polynomials_are_equal_objects():
    assert (M + N) * (M - N) == M * M - N * N
    assert len({M * N + 1, 1 + N * M}) == 1
    assert (M + 3) - M == 3 and isinstance(M * 0, int)


@pytest.mark.parametrize(
    ("a", "b", "answer"), [(2, 2, True), (2, 3, False), (M + M, 2 * M, True), (M, N, None), (M, 1, None)]
)
def test_unknown_is_an_answer(a, b, answer):
    assert sizes.same(a, b) is answer


def test_only_what_is_proved_is_nonnegative():
    assert all(map(sizes.is_nonnegative, [0, M, M * N + 2, sizes.at_least_zero(M - 1), sizes.floor_divide(M, 2)]))
    assert not any(map(sizes.is_nonnegative, [-1, M - 1, M - N, SIGNED, sizes.floor_divide(M, SIGNED)]))
    assert (sizes.at_least_zero(M + 1), sizes.at_least_zero(-M)) == (M + 1, 0)


def test_division_cancels_only_where_it_is_exact():
    assert sizes.floor_divide(4 * M + 2, 2) == 2 * M + 1
    assert sizes.floor_divide(M, 2) == sizes.floor_divide(M, 2)
    assert sizes.floor_divide(M, 2) * 2 != M
    assert sizes.floor_divide(-3, 2) == -2


def test_random_arithmetic_agrees_with_integers():
    rng, given = np.random.default_rng(0), {str(M): 3, str(N): 5}
    pool = [(M, 3), (N, 5), (2, 2), (-1, -1)]
    for _ in range(60):
        (a, m), (b, n) = pool[rng.integers(len(pool))], pool[rng.integers(4)]
        pool.append([(a + b, m + n), (a - b, m - n), (a * b, m * n)][rng.integers(3)])
    assert [eval(str(size), {}, given) for size, _ in pool] == [number for _, number in pool]


def test_squaring_again_and_again_keeps_a_size_short():
    def squares(n):
        for _ in range(12):
            n = n * n
        return n

    program = trace(squares, [weak(INT, M)])
    assert all(sizes.is_short(node.output.type.known) for node in program.body.nodes)
    assert program.body.nodes[0].output.type.known == M * M
