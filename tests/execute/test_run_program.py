"""A program as one op on the eager tape: its outputs, its step scope and its grad node."""

import collections
import functools
import gc
import tracemalloc

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X, leaf, outcome, scenario

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def jit(backend):
    return functools.partial(ts.to_static, backend=backend)


def looped(t):
    while np.abs(t).max() > 0.7:
        t = np.sin(t) * 0.9
    return t * t


@scenario
def test_two_forwards_before_one_backward(jit):
    f, a, b = jit(looped), leaf(), leaf(X * 3)
    (f(a).sum() * f(b).sum() + f(f(a) * 9).sum()).backward()
    yield a.grad, b.grad


@scenario
def test_retain_graph_with_another_forward_in_between(jit):
    f, a = jit(looped), leaf()
    loss = f(a).sum()
    loss.backward(retain_graph=True)
    f(leaf(X * 3)).sum().backward()
    loss.backward()
    yield a.grad, outcome(loss.backward)


@scenario
def test_no_grad_is_decided_on_each_call(jit):
    f, a = jit(looped), leaf()
    for _ in range(2):
        with ts.no_grad():
            yield f(a)
        yield ts.grad(f(a).sum(), [a])


@scenario
def test_parameter_is_frozen_and_thawed(jit):
    w = ts.Parameter(X)
    f = jit(lambda x: (w * x).sum())
    for w.stop_gradient in (True, False, True):
        yield f(X)


@scenario
def test_layer_in_eval_mode_keeps_its_gradients(jit):
    ts.seed(0)
    layer = jit(ts.nn.Linear(4, 2))
    layer.eval()
    layer(X[None].astype("f4")).sum().backward()
    yield [p.grad for p in layer.parameters()]


@scenario
def test_values_returned_twice_or_as_they_came(jit):
    w, a = ts.Parameter(X), leaf()

    @jit
    def f(t):
        y = t * w
        return y, y, t, w, t[1:]

    y, again, same, weight, tail = f(a)
    (y.sum() + again.sum() * 2 + same.sum() + weight.sum() + tail.sum()).backward()
    yield y is again, same is a, weight is w, a.grad, w.grad


@scenario
def test_each_output_has_its_own_stop_gradient(jit):
    yield jit(lambda t: {"z": Pair(t * 2, t.detach()), "a": [t.argmax(), t > 0, np.ones(2), None, 3, "text"]})(leaf())


@scenario
def test_unreached_inputs_get_none(jit):
    f = jit(lambda a, b, c: a * 2 if a[0] > 0 else b * 3)
    for x in (X, -X):
        inputs = [leaf(x), leaf(), leaf()]
        f(*inputs).sum().backward()
        yield [each.grad for each in inputs]


@scenario
def test_input_read_only_by_a_loop_that_makes_no_trip_gets_none(jit):
    @jit
    def f(a, w):
        while a[0] > 1:
            a = a * w
        return a * 2

    for x in (X, X * 8):
        a, w = leaf(x), leaf(np.full(4, 0.5))
        f(a, w).sum().backward()
        yield a.grad, w.grad


@scenario
def test_unused_output_adds_nothing(jit):
    a, b = leaf(np.zeros(2)), leaf(np.zeros(2))
    jit(lambda a, b: (a * 2, np.sqrt(a + b)))(a, b)[0].sum().backward()
    yield a.grad, b.grad


@scenario
def test_value_that_the_path_taken_ignores_adds_nothing(jit):
    @jit
    def f(t):
        root, roots = np.sqrt(t), []
        for k in range(int(t.item()) + 2):
            roots.append(np.sqrt(t + k))
        return (root if t > 1 else t) + roots[-1]

    for value in (0.0, 4.0):
        a = leaf(value)
        yield ts.grad(f(a), [a])


@scenario
def test_independent_outputs_have_a_backward_each(jit):
    a, b = leaf(), leaf()
    first, second = jit(lambda a, b: ((a * a).sum(), np.exp(b).sum()))(a, b)
    first.backward()
    yield a.grad, b.grad
    second.backward()
    yield a.grad, b.grad, outcome(first.backward)


@scenario
def test_hooks_on_inputs_and_outputs(jit):
    a = leaf()
    a.register_hook(lambda g: print("input") or g + 1)
    y, unused = jit(lambda t: (t * t, t * 3))(a)
    y.register_hook(lambda g: print("output") or g * 2)
    unused.register_hook(lambda g: print("never"))
    y.sum().backward()
    yield a.grad


@scenario
def test_gradient_for_an_output_that_another_was_computed_from(jit):
    @jit
    def f(t):
        hidden = t * 2
        return hidden, (hidden**2).sum()

    hidden, loss = f(leaf())
    found = outcome(ts.grad, loss, [hidden])
    yield found is ts.GradientError or np.allclose(found[0].numpy(), X * 4)


@scenario
def test_gradient_penalty(jit):
    a = leaf(np.array([1.0, 2.0]))
    y = jit(lambda t: (t**3).sum())(a)
    (g,) = ts.grad(y, [a], create_graph=True)
    ((g**2).sum() + y).backward()
    yield a.grad


@scenario
def test_third_order_through_a_loop(jit):
    f = jit(looped)
    for x in (X, X / 10):
        a = leaf(x)
        g = f(a)
        for _ in range(3):
            (g,) = ts.grad((g * g).sum(), [a], create_graph=True)
            yield g.numpy()


