"""Mutates the indexes of golden files, loads them, and runs those that load.

    PYTHONPATH=tests python -m saving.fuzz FIRST_SEED COUNT [BACKEND]

Anything but a LoadError from loading is a failure, and so is a crash, or native code that disagrees with NumPy's.
"""

import contextlib
import copy
import faulthandler
import functools
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import tostatic as ts
from saving.editing import index_of, variant_of, write_index
from saving.golden import FOLDER, observed
from tostatic_runtime.ir import REGISTRY

ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**31, -(2**63), 2**70, 0.5, "", "?", "os.system", [], [0], [[]], {}]
ODD_VALUES += [{"dtype": "int8"}, {"dtype": "complex64"}, {"kind": "weak"}, {"kind": "list"}, {"float": "nan"}]
ERROR_OPS = ["on_error", "try", "call", "safepoint", "reraise", "error_matches", "no_error"]
WITH_ERROR_PATHS = {
    "handlers_0.tsp": {},
    "exits.tsp": {"links": np.array([1, 7, -1]), "seen": np.zeros(4), "log": [], "i": np.int64(1)},
}


def places(value):
    """Each container in some JSON, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate_anything(index, rng):
    found = list(places(index))
    holder, key = rng.choice(found)
    if rng.random() < 0.15:
        del holder[key]
    else:
        other, other_key = rng.choice(found)
        holder[key] = copy.deepcopy(rng.choice([*ODD_VALUES, *[other[other_key]] * 6]))


def mutate_program(index, rng):
    """A change that is likely to pass for a program, in a body cut short so that it is soon compiled."""
    variant = variant_of(index)
    body = variant["body"]
    last = rng.choice([k for k, node in enumerate(body["nodes"]) if node["in"] and node["op"] != "while"])
    del body["nodes"][last + 1 :]
    node, count = body["nodes"][last], _value_count(body)
    choice = rng.random()
    if choice < 0.6:
        node["in"][rng.randrange(len(node["in"]))] = rng.randrange(
            rng.choice([0, max(count - 12, 0)]), count - node["out"]
        )
    elif choice < 0.75 or not node.get("attrs"):
        forms = {name: (op.schema.operands, op.schema.attrs.keys()) for name, op in REGISTRY.items() if op.schema}
        node["op"] = rng.choice([name for name, form in forms.items() if form == forms.get(node["op"])] or ["size"])
    else:
        holder, key = rng.choice(list(places(node["attrs"])))
        holder[key] = rng.choice([*ODD_VALUES, *range(-4, 5)])
    body["yields"] = list(range(count - node["out"], count))
    variant["result"], variant["stores"] = ["list", [], *(["output", k] for k in range(node["out"]))], []


def mutate_error_paths(index, rng):
    """A change to a landing pad, a `try`, a call, an op on an error, or an exit."""
    variant = variant_of(index)
    nodes = [holder for holder, key in places(variant) if key == "op" and holder["op"] in ERROR_OPS]
    node = rng.choice(nodes)
    rows = [node["in"], *(block["yields"] for block in node.get("blocks", ()))]
    found = [(row, k) for row in rows for k in range(len(row))]
    found += places(rng.choice([node.get("attrs", {}), variant.get("exits", [])]))
    numbers = [(holder, key) for holder, key in found if type(holder[key]) is int]
    holder, key = rng.choice(rng.choice([found, numbers, numbers]) or [(node, "op")])
    if key == "op":
        node["op"] = rng.choice(ERROR_OPS)
    elif type(holder[key]) is int and rng.random() < 0.8:
        holder[key] += rng.choice([-3, -2, -1, -1, 1])
    else:
        holder[key] = rng.choice(ODD_VALUES)


def open_sizes(index, state, rng):
    """Make the state into arguments of any size, and give them. Some are cut short, so that checks fail."""
    variant, given = variant_of(index), {}
    positions = [k for k, each in enumerate(variant["inputs"]) if each["kind"] == "array" and each["state"] is not None]
    for k in positions:
        each = variant["inputs"][k]
        given[f"x{k}"] = state[each["state"]][
            (*(slice(rng.choice([*[None] * 20, 0, 1, 2])) for _ in each["shape"]), ...)
        ]
        each.update(state=None, shape=[None] * len(each["shape"]))
    variant["arguments"] = ["dict", list(given), *(["input", k] for k in positions)]
    return given


def _value_count(block):
    inner = (_value_count(each) for node in block["nodes"] for each in node.get("blocks", ()))
    return block["args"] + sum(node["out"] for node in block["nodes"]) + sum(inner)


@functools.cache
def _state_of(path):
    return ts.load(path)._state


def _outcome(path, backend, given):
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return observed(lambda: ts.load(path, backend=backend)(**copy.deepcopy(given)))
    return None


def attempt(seed, path, backend, mutations=(mutate_anything, mutate_program, mutate_error_paths)):
    """How the mutant with this seed fared."""
    rng = random.Random(seed)
    if (mutate := rng.choice(mutations)) is mutate_error_paths:
        name, given = rng.choice(list(WITH_ERROR_PATHS.items()))
        index = index_of(original := FOLDER / name)
    else:
        original = rng.choice(sorted(FOLDER.parent.glob("golden_v*/*.npz"))).with_suffix(".tsp")
        index = index_of(original)
        given = open_sizes(index, _state_of(original), rng) if rng.random() < 0.5 else {}
    mutate(index, rng)
    write_index(path, index, like=original)
    try:
        ts.load(path)
    except ts.LoadError:
        return "refused"
    if mutate is mutate_anything:
        return "loaded"  # it may loop for ever
    expected = _outcome(path, "numpy", given)
    found = expected if backend == "numpy" else _outcome(path, backend, given)
    if expected is None or found is None:
        return "raised" if expected is found else "raised on one back end"
    for one, other in zip(found, expected, strict=True):
        assert (one.shape, one.dtype.kind) == (other.shape, other.dtype.kind), f"seed {seed}"
        if one.dtype.kind in "fc":
            np.testing.assert_allclose(one, other, 1e-2, 1e-5, err_msg=f"seed {seed}")
    return "ran"


def main(first, count, backend="native"):
    faulthandler.enable()
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(first), int(first) + int(count)):
            print(seed, end="\r", flush=True)
            tally[attempt(seed, Path(folder, "mutant.tsp"), backend)] += 1
    print(dict(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
