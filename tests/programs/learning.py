import numpy as np

from programs import program


def softmax(z, axis=-1):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@program(lambda rng: (rng.normal(size=(5, 3)), rng.normal(size=(3, 3))))
def decoder_with_a_growing_cache(embedding, w):
    tokens, keys = [1], np.empty((0, 3))
    while tokens[-1] != 0 and len(tokens) < 5:
        h = embedding[tokens[-1]] @ w
        keys = np.vstack([keys, h])
        logits = embedding @ (softmax(keys @ h / np.sqrt(3)) @ keys)
        logits[tokens] = -np.inf
        tokens.append(int(logits.argmax()))
    return np.tanh(keys), tokens


@program(lambda rng: (rng.normal(size=(6, 3)), rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 3))))
def mixture_of_experts(x, router, experts):
    gates, out = softmax(x @ router), np.zeros_like(x)
    best = np.argsort(-gates, axis=1)[:, :2]
    for e, w in enumerate(experts):
        rows, _ = np.nonzero(best == e)
        if len(rows):
            out[rows] += gates[rows, e, None] * np.tanh(x[rows] @ w)
    return out, np.bincount(best.ravel(), minlength=3)


@program(lambda rng: (rng.normal(size=(4, 2)), rng.normal(size=(3, 5, 2)), rng.integers(0, 6, 3)))
def recurrent_net_over_ragged_rows(w, batch, lengths):
    finals = []
    for row, length in zip(batch, lengths, strict=True):
        h = np.zeros(2)
        for step in row[:length]:
            h = np.tanh(np.concatenate([h, step]) @ w)
        finals.append(h)
    return np.stack(finals)


@program(lambda rng: (rng.random((3, 4)),))
def sinkhorn(cost):
    kernel = np.exp(-cost / 0.5)
    u, v = (np.ones(n) for n in cost.shape)
    while np.abs(u * (kernel @ v) - 1 / 3).max() > 1e-3:
        u = 1 / 3 / (kernel @ v)
        v = 1 / 4 / (kernel.T @ u)
    return np.diag(u) @ kernel @ np.diag(v)


@program(lambda rng: (rng.normal(size=(5, 3)), rng.integers(1, 3, 2)))
def connectionist_temporal_loss(logits, labels):
    p = softmax(logits)
    padded = np.zeros(2 * len(labels) + 1, dtype=int)
    padded[1::2] = labels
    alpha = np.zeros((len(p), len(padded)))
    alpha[0, :2] = p[0, padded[:2]]
    for t in range(1, len(p)):
        for s, label in enumerate(padded):
            first = s - 2 if s > 1 and label != padded[s - 2] else max(s - 1, 0)
            alpha[t, s] = alpha[t - 1, first : s + 1].sum() * p[t, label]
    return -np.log(alpha[-1, -2:].sum())


@program(lambda rng: (np.cumsum(rng.random((7, 2)), axis=1), rng.random(7)))
def non_maximum_suppression(spans, scores):
    order, kept = scores.argsort()[::-1], []
    while order.size:
        top, order = order[0], order[1:]
        kept.append(top)
        overlap = np.minimum(spans[top, 1], spans[order, 1]) - np.maximum(spans[top, 0], spans[order, 0])
        order = order[overlap.clip(min=0) < 0.2]
    return spans[kept] ** 2, kept


@program(lambda rng: (rng.normal(size=(6, 2)), rng.normal(size=6)))
def unrolled_adam(x, y):
    params = {"w": np.zeros(2), "b": np.zeros(())}
    moments = {name: (np.zeros_like(p), np.zeros_like(p)) for name, p in params.items()}
    for t in range(1, 41):
        error = x @ params["w"] + params["b"] - y
        for name, g in {"w": x.T @ error, "b": error.sum()}.items():
            m, v = moments[name]
            moments[name] = m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
            params[name] -= 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-3)
    return params["w"], params["b"]


@program(lambda rng: (rng.normal(size=(4, 3)), rng.integers(0, 4, (2, 7))))
def message_passing(nodes, edges):
    source, target = edges
    for _ in range(2):
        inbox = np.zeros_like(nodes)
        np.add.at(inbox, target, nodes[source])
        nodes = np.tanh(nodes + inbox / np.maximum(np.bincount(target, minlength=4), 1)[:, None])
    return nodes
