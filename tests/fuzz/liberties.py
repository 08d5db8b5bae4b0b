"""Tells a fault from rounding, from a Python int that passes 64 bits, and from a fault of NumPy's."""

import ast
import functools

import numpy as np

from fuzz.case import LIBRARIES
from fuzz.outcomes import difference, observe
from tostatic_runtime.ir import MAX_INT

# Exact where all their terms are short binary fractions, and else dependent on the order of the terms.
_ACCUMULATED = {"sum", "nansum", "cumsum", "prod", "cumprod", "trace", "dot", "einsum", "convolve", "MatMult"}
_APPROXIMATED = {
    *("mean", "var", "std", "norm", "linspace", "Pow", "hypot", "logaddexp"),
    *("sin", "cos", "tanh", "exp", "expm1", "log", "log1p", "arctan", "atan"),
}
_SUMMED = {"sum", "nansum", "trace", "mean"}
_RUNS = 12


class _Watched(ast.NodeTransformer):
    def visit_Call(self, node):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        self.generic_visit(node)
        return ast.Call(ast.Name("watch_call", ast.Load()), [ast.Constant(name), node.func, *node.args], node.keywords)

    def visit_BinOp(self, node):
        return ast.Call(
            ast.Name("watch", ast.Load()), [self.generic_visit(node), ast.Constant(type(node.op).__name__)], []
        )


def _largest(array):
    return np.max(np.abs(array), initial=1, where=np.isfinite(array))


def _disturb(rng, value, name, operands=()):
    if not isinstance(value, float | np.inexact | np.ndarray) or np.asarray(value).dtype.kind not in "fc":
        return value
    array = np.asarray(value)
    is_complex_arithmetic = array.dtype.kind == "c" and name in ("Mult", "Div", "multiply", "square", "abs")
    if name not in _ACCUMULATED | _APPROXIMATED and not is_complex_arithmetic:
        return value
    is_exact = array == 0 if name in _APPROXIMATED else np.round(array * 64) == array * 64
    # A sum's error goes by the size of its terms, which may cancel. For a product's, the other sums give an idea.
    terms = [x.astype(array.dtype) for x in operands if name in _SUMMED and isinstance(x, np.ndarray)]
    scale = max(map(_largest, [array, *terms])) if name in _ACCUMULATED | _SUMMED else np.abs(array)
    is_exact &= (scale if terms else np.abs(array)) < 1 / (64 * np.finfo(array.dtype).eps)
    noise = rng.uniform(-4, 4, array.shape) * np.finfo(array.dtype).eps * scale
    moved = np.where(is_exact | ~np.isfinite(array), array, array + noise).astype(array.dtype)
    if not isinstance(value, np.ndarray):
        return type(value)(moved)
    value[...] = moved  # it may be the `out` of its call
    return value


def _watched(case, watch):
    """The function, with `watch(value, name, operands)` in the place of the value of each call and operator."""

    def watch_call(name, fn, /, *args, **kwargs):
        return watch(fn(*args, **kwargs), name, (getattr(fn, "__self__", None), *args))

    tree = ast.fix_missing_locations(_Watched().visit(ast.parse(case.source)))
    exec(compile(tree, "<watched>", "exec"), namespace := LIBRARIES | {"watch": watch, "watch_call": watch_call})
    return namespace["f"]


def _within_64_bits(value, name, operands=()):
    if type(value) is int and abs(value) > MAX_INT:
        raise OverflowError
    return value


def reads_outside(case, call):
    """NumPy takes the diagonal of a (0, n) array to have n elements, and reads them from outside it."""
    shapes = []

    def note(value, name, operands=()):
        if name == "einsum" and operands[1].startswith("ii"):
            shapes.append(np.shape(operands[2]))
        return value

    if "einsum('ii" in case.source:
        observe(_watched(case, note), call)
    return any(rows != columns for rows, columns in shapes)


def is_allowed(case, call, found, expected):
    """Whether a difference is no more than the manual allows."""
    if isinstance(found.error, OverflowError) and not difference(found, observe(_watched(case, _within_64_bits), call)):
        return True
    return expected.is_undefined or _is_rounding(case, call, found, expected)


def _is_rounding(case, call, found, expected):
    """Runs the function with its inexact results a few bits off, to see how much that matters."""
    disturbed, slack = _watched(case, functools.partial(_disturb, np.random.default_rng(0))), {}
    for _ in range(_RUNS):
        other = observe(disturbed, call)
        if difference(other, expected, dict.fromkeys(expected.leaves, np.inf)):
            return True  # rounding decides a path, a size or an integer
        for path, leaf in expected.leaves.items():
            if np.asarray(leaf).dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    slack[path] = np.fmax(slack.get(path, 0), 8 * np.abs(np.subtract(other.leaves[path], leaf)))
    return not difference(found, expected, slack)
