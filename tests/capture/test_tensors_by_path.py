"""A value that is an ndarray, a constant Tensor or a Tensor with a history, depending on the path."""

import functools

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, leaf, outcome, scenario

CHOICES = [np.array(k) for k in range(3)]


def picked(k, w):
    return X * 2 if k == 0 else ts.to_tensor(X) * 3 if k == 1 else w * 4


def looped(k, w):
    h = np.zeros(4)
    for _ in range(k):
        h = np.tanh(h + w)
    return h


def fading(k, w):
    a, b, c = w * 1, w.detach() * 2, X * 3
    for _ in range(k):
        a, b, c = b, c, a
    return a


def listed(k, w):
    items = [X * 1]
    for i in range(k):
        items.append(w * i if i else ts.to_tensor(X))
    return items


def written(k, w):
    out = ts.to_tensor(np.zeros(4))
    if k:
        out[:2] = picked(k, w)[:2]
    return out


def overwritten(k, w):
    out = ts.to_tensor(np.zeros(4))
    out[...] = picked(k, w)
    return out


def filled(k, w):
    out = ts.stop_gradient(picked(k, w)) * 1
    out[...] = X
    return out


def under_no_grad(k, w):
    h = picked(k, w)
    with ts.no_grad():
        return h + 1


RESULTS = {
    **{fn.__name__: fn for fn in (picked, looped, fading, listed, written, overwritten, filled, under_no_grad)},
    "computed": lambda k, w: {"sum": np.sum(picked(k, w) * looped(k - 1, w)), "sign": picked(k, w) > 0},
    "view": lambda k, w: picked(k, w)[::2],
    "stacked": lambda k, w: np.stack(listed(k, w)),
    "item": lambda k, w: listed(k, w)[-1] * 2,
    "stopped": lambda k, w: ts.stop_gradient(picked(k, w)),
    "to_tensor": lambda k, w: ts.to_tensor(picked(k, w)),
    "zeros_like": lambda k, w: np.zeros_like(picked(k, w)),
}


def on_each_path(fn, jit):
    static = jit(fn)
    for k in CHOICES:
        w = leaf()
        yield (result := outcome(static, k, w))
        if isinstance(result, ts.Tensor) and not result.stop_gradient:
            yield ts.grad(np.sum(result**2), [w])
    assert len(getattr(static, "programs", [fn])) == 1


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_follows_the_path(name, jit):
    assert_same_steps(functools.partial(on_each_path, RESULTS[name]), jit)


@functools.singledispatch
def named(x):
    return "other"


named.register(np.ndarray, lambda x: "ndarray")


def asked_in_a_loop(k, w):
    h, count = w * 1, 0
    for _ in range(k):
        count += isinstance(h, ts.Tensor)
        h = X * 2
    return count


QUESTIONS = {
    "isinstance": lambda k, w: isinstance(picked(k, w), np.ndarray),
    "type": lambda k, w: (type(picked(k, w)) is ts.Tensor, picked(k, w).__class__.__name__),
    "hasattr": lambda k, w: hasattr(picked(k, w), "numpy"),
    "getattr": lambda k, w: getattr(picked(k, w), "stop_gradient", None),
    "stop_gradient": lambda k, w: picked(k, w).stop_gradient,
    "is_leaf": lambda k, w: picked(k, w).is_leaf,
    "detach": lambda k, w: picked(k, w).detach(),
    "repr": lambda k, w: print(repr(picked(k, w)), [looped(k, w)]),
    "dispatch": lambda k, w: named(picked(k, w)),
    "host": lambda k, w: ts.host_call(lambda h: print(type(h)), picked(k, w)),
    "later trip": asked_in_a_loop,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_function_sees_the_class_of_the_path(name, jit):
    assert_same_steps(functools.partial(on_each_path, QUESTIONS[name]), jit)


@scenario
def test_stored_state_follows_the_path(jit):
    state, buffer = {}, ts.to_tensor(np.zeros(4))

    @jit
    def step(k, w):
        state["h"] = looped(k, w)
        buffer[:2] = picked(k, w)[:2]

    for k in CHOICES:
        step(k, leaf())
        yield state, buffer


@scenario
def test_only_a_history_is_spent(jit):
    @jit
    def step(k, w):
        h = picked(k, w)
        np.sum(h * w).backward()
        return h

    for k in CHOICES:
        yield step(k, w := leaf()), w.grad


@scenario
def test_an_ndarray_is_not_what_the_backward_pass_reads(jit):
    @jit
    def both(k, w):
        h = picked(k, w)
        return h, np.sum(h * w)

    h, loss = both(CHOICES[0], w := leaf())
    h[:] = 0
    loss.backward()
    yield w.grad


@scenario
def test_a_transform_goes_through_the_path_of_an_ndarray(jit):
    constant = ts.to_tensor(X)
    scaled = jit(lambda x, k: constant * 2 if k else x * x)
    element = jit(lambda x, k: (constant * x if k else x * x)[0].item() + x[1])
    yield ts.value_and_grad(lambda x: np.sum(scaled(x, CHOICES[0])))(X)
    for k in CHOICES[:2]:
        yield ts.value_and_grad(element)(X, k)


@pytest.mark.parametrize("name", ["picked", "looped", "listed", "stacked", "zeros_like"])
def test_a_loaded_model_follows_the_path(name, tmp_path):
    ts.save(ts.to_static(RESULTS[name]), tmp_path / "f.tsp", [CHOICES[0], leaf()])
    loaded = ts.load(tmp_path / "f.tsp", backend="numpy")

    def steps(jit):
        for w in [leaf(), ts.to_tensor(X)]:
            yield [jit(RESULTS[name])(k, w) for k in CHOICES]

    assert_same_steps(steps, lambda fn: loaded)
    assert_same_steps(steps, lambda fn: ts.to_static(lambda k, w: loaded(k, w), backend="numpy"))


def test_no_flag_is_computed_where_every_path_agrees():
    def rnn(w, xs):
        h, last, outputs = np.zeros(4), None, []
        for x in xs:
            assert not isinstance(h, tuple)
            h = last = np.tanh(h * w + x)
            outputs.append(h)
        return np.mean(np.stack(outputs)), h, isinstance(last, ts.Tensor)

    static = ts.to_static(rnn, backend="numpy")
    static(leaf(), np.ones((100, 4)))
    assert "while" in str(static.programs[0]) and "bool" not in str(static.programs[0].outputs)
