"""A loaded Layer: its parameters, methods and modes, and training it further."""

import numpy as np
import pytest

import tostatic as ts
from tostatic import nn
from tostatic_runtime.custom import calls

BATCH = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
SPEC = [ts.InputSpec(["batch", 3])]


class Autoencoder(nn.Layer):
    def __init__(self):
        self.first, self.norm, self.drop = nn.Linear(3, 64), nn.BatchNorm2D(64), nn.Dropout(0.5)
        self.tied, self.unused = self.first.weight, ts.Parameter(np.ones(2))

    @ts.to_static(input_spec=SPEC, backend="numpy")
    def encode(self, x):
        return self.drop(self.norm(self.first(x)[:, :, None, None])[:, :, 0, 0])

    @ts.to_static(input_spec=SPEC, backend="numpy")
    def forward(self, x):
        return self.encode(x) @ self.tied.T


@pytest.fixture
def model():
    ts.seed(0)
    return Autoencoder()


def assert_same_state(one, other):
    assert list(one.state_dict()) == list(other.state_dict())
    for name, tensor in one.state_dict().items():
        np.testing.assert_allclose(tensor.numpy(), other.state_dict()[name].numpy(), 1e-3, 1e-5, err_msg=name)


def seeded(fn, *args):
    ts.seed(1)
    return fn(*args)


def test_names_and_shared_weights(model, reloaded, path):
    loaded = reloaded(model)
    assert [name for name, _ in loaded.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert loaded.state_dict()["tied"] is loaded.state_dict()["first.weight"]
    assert path.read_bytes().count(model.tied.numpy().tobytes()) == 1
    assert_same_state(loaded, model)


@pytest.mark.parametrize("saved_training", [True, False])
def test_each_method_in_both_modes(saved_training, model, reloaded, backend):
    loaded = reloaded(model if saved_training else model.eval(), backend=backend)
    assert loaded.training is model.training is model.drop.training is saved_training
    for mode in ("train", "eval", "train"):
        for method in ("__call__", "encode"):
            found, expected = (seeded(getattr(getattr(m, mode)(), method), BATCH[1:]) for m in (loaded, model))
            np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5)
    assert_same_state(loaded, model)


@pytest.mark.parametrize("converted", [False, True])
def test_fine_tuning_and_saving_again(converted, model, reloaded):
    def train(layer, jit):
        optimizer = ts.optim.Momentum(0.05, parameters=layer.parameters())

        @jit
        def step(x):
            ((layer(x) - x) ** 2).mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        ts.seed(2)
        for _ in range(3):
            step(BATCH)

    loaded = reloaded(model)
    train(loaded, ts.to_static(backend="numpy") if converted else lambda fn: fn)
    train(model, lambda fn: fn)
    again = reloaded(loaded.eval())
    assert_same_state(again, model)
    np.testing.assert_allclose(again(BATCH).numpy(), model.eval()(BATCH).numpy(), 1e-3, 1e-4)


def test_as_a_sublayer_of_a_model_that_is_saved_in_its_turn(model, reloaded):
    outer = nn.Sequential(reloaded(model), nn.Linear(3, 2))
    loaded = reloaded(outer, input_spec=SPEC)
    assert "0.first.weight" in loaded.state_dict()
    for mode in ("eval", "train"):
        found, expected = (seeded(getattr(m, mode)(), BATCH).numpy() for m in (loaded, outer))
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_a_converted_caller_follows_the_weights_the_mode_and_the_model(model, reloaded):
    first, second = reloaded(model.eval()), reloaded(nn.Linear(3, 3), input_spec=SPEC)
    caller = ts.to_static(lambda layer, x: layer(x) + 1, backend="numpy")

    def agrees(layer):
        return np.allclose(seeded(caller, layer, BATCH).numpy(), seeded(layer, BATCH).numpy() + 1, atol=1e-5)

    assert agrees(first) and agrees(second) and agrees(first.train()) and agrees(first.eval())
    first.set_state_dict({name: tensor.numpy() * 2 for name, tensor in first.state_dict().items()})
    assert agrees(first)


def test_a_loaded_layer_can_be_converted(model, reloaded):
    loaded = ts.to_static(reloaded(model.eval()), backend="numpy")
    np.testing.assert_allclose(loaded(BATCH).numpy(), model(BATCH).numpy(), 1e-4, 1e-5)


def test_a_frozen_parameter_stays_so_until_it_is_thawed(reloaded):
    layer = nn.Linear(3, 2)
    layer.weight.stop_gradient = True
    with ts.no_grad():
        loaded = reloaded(layer, input_spec=SPEC)
    weight = loaded.state_dict()["weight"]
    assert layer.weight.stop_gradient and weight.stop_gradient
    weight.stop_gradient = False
    loaded(BATCH).sum().backward()
    np.testing.assert_allclose(weight.grad.numpy()[:, 0], BATCH.sum(0), 1e-5)


def test_parameters_that_were_recast_no_longer_fit(reloaded):
    with pytest.raises(TypeError, match="weight` must be float32"):
        reloaded(nn.Linear(3, 2), input_spec=SPEC).astype("float64")(BATCH)


def test_a_mode_that_cannot_be_saved_is_refused_when_it_is_called(reloaded):
    class Counting(nn.Layer):
        steps = 0

        def forward(self, x):
            if self.training:
                self.steps += 1
            return x

    loaded = reloaded(Counting().eval(), input_spec=SPEC)
    assert loaded(BATCH) is BATCH
    with pytest.raises(ValueError, match=r"not saved for train\(\)"):
        loaded.train()(BATCH)


def test_a_method_whose_arguments_are_unknown_is_left_out_with_a_warning(reloaded):
    class TwoWays(nn.Layer):
        double, halve = ts.to_static(lambda self, x: x * 2), ts.to_static(lambda self, x: x / 2)

    with pytest.warns(UserWarning, match="`halve` is left out"):
        loaded = reloaded(TwoWays(), input_spec={"double": SPEC})
    np.testing.assert_array_equal(loaded.double(BATCH), BATCH * 2)
    with pytest.raises(TypeError, match="call one of double"):
        loaded(BATCH)


def test_a_layer_with_a_call_of_its_own(reloaded):
    class Negated(nn.ReLU):
        def __call__(self, x):
            return -super().__call__(x)

    np.testing.assert_array_equal(reloaded(Negated(), input_spec=SPEC)(BATCH), Negated()(BATCH))


def test_the_tensors_that_a_function_reads_are_its_parameters(reloaded):
    weight = ts.to_tensor(np.ones(3, "float32"), stop_gradient=False)
    loaded = reloaded(lambda x: x @ weight, input_spec=SPEC)
    loaded(BATCH).sum().backward()
    np.testing.assert_allclose(dict(loaded.named_parameters())["weight"].grad.numpy(), BATCH.sum(0), 1e-5)


def test_a_custom_op_is_found_by_name(reloaded, path, monkeypatch):
    @ts.custom_op(name="saved_cube")
    def cube(x, *, scale):
        return scale * x**3

    @cube.backward
    def saved_cube_grad(x, out_grad, *, scale):
        return 3 * scale * x**2 * out_grad

    x = ts.to_tensor(BATCH, stop_gradient=False)
    reloaded(lambda x: cube(x, scale=2.0), input_spec=SPEC)(x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 6 * BATCH**2, 1e-5)
    monkeypatch.delitem(calls._REGISTERED, "saved_cube")
    with pytest.raises(ts.LoadError, match=f"`saved_cube`.*import {__name__} first"):
        ts.load(path)
