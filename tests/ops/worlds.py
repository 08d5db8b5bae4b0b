"""The variables that samples are written in, in several worlds: of other dtypes, other sizes and awkward values."""

import numpy as np

FLOATS = ("x", "y", "t", "u", "v", "w", "p", "q", "a", "spd", "s", "z")
WORLDS = ("float64", "float32", "float16", "int32", "uint8", "bool", "complex128", "edges", "empty", "unit")


def variables(world):
    rng = np.random.default_rng(5)
    rows = {"empty": 0, "unit": 1}.get(world, 3)
    shapes = {"x": (rows, 4), "y": (rows, 4), "t": (2, rows, 4), "u": (rows,), "v": (4,), "w": (4,), "a": (rows, rows)}
    found = {name: rng.uniform(-0.9, 0.9, shape) for name, shape in {**shapes, "s": (), "z": ()}.items()}
    found |= {name: rng.uniform(0.1, 0.9, (rows, 4)) for name in "pq"}
    found["spd"] = found["a"] @ found["a"].T + 2 * np.eye(rows)
    found = {name: _in_world(np.asarray(data), world, rng) for name, data in found.items()}
    return found | {
        "s": found["s"][()],
        "c": rng.normal(size=4) + 1j * rng.normal(size=4),
        "i": np.array([2, 0, 1, 2, 0]),
        "j": np.array([[3, 0, 1, 2], [1, 1, 0, 3], [2, 3, 3, 0]])[:rows],
        "mask": np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]], bool)[:rows],
        "k": 2,
        "n": 5,
        "f": 0.7,
    }


def _in_world(data, world, rng):
    if world == "edges":
        edges = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5], data.shape)
        return np.where(rng.random(data.shape) < 0.5, edges, data)
    if world in ("int32", "uint8"):
        return np.asarray(np.ceil(data * 5).astype(int), world)
    if world == "bool":
        return np.asarray(data > 0)
    if world == "complex128":
        return np.asarray(data + 0.3j * rng.random(data.shape))
    return data if world in ("empty", "unit") else data.astype(world)
