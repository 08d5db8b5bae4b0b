"""The time of each trip of an exported loop that appends to a list. It is level if the whole is linear.

python -m benchmarks.onnx_lists
"""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import tostatic as ts

TRIPS = (1_000, 10_000, 100_000)


def every_trip(x, n):
    rows = []
    for _ in range(n):
        x = np.cos(x)
        rows.append(x)
    return np.stack(rows)


def some_trips(x, n):
    rows = []
    for i in range(n):
        if i % 3:
            rows.append(x * i)
    return np.stack(rows)


def from_the_last_item(x, n):
    rows = [x]
    for _ in range(n):
        rows.append(np.cos(rows[-1]))
    return np.stack(rows)


def seconds_a_trip(session, trips):
    feed = {"x": np.ones(32, np.float32), "n": np.array(trips)}
    return min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=3)) / trips


def main():
    print("| List |", " | ".join(f"{trips:,} trips" for trips in TRIPS), "|")
    print("|---" * (len(TRIPS) + 1) + "|")
    for fn in (every_trip, some_trips, from_the_last_item):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            ts.export_onnx(fn, path, [ts.InputSpec([None]), ts.InputSpec([], "int64")])
            session = onnxruntime.InferenceSession(path)
        times = (f"{seconds_a_trip(session, trips) * 1e6:.1f} µs" for trips in TRIPS)
        print(f"| {fn.__name__.replace('_', ' ')} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
