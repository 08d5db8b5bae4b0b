"""The table of op samples, exported and run in onnxruntime, against NumPy."""

import itertools
import operator
import zlib

import numpy as np
import pytest
import scipy.special

from ops.harness import arguments, function, outcome, traced
from ops.registry import registered_ops
from ops.samples import SAMPLES
from ops.worlds import WORLDS
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.primitives.elementwise import UFUNCS
from tostatic_runtime.passes import remove_dead_code
from tostatic_runtime.signature import Input

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from export.running import assert_agrees, session_of  # noqa: E402
from tostatic.onnx.exits import without_exits
from tostatic.onnx.model import model_of  # noqa: E402
from tostatic.onnx.rules import RULES  # noqa: E402


def exported(program):
    inputs = [
        Input(f"x{k}", v.type.kind, v.type.dtype, [n if type(n) is int else None for n in v.type.shape], False, None)
        for k, v in enumerate(program.inputs)
    ]
    return model_of(
        without_exits(program), inputs, range(len(inputs)), {}, [f"y{k}" for k in range(len(program.outputs))]
    )


_LACKING = """
    argpartition partition generic nextafter spacing round_decimal eigh eigh_pencil expm qr solve_banded svd svdvals
    beta betainc betaln chdtr chdtrc dawsn erfcinv erfcx erfinv exp1 expi fresnel gamma gammainc gammaincc gammaln
    i0 i1 iv j0 j1 jv k0 k1 kv log_ndtr ndtri polygamma stdtr y0 y1 yv
"""
LACKING = set(_LACKING.split())


def is_beyond_onnx(program):
    """Whether it needs complex numbers or an op that ONNX lacks."""
    program = program.clone()
    remove_dead_code(program.body)
    nodes = list(program.body.walk())
    values = [*program.inputs, *(value for node in nodes for value in node.outputs)]
    return any(value.type.dtype.kind == "c" for value in values) or any(node.op.name in LACKING for node in nodes)


def check(sample, world, run_time_sizes):
    args = arguments(sample, world)
    expected = outcome(function(sample), *arguments(sample, world))
    program = outcome(traced, function(sample, on_ops=True), args, run_time_sizes)
    if isinstance(program, Exception):
        assert isinstance(expected, Exception), program
    elif is_beyond_onnx(program[0]):
        with pytest.raises(UnsupportedError, match="ONNX"):
            exported(program[0])
    elif program[0].outputs:
        model = exported(program[0])
        assert_agrees(outcome(lambda: session_of(model)(*args)), expected, world)


# LAPACK's pivots among NaNs are its own.
KNOWN_GAPS = {("np.linalg.inv(a * 0)", "edges")}


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "views" not in s.marks], ids=lambda sample: sample.code)
def test_sample(sample):
    """In float64 with fixed sizes, and in one of the other worlds, in turn, with run-time sizes."""
    others = [w for w in WORLDS[1:] if not {"f64", f"-{w}"} & sample.marks and (sample.code, w) not in KNOWN_GAPS]
    check(sample, "float64", run_time_sizes=False)
    if others := [world for world in others if world != "complex128"]:
        check(sample, others[zlib.crc32(sample.code.encode()) % len(others)], "fixed" not in sample.marks)


def test_no_op_on_lists_is_refused_by_oversight():
    """No sample reaches these."""
    on_lists = [op for name, op in registered_ops().items() if name.startswith("list_")]
    assert {op.name for op in on_lists if op not in RULES and not op.decomposition} == {"list_new"}


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.tiny, 1e-7, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 8, 20, 1000, limits.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    near = [limits.min, limits.min + 1, limits.max // 2, limits.max // 2 + 1, limits.max - 1, limits.max, 2**31, 2**32]
    return np.array([n for n in [0, 1, 2, 3, 7, 8, 63, 64, -1, -2, -7, *near] if limits.min <= n <= limits.max], dtype)


def check_exactly(fn, *args, tolerance=32, signed_zeros=True):
    """Small results are held to as many digits as large ones: `tolerance` is in units of the last place."""
    expected = outcome(fn, *args)
    found = outcome(lambda: session_of(exported(traced(fn, args, run_time_sizes=True)))(*args))
    assert_agrees(found, expected)
    for a, b in [] if isinstance(expected, Exception) else zip(found, expected, strict=True):
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, tolerance * np.finfo(a.dtype).eps, np.finfo(a.dtype).tiny)
            assert not signed_zeros or np.array_equal(np.signbit(a[b == 0]), np.signbit(np.asarray(b)[b == 0]))


every_dtype = pytest.mark.parametrize("dtype", list(map(np.dtype, "dfeqQbH?")), ids=str)
CHOOSE_AMONG_ZEROS = (np.maximum, np.minimum, np.fmax, np.fmin)  # NumPy's own choice depends on the CPU


@every_dtype
def test_ufuncs_on_every_pair_of_edge_values(dtype):
    values = edge_values(dtype)
    for ufunc in {*UFUNCS, scipy.special.erf, scipy.special.erfc} - {np.nextafter, np.spacing}:
        args = [values] if ufunc.nin == 1 else [values[:, None], values]
        if ufunc is np.power and dtype.kind == "i":
            args[1] = values[values >= 0]
        if ufunc is np.ldexp:
            args[1] = np.array([0, 1, -1, 100, -1080, 2000, -2000])
        if not isinstance(outcome(ufunc, *args), Exception):
            check_exactly(ufunc, *args, signed_zeros=ufunc not in CHOOSE_AMONG_ZEROS)


@every_dtype
def test_reductions_on_every_pair_of_edge_values(dtype):
    def reduce(x, edges):
        names = ["sum", "prod", "max", "min", "argmax", "argmin", "cumsum", "cumprod", "sort", "any", "all"]
        found = [getattr(np, name)(x, axis=-1) for name in names]
        return *found, np.argsort(x, kind="stable"), *(np.searchsorted(edges, x, side) for side in ("left", "right"))

    values = edge_values(dtype)
    check_exactly(
        reduce, np.stack(np.broadcast_arrays(values[:, None], values), -1), np.sort(values), signed_zeros=False
    )


@every_dtype
def test_where_keeps_every_value(dtype):
    values = edge_values(dtype)
    check_exactly(lambda a, b: (np.where(a >= b, a, b), np.where(a >= b, a, dtype.type(1))), values[:, None], values)


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.floordiv, lambda a, b: -a])
def test_python_integers_overflow_exactly_where_int64_does(operation):
    run = session_of(exported(traced(operation, [1, 1], run_time_sizes=False)))
    for a, b in itertools.product([*edge_values(np.dtype("i8")).tolist(), 3037000499, -3037000500], repeat=2):
        assert_agrees(outcome(run, a, b), outcome(lambda: np.int64(operation(a, b))))  # noqa: B023
