"""Gradients through a `try` follow the path that was taken, as the tape's do."""

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.analysis.nesting import Nesting
from tostatic_runtime.ir import SAFEPOINT, LandingPad
from tostatic_runtime.ir.exits import covers
from tostatic_runtime.passes import optimize
from tostatic_runtime.transforms.handlers.attempts import ATTEMPT
from transforms.checks import assert_first_order, assert_second_order, assert_tensor_gradients

X = np.array([0.3, 1.2, 0.7, 2.5, 0.9, 7.4, 1.6, 0.2, 3.1])


def place(x):
    return ts.stop_gradient(x * 2).astype(np.int64)


def retry(x):
    a, jitter = 0.1 * x.reshape(3, 3), 0.01
    while True:
        try:
            factor = np.linalg.cholesky(a @ a.T + (jitter - 1) * np.eye(len(a)))
            break
        except np.linalg.LinAlgError:
            jitter *= 3
    return np.log(np.diag(factor)).sum()


def skipping(x):
    a, places, k = x * 1, place(x), 0
    while places[k] != 6:
        k += 1
        try:
            a[k] *= np.sin(a[k - 1])
            a[places[k]] += a[k] ** 2
            a[k] += 1
        except IndexError:
            continue
    return np.sum(a**2)


def abandoned_loop(x):
    total, v, places, k = x[0], x * 1, place(x), 0
    try:
        while total < 1e9:
            v = np.sin(v[v > 0.1]) + total
            if k % 2:
                total = total * x[places[k]]
            k += 1
    except IndexError:
        total = total + np.sum(v**2)
    else:
        total = np.sqrt(total - total)
    return total


def cleanup_then_handler(x):
    places, y = place(x), x[0]
    try:
        try:
            y = y * x[places[1]]
            y = y * x[places[5]]
        finally:
            y = np.sin(y) * x[places[2]]
    except IndexError:
        y = y**2
    return y


def two_handlers(x):
    places, total, k = place(x), x[0], 0
    while places[k] != 6:
        k += 1
        try:
            try:
                total = total * x[places[k]]
                if total > 1:
                    raise ValueError("large")
            except IndexError:
                total = np.cos(total) * x[places[k] - 10]
            else:
                total = total + x[places[k] + 6]
        except (ValueError, IndexError):
            total = np.tanh(total)
    return total


def scattering(x):
    a = x * 1
    for shift in (0, 4):
        try:
            a[place(x)[:4] + shift] = a[:4] ** 2
            a = a * x[place(x)[1:2]]
        except IndexError:
            a = np.sin(a)
    return np.sum(a**2)


def failing_recursion(x):
    places = place(x)

    def walk(k, y):
        y = np.sin(y) * x[places[k]]
        if y > 1e9:
            return y
        try:
            return walk(k + 1, y) * y
        except IndexError:
            return y**2

    return walk(places[0], x[1])


def recursion_under_a_handler(x):
    places = place(x)

    def walk(k, y):
        return y if k == 4 else walk(k + 1, np.sin(y) * x[places[k]]) * y

    total = x[0]
    for first in (0, 5):
        try:
            total = total * walk(places[0] + first, total)
        except IndexError:
            total = np.exp(total)
    return total


CASES = [
    retry,
    skipping,
    abandoned_loop,
    cleanup_then_handler,
    two_handlers,
    scattering,
    failing_recursion,
    recursion_under_a_handler,
]


@pytest.mark.parametrize("fn", CASES)
def test_a_first_derivative(fn):
    assert_first_order(fn, X, "native" if fn in (retry, abandoned_loop, failing_recursion) else "numpy")


@pytest.mark.parametrize("fn", [retry, cleanup_then_handler, failing_recursion])
def test_a_second_derivative(fn):
    assert_second_order(fn, X, "numpy")


def test_the_grad_node_to_the_second_order():
    assert_tensor_gradients(retry, X, "numpy")


def test_many_failures_nest_shallowly():
    def unrolled(x):
        places, y = place(x) % 9 + (np.arange(9) == 8) * place(x), x[0]
        try:
            for k in [*range(8)] * 3 + [8, 0]:
                y = np.sin(y) * x[places[k]]
        except IndexError:
            y = y**2
        return y

    body = assert_first_order(unrolled, X, "numpy").body
    assert max(len(Nesting([body]).path(block)) for block in body.walk_blocks()) < 12