@scenario
def test_gradient_with_respect_to_the_seed(jit):
    a, seed = leaf(), leaf(np.ones(4))
    (g,) = ts.grad(jit(looped)(a), [a], [seed], create_graph=True)
    yield ts.grad((g * g).sum(), [seed])


@scenario
def test_higher_orders_repeat_no_effect_or_draw(jit):
    rng, a = np.random.default_rng(0), leaf()

    @jit
    def f(t):
        print("forward")
        return np.sin(t * rng.random(4)).sum()

    (g,) = ts.grad(f(a), [a], create_graph=True)
    yield ts.grad((g * g).sum(), [a]), rng.random()


@pytest.mark.parametrize("written", ["input", "output"])
def test_write_after_forward_is_caught(written, jit):
    a = leaf()
    b = a * 1
    y = jit(lambda t: np.exp(t * t))(b)
    (b if written == "input" else y)[0] = 10
    with pytest.raises(ts.GradientError, match="modified in place"):
        ts.grad(y[1:].sum() + y[0] * (written == "input"), [a])


@scenario
def test_write_to_what_backward_does_not_read_is_allowed(jit):
    a = leaf()
    b = a * 1
    y = jit(lambda t: t * 2)(b)
    b += 1
    y *= 3
    yield ts.grad(y.sum(), [a])


def test_plain_arrays_may_be_written_after_forward(jit):
    a, x = leaf(), X.copy()
    y, doubled = jit(lambda t, x: (t * x * (doubled := x * 2), doubled))(a, x)
    x[:] = doubled[:] = 0
    np.testing.assert_allclose(ts.grad(y.sum(), [a])[0].numpy(), 2 * X * X)


@scenario
def test_write_inside_reaches_the_caller_with_its_history(jit):
    @jit
    def f(t):
        t[0] = 5
        t += t[1]
        return t * 2

    a = leaf()
    b = a * 1
    y = f(b)
    yield b, y, ts.grad((y + b * b).sum(), [a])


@scenario
def test_write_inside_spoils_an_earlier_graph(jit):
    @jit
    def bump(t):
        t += 1

    b = leaf() * 1
    earlier = (b * b).sum()
    bump(b)
    yield outcome(earlier.backward)


@scenario
def test_write_inside_to_a_view(jit):
    @jit
    def scale(part, w):
        part *= w

    a, w = leaf(), leaf(3.0)
    b = a * 1
    scale(b[1:3], w)
    yield b, ts.grad((b * b).sum(), [a])


@scenario
def test_gradients_share_no_memory(jit):
    a, b, seed = leaf(), leaf(), ts.to_tensor(np.ones(4))
    jit(lambda a, b: a + b)(a, b).backward(seed)
    a.grad[0] = 7
    yield a.grad, b.grad, seed


@scenario
def test_gradients_have_the_dtype_of_their_input(jit):
    a, b = leaf(X.astype("f4")), leaf(2.0)
    yield ts.grad(jit(lambda a, b: (a * X * b).sum())(a, b), [a, b])


def appended(t, start):
    states = [t * 2] if start else []
    while np.abs(t).max() > 0.7:
        t = np.sin(t) * 0.9
        states.append(t)
    return states


def read_twice_and_overwritten(t):
    states = appended(t, True)
    states[0] = states[-1] * states[0]
    states[len(states) // 2] = t
    return states[0] * states[0] + states[-1]


def with_break(t):
    for _ in range(20):
        if np.abs(t).max() < 0.7:
            break
        t = np.sin(t) * 0.9
    return t * t


def slot_overwritten(t):
    rows = np.stack([t, t * 2])
    for k in range(int(abs(t[1].item()) * 2)):
        rows[k % 2] = np.sin(rows[0] + rows[1])
    return rows


def listed(t):
    return np.stack([t, *appended(t, False)])


@pytest.mark.parametrize("fn", [looped, with_break, listed, read_twice_and_overwritten, slot_overwritten])
def test_gradients_through_loops(fn, jit):
    static = jit(fn)
    for x in [*VECTORS, X / 10]:
        ts.testing.assert_static_matches_eager(static, x)


@scenario
def test_list_of_tensors_as_the_result(jit):
    a = leaf()
    states = jit(appended)(a, False)
    yield states, ts.grad(states[1].sum(), [a])


def held_after(step):
    """Bytes that are still allocated once `step` has run, in units of its large array."""
    step()
    gc.disable()  # a scope must go at once, and not wait for the collector
    tracemalloc.start()
    try:
        kept = [step() for _ in range(4)]
        return round(tracemalloc.get_traced_memory()[0] / len(kept) / 8e5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_scope_holds_only_what_backward_reads_and_only_while_it_may_run():
    big = leaf(np.full(100_000, 0.9))
    linear, curved = (
        ts.to_static(fn, backend="numpy") for fn in (lambda t: (t * 2 + 1).sum(), lambda t: looped(t).sum())
    )

    def with_backward():
        ts.grad(loss := curved(big), [big])
        return loss

    assert held_after(lambda: curved(big)) >= 1
    assert held_after(lambda: linear(big)) == 0
    assert held_after(ts.no_grad()(lambda: curved(big))) == 0
    assert held_after(lambda: curved(big).item()) == 0
    assert held_after(with_backward) == 0
