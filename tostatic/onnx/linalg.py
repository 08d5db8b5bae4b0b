"""Solvers and determinants, as loops over the columns of a stack of matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.ir import INT, Node
from tostatic_runtime.ops.primitives import linalg

from .arrays import expand, iota, length, shape, unsqueeze, where, zeros
from .graph import Wire, constant, loop, op, require, require_scalar
from .rules import rule

_SINGULAR = "LinAlgError: Singular matrix"


class _Factors(NamedTuple):
    """Gaussian elimination so far, of matrices with their right-hand sides as further columns."""

    rows: Wire
    sign: Wire  # of the swaps, with two unit axes


def _order(a: Wire) -> Wire:
    require_scalar(length(a, -1).equals(length(a, -2)), "LinAlgError: Last 2 dimensions of the array must be square")
    return length(a, -1)


def _row(a: Wire, k: Wire) -> Wire:
    return op("Gather", a, unsqueeze(k, 0), axis=-2)


def _column(a: Wire, k: Wire) -> Wire:
    return op("Gather", a, unsqueeze(k, 0), axis=-1)


def _row_numbers(a: Wire) -> Wire:
    return unsqueeze(iota(length(a, -2)), 1)


def _identity(a: Wire) -> Wire:
    return _row_numbers(a).equals(iota(length(a, -2)))


def _diagonal(a: Wire) -> Wire:
    """As a column. `a` may have more columns than rows."""
    return op("GatherElements", a, expand(_row_numbers(a), shape(a, 0, -1), 1), axis=-1)


def _eliminated(a: Wire) -> _Factors:
    """Upper triangular in its leading columns, with LAPACK's choice of pivots."""
    numbers = _row_numbers(a)

    def step(k: Wire, state: _Factors) -> Any:
        candidates = where(numbers >= k, abs(_column(state.rows, k)), -1)
        best = op("ArgMax", candidates, axis=-2, keepdims=1, dtype=INT)
        best = where(best < k, k, best)
        swap = where(numbers.equals(k), best, where(numbers.equals(best), k, numbers))
        rows = op("GatherElements", state.rows, expand(swap, shape(a)), axis=-2)
        pivot = _column(_row(rows, k), k)
        lowered = rows - _column(rows, k) / pivot * _row(rows, k)
        rows = where((numbers > k) & ~pivot.equals(0), lowered, rows)
        return True, _Factors(rows, where(best.equals(k), state.sign, -state.sign)), ()

    return loop(length(a, -2), True, _Factors(a, expand(constant(1, a.dtype), shape(a, 0, -2), 1, 1)), step)[0]  # type: ignore[no-any-return]


def _substituted(triangle: Wire, b: Wire, *, lower: bool) -> Wire:
    n, numbers = length(b, -2), _row_numbers(b)
    require(~_diagonal(triangle).equals(0), _SINGULAR)

    def step(iteration: Wire, x: Wire) -> Any:
        k = iteration if lower else n - 1 - iteration
        column = _column(triangle, k)
        solved = _row(x, k) / _row(column, k)
        rest = where(numbers > k if lower else numbers < k, x - column * solved, x)
        return True, where(numbers.equals(k), solved, rest), ()

    return loop(n, True, b, step)[0]  # type: ignore[no-any-return]


def _stacked_alike(a: Wire, b: Wire) -> tuple[Wire, Wire]:
    require_scalar(_order(a).equals(length(b, -2)), "ValueError: solve: the sizes of the two sides differ")
    return expand(a, shape(b, 0, -2), 1, 1), expand(b, shape(a, 0, -2), 1, 1)


@rule(linalg.solve)
def _solve(node: Node, a: Wire, b: Wire) -> Wire:
    """In float64, as NumPy does."""
    rows = _eliminated(op("Concat", *_stacked_alike(a.cast(np.float64), b.cast(np.float64)), axis=-1)).rows
    return _substituted(rows, op("Slice", rows, shape(a, -1), shape(rows, -1), [-1]), lower=False)


@rule(linalg.solve_triangular)
def _solve_triangular(node: Node, a: Wire, b: Wire) -> Wire:
    return _substituted(*_stacked_alike(a, b), lower=node.attrs["lower"])


@rule(linalg.inv)
def _inv(node: Node, a: Wire) -> Wire:
    return _solve(node, a, _identity(a))


@rule(linalg.det, linalg.slogdet)
def _determinant(node: Node, a: Wire) -> Any:
    _order(a)
    rows, sign = _eliminated(a.cast(np.float64))
    pivots = op("Concat", _diagonal(rows), sign, axis=-2)
    sign = op("ReduceProd", where(pivots.equals(pivots), op("Sign", pivots), 1), [-2, -1], keepdims=0)
    log = op("ReduceSum", op("Log", abs(pivots)), [-2, -1], keepdims=0)
    return [sign, log] if node.op.many else sign * op("Exp", log)


@rule(linalg.cholesky)
def _cholesky(node: Node, a: Wire) -> Wire:
    numbers, n = _row_numbers(a), _order(a)

    def step(k: Wire, state: Any) -> Any:
        rest, factor = state
        column = _column(rest, k)
        require(~(_row(column, k) <= 0), "LinAlgError: Matrix is not positive definite")
        column = where(numbers >= k, column / op("Sqrt", _row(column, k)), 0)
        across = op("Reshape", column, op("Concat", shape(a, 0, -2), [1], shape(a, -1), axis=0), allowzero=1)
        return True, (rest - column * across, where(iota(n).equals(k), column, factor)), ()

    return loop(n, True, (a.cast(np.float64), zeros(np.dtype(np.float64), shape(a))), step)[0][1]  # type: ignore[no-any-return]
