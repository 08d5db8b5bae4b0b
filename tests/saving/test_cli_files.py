"""What the `tostatic` command reads and writes: nothing is misread, dropped or overwritten."""

import os
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
from tostatic.cli import main

GRID, NUMBER = ts.InputSpec([None, None], "float64"), ts.InputSpec([], "float64")
U = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("u.npy", U)


def run(*inputs):
    assert main(["run", "m.tsp", "--backend", "numpy", "-o", "out.npz", *inputs]) == 0
    with np.load("out.npz") as arrays:
        return {name: array.tolist() for name, array in arrays.items()}


def step(u, by):
    u[0, 1:] += by
    u[1] += by


@pytest.mark.parametrize("saved", [U, U.astype(">f8"), np.asfortranarray(U), np.asfortranarray(U.astype(">f8"))])
def test_a_written_argument_is_saved_under_its_name(saved, capsys):
    ts.save(step, "m.tsp", [U, NUMBER])
    np.save("u.npy", saved)
    assert run("u.npy", "1") == {"u": [[0, 2, 3], [4, 5, 6]]}
    assert run("u.npy", "0") == {"u": U.tolist()}
    assert main(["run", "m.tsp", "u.npy", "0", "--backend", "numpy"]) == 0
    assert capsys.readouterr().out == f"u: {U}\n"


def test_written_containers_and_names_that_clash():
    def advance(unread, state, log, u):
        state["v"] *= 2
        log.append(u.sum())
        u += 1
        return {"u": -u[0], "a.b": 1, "a": {"b": 2}}

    ts.save(advance, "m.tsp", [[GRID], {"v": GRID}, [], GRID])
    expected = {"u": [-1, -2, -3], "a.b": 1, "a.b_2": 2, "state.v": (2 * U).tolist(), "log.0": 15}
    assert run("u.npy", "u.npy", "u.npy") == expected | {"u_2": (U + 1).tolist()}


@pytest.mark.parametrize(
    ("dtype", "text", "number"),
    [
        *(("float64", text, float(text)) for text in ("2", "+2", ".5", "-.5", "5.", "-1e-3", "1E3", "1_000", "-inf")),
        ("float32", "\N{MINUS SIGN}3", -3),
        ("int64", "1e3", 1000),
        ("int64", "-007", -7),
        ("int64", "9007199254740993", 2**53 + 1),
        ("bool", "True", True),
        ("bool", "0", False),
        ("complex128", "-1+2j", -1 + 2j),
    ],
)
def test_numbers_as_people_type_them(dtype, text, number):
    ts.save(lambda a, b: (a, b), "m.tsp", [ts.InputSpec([], dtype), NUMBER])
    assert run(text, "4") == {"out0": number, "out1": 4}


@pytest.mark.parametrize(("dtype", "text"), [("int64", "1.5"), ("int64", "nan"), ("bool", "2")])
def test_a_number_that_does_not_fit_is_refused(dtype, text):
    ts.save(lambda a: a, "m.tsp", [ts.InputSpec([], dtype)])
    assert main(["run", "m.tsp", text]) == 1


@pytest.mark.parametrize(
    "line",
    [
        "run m.tsp u.npy 1 -o u.npy",
        "run m.tsp u.npy 1 -o ./m.tsp",
        "run m.tsp u.npy 1 -o soft.dot",
        "run soft.dot u.npy 1 -o m.tsp",
        "run m.tsp u.npy 1 -o hard",
        "export m.tsp m.tsp",
        "export m.onnx.data m.onnx",
        "draw m.tsp -o soft.dot",
    ],
)
def test_no_command_overwrites_its_input(line, capsys):
    ts.save(step, "m.tsp", [U, NUMBER])
    os.symlink("m.tsp", "soft.dot"), os.link("u.npy", "hard"), os.link("m.tsp", "m.onnx.data")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(line.split()) == 1 and "would overwrite the input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_refusal_does_not_blame_the_launcher(capsys):
    pytest.importorskip("onnx")
    ts.save(lambda u: "text", "m.tsp", [GRID])
    assert main(["export", "m.tsp", "m.onnx"]) == 1 and "test_a_refusal" not in capsys.readouterr().err


def test_a_failed_run_keeps_its_writes_and_the_last_result(capsys):
    def count(u, last):
        for k in range(last):
            u[0, k] += 10

    ts.save(count, "m.tsp", [GRID, ts.InputSpec([], "int64")])
    finished, command = run("u.npy", "1"), ["run", "m.tsp", "--backend", "numpy", "-o", "out.npz"]
    assert [main([*command, *inputs]) for inputs in (["u.npy", "9"], ["u.npy", "9"], ["1", "9"])] == [1, 1, 1]
    assert sorted(map(str, Path().glob("*out*"))) == ["out.failed.npz", "out.failed_2.npz", "out.npz"]
    assert "out.failed_2.npz" in capsys.readouterr().err and np.load("u.npy").tolist() == U.tolist()
    with np.load("out.npz") as kept, np.load("out.failed.npz") as failed:
        assert (kept["u"].tolist(), failed["u"].tolist()) == (finished["u"], [[10, 11, 12], [3, 4, 5]])
