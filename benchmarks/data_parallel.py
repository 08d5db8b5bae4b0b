"""Two single-threaded ranks against one, on the same global batch of a compute-bound model.

    python -m benchmarks.data_parallel

It starts the jobs itself, on this machine, by turns. Each figure is the median time of a converted training step.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tostatic as ts
from tostatic import distributed as dist
from tostatic import nn

WIDTH, DEPTH, BATCH = 384, 4, 2048
WARM_UPS, STEPS, ROUNDS, TARGET = 3, 12, 2, 1.6
SETTINGS = {"TOSTATIC_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "UCX_TLS": "sm,self"}


@ts.to_static
def step(model, optimizer, x, y):
    loss = np.mean((model(x) - y) ** 2)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.detach()


def train():
    """On each rank. The first prints the times of its steps, and the last loss."""
    ts.seed(0)
    model = dist.DataParallel(nn.Sequential(*(x for _ in range(DEPTH) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))))
    optimizer = ts.optim.SGD(1.0, parameters=model.parameters())
    batch = np.random.default_rng(0).uniform(-1, 1, (2, BATCH, WIDTH)).astype(np.float32)
    x, y = np.split(batch, dist.get_world_size(), axis=1)[dist.get_rank()]
    times = []
    for _ in range(WARM_UPS + STEPS):
        start = time.perf_counter()
        loss = step(model, optimizer, x, y)
        times.append(time.perf_counter() - start)
    loss = dist.all_reduce(loss.item(), op="mean")
    if dist.get_rank() == 0:
        print(json.dumps([times[WARM_UPS:], loss]))


def job(ranks):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1"]
    command = [*launcher, "-localhost", "127.0.0.1", "-n", str(ranks), sys.executable, __file__, "train"]
    return json.loads(subprocess.check_output(command, env=os.environ | SETTINGS, timeout=300))


def main():
    times, losses = {1: [], 2: []}, {}
    for ranks in [1, 2] * ROUNDS:
        measured, losses[ranks] = job(ranks)
        times[ranks] += measured
    np.testing.assert_allclose(losses[2], losses[1], rtol=1e-5)
    one, two = map(statistics.median, times.values())
    print(f"one rank {one * 1e3:.1f} ms a step, two ranks {two * 1e3:.1f} ms: {one / two:.2f}x (target {TARGET}x)")
    return one / two >= TARGET


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else sys.exit(not main())
