"""Tells rounding from a fault, by running the function in NumPy with its inexact results a few bits off."""

import ast

import numpy as np

from fuzz.case import LIBRARIES
from fuzz.outcomes import difference, observe

# Exact where all their terms are short binary fractions, and else dependent on the order of the terms.
_ACCUMULATED = {"sum", "nansum", "cumsum", "prod", "cumprod", "trace", "dot", "einsum", "convolve", "MatMult"}
_APPROXIMATED = {
    *("mean", "var", "std", "norm", "linspace", "Pow", "hypot", "logaddexp"),
    *("sin", "cos", "tanh", "exp", "expm1", "log", "log1p", "arctan", "atan"),
}
_RUNS = 12


class _Disturbed(ast.NodeTransformer):
    def _wrapped(self, node, name):
        self.generic_visit(node)
        call = ast.Call(ast.Name("disturb", ast.Load()), [node, ast.Constant(name)], [])
        return ast.copy_location(call, node)

    def visit_Call(self, node):
        return self._wrapped(node, getattr(node.func, "attr", getattr(node.func, "id", "")))

    def visit_BinOp(self, node):
        return self._wrapped(node, type(node.op).__name__)


def _disturb(rng, value, name):
    if not isinstance(value, float | np.inexact | np.ndarray) or np.asarray(value).dtype.kind not in "fc":
        return value
    array = np.asarray(value)
    is_complex_arithmetic = array.dtype.kind == "c" and name in ("Mult", "Div", "multiply", "square", "abs")
    if name not in _ACCUMULATED | _APPROXIMATED and not is_complex_arithmetic:
        return value
    is_exact = array == 0 if name in _APPROXIMATED else np.round(array * 64) == array * 64
    is_exact &= np.abs(array) < 1 / (64 * np.finfo(array.dtype).eps)
    noise = rng.uniform(-4, 4, array.shape) * np.finfo(array.dtype).eps * (np.abs(array) + (name in _ACCUMULATED))
    moved = np.where(is_exact | ~np.isfinite(array), array, array + noise).astype(array.dtype)
    if not isinstance(value, np.ndarray):
        return type(value)(moved)
    value[...] = moved  # it may be the `out` of its call
    return value


def is_explained_by_rounding(case, call, found, expected):
    rng = np.random.default_rng(0)
    namespace = LIBRARIES | {"disturb": lambda value, name: _disturb(rng, value, name)}
    tree = ast.fix_missing_locations(_Disturbed().visit(ast.parse(case.source)))
    exec(compile(tree, "<disturbed>", "exec"), namespace)
    slack = {}
    for _ in range(_RUNS):
        other = observe(namespace["f"], call)
        if difference(other, expected, dict.fromkeys(expected.leaves, np.inf)):
            return True  # rounding decides a path, a size or an integer
        for path, leaf in expected.leaves.items():
            if np.asarray(leaf).dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    slack[path] = np.fmax(slack.get(path, 0), 8 * np.abs(np.subtract(other.leaves[path], leaf)))
    return not difference(found, expected, slack)