def test_a_write_under_a_handler_leaves_its_old_array_dead():
    body = optimize(assert_first_order(skipping, X, "numpy")).body
    for block in body.walk_blocks():
        for k, node in enumerate(block.nodes):
            if node.op.updates and not node.reassoc:
                assert node.inputs[0] not in {value for later in block.nodes[k + 1 :] for value in later.reads()}


def test_a_gradient_inside_an_open_handler():
    def inner(x):
        try:
            y = np.linalg.inv(x.reshape(3, 3)) * x[place(x)[0]]
        except np.linalg.LinAlgError:
            y = x.reshape(3, 3)
        else:
            seen.append(y[0, 0])
            y = y * x[place(x)[3]]
        return np.sum(y**2)

    def outer(x):
        seen[:] = [x[0]]
        try:
            return ts.value_and_grad(inner)(x)[1]
        except IndexError:
            return x * seen[-1]

    seen = []
    static = ts.to_static(outer, backend="numpy")
    for x in (X, X * (1 + 3 * (np.arange(9) == 3))):
        np.testing.assert_allclose(static(x), outer(x))


def test_an_error_that_no_handler_takes_keeps_the_writes():
    def step(log, x):
        def loss(x):
            try:
                log[0] += 1
                y = np.linalg.inv(np.diag(x))
                log[1] += 1
                y = y[place(x)[5]]
            except np.linalg.LinAlgError:
                y = x
            return np.sum(y)

        return ts.value_and_grad(loss)(x)

    with pytest.raises(IndexError, match="index 14"):
        ts.to_static(step, backend="numpy")(log := np.zeros(2), X)
    assert log.tolist() == [1, 1]


def test_ctrl_c_in_a_loop_still_comes_to_its_handler():
    def until_stopped(x):
        y = x[0]
        try:
            while y > 0.01:
                y = y * np.sin(x[1]) / 2
        except KeyboardInterrupt:
            y = -y
        return y

    (loop, _) = (node for node in assert_first_order(until_stopped, X, "numpy").body.walk() if node.op.name == "while")
    assert [LandingPad(pad).label for node, pad in covers(loop.blocks[0]) if node.op is SAFEPOINT] == [ATTEMPT]


def test_a_result_is_a_tensor_only_on_the_path_that_makes_it_one():
    def look_up(plain, tensor, k):
        y = plain
        try:
            y = y * plain[k]
            y = y * tensor
            y = y * plain[2 * k]
        except IndexError:
            y = y + 1
        return y

    static, tensor = ts.to_static(look_up, backend="numpy"), ts.to_tensor(X, stop_gradient=False)
    for k in np.array([1, 5, 20]):
        assert type(static(X, tensor, k)) is type(look_up(X, tensor, k))
    np.testing.assert_allclose(ts.grad(static(X, tensor, np.int64(5)).sum(), tensor)[0].numpy(), X * X[5])


def test_a_hook_inside_runs_or_is_refused():
    def hooked(x, k, first):
        try:
            y = x * x[k]
            scale = x[k + 1] if first else 1
            y.register_hook(lambda g: g * 2)
            y = y * scale
        except IndexError:
            y = x * 1
        return ts.grad(y.sum(), x)[0]

    static, x, k = ts.to_static(hooked, backend="numpy"), ts.to_tensor(X, stop_gradient=False), np.array(1)
    np.testing.assert_allclose(static(x, k, False).numpy(), hooked(x, k, False).numpy())
    with pytest.raises(ts.GradientError, match="between a Tensor's making and its hook"):
        static(x, k, True)


@pytest.mark.parametrize("fn", [retry, failing_recursion])
def test_a_saved_program_holds_a_gradient_or_is_given_one(fn, tmp_path):
    def gradient(x):
        return ts.value_and_grad(fn)(x)[1]

    ts.save(gradient, path := tmp_path / "f.tsp", [ts.InputSpec([9], "float64")])
    loaded, leaf = ts.load(path, backend="numpy"), ts.to_tensor(X, stop_gradient=False)
    np.testing.assert_allclose(loaded(X), gradient(X))
    expected = ts.value_and_grad(lambda x: np.sum(gradient(x)))(X)[1]
    np.testing.assert_allclose(ts.grad(loaded(leaf).sum(), leaf)[0].numpy(), expected, atol=1e-12)
