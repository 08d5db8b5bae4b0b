"""The gradients of loops that write parts of arrays: what they keep for the way back, and that they are right."""

import os
import sys

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.passes import optimize

N = 40


def square(n=N):
    return np.random.default_rng(0).random((n, n)) / n + np.eye(n)


def gradient_nodes(fn, x, backend, **options):
    """The nodes that run for the gradient, once it is seen to match a finite difference."""
    static = ts.to_static(ts.value_and_grad(fn), backend=backend, **options)
    step = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
    assert np.vdot(static(x)[1], step) == pytest.approx((fn(x + step) - fn(x - step)) / 2, rel=1e-5, abs=1e-11)
    return list(optimize(static.programs[0]).body.walk())


def pushed(nodes):
    return [node.inputs[2].type for node in nodes if node.op.name == "list_put"]


def recurrence(x):
    states = np.zeros_like(x)
    for i in range(1, len(x)):
        states[i] = np.tanh(states[i - 1] * x[i] + 0.5)
    return np.sum(states**2)


def back_substitution(a):
    x = np.zeros(len(a))
    for i in range(len(a) - 1, -1, -1):
        x[i] = (1.0 - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return np.sum(x**2)


def cholesky(a):
    lower = np.zeros_like(a)
    for j in range(len(a)):
        lower[j, j] = np.sqrt(a[j, j] - np.sum(lower[j, :j] ** 2))
        for i in range(j + 1, len(a)):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return np.sum(lower**2)


def wavefront(x):
    y = np.ones_like(x)
    for i in range(1, len(x)):
        row = y[i]
        for j in range(1, len(x)):
            row[j] = np.tanh(y[i - 1][j] * row[j - 1] + x[i][j])
    return np.sum(y**2)


def flat_wavefront(x):
    n = len(x)
    y = np.ones(n * n)
    for i in range(1, n):
        for j in range(1, n):
            y[i * n + j] = np.tanh(y[(i - 1) * n + j] * y[i * n + j - 1] + x[i, j])
    return np.sum(y**2)


@pytest.mark.parametrize("spec", [None, [ts.InputSpec(("n", "n"), "float64")]], ids=["fixed", "run-time"])
@pytest.mark.parametrize("fn", [recurrence, back_substitution, cholesky, wavefront])
def test_what_lasts_in_an_array_needs_no_stack(fn, spec, backend):
    assert pushed(gradient_nodes(fn, square(), backend, input_spec=spec)) == []


def test_a_position_computed_from_two_indices_is_followed(backend):
    assert pushed(gradient_nodes(flat_wavefront, square(), backend)) == []


def test_a_counter_of_a_while_loop_is_followed(backend):
    def counted(x):
        y, i = x.copy(), 1
        while i < len(x) and x[i, i] > 0:
            y[i] = np.tanh(y[i - 1] * x[i])
            i += 1
        return np.sum(y**2)

    assert not any(type.shape for type in pushed(gradient_nodes(counted, square(), backend)))


def test_elimination_keeps_no_rows(backend):
    def eliminate(a):
        a = a.copy()
        for k in range(len(a) - 1):
            for i in range(k + 1, len(a)):
                a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
        return np.sum(a**2)

    nodes = gradient_nodes(eliminate, square(), backend)
    assert not any(type.shape for type in pushed(nodes))
    assert "sum_to" not in [node.op.name for node in nodes]


def test_slices_that_are_overwritten_are_kept_rather_than_their_array(backend):
    def windows(x):
        y = x.copy()
        for i in range(len(y) - 6):
            y[i : i + 3] *= y[i + 3 : i + 6] + 0.5
        return np.sum(y)

    nodes = gradient_nodes(windows, square()[0], backend, input_spec=[ts.InputSpec(("n",), "float64")])
    assert [node.inputs[2].producer.op.name for node in nodes if node.op.name == "list_put"] == ["index"] * 2


def row_sweep(u):
    for i in range(1, len(u) - 1):
        u[i] = 0.5 * u[i - 1] * u[i + 1] + np.sin(u[i])


def backward_sweep(u):
    for i in range(len(u) - 2, 0, -1):
        u[i, 1:-1] += u[i, 1:-1] * (u[i - 1, 1:-1] - u[i + 1, 1:-1]) / 8


def element_sweep(u):
    for i in range(1, len(u) - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = 0.5 * (u[i - 1, j] * u[i + 1, j] + u[i, j - 1] * u[i, j + 1]) + 0.1 * u[i, j] + 0.1


def repeated(sweep):
    def swept(x):
        u = x + 0.1
        for _ in range(33):
            u = 0.5 * (u + x)
            sweep(u)
        return np.sum(u**2)

    return swept


@pytest.mark.parametrize("n", [14, N], ids=["unrolled", "staged"])
@pytest.mark.parametrize("sweep", [row_sweep, backward_sweep])
def test_a_sweep_keeps_its_array_and_no_rows(sweep, n, backend):
    assert {type.ndim for type in pushed(gradient_nodes(repeated(sweep), square(n) / 4, backend))} <= {0, 2}


@pytest.mark.parametrize("sweep", [row_sweep, backward_sweep, element_sweep])
def test_a_sweep_of_any_size_keeps_its_array(sweep):
    spec = [ts.InputSpec(("n", "m"), "float64")]
    kept = pushed(gradient_nodes(repeated(sweep), square()[:9] / 4, "native", input_spec=spec))
    assert {type.ndim for type in kept if type.dtype.kind == "f"} == {2}


@pytest.mark.parametrize("spec", [None, [ts.InputSpec(("n", "m"), "float64")]], ids=["fixed", "run-time"])
def test_a_sweep_over_little_of_an_array_keeps_only_that(spec, backend):
    def edge(u):
        for i in range(1, len(u) - 1):
            u[i, 0] = 0.5 * u[i - 1, 0] * u[i + 1, 0]

    assert not any(type.shape for type in pushed(gradient_nodes(repeated(edge), square(), backend, input_spec=spec)))


def test_an_index_that_wraps_round_is_not_taken_to_last(backend):
    def wrapping(x):
        y = x.copy()
        for i in range(len(x)):
            y[i] = np.tanh(y[i - 1] * x[i])
        return np.sum(y**2)

    assert pushed(gradient_nodes(wrapping, square(), backend))


@pytest.mark.parametrize("curve", [np.positive, np.sqrt], ids=["no mask", "with a mask"])
def test_chained_subscripts_cost_one_element_backwards(curve, backend):
    def through_views(x):
        y = x.copy()
        inner = y[1:-1]
        for i in range(1, len(inner)):
            for j in range(len(x) - 2):
                inner[i][1:][j] += curve(inner[i - 1][j]) * x[i][-j]
        return np.sum(y**2)

    nodes = gradient_nodes(through_views, square(), backend)
    assert {node.inputs[1].type.shape for node in nodes if node.op.name == "update"} == {()}


def test_chained_subscripts_may_have_any_step(backend):
    def strided(x):
        y = x.copy()
        for i in range(1, len(x)):
            y[i][1 :: sys.maxsize][::2] = np.tanh(y[i - 1][i :: sys.maxsize][:i] * x[i, 0])
        return np.sum(y * x)

    gradient_nodes(strided, square(), backend)


@pytest.mark.parametrize("writes", [False, True])
def test_a_chain_past_the_end_fails_only_where_it_is_reached(writes, backend):
    def past_the_end(x):
        y = x.copy()
        for i in range(int(x[0, 0] > 5)):
            if writes:
                y[2 : i + 3][N - 1] = 1.0
            else:
                y *= x[2 : i + 3][N - 1]
        return np.sum(y * x)

    gradient_nodes(past_the_end, square(), backend)
    with pytest.raises(IndexError, match="index 39 .* size 1"):
        ts.to_static(ts.value_and_grad(past_the_end), backend=backend)(square() + 5)


def through_a_transpose(x):
    y = x.copy()
    for j in range(1, len(y)):
        y.T[j] += 0.5 * y.T[j - 1] * y[j, 0]
    return np.sum(y**2)


def through_a_reshape(x):
    y = x.copy()
    flat = y.reshape(-1)
    for k in range(1, len(flat), 7):
        flat[k] += 0.5 * flat[k - 1] * y[0, k % N] if x[0, k % N] > 0.01 else y.T.reshape(N, 2, -1)[1, 1, 0]
    return np.sum(y**2)


def through_index_arrays(x):
    y = x.copy()
    for k in range(len(y) - 1):
        y[:, np.array([k, k + 1, k])] = np.sin(y[:, np.array([k + 1, 0, k + 1])] * np.arange(3))
    return np.sum(y**2)


@pytest.mark.parametrize("fn", [through_a_transpose, through_a_reshape, through_index_arrays])
def test_a_part_of_a_whole_view_is_added_in_place_backwards(fn, backend):
    backward = [node for node in gradient_nodes(fn, square(), backend) if node.op.name == "while"][-1]
    assert all(np.prod(node.output.type.shape) < N * N for node in backward.walk() if node.op.name == "add")


def test_a_sum_into_one_element_is_kept_in_a_scalar(backend):
    b = square()

    def product(a):
        c = np.zeros_like(a)
        for i in range(len(a) + 1):
            for j in range(len(a) - i):  # which makes no trip when `i` is out of range
                c[i, j] += a[i, 0] * b[i, j] + np.sin(a[i, 1] * b[j, i])
        return np.sum(c**2)

    innermost = [node for node in gradient_nodes(product, square(), backend) if node.op.name == "while"][-1]
    assert "update" not in [node.op.name for node in innermost.walk()]


def states_of(x):
    states = x * 1.0
    for i in range(1, len(x)):
        states[i] = np.tanh(states[i - 1] * x[i] + 0.5)
    return states


def test_a_result_may_be_written_to_before_its_gradient_is_taken(backend):
    def gradient(function):
        x = ts.to_tensor(square(), stop_gradient=False)
        states = function(x)
        states[3] = 0.0
        return ts.grad(np.sum(states**2), x)[0].numpy()

    np.testing.assert_allclose(gradient(ts.to_static(states_of, backend=backend)), gradient(states_of))


def test_second_derivatives_pass_through_what_lasts(backend):
    def curvature(x, function):
        states = function(x)
        (slope,) = ts.grad(np.sum(states**2), x, create_graph=True)
        return ts.grad(np.sum(slope**2), [x, states])

    x = ts.to_tensor(square(), stop_gradient=False)
    outside = curvature(x, ts.to_static(states_of, backend=backend))
    inside = ts.to_static(lambda x: curvature(x, states_of), backend=backend)(x)
    np.testing.assert_allclose(outside[0].numpy(), curvature(x, states_of)[0].numpy())
    for a, b in zip(inside, outside, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy())


@pytest.mark.parametrize("n", [14, N], ids=["unrolled", "staged"])
def test_second_derivatives_pass_through_a_sweep(n, jit):
    def curvature(run):
        x = ts.to_tensor(square(n) / 4, stop_gradient=False)
        (slope,) = ts.grad(run(x), x, create_graph=True)
        return ts.grad(np.sum(slope**2), x)[0].numpy()

    np.testing.assert_allclose(curvature(jit(repeated(row_sweep))), curvature(repeated(row_sweep)), rtol=1e-9)


def with_scratch(x):
    y, total = x * 1.0, x[0, 0]
    for i in range(1, len(x)):
        v = np.tanh(x[i, 1])
        y[i, 0] = np.sqrt(x[i, 0] * 0.0)
        y[i, 2] = v
        total = total + v**3
    return total, y


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fn", [with_scratch, lambda x: with_scratch(x)[:1]])
def test_a_second_derivative_skips_the_writes_that_eager_code_skips(fn, jit):
    def curvature(run):
        x = ts.to_tensor(np.random.default_rng(0).random((50, 3)), stop_gradient=False)
        (slope,) = ts.grad(run(x)[0], x, create_graph=True)
        return ts.grad(np.sum(slope**2), x)[0].numpy()

    np.testing.assert_allclose(curvature(jit(fn)), curvature(fn), rtol=1e-9, equal_nan=False)


def random_loop(rng):
    """Two nested loops that read and write near their indices, forwards or backwards, once or in several sweeps."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def position(own, other):
        return pick(own, own, own, f"{own} - 1", f"{own} - 1", f"{own} + 1", f"{own} - 2", other, "0", "-1", f"-{own}")

    def element():
        i, j = position("i", "j"), position("j", "i")
        return pick(f"y[{i}, {j}]", f"y[{i}, {j}]", f"y[{i}][{j}]", f"y[:, {j}][{i}]", f"y[{i}, :n][{j}]")

    def part():
        i, j = position("i", "j"), position("j", "i")
        return pick(element(), element(), f"y[{i}, :{j}]", f"y[{i}][{j}:]", f"y[:{i}, {j}]", f"y[{i}, {j}::-1]")

    def statement():
        value = f"np.sin(np.sum({part()} ** 2) / 4 + {element()} * x[i, j])"
        target = pick("y[i, j]", "y[i, j]", "y[i][j]", part())
        value = pick(value, f"np.sin({element()} * {element()} + x[i, j])")
        return pick("", "", "if x[j, i] > 0.3: ") + f"{target} {pick('=', '=', '+=')} {value}"

    outer = pick("1, n - 1", "1, n - 1", "2, n - 1", "n - 1", "n - 2, 0, -1", "1, n - 1, 2")
    inner = pick("1, n - 1", "1, n - 1", "n - 2, 0, -1", "2, n - 1", "i", "i + 1, n - 1", "i, 0, -1", "1, i")
    lines = ["def looped(x):", "    n, y = len(x), x.copy()", f"    for i in range({outer}):"]
    lines += [f"        for j in range({inner}):", *(f"            {statement()}" for _ in range(pick(1, 1, 2)))]
    lines += pick([], [], ["        j = i", f"        {statement()}"])
    lines[2:] = pick(lines[2:], ["    for _ in range(n // 3):", *(f"    {line}" for line in lines[2:])])
    return "\n".join([*lines, "    return np.sum(y * x)\n"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOSTATIC_TEST_PROGRAMS", "30"))))
def test_random_loops_have_the_gradients_of_eager_code(seed, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / "looped.py"
    path.write_text(random_loop(rng))
    exec(compile(path.read_text(), path, "exec"), names := {"np": np})
    both, x = ts.value_and_grad(names["looped"]), rng.random((6, 6))
    static = ts.to_static(both, input_spec=[ts.InputSpec(("n", "n"), "float64")] if seed % 3 else None)
    np.testing.assert_allclose(static(x)[1], both(x)[1], rtol=1e-9, atol=1e-12, err_msg=path.read_text())
