"""Gradients and hooks between two results of one converted call."""

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, leaf, scenario


def layers(w):
    first = np.tanh(w * 3)
    second = np.exp(first) * w
    return second, (second * first).sum() + w.sum(), first, w.max()


@scenario
def test_each_gets_its_whole_gradient(jit):
    w = leaf()
    second, loss, first, top = jit(layers)(w)
    total = loss * 2 + first.sum()
    for inputs in ([second], [first], [first, w, second, loss]):
        yield ts.grad(total, inputs, retain_graph=True)
    yield ts.grad(first.sum(), [second], allow_unused=True, retain_graph=True)
    yield ts.grad(top, [w]), ts.grad(total, [w])


@scenario
def test_hooks_run_once_and_in_order(jit):
    w = leaf()
    second, loss, first, _ = jit(layers)(w)
    total = loss + second.sum()
    first.register_hook(lambda g: print("first", g.numpy().round(6)) or g * 10)
    handle = second.register_hook(lambda g: print("second", g.numpy().round(6)) or g + 1)
    yield total.backward(retain_graph=True), w.grad
    handle.remove()
    yield total.backward(), w.grad


@scenario
def test_the_graph_below_a_result_outlives_a_gradient_that_ends_there(jit):
    w = leaf()
    _, loss, first, _ = jit(layers)(w)
    yield ts.grad(loss, [first])
    yield first.sum().backward(), w.grad


@scenario
def test_second_order(jit):
    for position in range(3):
        w = leaf()
        second, loss, first, _ = jit(layers)(w)
        (g,) = ts.grad(loss, [(w, first, second)[position]], create_graph=True)
        yield g, ts.grad((g * g).sum(), [w, first, second], allow_unused=True)


def settled(w):
    h = w * 2
    while np.abs(h).max() > 0.5:
        h = np.sin(h) * 0.9
    return h, (h * h).sum() if h[0] > 0 else h.sum()


@scenario
def test_before_and_after_control_flow(jit):
    f = jit(settled)
    for x in (X, -X):
        h, loss = f(w := leaf(x))
        yield ts.grad(loss, [h, w])


@scenario
def test_a_written_argument_and_a_stored_attribute(jit):
    kept = {}

    @jit
    def f(y):
        y *= 3
        kept["sine"] = np.sin(y)
        return (kept["sine"] * y).sum()

    y = leaf() * 1
    yield ts.grad(f(y), [y, kept["sine"]])


def with_views(w):
    table = np.sin(np.outer(w, w[:3]).T * 2)  # in Fortran order
    row, head = table[-1], w[:2]
    return table, row, head, (row * row).sum() + (table**3).sum() + head.prod()


@pytest.mark.parametrize("is_saved", [False, True])
def test_results_that_are_views(is_saved, jit, tmp_path):
    def steps(convert):
        w = leaf()
        *parts, loss = convert(with_views)(w)
        yield ts.grad(loss + parts[1].sum(), [*parts, w], retain_graph=True)
        parts[1].register_hook(lambda g: g * 0)
        yield loss.backward(), w.grad
        with ts.no_grad():
            parts[1][0] = 7
        yield parts[0]

    def saved(fn):
        static = jit(fn)
        static(leaf())
        ts.save(static, tmp_path / "f.tsp")
        return ts.load(tmp_path / "f.tsp")

    assert_same_steps(steps, saved if is_saved else jit)


@scenario
def test_items_of_a_list_that_do_not_depend_on_each_other(jit):
    items = jit(lambda w: [w * k for k in range(int(w[2] * 2))])(leaf())
    yield ts.grad((items[1] * items[2]).sum(), [items[1]])


def within_a_loop(w):
    h, loss = w * 1, w.sum()
    while loss < 5:
        h = h * 1.5
        loss = loss + (h * h).sum()
    return h, loss


def within_a_branch(w):
    if w[0] > 0:
        h = w * 2
        return h, (h * h).sum()
    return w * 3, w.sum()


def within_a_list(w):
    states = [w * 1]
    while states[-1].sum() < 5:
        states.append(states[-1] * 2)
    return states


@pytest.mark.parametrize("fn", [within_a_loop, within_a_branch, within_a_list])
def test_a_dependence_inside_control_flow_is_refused(fn, jit):
    earlier, later = jit(fn)(w := leaf())[:2]
    with pytest.raises(ts.GradientError, match="inside a loop, a branch or a list"):
        ts.grad(later.sum() + earlier.sum(), [earlier], retain_graph=True)
    assert ts.grad(earlier.sum(), [earlier], retain_graph=True)[0].tolist() == [1] * 4
    handle = earlier.register_hook(lambda g: g * 0)
    with pytest.raises(ts.GradientError, match="inside a loop, a branch or a list"):
        later.sum().backward(retain_graph=True)
    handle.remove()
    later.sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), ts.grad(fn(w)[1].sum(), [w])[0].numpy())


def chosen_slice(w, k):
    h = w * 2
    view = h[:1500] if k else h[500:]
    return h, view, np.sum(view * view)


def narrowed(w, k):
    h = view = w * 2
    for _ in range(k):
        view = view[1:]
    return h, view, np.sum(view * view)


def written_base(w, k):
    h = w * 2
    view = h[:1500]
    before = np.sum(view)
    h[0] = 1
    return h, view, before + (np.sum(view * view) if k else 0 * before) + np.max(view)


def written_choice(w, k):
    h, view, _ = chosen_slice(w, k)
    view[0] = 1
    return h, view, np.sum(view * view)


def written_alone(w, k):
    return w, *written_base(w, k)[1:]


def written_choice_alone(w, k):
    return w, *written_choice(w, k)[1:]


def strided(w, k):
    h = w * 2
    view = h[::2]
    return h, view, np.sum(view * view)


def chosen_row(w, k):
    h = w.reshape(4, -1) * 2
    view = h[0] if k else h[1]
    return h, view, np.sum(view * view)


def gradients_of_views(fn, jit):
    static = jit(fn)
    for k in range(2):
        whole, view, loss = static(leaf(np.linspace(0, 1, 2000)), np.array(k))
        yield [np.sum(g * g) for g in ts.grad(loss, [view, whole])]


@pytest.mark.parametrize(
    "fn", [chosen_slice, narrowed, written_base, written_choice, written_alone, written_choice_alone]
)
def test_a_view_that_is_computed_at_each_use(fn, jit):
    assert_same_steps(lambda jit: gradients_of_views(fn, jit), jit)


@pytest.mark.parametrize("fn", [strided, chosen_row])
def test_a_view_from_a_loaded_model(fn, tmp_path):
    ts.save(ts.to_static(fn), tmp_path / "f.tsp", [leaf(np.zeros(2000)), np.array(0)])
    loaded = ts.load(tmp_path / "f.tsp", backend="numpy")
    inlined = ts.to_static(lambda w, k: loaded(w, k), backend="numpy")
    assert_same_steps(lambda jit: gradients_of_views(fn, jit), lambda fn: inlined)


def test_inside_the_function_such_a_view_is_refused():
    @ts.to_static
    def slope(w, k):
        _, view, loss = written_base(w, k)
        return ts.grad(loss, [view], allow_unused=True)

    with pytest.raises(ts.GradientError, match="copy"):
        slope(leaf(), 1)
