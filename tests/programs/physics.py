import math
from dataclasses import dataclass

import numpy as np

from programs import program


@dataclass
class Ball:
    height: float
    speed: float
    bounces: int = 0

    def advance(self, dt, restitution):
        self.speed -= 9.81 * dt
        self.height += self.speed * dt
        if self.height < 0:
            self.height, self.speed = -self.height, -restitution * self.speed
            self.bounces += 1


@program(lambda rng: (rng.uniform([0.2, 0.6], [0.5, 0.9]),))
def bouncing_ball(start):
    ball, path = Ball(start[0], 0.0), []
    while ball.bounces < 2:
        ball.advance(0.03, start[1])
        path.append((ball.height, ball.speed))
    return np.array(path), ball.bounces


@program(lambda rng: (rng.uniform(0, 0.2, (4, 2)) + [[0, 0], [1.1, 0], [0, 1.2], [2.4, 2.4]],))
def lennard_jones_in_a_box(positions, box=3.5, cutoff=1.5):
    forces, energy = np.zeros_like(positions), 0.0
    for i in range(len(positions) - 1):
        d = positions[i + 1 :] - positions[i]
        d -= box * np.round(d / box)
        r2 = np.einsum("ij,ij->i", d, d)
        near = np.flatnonzero(r2 < cutoff**2)
        if near.size == 0:
            continue
        inverse6 = r2[near] ** -3
        pull = (24 * inverse6 * (1 - 2 * inverse6) / r2[near])[:, None] * d[near]
        forces[i] += pull.sum(axis=0)
        forces[i + 1 + near] -= pull
        energy += 4 * np.sum(inverse6**2 - inverse6)
    return forces, energy


@program(lambda rng: (rng.random((5, 5)),))
def red_black_relaxation(source):
    u = np.zeros(source.shape)
    i, j = np.indices(u.shape)
    inside = (i % 4 > 0) & (j % 4 > 0)
    for sweep in range(100):  # noqa: B007
        old = u.copy()
        for colour in (0, 1):
            mask = inside & ((i + j) % 2 == colour)
            around = sum(np.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            u[mask] = 0.25 * (around + source * np.exp(-u))[mask]
        if np.allclose(u, old, atol=1e-3):
            break
    else:
        raise RuntimeError("no convergence")
    return u, sweep


@program(lambda rng: (rng.uniform(0.5, 1.5, 8),))
def burgers_with_adaptive_steps(u, end=0.3):
    t, dx = 0.0, 1 / len(u)
    while t < end - 1e-12:
        dt = min(0.8 * dx / np.max(np.abs(u)), end - t)
        flux = np.r_[u[-1], u] ** 2 / 2
        u -= dt / dx * np.diff(flux)
        t += dt
    return u


@program(lambda rng: (rng.uniform(1, 2, 6), rng.normal(size=6)))
def thomas_algorithm(diagonal, rhs):
    n = len(rhs)
    c, d = np.empty(n), np.empty(n)
    c[0], d[0] = -0.4 / diagonal[0], rhs[0] / diagonal[0]
    for k in range(1, n):
        pivot = diagonal[k] + 0.4 * c[k - 1]
        c[k], d[k] = -0.4 / pivot, (rhs[k] + 0.4 * d[k - 1]) / pivot
    for k in range(n - 2, -1, -1):
        d[k] -= c[k] * d[k + 1]
    return d


@program(lambda rng: (rng.uniform(0.3, 1.2, 2),))
def ray_through_layers(launch):
    angle, x, index = float(launch[0]), 0.0, 1.0 + launch[1]
    for depth, following in enumerate([1.9, 1.6, 1.3, 1.0]):
        x += math.tan(angle)
        sine = index * math.sin(angle) / following
        if abs(sine) >= 1:
            return 2 * x, depth
        angle, index = math.asin(sine), following
    return x, None


@program(lambda rng: (rng.normal(size=8),), smooth=False)
def split_step_wave(potential):
    k = 2 * np.pi * np.fft.fftfreq(potential.size)
    psi = np.exp(-(np.linspace(-2, 2, 8) ** 2)).astype(complex)
    for _ in range(40):
        psi *= np.exp(-0.05j * (potential + abs(psi) ** 2))
        psi = np.fft.ifft(np.exp(-0.05j * k**2) * np.fft.fft(psi))
    return (psi.conj() * psi).real


@program(lambda rng: (rng.choice([-1, 1], (4, 4)).astype(np.int8), rng), smooth=False)
def ising_sweeps(spins, rng, beta=0.4):
    n, accepted = len(spins), 0
    for _ in range(60):
        i, j = rng.integers(n, size=2)
        field = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        cost = 2 * spins[i, j] * field
        if cost <= 0 or rng.random() < np.exp(-beta * float(cost)):
            spins[i, j] *= -1
            accepted += 1
    return spins.mean(), accepted / 60
