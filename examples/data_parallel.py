"""Trains a classifier of three spirals on several ranks, each with its share of every batch.

    mpiexec -n 2 python examples/data_parallel.py

The whole step is one native program, the averaging of gradients included. It prints the same losses on any number of
ranks that divides the batch, and runs without `mpiexec` too.
"""

import numpy as np

import tostatic as ts
from tostatic import distributed as dist
from tostatic import nn

POINTS, BATCH, EPOCHS = 1200, 120, 40


def spirals(rng):
    labels, radius = rng.integers(3, size=POINTS), rng.uniform(0.1, 1, POINTS)
    angle = 2 * np.pi * labels / 3 + 5 * radius + rng.normal(0, 0.2, POINTS)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32), labels


@ts.to_static
def step(model, optimizer, points, labels):
    loss = nn.functional.cross_entropy(model(points), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return dist.all_reduce(loss.detach(), op="mean")


def main():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    rng = np.random.default_rng(0)  # the same on every rank, so that they agree on the batches
    points, labels = spirals(rng)
    ts.seed(rank)  # whatever the others draw, all start from rank 0's weights
    model = dist.DataParallel(
        nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
    )
    optimizer = ts.optim.Adam(0.01, parameters=model.parameters())

    for epoch in range(1, EPOCHS + 1):
        shares = rng.permutation(POINTS).reshape(-1, BATCH)[:, rank::ranks]
        losses = [step(model, optimizer, points[share], labels[share]).item() for share in shares]
        if rank == 0 and epoch % 10 == 0:
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")

    guesses = np.argmax(model(points[rank::ranks]).numpy(), axis=1)
    accuracy = dist.all_reduce(np.sum(guesses == labels[rank::ranks])) / POINTS
    if rank == 0:
        print(f"accuracy on {ranks} rank(s): {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
