"""Layers and optimisers on a device follow the trajectory that they have on the CPU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tostatic as ts
from tostatic import nn, optim
from tostatic.nn import functional

without_fallback = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(6, 4)).astype("float32"), RNG.integers(0, 3, 6)
OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(0.1, parameters, 0.01, nn.ClipGradByGlobalNorm(0.1), multi_precision=True),
    "Momentum": lambda parameters: optim.Momentum(0.1, 0.9, parameters, weight_decay=0.01, multi_precision=True),
    "AdamW": lambda parameters: optim.AdamW(0.01, parameters=parameters, multi_precision=True),
}


def mlp():
    ts.seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.ReLU(), nn.Dropout(0.2), nn.Linear(5, 3))


def train_step(model, optimizer, x, labels):
    loss = functional.cross_entropy(model(x), labels)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    return loss


def trained(step, name, devices, dtype="float32"):
    """The model and its optimiser's state, after one step on each of `devices`."""
    model = mlp().astype(dtype).to(devices[0])
    optimizer, parameters = OPTIMIZERS[name](model.parameters()), model.parameters()
    for device in devices:
        assert list(map(id, model.to(device).parameters())) == list(map(id, parameters))
        assert all(p.grad is None or p.grad.device == device for p in parameters)
        loss = step(model, optimizer, ts.to_tensor(X, dtype, device=device), ts.to_tensor(LABELS, device=device))
        state = [loss, *parameters, *(p.grad for p in parameters), *optimizer.state_dict().values()]
        assert all(t.device == device for t in state)
    return np.concatenate([t.numpy().ravel() for t in state])


@without_fallback
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_follows_the_model_from_device_to_device(device, name):
    expected = trained(train_step, name, ["cpu"] * 4)
    for step in (train_step, ts.to_static(train_step, backend="numpy")):
        assert_allclose(trained(step, name, [device, "cpu", device, device]), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore::tostatic.FallbackWarning")
def test_master_weights_live_with_their_parameters(device, mode):
    expected = trained(train_step, "Momentum", ["cpu"] * 2, "float16")
    assert_allclose(trained(mode(train_step), "Momentum", [device] * 2, "float16"), expected, atol=2e-2)


@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_a_model_may_span_devices(device, mode, name):
    def step(first, second, optimizer):
        np.sum(second(first(X).to(second.weight.device)) ** 2).backward()
        optimizer.step()

    def weights(where, step):
        ts.seed(0)
        first, second = nn.Linear(4, 2), nn.Linear(2, 1)
        optimizer = OPTIMIZERS[name](first.parameters() + second.parameters())
        step(first.to(where), second, optimizer)
        return np.concatenate([first.weight.numpy().ravel(), second.weight.numpy().ravel()])

    assert_allclose(weights(device, mode(step)), weights("cpu", step), rtol=1e-5)


def test_state_crosses_devices_and_copies_follow_their_own_model(device):
    model = mlp()
    model, optimizer = copy.deepcopy((model, OPTIMIZERS["AdamW"](model.parameters())))
    train_step(model.to(device), optimizer, X, LABELS)
    twin = mlp()
    twin.set_state_dict(model.state_dict())
    model.set_state_dict({name: t * 2 for name, t in twin.state_dict().items()})
    optimizer.set_lr(0.5)
    assert (model[0].weight.device, twin[0].weight.device, optimizer.get_lr()) == (device, "cpu", 0.5)
    assert_allclose(model[0].weight.numpy(), 2 * twin[0].weight.numpy())


IMAGES, SEQUENCES = RNG.normal(size=(2, 2, 4, 4)).astype("float32"), RNG.normal(size=(2, 3, 4)).astype("float32")
LAYERS = {
    "vision": (lambda: nn.Sequential(nn.Conv2D(2, 2, 2, padding=1), nn.BatchNorm2D(2), nn.MaxPool2D(2)), IMAGES),
    "pooling": (lambda: nn.Sequential(nn.Conv2D(2, 2, 1, groups=2), nn.AvgPool2D(2, padding=1), nn.Sigmoid()), IMAGES),
    "text": (lambda: nn.Sequential(nn.Embedding(3, 4, 0), nn.MultiHeadAttention(4, 2), nn.GELU(True)), LABELS[None]),
    "LSTM": (lambda: nn.Sequential(nn.LSTM(4, 2, direction="bidirect"), lambda pair: pair[0]), SEQUENCES),
    "GRU": (lambda: nn.Sequential(nn.GRU(4, 2), lambda pair: pair[1]), SEQUENCES),
}


@without_fallback
@pytest.mark.parametrize("name", LAYERS)
def test_layers_need_no_fallback(device, mode, name):
    def state(where, convert):
        ts.seed(0)
        layer = convert(LAYERS[name][0]().to(where))
        y = layer(ts.to_tensor(LAYERS[name][1], device=where))
        np.sum(np.sin(y)).backward()
        found = [y, *layer.buffers(), *(p.grad for p in layer.parameters())]
        assert all(t.device == where for t in found)
        return np.concatenate([t.numpy().ravel() for t in found])

    assert_allclose(state(device, mode), state("cpu", lambda layer: layer), rtol=1e-4, atol=1e-5)
