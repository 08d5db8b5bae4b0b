"""Odd files and odd paths, from import to a loaded program. `tests/convert/test_sources.py` has more encodings."""

import importlib.util
import sys
import zipfile
import zipimport

import numpy as np
import pytest

import tostatic as ts

SOURCE = "def f(x):\n\tété = 2\n\twhile x[0] < 9:\n\t\tx = x * été\n\treturn x\n"
X = np.ones(2)


def function_from(spec):
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


def zipped(folder, content):
    with zipfile.ZipFile(folder / "code.zip", "w") as archive:
        archive.writestr("model.py", content)
    return function_from(zipimport.zipimporter(str(folder / "code.zip")).find_spec("model"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("modèle à 1.py", SOURCE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("no\xa0break.py", SOURCE.replace("\n", "\r").encode()),
        pytest.param(
            "mod\udce8le.py",
            f"# coding: cp1252\n{SOURCE}".encode("cp1252"),
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the name is not UTF-8"),
        ),
    ],
    ids=["BOM and CRLF", "CR", "a name in Latin-1"],
)
def test_it_converts_saves_and_loads(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    static = ts.to_static(function_from(importlib.util.spec_from_file_location("model", tmp_path / name)))
    assert static(X).tolist() == [16, 16]
    ts.save(static, tmp_path / f"{name}.tsp")
    assert ts.load(tmp_path / f"{name}.tsp")(3 * X).tolist() == [12, 12]


def test_a_zipped_file_with_a_bom(tmp_path, jit):
    assert jit(zipped(tmp_path, SOURCE.replace("\n", "\r\n").encode("utf-8-sig")))(X).tolist() == [16, 16]
