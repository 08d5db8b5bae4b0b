"""Leaves, Parameters and hooks that a converted function makes, and that the caller gets."""

import copy
import types

import numpy as np
import pytest

import tostatic as ts
from differential import X, refused_scenario, scenario
from tostatic import nn


def leaf(data=X):
    return ts.to_tensor(data, stop_gradient=False)


def facts(t):
    return type(t).__name__, t, t.is_leaf, t.grad


class Scale(nn.Layer):
    def __init__(self):
        self.w, self.frozen = ts.Parameter(X), ts.Parameter(-X, stop_gradient=True)
        self.tied = self.w
        self.register_buffer("mean", X * 2)

    def forward(self, x):
        return ((x - self.mean) * self.w * self.tied + self.frozen).sum()


@scenario
def test_a_returned_leaf_has_its_grad_and_goes_on_accumulating(jit):
    @jit
    def f(a):
        p = leaf(a)
        (p * p).sum().backward()
        return p, p.grad, [p]

    for a in (X, X[:3], X[:2]):
        p, g, (again,) = f(a)
        yield facts(p), p.grad is g, p is again
        (3 * p).sum().backward()
        yield p.grad


@pytest.mark.parametrize("w", [leaf, np.array, ts.to_tensor])
def test_a_backward_outside_reaches_a_returned_leaf(jit, w):
    w = w(X)

    @jit
    def f(a):
        p, q = leaf(a), leaf(2 * a)
        return q, p, (p * p * w).sum(), (q * p).sum()

    for _ in range(2):
        q, p, first, second = f(X)
        (first + p.sum()).backward(retain_graph=True)
        assert q.grad is None and np.allclose(p.grad.numpy(), 2 * X * X + 1)
        second.backward()
        assert np.allclose(q.grad.numpy(), X) and np.allclose(p.grad.numpy(), 2 * X * X + 1 + 2 * X)


@scenario
def test_higher_orders_and_dependent_results_of_a_returned_leaf(jit):
    @jit
    def f(a):
        p = leaf(a)
        h = np.sin(p)
        return p, h, (h**3).sum(), (p * p).sum()

    p, h, loss, other = f(X)
    slope, by_h = ts.grad(loss, [p, h], create_graph=True)
    yield slope, by_h, ts.grad(slope.sum(), [p])
    p, h, loss, other = f(X)
    loss.backward()
    other.backward()
    yield p.grad


@scenario
def test_a_stored_leaf_goes_on_training(jit):
    state, b = types.SimpleNamespace(w=leaf()), leaf()

    @jit
    def step():
        (state.w * state.w * b).sum().backward()
        if state.w.grad is not None:
            state.w = leaf(state.w - 0.1 * state.w.grad)

    for _ in range(3):
        step()
        yield facts(state.w), b.grad


@scenario
def test_a_leaf_that_is_updated_in_a_loop_that_the_program_holds(jit):
    @jit
    def fit(a):
        p = leaf(a)
        while abs(p).max() > 0.1:
            p.clear_grad()
            (p * p).sum().backward()
            with ts.no_grad():
                p -= 0.25 * p.grad
        return p, (p * a).sum()

    for a in (X, X / 100):
        p, loss = fit(a)
        yield facts(p)
        loss.backward()
        yield p.grad


@scenario
def test_views_of_a_returned_leaf(jit):
    @jit
    def f(a):
        p = leaf(a)
        (p * p).sum().backward()
        return p, p[1:], p.detach(), p[1:].grad, p.detach().grad

    p, part, data, *grads = f(X)
    part.sum().backward()
    yield facts(p), grads, data
    with ts.no_grad():
        p += 1
    yield part.numpy(), data


@scenario
def test_a_tensor_stays_in_its_memory_when_stop_gradient_is_set(jit):
    @jit
    def f(w):
        t, cut, own = w.detach(), w[1:], w.detach() * 2
        part = own[:2]
        t.stop_gradient, cut.stop_gradient, own.stop_gradient = False, True, False
        return t, cut, own, part.detach(), (t * own).sum()

    t, cut, own, part, loss = f(w := leaf())
    loss.backward()
    with ts.no_grad():
        t += 1
        own += 1
    yield list(map(facts, [w, t, cut, own, part]))


