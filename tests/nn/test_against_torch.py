"""Each layer and optimiser against its torch twin, in float64: values, gradients and 25 steps of training."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose

import tostatic as ts
from tostatic import nn
from tostatic.nn import functional as F

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # its pool only spins on arrays this small
tnn = torch.nn
STEPS = 25


def same_names(state):
    return state


def transposed(state):
    return {name: value.T for name, value in state.items()}


def running_statistics(state):
    names = {"_mean": "running_mean", "_variance": "running_var"}
    return {names.get(name, name): value for name, value in state.items()}


def packed_projections(state):
    state = transposed(state)
    packed = {
        f"in_proj_{kind}": np.concatenate([state[f"{x}_proj.{kind}"] for x in "qkv"]) for kind in ("weight", "bias")
    }
    return packed | {name: value for name, value in state.items() if name.startswith("out")}


@dataclass
class Twins:
    ours: Any
    theirs: Any
    shape: tuple
    rename: Any = same_names
    call_ours: Any = lambda layer, x: layer(x)
    call_theirs: Any = lambda layer, x: layer(x)


IMAGES, SEQUENCES = (3, 4, 7, 6), (3, 5, 4)
VISIBLE = np.tril(np.ones((5, 5), bool))
TOKENS = np.array([[1, 0, 1], [4, 2, 2]])
LAYERS = {
    "linear": Twins(lambda: nn.Linear(4, 3), lambda: tnn.Linear(4, 3), SEQUENCES, transposed),
    "embedding": Twins(
        lambda: nn.Embedding(5, 4, padding_idx=2),
        lambda: tnn.Embedding(5, 4, padding_idx=2),
        (4,),
        call_ours=lambda layer, x: layer(TOKENS) * x,
        call_theirs=lambda layer, x: layer(torch.tensor(TOKENS)) * x,
    ),
    "layer_norm": Twins(lambda: nn.LayerNorm((5, 4)), lambda: tnn.LayerNorm((5, 4)), SEQUENCES),
    "batch_norm": Twins(lambda: nn.BatchNorm2D(4), lambda: tnn.BatchNorm2d(4), IMAGES, running_statistics),
    "batch_norm_eval": Twins(
        lambda: nn.BatchNorm2D(4).eval(), lambda: tnn.BatchNorm2d(4).eval(), IMAGES, running_statistics
    ),
    "conv": Twins(lambda: nn.Conv2D(4, 5, 3, padding=1), lambda: tnn.Conv2d(4, 5, 3, padding=1), IMAGES),
    "conv_with_everything": Twins(
        lambda: nn.Conv2D(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), 2, bias_attr=False),
        lambda: tnn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), 2, bias=False),
        IMAGES,
    ),
    "max_pool": Twins(lambda: nn.MaxPool2D(2), lambda: tnn.MaxPool2d(2), IMAGES),
    "max_pool_overlapping": Twins(lambda: nn.MaxPool2D(3, 2, 1), lambda: tnn.MaxPool2d(3, 2, 1), IMAGES),
    "avg_pool": Twins(lambda: nn.AvgPool2D(3, 2, 1), lambda: tnn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES),
    "avg_pool_inclusive": Twins(lambda: nn.AvgPool2D(2, 1, 1, exclusive=False), lambda: tnn.AvgPool2d(2, 1, 1), IMAGES),
    "lstm": Twins(lambda: nn.LSTM(4, 3), lambda: tnn.LSTM(4, 3, batch_first=True), (2, 20, 4)),
    "lstm_stacked": Twins(
        lambda: nn.LSTM(4, 2, 2, "bidirect", time_major=True), lambda: tnn.LSTM(4, 2, 2, bidirectional=True), SEQUENCES
    ),
    "gru_with_a_state": Twins(
        lambda: nn.GRU(4, 4, direction="bidirect"),
        lambda: tnn.GRU(4, 4, bidirectional=True, batch_first=True),
        (2, 20, 4),
        call_ours=lambda layer, x: layer(x, x[:, :2] * 0.5),
        call_theirs=lambda layer, x: layer(x, x[:, :2] * 0.5),
    ),
    "attention": Twins(
        lambda: nn.MultiHeadAttention(4, 2),
        lambda: tnn.MultiheadAttention(4, 2, batch_first=True),
        SEQUENCES,
        packed_projections,
        lambda layer, x: [layer(x, x[:, :2]), layer(x, attn_mask=VISIBLE), layer(x, is_causal=True)],
        lambda layer, x: [layer(x, x[:, :2], x[:, :2])[0], *[layer(x, x, x, attn_mask=torch.tensor(~VISIBLE))[0]] * 2],
    ),
    "relu": Twins(nn.ReLU, tnn.ReLU, SEQUENCES),
    "gelu": Twins(nn.GELU, tnn.GELU, SEQUENCES),
    "gelu_approximate": Twins(lambda: nn.GELU(True), lambda: tnn.GELU("tanh"), SEQUENCES),
    "tanh": Twins(nn.Tanh, tnn.Tanh, SEQUENCES),
    "sigmoid": Twins(nn.Sigmoid, tnn.Sigmoid, SEQUENCES),
    "softmax": Twins(lambda: nn.Sequential(lambda x: F.softmax(x, 1)), lambda: tnn.Softmax(1), SEQUENCES),
    "log_softmax": Twins(lambda: nn.Sequential(F.log_softmax), lambda: tnn.LogSoftmax(-1), SEQUENCES),
    "losses": Twins(
        nn.Layer,
        tnn.Module,
        (2, 3, 5),
        call_ours=lambda _, x: [F.cross_entropy(x, TOKENS, ignore_index=2), F.mse_loss(x[0], x[1])],
        call_theirs=lambda _, x: [
            tnn.functional.cross_entropy(x.mT, torch.tensor(TOKENS), ignore_index=2),
            tnn.functional.mse_loss(x[0], x[1]),
        ],
    ),
}


def arrays(named):
    return {name: value.detach().numpy() for name, value in dict(named).items() if "num_batches" not in name}


def assert_same(ours, theirs):
    for a, b in zip(optree.tree_leaves(ours), optree.tree_leaves(theirs), strict=True):
        assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def copy_state(ours, theirs, rename):
    state = {name: torch.tensor(value) for name, value in rename(arrays(ours.state_dict())).items()}
    theirs.load_state_dict(state, strict=False)


def loss_of(outputs):
    return sum([((y - 0.3) ** 2).mean() + (y**3).mean() / 10 for y in outputs])


def leaves(result):
    return [y for item in result for y in leaves(item)] if isinstance(result, (list, tuple)) else [result]


@pytest.mark.parametrize("converted", [False, True], ids=["eager", "native"])
@pytest.mark.parametrize("twins", LAYERS.values(), ids=LAYERS)
def test_layers(twins, converted):
    ours, theirs = twins.ours().astype("float64"), twins.theirs().double()
    copy_state(ours, theirs, twins.rename)
    start = np.random.default_rng(0).integers(-8, 9, twins.shape) / 4  # with ties and zeros
    x, their_x = ts.Parameter(start), torch.tensor(start, requires_grad=True)
    optimizer = ts.optim.SGD(0.05, [x, *ours.parameters()])
    their_optimizer = torch.optim.SGD([their_x, *theirs.parameters()], 0.05)
    forward = functools.partial(twins.call_ours, ours)
    forward = ts.to_static(forward) if converted else forward
    for _ in range(STEPS):
        outputs, their_outputs = leaves(forward(x)), leaves(twins.call_theirs(theirs, their_x))
        assert_same([y.numpy() for y in outputs], [y.detach().numpy() for y in their_outputs])
        loss_of(outputs).backward()
        loss_of(their_outputs).backward()
        assert_same(x.grad.numpy(), their_x.grad.numpy())
        grads = twins.rename(arrays((name, p.grad) for name, p in ours.named_parameters()))
        assert_same(grads, arrays((name, p.grad) for name, p in theirs.named_parameters()))
        optimizer.step(), their_optimizer.step()
        optimizer.clear_grad(), their_optimizer.zero_grad()
    assert_same(twins.rename(arrays(ours.state_dict())), arrays(theirs.state_dict()))


OPTIMIZERS = {
    "sgd": (ts.optim.SGD, torch.optim.SGD, {}, {}),
    "momentum": (ts.optim.Momentum, torch.optim.SGD, {}, {"momentum": 0.9}),
    "nesterov": (ts.optim.Momentum, torch.optim.SGD, {"use_nesterov": True}, {"momentum": 0.9, "nesterov": True}),
    "adam": (ts.optim.Adam, torch.optim.Adam, {"beta1": 0.8, "epsilon": 1e-3}, {"betas": (0.8, 0.999), "eps": 1e-3}),
    "adamw": (ts.optim.AdamW, torch.optim.AdamW, {}, {}),
}


def clip_exactly(parameters, limit):
    """torch's own clipping adds 1e-6 to the norm."""
    grads = [p.grad for p in parameters if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(grads)
    for g in grads:
        g *= min(1.0, limit / norm)


@pytest.mark.parametrize(("make", "make_theirs", "options", "their_options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_whole_steps(make, make_theirs, options, their_options, run):
    """With groups, decay, clipping, a falling rate, and a layer that only some steps reach."""
    ours = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 3)).astype("float64")
    theirs = tnn.Sequential(tnn.Linear(4, 6), tnn.Linear(6, 3), tnn.Linear(6, 3)).double()
    copy_state(ours, theirs, transposed)
    groups = [{"params": ours[0].parameters(), "learning_rate": 0.5, "weight_decay": 0.0}, *ours[1:].parameters()]
    their_groups = [{"params": theirs[0].parameters(), "weight_decay": 0.0}, {"params": theirs[1:].parameters()}]
    optimizer = make(0.1, parameters=groups, weight_decay=0.05, grad_clip=nn.ClipGradByGlobalNorm(0.4), **options)
    their_optimizer = make_theirs(their_groups, 0.1, weight_decay=0.05, **their_options)

    @run
    def step(x, labels):
        hidden = np.tanh(ours[0](x))
        logits = ours[1](hidden)
        if x[0, 0] > 0:
            logits = logits + ours[2](hidden)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    rng = np.random.default_rng(0)
    for count in range(STEPS):
        x, labels, rate = rng.normal(size=(8, 4)), rng.integers(3, size=8), 0.1 * 0.95**count
        optimizer.set_lr(rate)
        their_optimizer.param_groups[0]["lr"], their_optimizer.param_groups[1]["lr"] = rate / 2, rate
        hidden = torch.tanh(theirs[0](torch.tensor(x)))
        logits = theirs[1](hidden) + (theirs[2](hidden) if x[0, 0] > 0 else 0)
        their_loss = tnn.functional.cross_entropy(logits, torch.tensor(labels))
        their_loss.backward()
        clip_exactly(theirs.parameters(), 0.4)
        their_optimizer.step(), their_optimizer.zero_grad()
        assert_same(step(x, labels).item(), their_loss.item())
    assert_same(transposed(arrays(ours.state_dict())), arrays(theirs.state_dict()))
    assert len(getattr(step, "programs", [None])) == 1
