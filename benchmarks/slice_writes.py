"""Loops that write parts of an array, where a careless gradient copies the whole of it on every trip."""

import numpy as np

from .case import Case
from .loop_nests import cholesky, heat_3d, triangular_solve
from .workloads import jacobi


def diffusion(u):
    u = u.copy()
    for _ in range(50):
        u[1:-1] += 0.2 * (u[2:] - 2.0 * u[1:-1] + u[:-2])
    return np.sum(u**2)


def burgers(u):
    u = u.copy()
    for _ in range(50):
        u[1:] -= 0.1 * u[1:] * (u[1:] - u[:-1])
    return np.sum(u**2)


def relaxation(grid):
    return np.sum(jacobi(grid, 20) ** 2)


def row_by_row(x):
    states = np.zeros_like(x)
    for i in range(1, len(x)):
        states[i] = np.tanh(0.9 * states[i - 1] + x[i])
    return np.sum(states**2)


def one_by_one(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = 0.5 * y[i - 1] * x[i] + 1.0
    return np.sum(y**2)


def substitution(b, lower):
    return np.sum(triangular_solve(lower, b) ** 2)


def factorisation(a):
    return np.sum(cholesky(a))


def elimination(a):
    a = a.copy()
    for k in range(len(a) - 1):
        for i in range(k + 1, len(a)):
            a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
    return np.sum(a**2)


def wavefront(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        row = y[i]
        for j in range(1, len(x)):
            row[j] = 0.4 * (y[i - 1][j] + row[j - 1]) * x[i][j] + 0.1
    return np.sum(y**2)


def history(start):
    u = np.zeros((50, len(start)))
    u[0] = start
    for t in range(len(u) - 1):
        u[t + 1, 1:-1] = u[t, 1:-1] + 0.1 * u[t, 1:-1] * (u[t, 2:] - u[t, :-2])
    return np.sum(u[-1] ** 2)


def wave(speed, start):
    u, previous = start.copy(), start.copy()
    for _ in range(30):
        centre, following = u[1:-1, 1:-1], np.zeros_like(u)
        curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * centre
        following[1:-1, 1:-1] = 2.0 * centre - previous[1:-1, 1:-1] + 0.1 * speed[1:-1, 1:-1] * curvature
        u, previous = following, u
    return np.sum(u**2)


def conduction(u):
    return np.sum(heat_3d(u, 20) ** 2)


def sweeps(u):
    u = u.copy()
    for _ in range(30):
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * u[i - 1] * u[i + 1] + 0.2
    return np.sum(u**2)


def _dominant(rng, elements):
    noise = _square(rng, elements)
    return (noise + len(noise) * np.eye(len(noise)),)


def _square(rng, elements):
    return rng.random((round(elements**0.5),) * 2)


def _triangle(rng, elements):
    lower = np.tril(_square(rng, elements))
    return rng.random(len(lower)), lower + len(lower) * np.eye(len(lower))


# A size is a number of elements.
SLICE_WRITES = {
    case.function.__name__: case
    for case in [
        Case(diffusion, 1000, lambda rng, n: (rng.random(n),), differentiate=True),
        Case(burgers, 1000, lambda rng, n: (rng.random(n),), differentiate=True),
        Case(relaxation, 1000, lambda rng, n: (_square(rng, n),), differentiate=True),
        Case(row_by_row, 1000, lambda rng, n: (rng.random((n // 50, 50)),), differentiate=True),
        Case(one_by_one, 1000, lambda rng, n: (rng.random(n),), differentiate=True),
        Case(substitution, 1000, _triangle, differentiate=True),
        Case(factorisation, 1000, _dominant, differentiate=True),
        Case(elimination, 1000, _dominant, differentiate=True),
        Case(wavefront, 1000, lambda rng, n: (_square(rng, n),), differentiate=True),
        Case(history, 1000, lambda rng, n: (rng.random(n // 50),), differentiate=True),
        Case(sweeps, 1000, lambda rng, n: (_square(rng, n),), differentiate=True),
        Case(wave, 1000, lambda rng, n: (_square(rng, n), _square(rng, n)), differentiate=True),
        Case(conduction, 1000, lambda rng, n: (rng.random((round(n ** (1 / 3)),) * 3),), differentiate=True),
    ]
}
