"""The time and memory that loading a 350 MB model takes, against `np.load` of the same arrays.

    python -m benchmarks.loading

Each figure is the median over new processes, with the file in the page cache and the imports done.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tostatic_runtime.archive.loaded
from tostatic_runtime.archive import files  # noqa: F401  (`load` would import it while it is timed)

LAYERS, WIDTH, REPEATS = 37, 1536, 5
READERS = {
    "tostatic_runtime.load": lambda folder: tostatic_runtime.load(folder / "model.tsp"),
    "np.load of one .npz": lambda folder: dict(np.load(folder / "all.npz")),
    "np.load of each .npy": lambda folder: [np.load(path) for path in folder.glob("*.npy")],
}


def write(folder):
    import tostatic as ts

    model = ts.nn.Sequential(*(ts.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    ts.save(model, folder / "model.tsp", [ts.InputSpec([None, WIDTH])])
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    np.savez(folder / "all.npz", **arrays)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def measure(reader, folder):
    """Seconds, and the peak resident bytes of the whole process."""
    start = time.perf_counter()
    loaded = READERS[reader](folder)  # noqa: F841  (freeing it is not timed)
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(job, folder):
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.loading", job, folder]))


def main():
    with tempfile.TemporaryDirectory() as folder:
        in_new_process("write", folder)  # a child inherits its parent's peak, so this one stays small
        size = Path(folder, "model.tsp").stat().st_size
        print(f"| {size / 1e6:.0f} MB | Seconds | Peak memory of the process, against the file |\n|---|---|---|")
        for reader in READERS:
            runs = [in_new_process(reader, folder) for _ in range(REPEATS)]
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            print(f"| {reader} | {seconds:.3f} | {peak / size:.2f}x |")


if __name__ == "__main__":
    if sys.argv[1:]:
        job, folder = sys.argv[1], Path(sys.argv[2])
        print(json.dumps(write(folder) if job == "write" else measure(job, folder)))
    else:
        main()
