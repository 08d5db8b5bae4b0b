"""Functions that unroll into about `ops` ops, in the forms that strain different parts of the compiler."""

import numpy as np

import tostatic as ts

STEPS = [np.sin, np.tanh, np.cos]


def chain(ops):
    steps = STEPS * (ops // 9)

    def fn(x):
        for step in steps:
            x = step(x) * 0.9 + 0.1
        return x

    return fn


def layers(ops):
    rng = np.random.default_rng(0)
    pairs = [(np.linalg.qr(rng.normal(size=(16, 16)))[0], rng.normal(size=16) / 99) for _ in range(ops // 3)]
    pairs = [tuple(map(ts.Parameter, pair)) for pair in pairs]

    def fn(x):
        for weight, bias in pairs:
            x = np.tanh(x @ weight + bias)
        return x

    return fn


def writes(ops):
    places = [str(k % 15) for k in range(ops // 4)]

    def fn(x):
        x = x * 1
        for place in map(int, places):
            x[0, place] = x[0, place + 1] * 0.5 + 0.1
        return x

    return fn


def branches(ops):
    steps = STEPS * (ops // 18)

    def fn(x):
        for step in steps:
            x = step(x) if x.sum() > 28 else x + 0.2
        return x

    return fn


def fan(ops):
    steps = STEPS * (ops // 9)

    def fn(x):
        return np.stack([step(x * k).sum() for k, step in enumerate(steps)])

    return fn


FORMS = [chain, layers, writes, branches, fan]
X = np.linspace(0, 1, 64).reshape(4, 16)