@refused_scenario(ts.AliasError)
def test_a_view_of_a_leaf_in_the_memory_of_another_tensor(jit):
    def f(w):
        t = w.detach()
        t.stop_gradient = False
        return t, t[1:]

    yield jit(f)(leaf())


@scenario
def test_a_leaf_that_is_made_under_no_grad_or_of_a_scalar(jit):
    def f(a):
        total = ts.to_tensor(a).sum()
        total.stop_gradient = False
        return leaf(a), leaf(2.0), total

    with ts.no_grad():
        made = jit(f)(X)
    (made[0].sum() * made[1] * made[2]).backward()
    yield list(map(facts, made))


@scenario
def test_a_grad_outlasts_the_leaf_and_can_be_set_on_any_tensor(jit):
    @jit
    def f(a):
        p, t = leaf(a), ts.to_tensor(a)
        (p * p).sum().backward()
        p.stop_gradient, t.grad = True, a
        return p, t

    yield list(map(facts, f(X)))


@scenario
def test_what_comes_from_a_leaf_that_stays_inside_has_a_history(jit):
    def hooked(a):
        y = leaf(a) * 2
        y.register_hook(lambda g: print("hook", g))
        return y.sum()

    def looped(a):
        total = ts.to_tensor(0.0)
        while total < 20:
            total = total + (leaf(a) ** 2).sum()
        return total

    def transformed(a):
        return ts.value_and_grad(lambda x: (x * x).sum())(a), leaf(a).numpy(), ts.to_tensor(a)

    for f in (hooked, looped):
        yield (result := jit(f)(X))
        yield result.backward()
    yield jit(transformed)(X)


@scenario
def test_an_outer_tensor_that_is_given_the_elements_of_a_leaf(jit):
    @jit
    def f(a, out):
        p = leaf(a)
        if a[0] > 0:
            out[...] = p
        return p

    p = f(X, out := ts.to_tensor(X * 0))
    (out * out).sum().backward()
    yield out, p.grad


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_snapshot_of_a_layer(jit, is_converted):
    model, state = Scale(), types.SimpleNamespace()
    model = jit(model) if is_converted else model

    @jit
    def step(x):
        model(x).backward()
        state.best = copy.deepcopy(model)
        with ts.no_grad():
            model.w -= 0.1 * model.w.grad
        return len(state.best.parameters())

    for _ in range(2):
        before = model.w.numpy()
        assert step(X) == 2
        best = state.best
        assert list(best.state_dict()) == list(model.state_dict()) and best.tied is best.w
        assert (type(best.frozen), best.frozen.stop_gradient, best.w.stop_gradient) == (ts.Parameter, True, False)
        assert np.array_equal(best.w.numpy(), before) and best.w.grad is not model.w.grad
        best(X).backward()
        assert np.allclose(best.w.grad.numpy(), model.w.grad.numpy() - 2 * X * before)


@scenario
def test_a_copy_of_a_layer_is_trained_inside(jit):
    model = Scale()

    @jit
    def adapted(x):
        local = copy.deepcopy(model)
        for _ in range(2):
            local.clear_gradients()
            local(x).backward()
            with ts.no_grad():
                for p in local.parameters()[:1]:
                    p -= 0.1 * p.grad
        return local

    yield list(map(facts, adapted(X).parameters())), facts(model.w)


@refused_scenario(ts.UnsupportedError)
def test_a_snapshot_that_is_taken_on_some_paths(jit):
    model = Scale()
    yield jit(lambda x: copy.deepcopy(model) if model(x) < 0 else None)(X)


@scenario
def test_a_snapshot_that_is_written_on_some_paths(jit):
    model, best = Scale(), Scale()

    @jit
    def step(x):
        with ts.no_grad():
            model.w += 1
            if x[0] > 0:
                for old, new in zip(best.parameters(), model.parameters(), strict=True):
                    old[...] = new

    for x in (X, -X):
        step(x)
        yield facts(best.w)


def chosen(a):
    return leaf(a) if a[0] > 0 else leaf(-a)


def grad_after_a_join(a):
    p = chosen(a)
    (p * p).sum().backward()
    return p.grad


def collected(a):
    found = []
    while a[0] < 3:
        found.append(leaf(a := a + 1))
    return found


def carried(a):
    p = leaf(a)
    while p[0] < 3:
        p = leaf(p + 1)
    return p


LAYER = Scale()


