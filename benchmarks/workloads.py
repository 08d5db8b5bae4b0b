"""Ten workloads in plain NumPy, as a user would hand them to `to_static`."""

import itertools

import numpy as np

from .case import Case


def tiny(x):
    return np.tanh(x) * 2.0 + 1.0


def norm_gelu(x, bias, gain):
    h = x + bias
    h = 0.5 * h * (1.0 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))
    return layer_norm(h) * gain


def jacobi(grid, steps):
    grid = grid.copy()
    for _ in range(steps):
        grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
    return grid


def dtw(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


def mlp(layers, x, targets):
    for w, b in layers[:-1]:
        x = np.maximum(x @ w + b, 0.0)
    w, b = layers[-1]
    logits = x @ w + b
    return np.mean(logsumexp(logits, 1) - np.sum(logits * targets, axis=1))


def lstm_cell(weights, x, h, c):
    wx, wh, b = weights
    n = h.shape[1]
    z = x @ wx + h @ wh + b
    c = sigmoid(z[:, :n]) * c + sigmoid(z[:, n : 2 * n]) * np.tanh(z[:, 2 * n : 3 * n])
    return sigmoid(z[:, 3 * n :]) * np.tanh(c), c


def lstm(weights, xs, h):
    c, outputs = h, []
    for x in xs:
        h, c = lstm_cell(weights, x, h, c)
        outputs.append(h)
    return np.mean(np.stack(outputs) ** 2)


def heun_step(weights, y, dt):
    w1, w2 = weights
    k1 = np.tanh(y @ w1) @ w2
    k2 = np.tanh((y + dt * k1) @ w1) @ w2
    return y + 0.5 * dt * (k1 + k2), np.max(np.abs(k2 - k1)) * dt


def adaptive_ode(weights, y):
    t, dt = 0.0, 0.25
    while t < 4.0:
        candidate, error = heun_step(weights, y, dt)
        if error < 2e-3:
            y, t, dt = candidate, t + dt, dt * 1.1
        else:
            dt = dt * 0.5
    return np.mean(y * y)


def sinkhorn_step(cost, g):
    f = -0.05 * logsumexp((g[None, :] - cost) / 0.05, 1)
    return f, -0.05 * logsumexp((f[:, None] - cost) / 0.05, 0)


def sinkhorn(cost, g):
    while True:
        f, updated = sinkhorn_step(cost, g)
        change = np.max(np.abs(updated - g))
        g = updated
        if change < 1e-4:
            return np.mean(f) + np.mean(g)


def transformer(weights, x):
    wq, wk, wv, wo, up, down = weights
    batch, length, width = x.shape
    h = layer_norm(x)
    q, k, v = [np.swapaxes((h @ w).reshape(batch, length, 4, -1), 1, 2) for w in (wq, wk, wv)]
    scores = q @ np.swapaxes(k, 2, 3) / (width // 4) ** 0.5
    scores = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    mixed = (scores / np.sum(scores, axis=-1, keepdims=True)) @ v
    x = x + np.swapaxes(mixed, 1, 2).reshape(batch, length, width) @ wo
    h = layer_norm(x) @ up
    return np.mean((x + (h * sigmoid(1.702 * h)) @ down) ** 2)


def sigmoid(x):
    return 1.0 / (1.0 + np.exp(-x))


def logsumexp(x, axis):
    top = np.max(x, axis=axis, keepdims=True)
    return np.log(np.sum(np.exp(x - top), axis=axis)) + np.squeeze(top, axis)


def layer_norm(x):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)


def _normal(rng, *shape, dtype="float32"):
    return rng.normal(size=shape).astype(dtype)


def _weight(rng, rows, columns, dtype="float32"):
    return _normal(rng, rows, columns, dtype=dtype) / rows**0.5


def _classifier(rng, batch, *widths):
    layers = [(_weight(rng, m, n), _normal(rng, n)) for m, n in itertools.pairwise(widths)]
    return layers, _normal(rng, batch, widths[0]), np.eye(10, dtype="float32")[rng.integers(10, size=batch)]


def sequences(rng, hidden, length=100):
    weights = _weight(rng, 32, 4 * hidden), _weight(rng, hidden, 4 * hidden), _normal(rng, 4 * hidden)
    return weights, _normal(rng, length, 16, 32), np.zeros((16, hidden), "float32")


def _vector_field(rng, hidden):
    weights = _weight(rng, 8, hidden, "float64"), _weight(rng, hidden, 8, "float64")
    return weights, _normal(rng, 16, 8, dtype="float64")


def _distances(rng, points):
    a, b = rng.random((2, points, 2), dtype="float32")
    return np.sum((a[:, None] - b[None]) ** 2, axis=-1), np.zeros(points, "float32")


def _tokens(rng, length):
    square = [_weight(rng, 256, 256) for _ in range(4)]
    return (*square, _weight(rng, 256, 1024), _weight(rng, 1024, 256)), _normal(rng, 8, length, 256)


WORKLOADS = {
    "tiny": Case(tiny, 8, lambda rng, n: (_normal(rng, n),)),
    "norm_gelu": Case(norm_gelu, 1024, lambda rng, n: (_normal(rng, 2048, n), *_normal(rng, 2, n))),
    "jacobi": Case(jacobi, 256, lambda rng, n: (rng.random((n, n)), 100)),
    "dtw": Case(dtw, 300, lambda rng, n: (rng.random(n), rng.random(300))),
    "mlp_small": Case(mlp, 64, lambda rng, n: _classifier(rng, 32, 32, n, 64, 10), differentiate=True),
    "mlp_large": Case(mlp, 512, lambda rng, n: _classifier(rng, 256, 784, n, 512, 10), differentiate=True),
    "lstm": Case(lstm, 64, sequences, differentiate=True),
    "adaptive_ode": Case(adaptive_ode, 32, _vector_field, differentiate=True),
    "sinkhorn": Case(sinkhorn, 256, _distances, differentiate=True),
    "transformer": Case(transformer, 128, _tokens, differentiate=True),
}
