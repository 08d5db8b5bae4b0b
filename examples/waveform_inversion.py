"""Find the speed of sound inside a body from recordings round its edge, with gradients through a wave simulation.

A gradient needs the wave at every step of every shot. That history would take several times the budget, so the program
keeps snapshots and simulates parts again. The code says nothing of this but `gradient_memory`.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import tostatic as ts

SIZE, STEPS, BUDGET = 64, 200, 8 * 2**20  # Speeds are in cells for each step.
Y, X = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
ROWS, COLUMNS = np.rint((SIZE - 1) / 2 + 23 * np.stack([np.sin(ANGLES), np.cos(ANGLES)])).astype(int)
SOURCES = np.arange(0, len(ANGLES), 8)  # the sensors that also fire, one at a time
SPONGE = 1 - 0.3 * np.clip((np.maximum(abs(X), abs(Y)) - 0.75) / 0.25, 0, 1) ** 2  # absorbs at the edges


def true_speed():
    def blob(x, y, radius):
        return np.exp(-((((X - x) ** 2 + (Y - y) ** 2) / radius**2) ** 2))

    return 0.5 + 0.05 * blob(-0.25, -0.15, 0.22) - 0.05 * blob(0.28, -0.1, 0.15) + 0.04 * blob(0.05, 0.35, 0.13)


def record(speed, source):
    """The pressure at each sensor and step, after one of them has sent a pulse."""
    u, previous, traces = np.zeros_like(speed), np.zeros_like(speed), []
    for step in range(STEPS):
        curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        following = 2 * u - SPONGE * previous
        following[1:-1, 1:-1] += speed[1:-1, 1:-1] ** 2 * curvature
        phase = ((step - 25) / 7) ** 2
        following[ROWS[source], COLUMNS[source]] += (1 - 2 * phase) * np.exp(-phase)
        u, previous = SPONGE * following, u
        traces.append(u[ROWS, COLUMNS])
    return np.stack(traces)


def misfit(speeds, observed):
    total = 0.0
    for source, traces in zip(SOURCES, observed, strict=True):
        total += np.sum((record(speeds.reshape(SIZE, SIZE), source) - traces) ** 2)
    return total


def main(plot="waveform_inversion.png"):
    truth = true_speed()
    observed = np.stack([record(truth, source) for source in SOURCES])
    slope = ts.to_static(ts.value_and_grad(misfit), gradient_memory=BUDGET)
    start, options = np.full(SIZE**2, 0.5), {"maxiter": 30}
    fit = minimize(slope, start, (observed,), "L-BFGS-B", jac=True, bounds=[(0.4, 0.6)] * SIZE**2, options=options)
    found = fit.x.reshape(SIZE, SIZE)
    error = np.linalg.norm(found - truth) / np.linalg.norm(0.5 - truth)

    figure, (recording, *maps) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    recording.imshow(observed[3], cmap="gray", aspect="auto", vmin=-0.3, vmax=0.3)
    recording.set(title="One shot's recordings", xlabel="sensor", ylabel="step")
    for axes, title, speed in zip(maps, ["Recovered speed", "True speed"], [found, truth], strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.44, vmax=0.56)
        axes.plot(COLUMNS, ROWS, "k.", COLUMNS[SOURCES], ROWS[SOURCES], "k*", markersize=5)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, label="cells for each step")
    figure.savefig(plot)
    history = len(SOURCES) * STEPS * truth.nbytes
    print(f"the history would take {history / 2**20:.0f} MB, and the budget is {BUDGET / 2**20:.0f} MB")
    print(f"{error:.0%} of the anomaly is left after {fit.nfev} evaluations; see {plot}")
    return error


if __name__ == "__main__":
    main()