@pytest.mark.parametrize(
    "f",
    [
        chosen,
        grad_after_a_join,
        collected,
        carried,
        lambda a: chosen(a).is_leaf,
        lambda a: isinstance(LAYER.w if a[0] > 0 else LAYER.frozen, ts.Parameter),
        lambda a: copy.deepcopy(LAYER.w if a[0] > 0 else LAYER.frozen),
    ],
)
def test_a_leaf_that_a_join_has_chosen_is_refused(jit, f):
    with pytest.raises(ts.UnsupportedError, match="has chosen it") as caught:
        jit(f)(X)
    assert caught.value.source.file == __file__


@scenario
def test_the_cures_for_a_leaf_that_a_join_has_chosen(jit):
    yield jit(lambda a: (chosen(a).detach(), chosen(a).copy(), leaf(carried(a))))(X)


@scenario
def test_a_long_loop_that_ends_with_a_new_leaf_is_unrolled(jit):
    @jit
    def f(a):
        p = leaf(a)
        for _ in range(70):
            p = leaf(p * 0.99)
        return p

    yield facts(f(X))


def test_a_saved_function_cannot_give_back_a_leaf(tmp_path):
    def f(a):
        p = leaf(a)
        (p * p).sum().backward()
        return p

    with pytest.raises(ts.UnsupportedError, match="detach") as caught:
        ts.save(f, tmp_path / "f.tsp", [X])
    assert caught.value.source.file == __file__
    ts.save(lambda a: ((p := f(a)).detach(), p.grad, p * 2), tmp_path / "f.tsp", [X])
    p, grad, double = ts.load(tmp_path / "f.tsp", backend="numpy")(X)
    assert np.array_equal(p.numpy(), X) and np.array_equal(grad.numpy(), 2 * X) and not double.stop_gradient


def clipped(g):
    print("hook", g)
    return np.clip(g, -1, 1)


@scenario
def test_a_hook_sees_the_gradient_from_inside_and_outside_at_once(jit):
    w = leaf()

    @jit
    def f(scale):
        h = w * 2
        h.register_hook(clipped)
        h.register_hook(lambda g: g * scale)
        return h, (h * h).sum()

    h, loss = f(X)
    (loss + 5 * h.sum()).backward()
    yield w.grad
    h, loss = f(X)
    h.register_hook(lambda g: g + 7)
    yield ts.grad(loss + 5 * h.sum(), [h, w])


@scenario
def test_a_hook_on_a_view_and_on_a_tensor_that_is_written_or_chosen(jit):
    w = leaf()

    def view():
        h = w * 2
        part = h[1:]
        part.register_hook(clipped)
        return part, (part * part).sum() + h.sum()

    def written():
        h = w * 2
        h.register_hook(clipped)
        total = h.sum()
        h += w
        return h, total

    def joined():
        h = w * 2
        h.register_hook(clipped)
        return h if w[0] > 0 else w * 3, (h * h).sum()

    for f in (view, written, joined):
        h, loss = jit(f)()
        (loss + 5 * h.sum()).backward()
        yield w.grad


@scenario
def test_a_hook_that_reads_its_tensor_and_writes_outer_state(jit):
    w, seen, state = leaf(), [], types.SimpleNamespace()

    @jit
    def f():
        state.h = h = w * 2
        h.register_hook(lambda g: g * (h.numpy() > 0))
        h.register_hook(seen.append)
        return (h * h).sum()

    for _ in range(2):
        (f() + state.h.sum()).backward()
        yield w.grad, seen


@scenario
def test_a_hook_on_an_outer_tensor_that_is_written(jit):
    @jit
    def f(w, out):
        out[...] = w * 2
        out.register_hook(clipped)
        return (out * out).sum()

    w, out = leaf(), ts.to_tensor(X)
    (f(w, out) + 5 * out.sum()).backward()
    yield w.grad


@scenario
def test_a_hook_stays_on_a_returned_leaf(jit):
    @jit
    def f(a):
        p = leaf(a)
        p.register_hook(clipped)
        (p * p).sum().backward()
        return p, (p * a).sum()

    p, loss = f(X)
    (loss + p.sum()).backward()
    (5 * p).sum().backward()
    yield p.grad


@refused_scenario(ts.UnsupportedError)
def test_the_handle_of_a_hook(jit):
    yield jit(lambda t: (t * 2).register_hook(clipped).remove())(leaf())
