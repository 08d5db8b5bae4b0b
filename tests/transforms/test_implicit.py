"""`ts.implicit`: the derivative of a root, however it was found."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tostatic as ts
from transforms.checks import differences

interpreted = functools.partial(ts.to_static, backend="numpy")
P = np.array([0.8, 2.5])


def cube_root(c):
    low, high = 0, 4
    for _ in range(60):
        middle = (low + high) / 2
        if middle**3 < c:
            low = middle
        else:
            high = middle
    return ts.implicit(lambda x: x**3 - c, low)


def test_bisection_to_the_fourth_order():
    derivative, factor = cube_root, 1
    for order in range(1, 5):
        derivative = ts.grad(derivative) if order % 2 else ts.jacobian(derivative, mode="forward")
        factor *= 1 / 3 - order + 1
        assert interpreted(derivative)(2.0) == pytest.approx(factor * 2 ** (1 / 3 - order))


def test_eagerly_and_on_tensors():
    assert cube_root(8.0) == pytest.approx(2)
    assert ts.grad(cube_root)(8.0) == pytest.approx(1 / 12)
    for fn in (cube_root, interpreted(cube_root)):
        c = ts.Parameter(8.0)
        (first,) = ts.grad(fn(c), c, create_graph=True)
        assert (first.item(), ts.grad(first, c)[0].item()) == pytest.approx((1 / 12, -1 / 144))


def richardson(matvec, b):
    x = {key: np.zeros_like(part) for key, part in b.items()}
    while True:
        product = matvec(x)
        left = {key: b[key] - product[key] for key in b}
        if sum(np.abs(part).sum() for part in left.values()) < 1e-13:
            return x
        x = {key: x[key] + left[key] for key in b}


def equilibrium(p, solve=None):
    def step(state):
        v, z = state["v"], state["z"]
        return {"v": 0.3 * np.tanh(v[::-1] * p[0] + z.imag) + p, "z": 0.2j * np.conj(z) * p[1] + v[0] * 0.1}

    state = {"v": np.zeros(2), "z": np.complex128(0)}
    for _ in range(80):
        state = step(state)
    state = ts.implicit(lambda s: {key: s[key] - step(s)[key] for key in s}, state, solve)
    return state["v"] * np.abs(state["z"])


@pytest.mark.parametrize("solve", [None, richardson])
def test_a_fixed_point_of_containers(solve):
    fn = functools.partial(equilibrium, solve=solve)
    expected = differences(fn, P)
    for mode in ("forward", "reverse"):
        assert_allclose(interpreted(ts.jacobian(fn, mode=mode))(P), expected, atol=1e-7)


def test_a_second_derivative_where_the_solver_makes_no_iteration():
    target = equilibrium(P)

    def misfit(p):
        return np.sum((equilibrium(p, richardson) - target) ** 2)

    slopes = differences(equilibrium, P)
    assert_allclose(interpreted(ts.hessian(misfit))(P), 2 * slopes.T @ slopes, atol=1e-6)


def stepped(p):
    """Backward Euler, with a residual that has a loop, a list and a handler of its own."""
    y, rates = np.ones_like(p), []
    for k in range(int(p[-1])):
        rates.append(p * (k + 1))

    def slope(y):
        total = 0 * y
        for rate in rates:
            try:
                total = total - np.linalg.solve(np.diag(y), rate * y**3)
            except np.linalg.LinAlgError:
                total = total - y
        return total

    while y.max() > 0.8:
        new = y
        for _ in range(60):
            new = y + 0.02 * slope(new)
        y = ts.implicit(lambda new, y=y: new - y - 0.02 * slope(new), new)
    return y.sum()


def test_in_a_loop_and_from_a_file(tmp_path):
    expected = differences(stepped, P)
    assert_allclose(ts.to_static(ts.grad(stepped))(P), expected, rtol=1e-6)
    ts.save(stepped, tmp_path / "f.tsp", [ts.InputSpec([None], "float64")])
    assert_allclose(ts.grad(ts.load(tmp_path / "f.tsp", backend="numpy"))(P), expected, rtol=1e-6)


def test_forward_mode_through_a_residual_that_reads_a_list():
    assert_allclose(interpreted(ts.jacobian(stepped, mode="forward"))(P), differences(stepped, P), rtol=1e-6)


def test_forward_mode_with_sizes_that_only_the_run_can_match():
    def tangent(a, b, start):
        return ts.jvp(lambda b: ts.implicit(lambda x: a @ x - b, start), (b,), (b,))[1]

    specs = [ts.InputSpec([None] * rank, "float64") for rank in (2, 1, 1)]
    assert_allclose(interpreted(tangent, input_spec=specs)(2 * np.eye(2), P, P / 2), P / 2)


def test_each_mode_needs_only_its_own_solver():
    def solve(matvec, b):
        assert b.any()
        return b / matvec(np.ones_like(b))

    cube = ts.custom_op(lambda x: x**3, name="implicit_cube")
    cube.backward(lambda x, out_grad: 3 * x**2 * out_grad)

    def root(power, p):
        return ts.implicit(lambda x: power(x) - p, np.cbrt(p), solve).sum()

    slopes = P ** (-2 / 3) / 3
    assert_allclose(interpreted(ts.grad(root, 1))(cube, P), slopes)
    assert_allclose(interpreted(lambda p: ts.jvp(lambda p: root(lambda x: x**3, p), (p,), (p,))[1])(P), slopes @ P)


def test_an_eager_residual_may_do_what_converted_code_can():
    def fn(c):
        return ts.implicit(lambda x: np.array([x[0] - c, x[1] - c * c]), np.array([2.0, 4.0])).sum()

    assert ts.grad(fn)(2.0) == pytest.approx(5)


def test_an_element_that_does_not_move_may_be_at_a_pole_of_the_residual():
    def fn(p):
        level = np.maximum(p - 1, 0)
        return ts.implicit(lambda x: x - np.sqrt(level), np.sqrt(level))

    assert_allclose(interpreted(ts.jacobian(fn, mode="forward"))(P), differences(fn, P))


def test_it_keeps_the_layout():
    a = np.ones((3, 2)).T
    assert interpreted(lambda a: ts.implicit(lambda x: x - a, a))(a).flags.f_contiguous


def square_root(c):
    return ts.implicit(lambda x: x * x - c, np.sqrt(c))


@pytest.mark.parametrize("slope", [ts.grad(square_root), ts.jacobian(square_root, mode="forward")])
def test_a_handler_round_a_derivative_takes_a_singular_jacobian(slope):
    def fn(c):
        stage = 0.0
        try:
            stage = np.linalg.inv(np.eye(1) + c)[0, 0]
            stage += 1
            return slope(c)
        except np.linalg.LinAlgError:
            return stage

    static = interpreted(fn)
    assert (static(0.0), static(4.0)) == (2, 0.25)


def test_a_handler_in_the_function_does_not():
    def fn(c):
        try:
            return np.linalg.inv(np.eye(1) + c)[0, 0] + square_root(c)
        except np.linalg.LinAlgError:
            return -c

    static = interpreted(lambda c: ts.jvp(fn, (c,), (1.0,)))
    assert static(1.0) == (1.5, 0.25)
    with pytest.raises(np.linalg.LinAlgError):
        static(0.0)


def test_each_row_has_its_own_root():
    assert_allclose(interpreted(ts.vmap(ts.grad(cube_root)))(P), P ** (-2 / 3) / 3)
    assert_allclose(interpreted(ts.grad(lambda p: ts.vmap(cube_root)(p).sum()))(P), P ** (-2 / 3) / 3)


def test_mistakes():
    calls = [0]

    def counting(x):
        calls[0] += 1
        return x - 1

    with pytest.raises(ts.UnsupportedError, match="residual of ts.implicit writes to"):
        interpreted(lambda p: ts.implicit(counting, p))(P)
    with pytest.raises(ts.GradientError, match="gives 1 real numbers, but the solution has 2"):
        interpreted(ts.grad(lambda p: ts.implicit(lambda x: x @ p, p).sum()))(P)
    with pytest.raises(np.linalg.LinAlgError):
        interpreted(ts.grad(lambda c: ts.implicit(lambda x: x**2 - c, 0.0)))(0.0)
    with pytest.raises(TypeError, match="is a float"):
        interpreted(lambda p: ts.implicit(lambda x: x - p, 1))(P)
    with pytest.raises(AttributeError, match="sqr"):
        interpreted(ts.grad(lambda p: ts.implicit(lambda x: x.sqr() - p, p).sum()))(P)
    with pytest.raises(ts.GradientError, match="size 1 on axis 0, but the solution has 2"):
        interpreted(ts.grad(lambda p: ts.implicit(lambda x: x - p, p, lambda matvec, b: b.T).sum()))(P[:, None])
    with pytest.raises(TypeError, match="nested as the solution"):
        interpreted(ts.grad(lambda p: ts.implicit(lambda x: x - p, p, lambda matvec, b: (b, 0)).sum()))(P)
