"""`jvp`, `vjp`, `jacobian`, `hessian` and `grad` of a function."""

import collections
import functools

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic import nn
from tostatic_runtime.ops.primitives.lists import list_put
from tostatic_runtime.passes import optimize
from transforms.checks import differences

X, V = np.array([0.7, -1.2, 0.4, 1.9]), np.array([0.3, 1.0, -2.0, 0.5])
interpreted = functools.partial(ts.to_static, backend="numpy")
both_modes = pytest.mark.parametrize("mode", ["forward", "reverse"])
both_ways = pytest.mark.parametrize("convert", [interpreted, lambda fn: fn], ids=["converted", "eager"])


def settle(x):
    x, seen = x.copy(), [np.ones(4)]
    while np.abs(x).max() > 0.3:
        x[:-1] = 0.6 * np.sin(x[:-1] + x[1:] / (3 + x[0]))
        x[-1] *= 0.4
        seen.append(x.copy() if x[1] > 0 else x * x)
    return np.stack(seen).sum(axis=0) + seen[len(seen) // 2]


def ragged(x):
    pieces = []
    for k in range(int(x[3] * 2)):
        pieces.append(x[x > x[k]] / x[k])
    return np.concatenate(pieces)


def retried(x):
    a, jitter = np.outer(x, x) - np.eye(4), 0.01 * x[0]
    while True:
        try:
            jitter *= 4
            return np.linalg.cholesky(a + jitter * np.eye(4))[-1]
        except np.linalg.LinAlgError:
            a = a * 0.9


def halves(x, depth=0):
    if np.abs(x).sum() < 1:
        return np.sqrt(x * x + depth)
    return np.sin(halves(x * 0.5, depth + 1)) * x[0] + halves(x[::-1] * 0.3, depth + 1)


def scalars(x):
    total, best = 0, None
    for value in x:
        total += value**2 if value > 0 else 1
        if best is None or value > best:
            best = value
    return total * best


def drawn(x):
    rng = np.random.default_rng(0)
    return rng.normal(x, np.exp(x)) * rng.permutation(x)


PROGRAMS = [settle, ragged, retried, halves, scalars, drawn]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_every_kind_of_control_flow(fn):
    expected = differences(fn, X)
    value, tangent = interpreted(lambda x, v: ts.jvp(fn, (x,), (v,)))(X, V)
    assert_allclose(value, fn(X))
    assert_allclose(tangent, expected @ V, atol=1e-6)
    for mode in ("forward", "reverse"):
        assert_allclose(interpreted(ts.jacobian(fn, mode=mode))(X), expected, atol=1e-6)


@pytest.mark.parametrize("fn", [settle, retried, halves])
def test_second_derivatives_in_every_order(fn):
    def loss(x):
        return np.sum(np.cos(fn(x)))

    expected = differences(interpreted(ts.grad(loss)), X)
    assert_allclose(interpreted(ts.hessian(loss))(X), expected, atol=1e-5)
    assert_allclose(interpreted(ts.grad(lambda x: ts.jvp(loss, (x,), (V,))[1]))(X), expected @ V, atol=1e-5)
    assert_allclose(interpreted(ts.jacobian(ts.jacobian(loss, mode="forward")))(X), expected, atol=1e-5)


def test_natively_with_run_time_sizes_and_from_a_file(tmp_path):
    def fn(x):
        while x.max() > 0.5:
            x = np.sqrt(np.maximum(x, 0)) * 0.3 + x[::-1] * 0.1
        return x[1:]

    ts.save(ts.jacobian(fn), tmp_path / "j.tsp", [ts.InputSpec([None], "float64")])
    loaded = ts.load(tmp_path / "j.tsp")
    for x in (X, X[:2] * 9, X[:1]):
        assert_allclose(loaded(x), differences(fn, x), atol=1e-6)


def test_forward_mode_keeps_no_stack():
    def fn(x):
        while x.sum() > 0.1:
            x = np.tanh(x) * 0.8
        return x

    static = interpreted(lambda x: ts.jvp(fn, (x,), (V,)))
    static(X)
    assert not any(node.op is list_put for node in optimize(static.programs[0]).body.walk())


@both_modes
def test_effects_happen_once(mode, capsys):
    rng, log = np.random.default_rng(1), {"calls": 0}

    def fn(x):
        log["calls"] += 1
        x[0] *= 2
        print("at", x[0])
        return x * rng.normal()

    x = X.copy()
    found, twin = interpreted(ts.jacobian(fn, mode=mode))(x), np.random.default_rng(1)
    assert_allclose(found, np.diag([2, 1, 1, 1]) * twin.normal())
    assert (log["calls"], capsys.readouterr().out, rng.random()) == (1, "at 1.4\n", twin.random())
    assert_array_equal(x, X)


def nested(p, scale):
    return {"sum": p["a"].sum() * p["b"] * scale, "parts": (p["a"] ** 2, 3)}, "aux"


POINT = {"a": np.array([[1.0, 2.0]]), "b": 3.0}


@both_modes
def test_a_jacobian_of_containers(mode):
    found, aux = interpreted(ts.jacobian(nested, (0, 1), has_aux=True, mode=mode))(POINT, 2.0)
    (by_p, by_scale), (squares, constant) = found["sum"], found["parts"]
    assert (aux, by_p["a"].tolist(), by_p["b"], by_scale) == ("aux", [[6, 6]], 6, 9)
    assert_array_equal(squares[0]["a"], np.diag([2.0, 4.0]).reshape(1, 2, 1, 2), strict=True)
    assert_array_equal(squares[1], np.zeros((1, 2)), strict=True)
    assert not constant[0]["a"].any()


@both_ways
def test_jvp_and_vjp_of_containers(convert):
    def both(p):
        value, tangent, aux = ts.jvp(nested, (p, 2.0), ({"a": np.array([[1, 0]]), "b": 1.0}, 0.0), has_aux=True)
        _, pullback, again = ts.vjp(nested, p, 2.0, has_aux=True)
        cotangents = [{"sum": k, "parts": (np.ones((1, 2)), 0)} for k in (0.0, 1.0)]
        return value["sum"], tangent, (aux, again), [pullback(each) for each in cotangents]

    value, tangent, aux, (first, second) = convert(both)(POINT)
    assert (value, tangent["sum"], tangent["parts"][0].tolist(), aux) == (18, 12, [[2, 0]], ("aux", "aux"))
    assert (first[0]["a"].tolist(), first[1], second[0]["a"].tolist(), second[1]) == ([[2, 4]], 0, [[8, 10]], 9)


@both_ways
def test_a_pullback_under_other_transforms(convert):
    def rows(x):
        value, pullback = ts.vjp(np.exp, x)
        value[:] = 0  # which the pullback must not see
        return ts.vmap(pullback)(np.eye(4))[0], ts.grad(lambda u: np.sum(pullback(u)[0] ** 2))(V)

    matrix, slope = convert(rows)(X)
    assert_allclose(matrix, np.diag(np.exp(X)))
    assert_allclose(slope, 2 * V * np.exp(2 * X))
    assert_allclose(convert(ts.grad(lambda x: ts.vjp(np.sin, x)[1](V)[0].sum()))(X), -np.sin(X) * V)


@both_ways
def test_none_stands_for_zeros(convert):
    def both(x):
        return ts.vjp(lambda x: (x, 2 * x), x)[1]((V, None))[0], ts.jvp(np.add, (x, x), (None, V))[1]

    assert_array_equal(convert(both)(X), [V, V])


def test_a_write_to_a_tensor_that_vjp_gave():
    value, pullback = ts.vjp(np.exp, ts.to_tensor(X))
    value *= 0
    assert_allclose(pullback(V)[0].numpy(), V * np.exp(X))


def history(x):
    steps = []
    while x.sum() > 0.3:
        x = np.sin(x) * 0.5
        steps.append({"positive": x[x > 0], "step": len(steps), "first": float(x[0])})
    return steps


def test_a_result_that_is_a_list_of_run_time_length():
    def flat(tree):
        return np.concatenate([[], *map(np.ravel, optree.tree_leaves(tree))])

    def products(x):
        value, pullback = ts.vjp(history, x)
        return ts.jvp(history, (x,), (V,))[1], pullback(value)[0], ts.jacobian(history, mode="reverse")(x)

    static = interpreted(products)
    for x in (X, -X):
        expected, (tangent, gradient, jacobian) = differences(lambda x: flat(history(x)), x), static(x)
        assert optree.tree_map(np.shape, tangent) == optree.tree_map(np.shape, history(x))
        assert_allclose(flat(tangent), expected @ V, atol=1e-6)
        assert_allclose(gradient, flat(history(x)) @ expected, atol=1e-6)
        assert_allclose(flat(jacobian).reshape(-1, 4), expected, atol=1e-6)


def test_a_sum_of_arrays_that_starts_from_zero():
    def fn(x):
        return sum(value * x for value in x[x > 0])

    static = interpreted(ts.jacobian(fn))
    assert_allclose(static(X), differences(fn, X), atol=1e-6)
    with pytest.raises(ts.UnsupportedError, match="np.zeros"):
        static(-np.abs(X))


Pair = collections.namedtuple("Pair", "a b")


def test_containers_that_hold_a_number_whose_type_depends_on_the_path():
    def fn(x):
        total = 0.0
        for value in x[x > 0]:
            total += value
        log = [total]

        def product(pair, log):
            log.append(1.0)
            return pair.a * pair.b

        slope = ts.grad(product)(Pair(total, x[0]), log)
        return slope.a, len(log), ts.jvp(lambda y: Pair(total, y), (x[0],), (1.0,))[1].b

    assert interpreted(fn)(X) == (X[0], 2, 1)


@both_ways
def test_a_transformed_method(convert):
    class Spring:
        stiffness = 3.0
        slope = ts.grad(np.sin)

        @functools.partial(ts.grad, argnums=1)
        def force(self, x):
            return -self.stiffness * x**2 / 2

    assert convert(lambda spring, x: (spring.force(x), spring.slope(x)))(Spring(), 2.0) == (-6, np.cos(2))


def test_a_pullback_in_a_loop():
    def power_method(x):
        pullback, u = ts.vjp(retried, x)[1], V
        while np.abs(u).sum() > 1e-2:
            u = pullback(u)[0] * 0.2
        return u

    assert_allclose(interpreted(power_method)(X), power_method(X))


def test_a_pullback_cannot_leave_its_function():
    with pytest.raises(ts.ConversionError):
        interpreted(lambda x: ts.vjp(np.sin, x))(X)


@both_ways
def test_the_gradient_of_a_function(convert):
    grads, aux = convert(ts.grad(lambda x, y: (x @ y, x[0]), argnums=(0, 1), has_aux=True))(X, V)
    assert_array_equal(grads, [V, X])
    assert aux == X[0]
    assert convert(lambda x: ts.grad(ts.grad(fn=np.sin))(x))(0.5) == pytest.approx(-np.sin(0.5))


def test_nested_directions_are_kept_apart():
    def outer(x):
        return x * ts.jvp(lambda y: x * y + x, (x,), (1.0,))[1]

    assert ts.jvp(outer, (3.0,), (1.0,)) == (9, 6)


def test_parameters_get_the_gradient_of_a_tangent():
    layer = nn.Linear(4, 2)
    x, v = X.astype(np.float32), V.astype(np.float32)
    _, tangent = interpreted(lambda x: ts.jvp(lambda x: np.tanh(layer(x)), (x,), (v,)))(x)
    tangent.sum().backward()
    by_hand = ((1 - np.tanh(layer(x)) ** 2) * (v @ layer.weight)).sum()
    assert_allclose(layer.weight.grad.numpy(), ts.grad(by_hand, layer.weight)[0].numpy(), rtol=1e-4)


def test_an_eager_gradient_round_forward_mode():
    assert_allclose(ts.grad(lambda x: ts.jvp(np.sin, (x,), (x,))[1].sum())(X), np.cos(X) - X * np.sin(X))


def padded(x):
    y = np.zeros(5)
    for k in range(int(x[3] * 2)):
        y[k] = x[k] ** 2
    return np.sqrt(np.eye(5) * y @ np.ones(5)) if x[0] > 9 else np.sqrt(y)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.sqrt(np.maximum(x, 0)),
        lambda x: np.where(x > 0, np.log(x), 0),
        lambda x: np.sqrt(np.floor(x) ** 2),
        lambda x: np.sqrt(np.concatenate([np.zeros((1, 2)), x.reshape(2, 2) ** 2]) @ np.ones((2, 3))),
        padded,
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_element_that_does_not_move_has_no_tangent(fn):
    assert_allclose(interpreted(lambda x: ts.jvp(fn, (x,), (V,))[1])(X), differences(fn, X) @ V, atol=1e-6)


@both_modes
def test_a_pole_spoils_only_its_own_entry(mode):
    assert_array_equal(interpreted(ts.jacobian(np.sqrt, mode=mode))(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


@pytest.mark.parametrize("fn", [np.abs, lambda x: np.hypot(x, 0), lambda x: np.linalg.norm(x * np.ones(1))])
def test_a_convention_at_a_kink_does_not_pass_for_a_second_derivative(fn):
    def slope(x):
        return ts.jvp(lambda x: fn(x) ** 2, (x,), (1.0,))[1]

    assert interpreted(slope)(0.0) == 0
    for second in (ts.grad(slope), ts.jacobian(slope, mode="forward")):
        found = interpreted(second)(0.0)
        assert found == 2 or np.isnan(found)
        assert interpreted(second)(0.5) == pytest.approx(2)


@both_modes
def test_complex_jacobians(mode):
    z = X[:2] + 1j * X[2:]
    assert_allclose(interpreted(ts.jacobian(lambda x: np.exp(1j * x), mode=mode))(X), np.diag(1j * np.exp(1j * X)))
    assert_allclose(interpreted(ts.jacobian(lambda z: np.abs(z) ** 2, mode=mode))(z), np.diag(2 * z))
    with pytest.raises(ts.GradientError, match="holomorphic"):
        interpreted(ts.jacobian(np.conj, mode=mode))(z)


@both_modes
def test_empty_and_single_precision_jacobians(mode):
    assert interpreted(ts.jacobian(lambda x: x[x > 9], mode=mode))(X).shape == (0, 4)
    assert interpreted(ts.jacobian(lambda x: x.sum() * V, mode=mode))(X[:0]).shape == (4, 0)
    assert interpreted(ts.jacobian(np.sin, mode=mode))(X.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize(("rows", "stacks"), [(2, True), (9, False)])
def test_the_mode_goes_by_size(rows, stacks):
    def fn(x, a):
        while x.sum() > 0.1:
            x = np.tanh(x) * 0.8
        return a @ x

    static = interpreted(
        ts.jacobian(fn), input_spec=[ts.InputSpec([None], "float64"), ts.InputSpec([None, None], "float64")]
    )
    static(X, np.ones((rows, 4)))
    loop = next(node for node in optimize(static.programs[0]).body.nodes if node.op.name == "while")
    assert any(value.type.kind.name == "LIST" for value in loop.outputs) == stacks


def test_wrapping_again_captures_nothing_new(monkeypatch):
    from tostatic.capture import capture

    def slope(scale):
        return ts.jvp(lambda x: x * scale, (X,), (V,))[1]

    slope(np.ones(4))
    monkeypatch.delattr(capture, "capture")
    assert_array_equal(slope(X), X * V)


def test_they_work_with_conversion_switched_off():
    ts.enable_to_static(False)
    try:
        assert ts.jvp(lambda x: x * x, (3.0,), (1.0,)) == (9, 6)
    finally:
        ts.enable_to_static(True)


def cubing(*, backward=True, twice=False, forward=False):
    op = ts.custom_op(lambda x: x**3, name="cube")
    if backward:
        gradient = op.backward(lambda x, out_grad: 3 * x**2 * out_grad, name="cube_grad")
    if twice:
        gradient.backward(lambda x, out_grad, x_grad_grad: (6 * x * out_grad * x_grad_grad, 3 * x**2 * x_grad_grad))
    if forward:
        op.jvp(lambda x, x_tangent: 3 * x**2 * x_tangent)
    return op


@pytest.mark.parametrize("rules", [{"forward": True, "backward": False}, {"twice": True}])
def test_a_custom_op_in_forward_mode(rules):
    assert_allclose(interpreted(ts.jacobian(cubing(**rules), mode="forward"))(X), np.diag(3 * X**2))


def test_each_jacobian_takes_the_mode_that_its_ops_have():
    backwards, forwards = cubing(), cubing(backward=False, forward=True)
    first, second = interpreted(lambda x: (ts.jacobian(backwards)(x), ts.jacobian(lambda x: forwards(x).sum())(x)))(X)
    assert_allclose([first.diagonal(), second], [3 * X**2] * 2)


def test_a_rule_that_is_defined_again():
    cube = cubing(forward=True)
    static = interpreted(lambda x: ts.jvp(cube, (x,), (V,))[1])
    static(X)
    cube.jvp(lambda x_tangent: x_tangent)
    assert_array_equal(static(X), V)


def test_a_custom_op_with_no_forward_rule():
    cube = cubing()
    assert_allclose(interpreted(ts.jacobian(cube))(X), np.diag(3 * X**2))
    with pytest.raises(ts.GradientError, match=r"`cube` has no rule for forward mode(.|\n)*@cube.jvp") as refusal:
        ts.jvp(lambda x: cube(x), (X,), (V,))
    assert refusal.value.source.file == __file__


def test_an_op_without_a_derivative_is_refused_only_on_the_way_to_the_result():
    def fn(x, use):
        other = ts.host_call(np.sin, x, returns=ts.InputSpec([4], "float64"))
        return x * (other if use else other > 0)

    assert_allclose(interpreted(lambda x: ts.jvp(lambda x: fn(x, False), (x,), (V,))[1])(X), V * (X > 0))
    with pytest.raises(ts.GradientError, match="`sin` runs on the host"):
        ts.jvp(lambda x: fn(x, True), (X,), (V,))


def test_it_is_no_error_in_a_branch_that_is_not_taken():
    def fn(x):
        try:
            return x * 2 if x[0] > 0 else ts.host_call(np.sin, x, returns=ts.InputSpec([4], "float64"))
        except Exception:
            return x

    static = interpreted(lambda x: ts.jvp(fn, (x,), (V,))[1])
    assert_array_equal(static(X), 2 * V)
    with pytest.raises(ts.GradientError, match="`sin` runs on the host"):
        static(-X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ts.jvp(np.sin, X, V), TypeError, "tuple of primals"),
        (lambda: ts.jvp(np.add, (X, X), (V,)), TypeError, "nested as"),
        (lambda: ts.jvp(np.sin, (X,), (V[:3],)), ts.GradientError, "size 3 on axis 0, but its value has 4"),
        (lambda: ts.jvp(np.sin, (X,), (1.0,)), ts.GradientError, "A tangent is float"),
        (lambda: ts.jvp(np.sin, (X,), (V * 1j,)), ts.GradientError, "A tangent is c128"),
        (lambda: ts.jvp(np.sin, (1,), (1.0,)), TypeError, "jvp differentiates floats"),
        (lambda: ts.vjp(np.sin, X)[1](V[:3]), ts.GradientError, r"shape \(3,\)"),
        (lambda: ts.vjp(lambda x: (x, x), X)[1](V), TypeError, "nested as"),
        (lambda: ts.vjp(lambda x: (x, "text"), X), TypeError, "has_aux=True"),
        (lambda: ts.jacobian(np.sin, mode="fwd"), ValueError, "'forward'"),
        (lambda: ts.jacobian(np.sin, 1)(X), TypeError, "jacobian has argnums=1"),
        (lambda: ts.jacobian(np.sin)(object), TypeError, "jacobian differentiates floats"),
        (lambda: interpreted(lambda x: ts.grad(sum)(list(x[x > 0])))(X), ts.RunTimeValueError, "np.stack"),
        (lambda: ts.hessian(3), TypeError, "needs a function"),
        (lambda: ts.grad(np.sin)(X), TypeError, "grad needs a function that returns a scalar"),
        (lambda: ts.jacobian(lambda x: (x, x if x[0] > 0 else None))(X), ts.UnsupportedError, "every path"),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call()
