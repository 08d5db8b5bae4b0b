"""Jacobians, Hessians, batches and complex gradients."""

import numpy as np

from .case import Case


def predation(y, rates):
    meetings = y[0] * y[1]
    return y + 0.01 * np.array([rates[0] * y[0] - rates[1] * meetings, rates[2] * meetings - rates[3] * y[1]])


def sensitivities(rates, steps):
    """A thousand results of four parameters."""
    y, prey = np.ones(2), []
    for _ in range(steps):
        y = predation(y, rates)
        prey.append(y[0])
    return np.array(prey)


def logistic(weights, features, labels):
    return np.sum(np.logaddexp(0, -labels * (features @ weights)))


def one_example(hidden, output, x):
    return np.sum((np.tanh(x @ hidden) @ output - 1) ** 2)


def kepler_error(anomaly, mean, eccentricity):
    return anomaly - eccentricity * np.sin(anomaly) - mean


def kepler_step(anomaly, mean, eccentricity):
    return anomaly - kepler_error(anomaly, mean, eccentricity) / (1 - eccentricity * np.cos(anomaly))


def kepler(mean, eccentricity):
    anomaly = mean
    while abs(kepler_error(anomaly, mean, eccentricity)) > 1e-12:
        anomaly = kepler_step(anomaly, mean, eccentricity)
    return anomaly


def schroedinger_step(psi, potential):
    kicked = psi * np.exp(-0.01j * (potential + psi.real**2 + psi.imag**2))
    return np.fft.ifft(np.fft.fft(kicked) * np.exp(-10j * np.fft.fftfreq(len(psi)) ** 2))


def schroedinger(potential, psi):
    for _ in range(200):
        psi = schroedinger_step(psi, potential)
    return np.sum(np.abs(psi[:100]) ** 2)


def diffraction(image, measured):
    return np.sum((np.abs(np.fft.fft2(image * np.exp(1j * image))) - measured) ** 2)


def valley(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + np.cos(x[:-1]))


def _gradient(library, fn):
    return library.grad(fn)


def _tall_jacobian(library, fn):
    return getattr(library, "jacfwd", library.jacobian)(lambda rates: fn(rates, 1000))


def _example_gradients(library, fn):
    return library.vmap(library.grad(fn), in_axes=(None, None, 0))


def _hessian_product(library, fn):
    return lambda x, v: library.jvp(library.grad(fn), (x,), (v,))[1]


def _normal(*shapes):
    return lambda rng, n: tuple(rng.normal(size=[n if size is None else size for size in shape]) for shape in shapes)


def _labelled(rng, n):
    return 0.1 * rng.normal(size=100), rng.normal(size=(n, 100)), rng.choice([-1.0, 1.0], n)


DERIVATIVES = {
    "tall_jacobian": Case(sensitivities, 4, lambda *_: (np.array([1.1, 0.4, 0.1, 0.4]),), transform=_tall_jacobian),
    "hessian": Case(logistic, 2000, _labelled, transform=lambda library, fn: library.hessian(fn)),
    "example_gradients": Case(one_example, 256, _normal((64, 64), (64, 10), (None, 64)), transform=_example_gradients),
    "mapped_newton": Case(
        kepler,
        200_000,
        lambda _, n: (np.linspace(0, 6, n), np.linspace(0, 0.7, n)),
        transform=lambda library, fn: library.vmap(fn),
    ),
    "split_step": Case(
        schroedinger, 1024, lambda rng, n: (rng.normal(size=n), rng.normal(size=n) + 0j), transform=_gradient
    ),
    "phase_retrieval": Case(diffraction, 512, _normal((None, None), (None, None)), transform=_gradient),
    "hessian_product": Case(valley, 500_000, _normal((None,), (None,)), transform=_hessian_product),
}
