"""Tells a fault from rounding, from a Python int that passes 64 bits, and from a fault of NumPy's."""

import ast
import functools
import math
import operator

import numpy as np

from fuzz.case import LIBRARIES
from fuzz.outcomes import difference, observe
from tostatic_runtime.errors import IntegerLimitError
from tostatic_runtime.ir import MAX_INT

_SUMMED = {"sum", "nansum", "trace", "cumsum", "nancumsum", "cumulative_sum", "trapezoid", "mean", "nanmean", "average"}
_CONTRACTED = {"MatMult", "matmul", "dot", "inner", "vdot", "vecdot", "tensordot", "einsum", "convolve", "correlate"}
# Exact where all their terms are short binary fractions, and else dependent on the order of the terms.
_ACCUMULATED = {*_SUMMED, *_CONTRACTED, "prod", "nanprod", "cumprod"}
_APPROXIMATED = {
    *("mean", "nanmean", "average", "var", "std", "norm", "linspace", "Pow", "float_power", "hypot", "logaddexp"),
    *("sin", "cos", "tanh", "sinh", "arcsinh", "arctan", "atan", "arctan2", "sinc"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "cbrt"),
}
_RUNS = 12


class _Watched(ast.NodeTransformer):
    def visit_Call(self, node):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        self.generic_visit(node)
        return ast.Call(ast.Name("watch_call", ast.Load()), [ast.Constant(name), node.func, *node.args], node.keywords)

    def visit_Assign(self, node):
        if not isinstance(target := node.targets[0], ast.Subscript):
            return self.generic_visit(node)
        key = ast.Subscript(ast.Name("keys", ast.Load()), target.slice, ast.Load())
        return ast.Expr(self.visit(ast.Call(ast.Name("store", ast.Load()), [node.value, target.value, key], [])))

    def visit_AugAssign(self, node):
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        return [node, *ast.parse(f"{node.target.id} = watch({node.target.id}, {type(node.op).__name__!r})").body]

    def visit_BinOp(self, node):
        if isinstance(node.op, ast.MatMult):
            return self.visit(ast.Call(ast.Name("MatMult", ast.Load()), [node.left, node.right], []))
        return ast.Call(
            ast.Name("watch", ast.Load()), [self.generic_visit(node), ast.Constant(type(node.op).__name__)], []
        )


def _store(value, container, key):
    container[key] = value


_HELPERS = {"MatMult": operator.matmul, "store": _store, "keys": np.s_}


def _largest(array):
    return np.max(np.abs(array), initial=1, where=np.isfinite(array))


def _is_short(array):
    return np.round(array * 64) == array * 64


def _disturb(rng, value, name, operands=()):
    if not isinstance(value, float | np.inexact | np.ndarray) or np.asarray(value).dtype.kind not in "fc":
        return value
    array, eps = np.asarray(value), float(np.finfo(np.asarray(value).dtype).eps)
    is_complex_arithmetic = array.dtype.kind == "c" and name in ("Mult", "Div", "multiply", "square", "abs")
    if name not in _ACCUMULATED | _APPROXIMATED and not is_complex_arithmetic:
        return value
    is_exact = array == 0 if name in _APPROXIMATED else _is_short(array)
    # A sum's error goes by the size of its terms, which may cancel.
    given = [x for x in operands if isinstance(x, np.ndarray) and name in _SUMMED | _CONTRACTED]
    terms = [float(_largest(x.astype(complex))) for x in given]
    terms = [math.prod(terms)] if terms and name in _CONTRACTED else terms
    scale = max([float(_largest(array)), *terms]) if name in _ACCUMULATED else np.abs(array)
    is_exact &= all(np.all(_is_short(x.astype(complex)) | ~np.isfinite(x)) for x in given)
    is_exact &= (scale if terms else np.abs(array)) < 1 / (64 * eps)
    noise = rng.uniform(-4, 4, array.shape) * eps * scale
    if terms and rng.random() < 0.5:  # in another order, terms that cancel may leave nothing at all
        noise = np.where(np.abs(array) < 4 * eps * scale, -array, noise)
    moved = np.where(is_exact | ~np.isfinite(array), array, array + noise).astype(array.dtype)
    if array.dtype.kind == "c" and name in _CONTRACTED:  # which parts are infinite and which NaN is up to the BLAS
        moved[~np.isfinite(array)] = complex(*rng.choice([np.inf, np.nan], 2))
    if not isinstance(value, np.ndarray):
        return type(value)(moved)
    value[...] = moved  # it may be the `out` of its call
    return value


@functools.lru_cache(maxsize=1)
def _watched_code(source):
    return compile(ast.fix_missing_locations(_Watched().visit(ast.parse(source))), "<watched>", "exec")


def _watched(case, watch):
    """The function, with `watch(value, name, operands)` in the place of the value of each call and operator."""

    def watch_call(name, fn, /, *args, **kwargs):
        return watch(fn(*args, **kwargs), name, (getattr(fn, "__self__", None), *args))

    namespace = LIBRARIES | _HELPERS | {"watch": watch, "watch_call": watch_call}
    exec(_watched_code(case.source), namespace)
    return namespace["f"]


class _PastTheLimit(BaseException):
    """No handler takes it, as none takes a program's `IntegerLimitError`."""


def _within_64_bits(case):
    """The function, with the limit on Python's ints that a program has."""

    def check(value, name, operands=()):
        if type(value) is int and abs(value) > MAX_INT:
            raise _PastTheLimit
        return value

    def limited(*args):
        try:
            return _watched(case, check)(*args)
        except _PastTheLimit:
            raise IntegerLimitError from None

    return limited


def _is_invalid(fn, *args):
    try:
        with np.errstate(invalid="raise"):
            fn(*args)
    except FloatingPointError:
        return True
    return False


def _misbehaves(name, operands):
    if name == "einsum" and operands[1].startswith("ii"):
        return len(set(np.shape(operands[2]))) > 1  # it reads n elements from outside a (0, n) array
    if name in ("sum", "prod", "mean", "cumsum") and operands[-1] is np.uint64:
        return _is_invalid(getattr(operands[0], name), *operands[1:])  # an undefined cast, not reported as a cast
    return name == "at" and not operands[1].flags.writeable  # before 2.5 it writes all the same


def trips_numpy(case, call):
    """Whether the call meets a fault of NumPy's own, which leaves nothing to compare with."""
    faults = []

    def note(value, name, operands=()):
        faults.append(_misbehaves(name, operands))
        return value

    observe(_watched(case, note), call)
    return any(faults)


def is_allowed(case, call, found, expected):
    """Whether a difference is no more than the manual allows."""
    if isinstance(found.error, IntegerLimitError) and not difference(found, observe(_within_64_bits(case), call)):
        return True
    if expected.is_undefined:
        return True
    slack = rounding_slack(case, call, expected)
    return slack is None or not difference(found, expected, slack)


def rounding_slack(case, call, expected):
    """How far each result moves when inexact ones are a few bits off. None if that decides a path, a size or a NaN."""
    disturbed, slack = _watched(case, functools.partial(_disturb, np.random.default_rng(0))), {}
    for _ in range(_RUNS):
        other = observe(disturbed, call)
        if difference(other, expected, dict.fromkeys(expected.leaves, np.inf)):
            return None
        for path, leaf in expected.leaves.items():
            if np.asarray(leaf).dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    slack[path] = np.fmax(slack.get(path, 0), 8 * np.abs(np.subtract(other.leaves[path], leaf)))
    return slack
