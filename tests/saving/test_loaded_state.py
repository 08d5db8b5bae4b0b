"""What may change after loading is followed or refused, and never answered as it stood at the save."""

import functools

import numpy as np
import pytest

import tostatic as ts
from tostatic import nn

X = np.array([1.0, -2.0, 3.0, 0.5])


class Weighted(nn.Layer):
    def __init__(self, body):
        self.w, self.temperature, self.body = ts.Parameter(np.ones(4)), 1.0, body

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture(params=["loaded", "inlined", "saved again"])
def saved(request, reloaded):
    """Gives a loaded model, and a function that calls it."""

    def save(model, spec=(X,)):
        loaded = reloaded(model, input_spec=spec)
        if request.param == "saved again":
            loaded = reloaded(loaded, input_spec=spec)
        return loaded, ts.to_static(lambda x: loaded(x), backend="numpy") if request.param == "inlined" else loaded

    return save


@pytest.mark.parametrize("name", ["temperature", "_scale", "head"])
def test_an_attribute_cannot_be_set(name, reloaded):
    loaded = reloaded(Weighted(lambda model, x: x / model.temperature), input_spec=[X])
    with pytest.raises(AttributeError, match="set it before you save"):
        setattr(loaded, name, 2.0)


def penalised(model, x):
    return x.sum() + sum((p * p).sum() for p in model.parameters() if not p.stop_gradient)


def test_a_parameter_that_is_frozen_after_loading(saved):
    loaded, run = saved(Weighted(penalised))
    assert run(X).item() == X.sum() + 4
    loaded.parameters()[0].stop_gradient = True
    with pytest.raises(ValueError, match="is a Tensor that needs a gradient"):
        run(X)


def test_a_parameter_that_is_thawed_after_loading(saved):
    model = Weighted(penalised)
    model.w.stop_gradient = True
    loaded, run = saved(model)
    assert run(X) == X.sum()
    loaded.parameters()[0].stop_gradient = False
    assert run(X).item() == X.sum() + 4


def test_no_grad_where_the_code_can_tell(saved):
    _, run = saved(Weighted(lambda model, x: x * (1 if (x * model.w).stop_gradient else 2)))
    np.testing.assert_array_equal(run(X), X * 2)
    with ts.no_grad(), pytest.raises(ValueError, match="no_grad is off"):
        run(X)


def test_a_gradient_that_the_code_reads(saved, path):
    model = Weighted(lambda model, x: x * model.w if model.w.grad is None else x * model.w.grad)
    loaded, run = saved(model)
    run(X).sum().backward()
    with pytest.raises(ValueError, match="grad is None"):
        run(X)
    loaded.clear_gradients()
    np.testing.assert_array_equal(run(X).numpy(), X)
    model(X).sum().backward()
    with pytest.raises(ts.UnsupportedError, match="pass the gradient as an argument"):
        ts.save(model, path, [X])


@pytest.mark.parametrize("scale", [lambda x: x[0].item(), lambda x: x.tolist()[0], lambda x: ts.to_tensor(x)[0]])
def test_a_gradient_that_only_a_tensor_stops(scale, saved):
    def fn(x):
        return (x * scale(x)).sum()

    _, run = saved(fn)
    np.testing.assert_allclose(np.asarray(ts.value_and_grad(run)(X)[1]), np.asarray(ts.value_and_grad(fn)(X)[1]))
    _, run = saved(fn, [ts.to_tensor(X)])
    assert float(run(X)) == X.sum()
    with pytest.raises(ValueError, match="it was saved as a Tensor"):
        ts.value_and_grad(run)(X)


def test_a_cache_that_may_be_stale_refuses_the_save(reloaded):
    gain = 1.0
    scale = functools.cache(lambda n: gain * n)

    def fn(x):
        return x * scale(len(x))

    fn(X)
    gain, spec = 2.0, [ts.InputSpec(["n"], "float64")]
    with pytest.raises(ts.UnsupportedError, match="cache_clear"):
        reloaded(fn, input_spec=spec)
    scale.cache_clear()
    np.testing.assert_array_equal(reloaded(fn, input_spec=spec)(X), X * 8)


def test_a_numpy_scalar_in_a_spec_takes_no_python_number(reloaded):
    loaded = reloaded(lambda k, j: (k // 3, j), input_spec=[np.float16(300), ts.InputSpec([], "int64")])
    assert list(map(repr, loaded(np.float16(7), 1))) == ["np.float16(2.0)", "1"]
    with pytest.raises(ValueError, match="k is a NumPy scalar"):
        loaded(2.5, 1)


def test_a_scalar_stays_one_where_the_code_takes_no_python_number(reloaded):
    loaded = reloaded(lambda k: (k.astype("int8"), k), input_spec=[ts.InputSpec([], "float64")])
    for k in (np.float64(2), np.array(2.0)):
        assert list(map(type, loaded(k))) == [type(k.astype("int8")), type(k)]
