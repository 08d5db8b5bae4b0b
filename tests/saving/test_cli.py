"""The `tostatic` command, and drawings."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tostatic as ts
from tostatic.cli import main

X = np.arange(6.0).reshape(2, 3)
WEIGHT = ts.Parameter(np.eye(3) / 2)
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def shrink(x, options):
    trips = 0
    while x.sum() > options["until"]:
        x = x @ WEIGHT if x[0, 0] >= 0 else -x
        trips += 1
    return {"file": x, "more": (trips, None)}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = {"until": ts.InputSpec([], "float64"), "mode": '<"&\\'}
    ts.save(shrink, "model.tsp", [ts.InputSpec(["batch", 3], "float64"), options])
    np.save("x.npy", X)

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_inspect(command):
    text, summary = command("inspect model.tsp"), json.loads(command("inspect model.tsp --json --ir"))
    assert "x: float64[batch, 3]" in text and "1 while" in text and "WEIGHT  parameter  float64[3, 3]" in text
    assert summary["parameters"] == [{"name": "WEIGHT", "role": "parameter", "dtype": "float64", "shape": [3, 3]}]
    assert summary["programs"][0]["ops"]["matmul"] == 1
    assert summary["programs"][0]["ir"] in command("inspect model.tsp --ir")


def test_run(command):
    command("run model.tsp x.npy 4.0 -o out.npz")
    with np.load("out.npz") as results:
        assert {name: array.tolist() for name, array in results.items()} == {"file": (X / 4).tolist(), "more.0": 2}
    assert command("run model.tsp x.npy 8.0 --backend numpy").endswith("more.0: 1\n")


def test_run_imports_custom_ops(command, tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text("import tostatic as ts\n@ts.custom_op\ndef twice(x): return 2 * x\n")
    script = "import doubling, tostatic as ts; ts.save(doubling.twice, 'op.tsp', [ts.InputSpec([], 'float64')])"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "import doubling first" in command("run op.tsp 1.5", status=1)
    assert command("run op.tsp 1.5 --import doubling --backend numpy") == "out: 3.0\n"


def test_export(command):
    onnxruntime = pytest.importorskip("onnxruntime")
    command("export model.tsp model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    feed = dict(zip([each.name for each in session.get_inputs()], [X, np.array(4.0)], strict=True))
    np.testing.assert_allclose(session.run(None, feed)[0], X / 4)


def test_blocks_are_drawn_as_clusters(command):
    pytest.importorskip("graphviz")
    assert command("draw model.tsp").count("subgraph cluster_") == 3


@needs_dot
def test_pictures(command, tmp_path):
    command("draw model.tsp -o graph.svg")
    assert "matmul" in ElementTree.parse(tmp_path / "graph.svg").getroot().itertext()
    static = ts.to_static(lambda x: print('<b>"&amp;\\N', x), backend="numpy")
    static(X)
    assert '<b>"&amp;\\\\N' in "".join(ElementTree.fromstring(static.programs[0]._repr_svg_()).itertext())


def test_without_graphviz_a_notebook_gets_no_picture(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert ts.load("model.tsp").programs[0]._repr_svg_() is None
    assert "graphviz" in command("draw model.tsp -o graph.svg", status=1).lower()


def test_cache(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path))
    ts.to_static(lambda x: x * 1.2345)(X)
    (folder,) = tmp_path.glob("objects-*")
    (folder / "notes.txt").touch()
    assert f"{len(list(folder.iterdir())) - 1} files" in command("cache info")
    assert "removed" in command("cache clear") and [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect missing.tsp", "missing.tsp: No such file"),
        ("inspect x.npy", "not a saved tostatic program"),
        ("run model.tsp x.npy", "1 inputs were given"),
        ("run model.tsp 1 2", "`x` must be float64"),
        ("run model.tsp model.tsp 1.0", "not a .npy file"),
        ("run model.tsp x.npy 1.0 --method other", "no method `other`"),
        ("draw model.tsp -o graph.txt", "must end in"),
    ],
)
def test_errors_take_one_line(line, cause, command):
    (message,) = command(line, status=1).splitlines()
    assert message.startswith("tostatic: ") and cause in message


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), ([], 2), (["run"], 2)])
def test_usage(arguments, status):
    done = subprocess.run([sys.executable, "-m", "tostatic", *arguments], capture_output=True, text=True)
    assert done.returncode == status and "usage: tostatic" in done.stdout + done.stderr
