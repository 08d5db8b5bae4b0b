"""Runs an exported model in onnxruntime, and holds it against NumPy."""

import numpy as np
import onnx
import onnxruntime

import tostatic as ts

_TOLERANCES = {"float16": 2e-2, "float32": 2e-5}


def session_of(model):
    """A function of the graph's inputs, in order, once the model has passed the checker."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *args: session.run(None, dict(zip(names, map(np.asarray, args), strict=True)))


def exported(obj, folder, input_spec=None):
    ts.export_onnx(obj, folder / "model.onnx", input_spec)
    return session_of(onnx.load(folder / "model.onnx"))


def _leaves(result):
    if isinstance(result, dict | list | tuple):
        return [leaf for item in (result.values() if isinstance(result, dict) else result) for leaf in _leaves(item)]
    return [result.numpy() if isinstance(result, ts.Tensor) else result]


def outcome_of(run, *args):
    """The leaves of the result, or the error."""
    with np.errstate(all="ignore"):
        try:
            return _leaves(run(*args))
        except Exception as error:
            return error


def assert_agrees(found, expected, world="float64"):
    """Two outcomes are both errors, or have the same dtypes, shapes and elements."""
    if isinstance(expected, Exception):
        assert "onnxruntime" in type(found).__module__, f"NumPy raises {expected!r}, not {found!r}"
        return
    if isinstance(found, Exception):
        raise found
    expected = [np.asarray(x) for x in expected if x is not None]
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        if b.dtype.kind == "f":
            tolerance = max(_TOLERANCES.get(name, 1e-11) for name in (world, b.dtype.name))
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {position}")
