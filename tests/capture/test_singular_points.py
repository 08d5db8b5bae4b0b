"""Where the chain rule fails, a gradient is right or NaN; what it does not use cannot make it fail."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import tostatic as ts
from capture.test_unused_elements import assert_close, differences, direction_for, each, each_way, slope_along

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REPEATED = np.array([[3.0, 1, 0], [1, 3, 0], [0, 0, 2]])  # its eigenvalues are 2, 2 and 4
TURN = np.linalg.qr(np.cos(np.arange(9.0) ** 2).reshape(3, 3))[0]
WEIGHTS = np.arange(9.0).reshape(3, 3)
each_matrix = pytest.mark.parametrize("a", [REPEATED, TURN @ REPEATED @ TURN.T], ids=["exactly", "to rounding"])


def assert_right_or_nan(found, expected):
    assert np.all(np.isnan(found) | np.isclose(found, expected, atol=1e-4)), f"{found} is not {expected}"


def best_rank_one(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.sum(np.outer(u[:, 0] * s[0], vh[0])[:3] * WEIGHTS)


@each_way
@each_matrix
@each(
    eigh=lambda a: np.linalg.eigh(a + a.T)[1][0, -1] ** 2,
    eigh_by_mask=lambda a: np.sum(np.linalg.eigh(a)[1][:2, np.linalg.eigvalsh(a) > 3] ** 4),
    svd=best_rank_one,
    tall_svd_of_low_rank=lambda a: best_rank_one(np.outer(np.ravel(a)[:4], a[1])),
    pinv_of_low_rank=lambda a: np.sum(np.linalg.pinv(np.outer(np.ravel(a)[:4], a[1]), 1e-10)),
    pinv=lambda a: np.sum(np.linalg.pinv(a) * WEIGHTS),
    wide_pinv=lambda a: np.sum(np.linalg.pinv(np.hstack([a, a]))[1:4] * WEIGHTS),
    truncated_pinv=lambda a: np.sum(np.linalg.pinv(a, 0.7) * WEIGHTS),
    lstsq=lambda a: np.sum(np.linalg.lstsq(np.vstack([a, a]), np.arange(6.0))[0] ** 2),
    lstsq_with_a_cutoff=lambda a: np.sum(np.linalg.lstsq(a, a[0] + 1, 1e-8)[0] ** 2),
)
def test_unused_vectors_may_share_a_value(fn, a, convert):
    assert_close(convert(ts.value_and_grad(fn))(a)[1], differences(fn, a))


@each_matrix
def test_scipys_unused_vectors_may_share_a_value(a):
    def fn(a):
        return scipy.linalg.eigh(a, np.eye(3) * 2)[1][0, -1] ** 2

    assert_close(ts.to_static(ts.value_and_grad(fn))(a)[1], differences(fn, a))


@each_way
@each(eigvalsh=lambda a: np.linalg.eigvalsh(a)[-1], spectral_norm=lambda a: np.linalg.norm(a, 2))
def test_the_curvature_of_a_simple_eigenvalue(fn, convert):
    slope = slope_along(fn, WEIGHTS)
    assert_close(convert(ts.value_and_grad(slope))(REPEATED)[1], differences(slope, REPEATED))


def polar_factor(a):
    u, _, vh = np.linalg.svd(a)
    return np.sum(u @ vh * WEIGHTS)


def matrix_root(a):
    values, vectors = np.linalg.eigh(a)
    return np.sum(vectors * np.sqrt(values) @ vectors.T * WEIGHTS)


@each_way
@each_matrix
@each(polar_factor=polar_factor, matrix_root=matrix_root)
def test_used_vectors_that_share_a_value(fn, a, convert):
    assert_right_or_nan(convert(ts.value_and_grad(fn))(a)[1], differences(fn, a))


@each_way
@each(
    sqrt=lambda x: np.sum(np.sqrt(x) ** 2),
    cbrt=lambda x: np.sum(np.cbrt(x) ** 3),
    power=lambda x: np.sum((x**0.25) ** 4),
    reciprocal=lambda x: np.sum(1 / (1 / x)),
    norm=lambda x: np.linalg.norm(np.sqrt(x)) ** 2,
    third_norm=lambda x: np.linalg.norm(np.cbrt(x), 3) ** 3,
    hypot=lambda x: np.hypot(*np.sqrt(x)) ** 2,
    polar=lambda x: np.hypot(x[0], x[1]) * np.cos(np.arctan2(x[1], x[0])) + x[1],
)
def test_the_sum_of_x_by_way_of_a_pole(fn, convert):
    assert_right_or_nan(convert(ts.value_and_grad(fn))(np.zeros(2))[1], 1)


@each_way
@each(
    norm=lambda x: np.linalg.norm(x) ** 2,
    third_norm=lambda x: np.linalg.norm(x[:1], 3) ** 2 + x[1] ** 2,
    std=lambda x: np.std(np.concatenate([x, -x])) ** 2 * 2,
    hypot=lambda x: np.hypot(x[0], x[1]) ** 2,
    abs=lambda x: np.sum(np.abs(x) ** 2),
)
def test_the_sum_of_squares_by_way_of_a_cusp(fn, convert):
    direction = np.array([1.0, 3.0])
    assert_close(convert(ts.value_and_grad(fn))(np.zeros(2))[1], 0)
    assert_right_or_nan(convert(ts.value_and_grad(slope_along(fn, direction)))(np.zeros(2))[1], 2 * direction)


@each_way
@each(
    norm=lambda x: np.sum(np.exp(-np.linalg.norm(x[:, None] - x, axis=-1))),
    abs=lambda x: np.sum(np.abs(x[:, None] - x) ** 3),
)
def test_a_cusp_that_nothing_moves_does_no_harm(fn, convert):
    slope = slope_along(fn, direction_for(TURN))
    assert_close(convert(ts.value_and_grad(slope))(TURN)[1], differences(slope, TURN))


def test_the_curvature_of_a_determinant_that_is_only_rounding():
    a, slope = np.arange(1.0, 10).reshape(3, 3) / 10, slope_along(np.linalg.det, TURN)
    assert_right_or_nan(ts.value_and_grad(slope)(a)[1], differences(slope, a, step=1e-3))


def test_a_weight_of_zero_has_a_slope():
    def fn(b):
        return scipy.special.logsumexp(np.array([1.0, 2.0, 0.5]), b=b)

    b = np.array([1.0, 0.0, 2.0])
    assert_close(ts.to_static(ts.value_and_grad(fn))(b)[1], differences(fn, b))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_state_that_no_path_reaches_in_log_space(mode):
    def likelihood(emissions):
        alpha, moves = np.array([0, -np.inf, -np.inf]), np.where(np.eye(3) + np.eye(3, k=1), 0, -np.inf)
        for row in emissions:
            alpha = np.logaddexp.reduce(alpha[:, None] + moves, axis=0) + row
        return np.logaddexp.reduce(alpha)

    slopes = ts.to_static(ts.jacobian(likelihood, mode=mode), backend="numpy")(np.zeros((2, 3)))
    np.testing.assert_allclose(slopes, [[0.5, 0.5, 0], [0.25, 0.5, 0.25]])
