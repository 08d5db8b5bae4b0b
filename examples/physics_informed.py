"""Solve a damped oscillator, u'' + 2 d u' + w^2 u = 0 with u(0) = 1 and u'(0) = 0, by training a network u(t).

The loss holds second derivatives of a converted network, and training differentiates it a third time.
"""

import matplotlib.pyplot as plt
import numpy as np
from rich.progress import track

import tostatic as ts
from tostatic import nn

DAMPING, FREQUENCY, DURATION, STEPS = 0.3, 2.0, 5.0, 4000

ts.seed(0)
network = ts.to_static(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)))
optimizer = ts.optim.Adam(parameters=network.parameters())


@ts.to_static  # the step also runs without this, with `network` as one op on the tape
def train_step(times):
    t = ts.to_tensor(times, stop_gradient=False)
    u = network(t)
    (speed,) = ts.grad(u, t, create_graph=True)
    (acceleration,) = ts.grad(speed, t, create_graph=True)
    residual = acceleration + 2 * DAMPING * speed + FREQUENCY**2 * u
    loss = np.mean(residual**2) + (u[0, 0] - 1) ** 2 + speed[0, 0] ** 2
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def exact(t):
    turning = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(turning * t) + DAMPING / turning * np.sin(turning * t))


def main(plot="physics_informed.png"):
    times = np.linspace(0, DURATION, 64, dtype=np.float32)[:, None]
    for step in track(range(STEPS), "Training"):
        optimizer.set_lr(0.005 * (1 + np.cos(np.pi * step / STEPS)))
        loss = train_step(times)
        if step % 500 == 0:
            print(f"step {step:4}: loss {loss:.2e}")
    learned = network(times).numpy()
    error = np.abs(learned - exact(times)).max()

    plt.plot(times, exact(times), label="exact")
    plt.plot(times, learned, ".", label="network")
    plt.gca().set(xlabel="t", ylabel="u(t)", title="A damped oscillator, learned from its equation alone")
    plt.legend()
    plt.savefig(plot)
    print(f"largest error {error:.4f}; see {plot}")
    return error


if __name__ == "__main__":
    main()
