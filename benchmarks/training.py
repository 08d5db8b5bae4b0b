"""Time one whole training step (forward, backward, update) at batch 32, against torch and JAX.

Each figure is the median of a fresh process. All contenders start from the same weights, and their losses after
five steps must agree.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tostatic as ts
from tostatic import nn

BATCH, CLASSES, RATE = 32, 10, 1e-3
BATCHES = 200  # too many to learn by heart: vanishing gradients would time the CPU's handling of denormals


def flatten(x):
    return x.reshape(x.shape[0], -1)


def last_step(result):
    return result[0][:, -1]


def mlp(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return [*layers, nn.Linear(sizes[-1], CLASSES)]


def lstm(features, hidden):
    return [nn.LSTM(features, hidden), last_step, nn.Linear(hidden, CLASSES)]


def cnn(side):
    blocks = [[nn.Conv2D(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2)] for a, b in [(1, 16), (16, 32)]]
    return [*blocks[0], *blocks[1], flatten, nn.Linear(32 * (side // 4) ** 2, CLASSES)]


@dataclass(frozen=True)
class Model:
    layers: Callable[[], list]
    sample: tuple[int, ...]
    adam: bool  # else momentum


MODELS = {
    "mlp_small": Model(lambda: mlp(64, 128, 128), (64,), adam=True),
    "mlp": Model(lambda: mlp(784, 256, 256), (784,), adam=True),
    "mlp_momentum": Model(lambda: mlp(784, 256, 256), (784,), adam=False),
    "lstm_small": Model(lambda: lstm(16, 64), (20, 16), adam=True),
    "lstm": Model(lambda: lstm(32, 128), (50, 32), adam=True),
    "cnn_8x8": Model(lambda: cnn(8), (1, 8, 8), adam=False),
    "cnn_28x28": Model(lambda: cnn(28), (1, 28, 28), adam=False),
}


def weights_of(layer):
    return [p.numpy() for p in layer.parameters()] if isinstance(layer, nn.Layer) else []


def tostatic_step(layers, adam, batches):
    model = nn.Sequential(*layers)
    optimizer = (ts.optim.Adam if adam else ts.optim.Momentum)(RATE, parameters=model.parameters())

    @ts.to_static
    def step(x, labels):
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    feed = itertools.cycle(batches)
    return lambda: step(*next(feed)).item()


def torch_twin(layer):
    import torch

    weights = weights_of(layer)
    match layer:
        case nn.Linear():
            twin, weights[0] = torch.nn.Linear(*weights[0].shape), weights[0].T
        case nn.Conv2D():
            twin = torch.nn.Conv2d(weights[0].shape[1], weights[0].shape[0], 3, padding=1)
        case nn.LSTM():
            twin = torch.nn.LSTM(weights[0].shape[1], layer.hidden_size, batch_first=True)
        case nn.MaxPool2D():
            return torch.nn.MaxPool2d(2)
        case _:
            return torch.relu if isinstance(layer, nn.ReLU) else layer
    twin.load_state_dict(dict(zip(twin.state_dict(), map(torch.tensor, weights), strict=True)))
    return twin


def torch_step(layers, adam, batches, compiled=False):
    import torch

    twins = [torch_twin(layer) for layer in layers]
    feed = itertools.cycle([tuple(map(torch.tensor, batch)) for batch in batches])
    parameters = [p for twin in twins if isinstance(twin, torch.nn.Module) for p in twin.parameters()]
    options = {"lr": RATE, "fused": True}  # torch's fastest optimisers on a CPU
    optimizer = (
        torch.optim.Adam(parameters, **options) if adam else torch.optim.SGD(parameters, momentum=0.9, **options)
    )

    def loss_of(x, labels):
        for twin in twins:
            x = twin(x)
        return torch.nn.functional.cross_entropy(x, labels)

    forward = torch.compile(loss_of) if compiled else loss_of

    def step():
        loss = forward(*next(feed))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def jax_layer(layer, weights, x):
    import jax

    match layer:
        case nn.Linear():
            return x @ weights[0] + weights[1]
        case nn.Conv2D():
            return jax.lax.conv(x, weights[0], (1, 1), "SAME") + weights[1][:, None, None]
        case nn.MaxPool2D():
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        case nn.LSTM():

            def cell(state, driven):
                i, f, g, o = jax.numpy.split(driven + state[0] @ weights[1].T, 4, axis=1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jax.nn.tanh(g)
                h = jax.nn.sigmoid(o) * jax.nn.tanh(c)
                return (h, c), h

            zeros = jax.numpy.zeros((len(x), layer.hidden_size))
            state, hidden = jax.lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1) @ weights[0].T + sum(weights[2:]))
            return hidden.swapaxes(0, 1), state
    return jax.nn.relu(x) if isinstance(layer, nn.ReLU) else layer(x)


def jax_step(layers, adam, batches):
    import jax
    import jax.numpy as jnp

    def loss_of(params, x, labels):
        for layer, weights in zip(layers, params, strict=True):
            x = jax_layer(layer, weights, x)
        return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()

    def update(state, x, labels):
        params, first, second, count = state
        loss, grads = jax.value_and_grad(loss_of)(params, x, labels)
        first = steps = jax.tree.map(lambda m, g: 0.9 * m + (0.1 * g if adam else g), first, grads)
        if adam:
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
            a, b = 1 / (1 - 0.9**count), 1 / (1 - 0.999**count)
            steps = jax.tree.map(lambda m, v: a * m / (jnp.sqrt(b * v) + 1e-8), first, second)
        return (jax.tree.map(lambda p, s: p - RATE * s, params, steps), first, second, count + 1), loss

    params = jax.tree.map(jnp.array, [weights_of(layer) for layer in layers])
    state = params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params), jnp.float32(1)
    compiled, feed = jax.jit(update, donate_argnums=0), itertools.cycle(jax.tree.map(jnp.array, batches))

    def step():
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, *next(feed)))
        return loss.item()

    return step


CONTENDERS = {
    "tostatic": tostatic_step,
    "torch": torch_step,
    "torch.compile": lambda *args: torch_step(*args, compiled=True),
    "jax": jax_step,
}


def measure(name, contender):
    """Seconds a step, seconds for the first, and the fifth loss."""
    ts.seed(0)
    model, rng = MODELS[name], np.random.default_rng(0)
    inputs = rng.standard_normal((BATCHES, BATCH, *model.sample), np.float32)
    batches = list(zip(inputs, rng.integers(CLASSES, size=(BATCHES, BATCH)), strict=True))
    step = CONTENDERS[contender](model.layers(), model.adam, batches)
    moments, losses = [time.perf_counter()], []
    while len(losses) < 30 or moments[-1] < moments[1] + 1:
        losses.append(step())
        moments.append(time.perf_counter())
    return statistics.median(np.diff(moments)), moments[1] - moments[0], losses[4]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=", ".join(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    for name in options.models or MODELS:
        row = {}
        for contender in options.contenders:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                row[contender] = fresh.submit(measure, name, contender).result()
        cells = [f"{contender} {step * 1e6:,.0f} us ({first:.1f} s)" for contender, (step, first, _) in row.items()]
        losses = [loss for *_, loss in row.values()]
        if "tostatic" in row and len(row) > 1:
            ours = row.pop("tostatic")[0]
            cells.append(f"{min(step for step, *_ in row.values()) / ours:.2f}x the best peer")
        print(name, *cells, sep=" | ", flush=True)
        if not np.allclose(losses, losses[0], rtol=1e-3):
            sys.exit(f"the contenders disagree on {name}: {losses}")


if __name__ == "__main__":
    main()
