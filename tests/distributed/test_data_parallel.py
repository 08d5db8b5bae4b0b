"""Each rank also trains a plain copy of the model on the whole batch, and the two must stay equal."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic import distributed as dist
from tostatic import nn


class Moody(nn.Layer):
    """The data choose its branch and its number of trips. One sublayer is never used."""

    def __init__(self, seed):
        ts.seed(seed)
        self.left, self.right, self.again, self.never = (nn.Linear(3, 3).astype("float64") for _ in range(4))
        self.register_buffer("shift", np.full(3, seed + 0.5))

    def forward(self, x):
        h = x + self.shift
        if x[0] > 0.3:
            h = self.left(h)
        elif x[0] < -0.3:
            h = self.right(h)
        for _ in range(int(abs(x[1]) * 2)):
            h = np.tanh(self.again(h))
        return h


def loss_of(model, rows):
    total = np.sum(model(rows[0]) ** 2)
    for k in range(1, len(rows)):
        total = total + np.sum(model(rows[k]) ** 2)
    return total


def batches(size, steps=5):
    """For each step and rank, one or two rows. On some, a rank uses no parameter at all."""
    rng = np.random.default_rng(0)
    steps = [[rng.uniform(-1, 1, (1 + (step + rank) % 2, 3)) for rank in range(size)] for step in range(steps)]
    steps[0][0] *= 0.1
    return steps


def backward_on_all(model, parts):
    loss = loss_of(model, np.concatenate(parts)) / len(parts)
    if not loss.stop_gradient:
        loss.backward()


def assert_same(model, plain):
    for (name, found), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9, err_msg=name)
        assert (found.grad is None) == (expected.grad is None), name
        if found.grad is not None:
            assert_allclose(found.grad.numpy(), expected.grad.numpy(), rtol=1e-9, atol=1e-14, err_msg=name)


def momentum(model):
    return ts.optim.Momentum(0.05, parameters=model.parameters(), weight_decay=0.1)


def train_step(model, optimizer, rows):
    optimizer.clear_grad()
    loss_of(model, rows).backward()
    optimizer.step()


@pytest.mark.parametrize("how", ["eager", "forward", "wrapper", "step", "native_step", "step on rank 0"])
def test_training_follows_one_process(how, rank, size):
    layer, plain = Moody(seed=rank), Moody(seed=0)
    model = dist.DataParallel(
        ts.to_static(layer, backend="numpy") if how == "forward" else layer, comm_buffer_size=1e-4
    )
    model = ts.to_static(model, backend="numpy") if how == "wrapper" else model
    is_whole = how.endswith("step") or (how, rank) == ("step on rank 0", 0)
    step = ts.to_static(train_step, backend="native" if "native" in how else "numpy") if is_whole else train_step
    optimizer, plain_optimizer = momentum(model), momentum(plain)
    for parts in batches(size, steps=2 if "native" in how else 5):
        step(model, optimizer, parts[rank][: 1 if "native" in how else None])
        plain_optimizer.clear_grad()
        backward_on_all(plain, [part[: 1 if "native" in how else None] for part in parts])
        plain_optimizer.step()
        assert_same(model, plain)
    assert layer.never.weight.grad is None


def test_gradients_add_up_over_passes_with_and_without_no_sync(interpret, rank, size):
    model, plain = dist.DataParallel(Moody(seed=rank)), Moody(seed=0)

    def three_passes(first, second, third):
        loss_of(model, first).backward()
        with model.no_sync():
            loss_of(model, second).backward()
        loss_of(model, third).backward()

    steps = batches(size, steps=3)
    interpret(three_passes)(*(parts[rank] for parts in steps))
    for parts in steps:
        backward_on_all(plain, parts)
    assert_same(model, plain)


def test_ranks_may_make_different_numbers_of_passes_in_a_step(interpret, rank, size):
    model, plain = dist.DataParallel(Moody(seed=rank)), Moody(seed=0)
    optimizer, rows = momentum(model), np.random.default_rng(1).uniform(0.5, 1, (3, 3))

    def step(count):
        for k in range(count):
            np.sum(model(rows[k]) ** 2).backward()
        optimizer.step()

    interpret(step)(np.int64(size - 1 - rank or size == 1))
    used = [rows[:count] for count in range(size)] if size > 1 else [rows[:1]]
    backward_on_all(plain, used)
    momentum(plain).step()
    assert_same(model, plain)


def test_ranks_may_use_different_wrapped_layers(interpret, rank, size):
    first, second = (dist.DataParallel(nn.Linear(1, 1)) for _ in range(2))
    interpret(lambda x: np.sum(first(x) if x[0] == 0 else second(x)).backward())(np.float32([rank]))
    assert_allclose(first.parameters()[1].grad.numpy(), [1 / size])
    assert size == 1 or np.allclose(second.parameters()[1].grad.numpy(), [1 - 1 / size])


def test_a_step_that_was_captured_before_the_wrapping_averages_after_it(rank, size):
    layer = nn.Linear(1, 1)
    step = ts.to_static(lambda x: (layer.clear_gradients(), np.sum(layer(x)).backward()), backend="numpy")
    for _ in range(2):
        step(np.float32([rank]))
    assert layer.weight.grad.item() == rank
    model = dist.DataParallel(layer)
    step(np.float32([rank]))
    assert_allclose(model.parameters()[0].grad.item(), (size - 1) / 2)


def test_other_backward_passes_stay_on_their_rank(rank, size):
    model = dist.DataParallel(nn.Linear(1, 1))
    if rank == 0:
        model(np.float32([1]))
        np.sum(nn.Linear(1, 1)(np.float32([1]))).backward()
        assert ts.grad(np.sum(model(np.float32([5]))), model.parameters()[0])[0].item() == 5
    assert dist.all_reduce(1) == size


def test_mixed_dtypes_frozen_parameters_and_copies(rank, size):
    layer = nn.Sequential(nn.Linear(2, 2).astype("float16"), nn.Linear(2, 2), nn.Linear(2, 2).astype("float64"))
    layer[1].weight.stop_gradient = True
    model = copy.deepcopy(dist.DataParallel(layer))
    np.sum(model(np.full(2, rank, "float16"))).backward()
    for parameter in model.parameters():
        if parameter.stop_gradient:
            assert parameter.grad is None
        else:
            assert parameter.grad.dtype == parameter.dtype
            assert_array_equal(parameter.grad.numpy(), dist.broadcast(parameter.grad.numpy()))
    assert layer[0].weight.grad is None


def test_it_has_the_state_of_its_layer_and_is_saved_like_it(rank, tmp_path):
    layer, x = Moody(seed=rank), np.array([0.5, 0.9, 0.1])
    model = dist.DataParallel(layer).eval()
    assert list(model.state_dict()) == list(layer.state_dict()) and not layer.training
    ts.save(model, tmp_path / "model.tsp", [ts.InputSpec([3], "float64")])
    loaded = ts.load(tmp_path / "model.tsp", backend="numpy")
    assert list(loaded.state_dict()) == list(layer.state_dict())
    assert_allclose(loaded(x).numpy(), Moody(seed=0)(x).numpy())


@pytest.mark.filterwarnings("ignore::tostatic.FallbackWarning")
def test_a_layer_on_a_device(interpret, rank, size):
    device = pytest.importorskip("array_api_strict").Device("device1")
    model = dist.DataParallel(nn.Linear(1, 1).to(device))
    interpret(lambda x: np.sum(model(x)).backward())(ts.to_tensor(np.float32([rank]), device=device))
    g = model.parameters()[0].grad
    assert (g.item(), g.device) == (pytest.approx((size - 1) / 2), device)


def test_wrapping_inside_a_converted_function_is_refused():
    with pytest.raises(ts.UnsupportedError, match="wrap the layer outside"):
        ts.to_static(lambda layer: dist.DataParallel(layer), backend="numpy")(nn.Linear(1, 1))


def test_layers_that_differ_are_refused(several, rank):
    with pytest.raises(dist.RankError, match=r"`weight: float32\[2, 1\]` on rank 0, but `weight: float32\[2, 2\]`"):
        dist.DataParallel(nn.Linear(2, 1 + rank))
