"""Errors and `%autoreload` in a real Jupyter kernel."""

import itertools
import os
import re
import sys
import time

import pytest

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def run(folder):
    """Runs a cell, and gives what it printed, with any traceback."""
    kernel = manager.KernelManager(transport="ipc", connection_file=str(folder / "k.json"))
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"})
    client = kernel.blocking_client()
    client.start_channels()

    def run(cell):
        shown = []
        client.execute_interactive(cell, timeout=120, output_hook=lambda message: shown.append(message["content"]))
        text = "".join(part.get("text", "") + "\n".join(part.get("traceback", [])) for part in shown)
        return re.sub(r"\x1b\[[\d;]*m", "", text)

    try:
        client.wait_for_ready(timeout=120)
        run("%load_ext autoreload\n%autoreload 2\nimport time, numpy as np, tostatic as ts\nx = np.ones(3)")
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize("mode", ["Context", "Verbose", "Plain"])
@pytest.mark.parametrize(
    ("body", "error"),
    [("x @ np.ones(4)", "ValueError"), ("x * time.time()", "UnsupportedError"), ("x[int(x.sum())]", "IndexError")],
)
def test_an_error_shows_its_line(run, body, error, mode):
    run(f"%xmode {mode}\n@ts.to_static\ndef f(x):\n    if x[0] > 0:\n        return {body}")
    shown = run("f(x)")
    assert f"{error}: " in shown and f"return {body}" in shown and not re.search(r"\.py:", shown), shown


MODULE = """\
import tostatic as ts
{header}

def helper(x):
    \"""Branches, and so
    needs its source.\"""
    scaled = lambda by: x * by
    return scaled({helper}) if x[0] > 0 else x

@ts.to_static(backend="numpy")
def function(x):
    return helper(x) + {function} if x[0] > 0 else x

class Model(ts.nn.Layer):
    def forward(self, x):
        return x * {forward} if x[0] > 0 else x

    @ts.to_static(backend="numpy")
    def method(self, x):
        return x * {method} if x[0] > 0 else x
"""
LATER = itertools.count(int(time.time()) + 10, 10)


def test_autoreload(run, folder):
    parts = {"header": "", "helper": 1, "function": 0, "forward": 1, "method": 1}

    def edit(**changes):
        parts.update(changes)
        (folder / "edited.py").write_text(MODULE.format(**parts))
        os.utime(folder / "edited.py", (next(LATER),) * 2)

    edit()
    run("import edited\nfrom edited import function, Model\nmodel = ts.to_static(Model(), backend='numpy')")
    cell = "print(*(int(f(x)[0]) for f in (edited.function, function, model, model.method)))"
    assert run(cell) == "1 1 1 1\n"
    for changes, expected in [
        ({"helper": 2}, "2 2 1 1"),
        ({"forward": 3}, "2 2 3 1"),
        ({"function": 10}, "12 12 3 1"),
        ({"method": 4}, "12 12 3 4"),
        ({"header": "print(end='')", "helper": 5, "function": 20, "forward": 6, "method": 7}, "25 25 6 7"),
    ]:
        edit(**changes)
        assert run(cell) == f"{expected}\n"
    edit(helper="x[int(x.sum())]")
    assert "scaled(x[int(x.sum())])" in run(cell)
