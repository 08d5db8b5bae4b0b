"""The workloads' loops, ported by hand. JAX cannot differentiate a `while`, so it is told how many trips one makes."""

import jax.numpy as jnp
from jax import lax

from . import derivatives, workloads


def jacobi(grid, steps):
    def sweep(_, g):
        return g.at[1:-1, 1:-1].set(0.25 * (g[:-2, 1:-1] + g[2:, 1:-1] + g[1:-1, :-2] + g[1:-1, 2:]))

    return lax.fori_loop(0, steps, sweep, grid)


def dtw(a, b):
    def row(above, x):
        def cell(left, inputs):
            y, diagonal, up = inputs
            here = jnp.abs(x - y) + jnp.minimum(jnp.minimum(diagonal, up), left)
            return here, here

        _, cells = lax.scan(cell, jnp.inf, (b, above[:-1], above[1:]))
        return jnp.concatenate([jnp.array([jnp.inf]), cells]), None

    last, _ = lax.scan(row, jnp.full(len(b) + 1, jnp.inf).at[0].set(0.0), a)
    return last[-1]


def lstm(weights, xs, h):
    def step(state, x):
        h, c = workloads.lstm_cell(weights, x, *state)
        return (h, c), h

    _, outputs = lax.scan(step, (h, h), xs)
    return jnp.mean(outputs**2)


def adaptive_ode(weights, y, trips):
    def step(state, _):
        y, dt = state
        candidate, error = workloads.heun_step(weights, y, dt)
        accepted = error < 2e-3
        return (jnp.where(accepted, candidate, y), jnp.where(accepted, dt * 1.1, dt * 0.5)), None

    (y, _), _ = lax.scan(step, (y, 0.25), length=trips)
    return jnp.mean(y * y)


def sinkhorn(cost, g, trips):
    (f, g), _ = lax.scan(lambda state, _: (workloads.sinkhorn_step(cost, state[1]), None), (g, g), length=trips)
    return jnp.mean(f) + jnp.mean(g)


def sensitivities(rates, steps):
    def step(y, _):
        y = derivatives.predation(y, rates)
        return y, y[0]

    return lax.scan(step, jnp.ones(2), length=steps)[1]


def kepler(mean, eccentricity):
    return lax.while_loop(
        lambda anomaly: abs(derivatives.kepler_error(anomaly, mean, eccentricity)) > 1e-12,
        lambda anomaly: derivatives.kepler_step(anomaly, mean, eccentricity),
        mean,
    )


def schroedinger(potential, psi):
    psi, _ = lax.scan(lambda psi, _: (derivatives.schroedinger_step(psi, potential), None), psi, length=200)
    return jnp.sum(jnp.abs(psi[:100]) ** 2)
