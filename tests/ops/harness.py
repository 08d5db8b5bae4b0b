"""Runs a sample in NumPy, on Tensors and as a traced program, and compares what comes out."""

import ast
import cmath
import functools
import math
import operator
import warnings

import numpy as np
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats

from ops.worlds import variables
from tostatic_runtime import ops
from tostatic_runtime.eager import Tensor, wrap
from tostatic_runtime.errors import RunTimeValueError
from tostatic_runtime.ir import Block, Program, Value, describe, sizes
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic

LIBRARIES = {"np": np, "math": math, "cmath": cmath, "operator": operator, "scipy": scipy}
_TOLERANCES = {"float16": 2e-2, "float32": 2e-5, "complex64": 2e-5}


@functools.cache
def parse(code):
    """The names that a sample reads, and its source as a function of them."""
    *statements, last = ast.parse(code).body
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    names = [name for name in variables("float64") if name in used]
    lines = [*map(ast.unparse, statements), ("return " if isinstance(last, ast.Expr) else "") + ast.unparse(last)]
    return names, f"def sample({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in lines)


def arguments(sample, world):
    found = variables(world)
    return [found[name] for name in parse(sample.code)[0]]


def routed(fn, /, *args, **kwargs):
    package = (getattr(fn, "__module__", None) or type(getattr(fn, "__self__", fn)).__module__).split(".")[0]
    if ops.has_composition(fn) or package in ("numpy", "scipy", "math", "cmath"):
        return ops.call_numpy(fn, args, kwargs)
    return fn(*args, **kwargs)


class _Route(ast.NodeTransformer):
    """Sends calls and subscripts where converted code does, including those that NumPy would not dispatch."""

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Name("routed", ast.Load()), [node.func, *node.args], node.keywords)

    def visit_Subscript(self, node):
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            return node
        key = ast.Subscript(ast.Name("keys", ast.Load()), node.slice, ast.Load())
        return ast.Call(ast.Name("routed", ast.Load()), [ast.Name("getitem", ast.Load()), node.value, key], [])


def compiled(sample, route=None):
    """The sample as a function. If there is a `route`, it makes each call."""
    tree = ast.parse(parse(sample.code)[1])
    scope = {**LIBRARIES, "routed": route, "keys": np.s_, "getitem": operator.getitem}
    exec(compile(ast.fix_missing_locations(_Route().visit(tree) if route else tree), "<sample>", "exec"), scope)
    return scope["sample"]


@functools.cache
def function(sample, on_ops=False):
    return compiled(sample, routed if on_ops else None)


def leaves(result):
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, tuple | list) else [result]


def outcome(run, *args):
    """The results in a flat list, or the error."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return leaves(run(*args))
        except Exception as error:
            return error


def tensors(args):
    return [wrap(x) if isinstance(x, np.ndarray | np.generic) else x for x in args]


def plain(x):
    return x._data if isinstance(x, Tensor) else x


class Variable(Symbolic):
    """A traced array that can be written to. Its views cannot: only capture has those."""

    def _assign(self, new):
        self._value = new.value

    def _axes_in_memory(self):
        return tuple(range(self.ndim)), True

    def __index__(self):
        if isinstance(self.type.known, int):
            return self.type.known
        raise RunTimeValueError("this number is known only at run time")


class _Tracer(Staging):
    def apply(self, op, operands, attrs):
        results = [Variable(value) for value in self.stage(op, operands, attrs)]
        return tuple(results) if op.many else results[0]


def traced(run, args, run_time_sizes):
    """The program of `run` for arguments like these, whose Python numbers and perhaps sizes are not known."""
    types = [describe(x).but() for x in args]
    if run_time_sizes:
        types = [type.but(shape=tuple(sizes.fresh() for _ in type.shape)) for type in types]
    tracer = _Tracer(Block([Value(type) for type in types]))
    with tracer.active():
        results = leaves(run(*map(Variable, tracer.block.args)))
        tracer.block.yields = [tracer.lift(result) for result in results if result is not None]
    return Program("sample", tracer.block)


def assert_same(found, expected, world="float64"):
    """Two outcomes agree in the class of their error, or in the kind, dtype, shape and elements of each result."""
    if isinstance(expected, Exception):
        builtin = next(c for c in type(expected).__mro__ if c.__module__ == "builtins")
        if isinstance(found, Exception) and (isinstance(found, builtin) or world != "float64"):
            return
        raise AssertionError(f"NumPy raises {expected!r}, not {found!r}") from (
            found if isinstance(found, Exception) else None
        )
    if isinstance(found, Exception):
        raise found
    found, expected = ([plain(x) for x in side if x is not None] for side in (found, expected))
    assert len(found) == len(expected)
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert describe(a).but() == describe(b).but(), f"result {position}: {describe(a)} for {describe(b)}"
        tolerance = max(_TOLERANCES.get(name, 1e-9) for name in (world, np.result_type(b).name))
        if np.result_type(b).kind in "fc":
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {position}")
