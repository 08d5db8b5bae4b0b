"""Where a function's source comes from, and the listing of what it became."""

import ast
import importlib.util
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X

SOURCE = """\
def f(x):
    clé = "é"; g = lambda v: v * 2 if v[0] > 0 else v; h = lambda v: v - len(clé)
    while x[0] < 9 and x[0] > 0:
        x = g(x)
    return h(x)
"""
FILES = {
    "plain": SOURCE.encode(),
    "bom": SOURCE.encode("utf-8-sig"),
    "crlf": SOURCE.replace("\n", "\r\n").encode(),
    "tabs": SOURCE.replace("    ", "\t").encode(),
    "coding_line": ("# -*- coding: latin-1 -*-\n" + SOURCE).encode("latin-1"),
    "form_feed": ("\f\n# a\u2028b\n" + SOURCE).encode(),
    "no_last_newline": SOURCE.rstrip().encode(),
    "indented": ('if True:\n    """\nat the margin\n"""\n' + textwrap.indent(SOURCE, "    ")).encode(),
    "future": ("from __future__ import annotations\n" + SOURCE.replace("f(x)", "f(x: Nothing) -> Nothing")).encode(),
    "defined_twice": ("def f(x):\n    return x\n" + SOURCE + "kept = f\ndef f(x):\n    return -x\nf = kept").encode(),
}


def imported(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(spec.loader.source_to_code(content, path), vars(module))
    return module


def without_source(text, **names):
    exec(text, names)
    return names["f"]


def assert_converts(static):
    for x in VECTORS:
        ts.testing.assert_static_matches_eager(static, x, gradients=False)


@pytest.mark.parametrize("name", FILES)
def test_file_formats(name, tmp_path, jit):
    assert_converts(jit(imported(tmp_path / "données 1" / "modèle.py", FILES[name]).f))


def test_accents_and_quotes_reach_native_code_as_text(tmp_path):
    text = 'def größe(ü):\n    print("\\"%s {} \\\\00", ü[0])\n    return ü * 2\n'
    assert_converts(ts.to_static(imported(tmp_path / 'é"x' / "m.py", text.encode()).größe))


def test_module_with_the_name_of_a_standard_one(tmp_path, jit):
    assert_converts(jit(imported(tmp_path / "signal.py", SOURCE.encode()).f))


@pytest.mark.parametrize(
    ("old", "new"),
    [("9", "5"), ("< 9", "> 9"), ("and", "or "), ("def f", "\n\ndef f"), ("* 2", "+ 2"), ("while", "(((")],
)
def test_edited_file_is_never_converted(old, new, tmp_path, jit):
    path = tmp_path / "edited.py"
    f = imported(path, SOURCE.encode()).f
    path.write_bytes(SOURCE.replace(old, new).encode())
    with pytest.raises(ts.SourceError, match="changed"):
        jit(f)(X)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return x if x[0] > 0 else x * 0.0", "return x if x[0] > 0 else x * 0e1 + 1"),
        ("return np.clip(x, a_min=0, a_max=1)", "return np.clip(x, a_max=0, a_min=1)"),
        ("return x * 2", "return x * 3"),
        ("return x, f'{str(1)!r}'", "return x, f'{str(1)!s}'"),
    ],
)
def test_small_edit_gives_the_loaded_answer_or_a_refusal(before, after, tmp_path, jit):
    path, layout = tmp_path / "edited.py", "import numpy as np\ndef f(x):\n    {}\n"
    f = imported(path, layout.format(before).encode()).f
    path.write_text(layout.format(after))
    if " if " in before:  # it cannot be traced without its source
        with pytest.raises(ts.SourceError, match="changed"):
            jit(f)(X)
    else:
        assert_converts(jit(f))


def test_file_imported_again_after_an_edit(tmp_path, jit):
    path = tmp_path / "again.py"
    for text in (SOURCE, SOURCE.replace("9", "50")):
        assert_converts(jit(imported(path, text.encode()).f))


def test_without_source_straight_code_is_traced_and_guarded(jit):
    settings = {"scale": 2.0}
    f = without_source("def f(x):\n for k in range(3): x = np.sin(x) * s['scale'] + k\n return x", np=np, s=settings)
    static = jit(f)
    for settings["scale"] in (2.0, 3.0, 4.0):
        ts.testing.assert_static_matches_eager(static, X)
    assert "Traced as it is" in static.code


@pytest.mark.parametrize(
    "body",
    [
        "return x * isinstance(x, np.ndarray)",
        "return x * (type(x) is np.ndarray)",
        "print(x[0]); return x",
        "z = np.zeros(4); z[0] = x[0]; return z",
        "return x * np.random.default_rng(0).random()",
        "return len(x[x > 0])",
    ],
)
def test_without_source_builtins_and_numpy_still_convert(body, jit):
    assert_converts(jit(without_source(f"def f(x):\n {body}", np=np)))


@pytest.mark.parametrize(
    "body",
    [
        "return x if x[0] > 0 else -x",
        "return x * float(x[0])",
        "import math; return x * math.sin(x[0])",
        "import numpy; return x * numpy.pi",
    ],
)
def test_without_source_branches_numbers_and_imports_are_refused(body, jit):
    with pytest.raises(ts.SourceError, match="source cannot be found"):
        jit(without_source(f"def f(x):\n {body}"))(X)


def test_without_source_nothing_goes_stale(jit):
    class Settings:
        pass

    static = jit(without_source("def f(x):\n return Settings.scale * x", Settings=Settings))
    for Settings.scale in (1.0, 2.0):
        assert_converts(static)


def test_ipython_cells(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import numpy as np, tostatic as ts\nx = np.array([1.0, 2.0])",
        "def step(v):\n    return np.multiply(v, 2) if v[0] > 0 else v",
        "%precision 3\n@ts.to_static(backend='numpy')\ndef f(v):\n  while v[0] < 9:\n    v = step(v)\n  return v",
        "assert f(x)[0] == 16",
        "def step(v):\n    return v * 3 if v[0] > 0 else v\nassert f(x)[0] == 9",
        "%%time\ndef g(v):\n    return v + 1\nassert ts.to_static(g, backend='numpy')(x)[0] == 2",
    ]
    script = (
        "from IPython import InteractiveShell as S\n"
        + f"for c in {cells!r}: S.instance().run_cell(c, True).raise_error()"
    )
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def test_asserts_that_pytest_has_rewritten(jit):
    @jit
    def f(x):
        assert x[0] > 0, "negative"
        return x if x[1] > 0 else -x

    np.testing.assert_array_equal(f(X), -X)
    with pytest.raises(AssertionError, match="negative"):
        f(-X)


def busy(x, *rest, scale=2, **named):
    """Its docstring."""
    states = [v**2 for v in x if v > 0]
    match rest:
        case [first, *_] if first:
            x = x @ x
    while (size := x.sum()) > 1:
        try:
            x = x[1:, ...] / scale
        finally:
            print(f"{size:.{scale}f} {'é'!r}", *states, **named)
    return lambda: -(x**2)


@pytest.mark.parametrize("fn", [busy, lambda x: x if x > 0 else -x, ts.value_and_grad(busy)])
def test_code_is_python_without_branches_or_loops(fn):
    code = ts.to_static(fn).code
    kinds = {type(node) for node in ast.walk(ast.parse(code))}
    assert "if_(" in code and not kinds & {ast.While, ast.For, ast.Match, ast.IfExp}
    assert max(map(len, code.splitlines())) <= 120
