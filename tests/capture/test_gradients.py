"""Tensors inside a converted function: what keeps a gradient, and gradients that become part of the program."""

import math

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X, leaf, matches, outcome, refused_scenario, scenario


def energy(x):
    while np.abs(x).max() > 0.6:
        x = np.sin(x) * 0.9
    return (x**3).sum()


@matches
def test_float_math_and_plain_arrays_keep_the_gradient(x):
    z = np.zeros(3)
    z[0] = math.exp(float(x[0])) * x[1]
    return z + np.asarray(x)[1:] + np.array([x[0], 1.0, x[2]])


@scenario
def test_item_numpy_detach_and_no_grad_stop_it(jit):
    @jit
    def f(t):
        with ts.no_grad():
            quiet = t * 2
        return t * t[0].item() + t * t.numpy() + t * t.detach() + t * quiet, quiet

    t = leaf()
    loud, quiet = f(t)
    yield loud, quiet, ts.grad(loud.sum(), [t])


@scenario
def test_result_is_a_tensor_only_if_it_came_from_one(jit):
    f = jit(lambda t, x: (t + x, x * 2, t.sum(), x.sum(), t.numpy(), t[0].item(), t.argmax(), t > 0, len(t)))
    yield f(leaf(), X)
    yield f(ts.to_tensor(X), X)


@scenario
def test_result_is_a_tensor_on_one_path(jit):
    f = jit(lambda t, x: np.zeros(4) + (t if x[0] > 0 else x))
    yield f(leaf(), X)


@scenario
def test_numpy_and_to_tensor_copy(jit):
    @jit
    def f(t, x):
        t.numpy()[0] = 9
        ts.to_tensor(x)[0] = 9
        return t * x

    yield f(ts.to_tensor(X), X.copy())


@scenario
def test_value_and_grad_inside_outside_and_nested(jit):
    def curvature(x):
        return ts.value_and_grad(lambda v: (ts.value_and_grad(energy)(v)[1] ** 2).sum())(x)

    ways = jit(ts.value_and_grad(energy)), ts.value_and_grad(jit(energy)), jit(curvature)
    for x in VECTORS:
        yield [way(x) for way in ways]


@scenario
def test_value_and_grad_of_containers_with_aux(jit):
    def loss(scale, params):
        return energy(params["w"][0] * scale) + params["b"] ** 2, {"seen": params["w"][0] * 2}

    f = jit(ts.value_and_grad(loss, argnums=(0, 1), has_aux=True))
    for scale in (1.0, 2.0, 3.0):
        yield f(scale, {"w": [X, X], "b": np.float64(2)})


@scenario
def test_inner_gradient_does_not_confuse_two_perturbations(jit):
    def outer(x):
        return x * ts.value_and_grad(lambda y: x * y + x)(x)[1]

    yield jit(ts.value_and_grad(outer))(np.float64(3))


@scenario
def test_descent_inside_a_loop(jit):
    @jit
    def minimise(x):
        while True:
            _, g = ts.value_and_grad(lambda v: ((v - 1) ** 2).sum())(x)
            if np.abs(g).max() < 0.1:
                return x
            x = x - 0.2 * g

    t = leaf()
    yield minimise(X), ts.grad(minimise(t).sum(), [t])


@scenario
def test_backward_inside_accumulates_on_each_call(jit):
    w, unused = ts.Parameter(X), ts.Parameter(X)

    @jit
    def step(x):
        (energy(w * x) if x[0] > 0 else (unused * 0).sum().detach() + w.sum()).backward()

    for x in VECTORS:
        yield step(x), w.grad, unused.grad


@scenario
def test_updates_inside_a_loop(jit):
    w = ts.Parameter(X)

    @jit
    def train(x):
        for _ in range(40):
            ((w - x) ** 2).sum().backward()
            with ts.no_grad():
                w[...] -= 0.01 * w.grad
            w.clear_grad()

    for x in VECTORS:
        yield train(x), w, w.grad


@scenario
def test_grad_inside_with_a_penalty(jit):
    @jit
    def penalised(t):
        (g,) = ts.grad(energy(t), [t], create_graph=True)
        return (g**2).sum()

    t = leaf()
    yield ts.grad(penalised(t), [t])


@scenario
def test_grad_inside_of_an_input_that_may_be_unused(jit):
    f = jit(lambda t, u: ts.grad((t if t[0] > 0 else u).sum(), [t, u], allow_unused=True))
    for x in VECTORS:
        yield f(leaf(x), leaf())


@refused_scenario(ts.GradientError)
def test_grad_inside_between_arguments_that_are_related_outside(jit):
    f = jit(lambda t, u: ts.grad((t * u).sum(), [t]))
    t = leaf()
    yield f(t, t * 2)


@refused_scenario(ts.GradientError)
def test_grad_inside_with_a_hook_outside(jit):
    t = leaf()
    t.register_hook(lambda g: g * 2)
    yield jit(lambda t: ts.grad((t * t).sum(), [t]))(t)


@scenario
def test_hook_inside(jit):
    @jit
    def f(t):
        y = t * 2
        y.register_hook(lambda g: print("hook") or g * 10)
        return (y * y).sum()

    t = leaf()
    loss = f(t)
    yield loss
    yield ts.grad(loss, [t])


def test_write_to_a_leaf_is_refused_as_it_is_eagerly(jit):
    def f(t):
        t += 1

    t = leaf()
    assert outcome(jit(f), t) is outcome(f, t) is not None
    assert t.numpy().tolist() == X.tolist()


@pytest.mark.parametrize(
    "through", [lambda t: np.frexp(t)[0], lambda t: np.sort_complex(t).real, lambda t: np.unwrap(t) + np.i0(t)]
)
def test_gradient_that_does_not_exist_is_an_error_only_when_asked_for(through, jit):
    static, t = jit(through), leaf()
    np.testing.assert_allclose(static(ts.to_tensor(X)).numpy(), through(X))
    with pytest.raises(ts.GradientError):
        static(t).sum().backward()


@scenario
def test_op_without_a_gradient_in_an_output_that_is_not_differentiated(jit):
    t = leaf()
    loss, spectrum = jit(lambda t: ((t * t).sum(), np.i0(t)))(t)
    yield ts.grad(loss, [t]), spectrum.numpy()
