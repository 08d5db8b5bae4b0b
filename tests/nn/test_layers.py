import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic import nn
from tostatic.nn import functional as F

IMAGES = np.random.default_rng(0).normal(size=(4, 2, 4, 4)).astype("float32")


class Net(nn.Layer):
    def __init__(self):
        self.body = nn.Sequential(nn.Conv2D(2, 3, 3, padding=1), nn.BatchNorm2D(3), nn.ReLU(), nn.Dropout(0.25))
        self.heads = {"main": [nn.Linear(48, 2)]}
        self.tied = self.heads["main"][0].weight
        self.heads["main"][0].owner = self
        self.scratch = ts.to_tensor(0.0)

    def forward(self, x):
        return self.heads["main"][0](self.body(x).reshape(len(x), -1))


def values(layer):
    return {name: tensor.tolist() for name, tensor in layer.state_dict().items()}


def test_names_of_parameters_and_buffers():
    net = Net()
    parameters = [f"{layer}.{name}" for layer in ("body.0", "body.1", "heads.main.0") for name in ("weight", "bias")]
    assert [name for name, _ in net.named_parameters()] == parameters
    assert [name for name, _ in net.named_buffers()] == ["body.1._mean", "body.1._variance"]
    assert net.state_dict().keys() == {*parameters, "tied", "body.1._mean", "body.1._variance"}


def test_state_loads_from_plain_arrays_into_the_same_tensors():
    net, other = Net(), Net()
    before = net.parameters()
    net.set_state_dict({name: tensor.numpy().astype("float64") for name, tensor in other.state_dict().items()})
    assert values(net) == values(other)
    assert all(a is b and a.dtype == np.float32 for a, b in zip(before, net.parameters(), strict=True))


def test_a_state_that_does_not_fit_changes_nothing():
    net, state = Net(), Net().state_dict()
    before = values(net)
    state["extra"] = state.pop("tied")
    state["body.1.bias"] = np.zeros(7)
    with pytest.raises(ValueError, match=r"(?s)missing: tied.*body.1.bias has shape \(7,\).*unexpected: extra"):
        net.set_state_dict(state)
    assert values(net) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_keeps_tied_weights_tied(duplicate):
    net = Net()
    twin = duplicate(net)
    assert values(twin) == values(net)
    assert twin.tied is twin.heads["main"][0].weight is not net.tied


def life_of(net):
    """What can be seen of a net that is trained, evaluated, reloaded and trained again."""
    seen = []
    for change in (net.train, net.train, net.eval, lambda: net.set_state_dict(Net().state_dict()), net.train):
        change()
        net.clear_gradients()
        output = net(IMAGES)
        output.backward()
        seen += [output.numpy(), *(p.grad.numpy() for p in net.parameters()), *(b.numpy() for b in net.buffers())]
    return seen


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_converted_layer_lives_as_the_eager_one(backend):
    eager = life_of(Net())
    ts.seed(0)
    for got, expected in zip(life_of(ts.to_static(Net(), backend=backend)), eager, strict=True):
        assert got.dtype == np.float32
        assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_converted_method_serves_each_instance():
    class Scaled(nn.Linear):
        @ts.to_static
        def penalty(self, scale):
            return scale * sum(np.sum(p * p) for p in self.parameters())

    for layer in (Scaled(2, 2), Scaled(2, 2)):
        layer.penalty(0.5).backward()
        assert_allclose(layer.weight.grad.numpy(), layer.weight.numpy())


def test_batch_size_and_length_may_vary():
    rnn, attention = nn.GRU(4, 2, direction="bidirect"), nn.MultiHeadAttention(4, 2)
    model = nn.Sequential(nn.LayerNorm(4), attention, rnn)
    static = ts.to_static(lambda x: model(x), input_spec=[ts.InputSpec([None, None, 4], "float32")])
    for shape in [(2, 3, 4), (1, 9, 4), (3, 1, 4)]:
        x = np.random.default_rng(0).normal(size=shape).astype("float32")
        got, expected = (ts.grad(np.sum(fn(x)[0] ** 2), model.parameters()) for fn in (static, model))
        for a, b in zip(got, expected, strict=True):
            assert_allclose(a.numpy(), b.numpy(), rtol=1e-3, atol=1e-5)
    assert len(static.programs) == 1


def test_dropout_keeps_the_mean_and_follows_the_seed(run):
    drop, x = run(nn.Dropout(0.75)), np.ones(10_000, "float32")
    first = drop(x)
    assert set(first) == {0, 4} and abs(first.mean() - 1) < 0.05
    assert not np.array_equal(drop(x), first)
    ts.seed(0)
    assert_array_equal(drop(x), first)
    assert_array_equal(drop.eval()(x), x)
    assert not F.dropout(x, 1.0).any()


def test_extreme_inputs_keep_finite_gradients(run):
    x = ts.Parameter(np.float32([[-1e4, 0, 1e4]]))
    run(lambda x: F.sigmoid(x).sum() + F.softmax(x)[0, 1] + F.cross_entropy(x, [0]))(x).backward()
    assert x.grad.tolist() == [[-1, 0.25, 1]]


@pytest.mark.parametrize(
    ("layer", "x", "error", "message"),
    [
        (nn.Linear(3, 2), np.ones((2, 4)), ValueError, "takes 3 features"),
        (nn.Embedding(3, 2), np.array([-1]), IndexError, "less than 3"),
        (nn.Embedding(3, 2), np.array([1.0]), TypeError, "must be integers"),
        (nn.LayerNorm(3), np.ones((3, 1)), ValueError, r"end in \(3,\)"),
        (nn.Conv2D(3, 2, 3), IMAGES, ValueError, "does not fit images"),
        (nn.Conv2D(2, 2, 5), IMAGES, ValueError, "window of 5 x 5"),
        (nn.MaxPool2D(2), IMAGES[0], ValueError, "batch, channels"),
        (nn.BatchNorm2D(2), IMAGES[:1, :, :1, :1], ValueError, "more than one value"),
        (nn.LSTM(2, 2), np.ones((2, 0, 2)), ValueError, "a step or more"),
        (lambda x: F.cross_entropy(x, np.array([0, 3])), np.ones((2, 3)), IndexError, "less than 3"),
        (lambda x: F.cross_entropy(x, np.array([0])), np.ones((2, 3)), ValueError, "do not fit labels"),
        (lambda x: F.mse_loss(x, x[:, None]), np.ones(2), ValueError, "the label has"),
    ],
)
def test_bad_inputs_are_named(layer, x, error, message, run):
    with pytest.raises(error, match=message):
        run(lambda x: layer(x))(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.Conv2D(3, 4, 1, groups=2), "groups"),
        (lambda: nn.Conv2D(3, 4, 1, padding="same"), "padding"),
        (lambda: nn.MultiHeadAttention(5, 2), "multiple"),
        (lambda: nn.GRU(2, 2, direction="up"), "direction"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
