"""Weights too large for one file, and exports that fail half way."""

import itertools
import os

import numpy as np
import pytest

import tostatic as ts

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
X = np.linspace(-1, 1, 40)


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr("tostatic.onnx.files._LARGEST_FILE", 5000)


def export(scale, path):
    weight = np.asfortranarray(scale * np.arange(1600.0).reshape(40, 40))

    def model(x):
        return x @ weight + np.arange(1600.0).reshape(40, 40) @ x if x[0] < 0 else x

    ts.export_onnx(model, path, [X])
    return model(X)


def output_of(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X})[0]


def test_weights_go_to_a_second_file(tmp_path):
    path = tmp_path / "m.onnx"
    for scale in (1, 2):
        expected = export(scale, path)
        np.testing.assert_allclose(output_of(path), expected, atol=1e-9)
        onnx.checker.check_model(path)
        assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"] and path.stat().st_size < 5000


@pytest.mark.parametrize("has_old", [True, False])
@pytest.mark.parametrize("step", ["fsync", "rename", "replace"])
def test_a_failed_export_changes_nothing(step, has_old, tmp_path, monkeypatch):
    path, real = tmp_path / "m.onnx", getattr(os, step)
    if has_old:
        export(1, path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for failing in itertools.count():
        calls = itertools.count(-failing)

        def fail_once(*args, calls=calls):
            if next(calls) == 0:
                raise OSError("the disk is full")
            return real(*args)

        monkeypatch.setattr(os, step, fail_once)
        try:
            expected = export(2, path)
            break
        except OSError:
            assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert failing >= 2 or (step == "rename" and not has_old)
    np.testing.assert_allclose(output_of(path), expected, atol=1e-9)
