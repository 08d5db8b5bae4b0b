"""Recover a transparent specimen from intensities alone, by descending a gradient through complex numbers and FFTs.

A camera sees no phase. But light that has passed through the specimen and then a little way through space forms
fringes, and three such pictures are enough to find the delay at each point.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import tostatic as ts

SIZE, PIXEL, WAVELENGTH = 96, 1.0, 0.5  # lengths are in micrometres
DISTANCES, PHOTONS = np.array([20.0, 150.0, 900.0]), 20_000


def specimen():
    """The delay in radians of three cells, each with a nucleus, and of a fine grating."""
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
    phase = 0.6 * ((abs(x - 0.45) < 0.3) & (abs(y - 0.55) < 0.2) & (np.sin(45 * x) > 0))
    for cx, cy, radius in [(-0.4, -0.35, 0.4), (0.45, -0.3, 0.3), (-0.35, 0.5, 0.27)]:
        squared = ((x - cx) ** 2 + (y - cy) ** 2) / radius**2
        phase = phase + 1.2 * np.sqrt(np.maximum(1 - squared, 0)) + 0.7 * (squared < 0.1)
    return phase - phase.mean()


def amplitudes(phase):
    """The light at each distance behind the specimen, by the angular spectrum method."""
    frequencies = np.fft.fftfreq(SIZE, PIXEL)
    wavenumbers = 2 * np.pi * np.sqrt(WAVELENGTH**-2 - frequencies**2 - frequencies[:, None] ** 2)
    spectrum = np.fft.fft2(np.exp(1j * phase))
    return np.abs(np.fft.ifft2(spectrum * np.exp(1j * DISTANCES[:, None, None] * wavenumbers)))


def misfit(pixels, measured):
    return np.sum((amplitudes(pixels.reshape(SIZE, SIZE)) - np.sqrt(measured)) ** 2)


def main(plot="phase_retrieval.png"):
    truth = specimen()
    measured = np.random.default_rng(0).poisson(PHOTONS * amplitudes(truth) ** 2) / PHOTONS
    slope = ts.to_static(ts.value_and_grad(misfit))
    fit = minimize(slope, np.zeros(SIZE**2), args=(measured,), jac=True, method="L-BFGS-B", options={"maxiter": 200})
    found = fit.x.reshape(SIZE, SIZE) - fit.x.mean()  # a uniform delay cannot be seen
    error = np.sqrt(np.mean((found - truth) ** 2))

    figure, (*cameras, recovered, true) = plt.subplots(1, 5, figsize=(14, 3.1), layout="constrained")
    for axes, distance, intensity in zip(cameras, DISTANCES, measured, strict=True):
        axes.imshow(intensity, cmap="gray")
        axes.set(title=f"Intensity at {distance:.0f} µm", xticks=[], yticks=[])
    for axes, title, phase in [(recovered, "Recovered phase", found), (true, "True phase", truth)]:
        image = axes.imshow(phase, cmap="magma", vmin=truth.min(), vmax=truth.max())
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, label="radians")
    figure.savefig(plot)
    print(f"recovered {SIZE**2} phases to {error:.3f} radians in {fit.nfev} evaluations; see {plot}")
    return error


if __name__ == "__main__":
    main()
