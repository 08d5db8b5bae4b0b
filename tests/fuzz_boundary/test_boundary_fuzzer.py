"""A seeded run of the boundary's fuzzer, and proof that it sees each kind of difference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
from fuzz_boundary.machine import CALL, shrunk
from fuzz_boundary.topics import ARGUMENT_CHANGES, TERMS, TOPICS
from fuzz_boundary.worlds import START, World, replay


def test_a_seeded_run_finds_no_fault():
    command = [sys.executable, "-m", "fuzz_boundary", "100", "--seed=0", "--show=3"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = dict(pair.split() for pair in run.stdout.splitlines()[0].split(", "))
    assert int(counts["calls"]) > 470 and int(counts["refused"]) < int(counts["calls"]) / 4


@pytest.mark.parametrize("name", TOPICS)
def test_every_piece_runs_eagerly(name):
    """A piece with a slip in it would raise in both worlds, and so agree."""
    topic = TOPICS[name]
    for piece in [*topic.results, *topic.statements, *(TERMS if name == "draws" else ())]:
        world = World(None)
        body = piece.replace("\n", "\n    ")
        source = f"{START}{topic.setup}\ndef f(x, y, k, v=np.ones(3)):\n    global count\n    {body}\n{CALL}"
        assert world.run(source) is None, piece
    for change in [*topic.changes, *ARGUMENT_CHANGES]:
        compile(change, name, "exec")


def stale(fn):
    results = []
    return lambda *args: (results or results.append(fn(*args)) or results)[0]


def drawing(fn):
    return lambda *args: (np.random.rand(), fn(*args))[1]


@pytest.mark.parametrize(
    ("kind", "body", "faulty"),
    [
        ("value", "return k * 2", stale),
        ("value", "x[0] = k", lambda fn: lambda x, y, k: fn(x.copy(), y, k)),
        ("dtype", "return x * 2", lambda fn: lambda *args: fn(*args).astype(np.float32)),
        ("layout", "return x * 2", lambda fn: lambda *args: fn(*args).copy("F")),
        ("aliasing", "return x[0]", lambda fn: lambda *args: fn(*args).copy()),
        ("type", "return k * 2.0", lambda fn: lambda *args: np.float64(fn(*args))),
        ("printed", "print(k)", stale),
        ("exception", "return x[7]", lambda fn: lambda *args: None),
        ("random streams", "return k", drawing),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(kind, body, faulty, monkeypatch):
    script = [f"@jit\ndef f(x, y, k):\n    {body}", "unused = 1", CALL, "k = 2", CALL]
    assert replay(script, "numpy").fault is None
    monkeypatch.setattr(ts, "to_static", lambda fn, backend: faulty(fn))
    pair = shrunk(replay(script, "numpy"))
    assert pair.fault.kind == kind and "unused = 1" not in pair.script
