"""Reductions, scans, products and sorting. ONNX says little of NaN, so each rule deals with it itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, INT, Node, Op
from tostatic_runtime.ops.primitives import reductions, shapes, signals, sorting

from .arithmetic import maximum, minimum
from .arrays import (
    count,
    expand,
    iota,
    is_nan,
    length,
    ranked,
    reshape,
    shape,
    unranked,
    unsqueeze,
    vector,
    where,
    widened,
    zeros,
)
from .graph import Wire, add_node, branch, constant, loop, of_rank, op, require, require_scalar, scope
from .rules import rule

_STEPS: dict[Op, Callable[..., Wire]] = {
    reductions.cumprod: operator.mul,
    reductions.cummax: maximum,
    reductions.cummin: minimum,
    reductions.recurrence: lambda total, factor, term: factor * total + term,
}


def _in_rows(x: Wire, ndim: int, axes: Sequence[int]) -> Wire:
    """`x` with these axes merged into its first."""
    moved = op("Transpose", x, perm=[*axes, *(axis for axis in range(ndim) if axis not in axes)])
    return reshape(moved, count(shape(moved, 0, len(axes))), shape(moved, len(axes)))


def _sum(x: Wire, axes: Sequence[int]) -> Wire:
    """A runtime may add integers as floats in `ReduceSum`; `CumSum` is exact, and wraps."""
    if x.dtype.kind in "fb":
        return op("ReduceSum", widened(x), axes, keepdims=0)
    x = widened(x)
    for axis in reversed(axes):
        padded = op("Concat", zeros(INT, shape(x, 0, axis), 1, shape(x, axis + 1)), x, axis=axis)
        x = op("Gather", op("CumSum", padded, axis), -1, axis=axis)
    return x


@rule(reductions.sum_)
def _sum_rule(node: Node, x: Wire) -> Wire:
    return _sum(x, node.attrs["axes"]) if node.attrs["axes"] else x


@rule(shapes.sum_to)
def _sum_to(node: Node, x: Wire, *sizes: Wire) -> Wire:
    axes = op("Compress", iota(len(sizes)), ~shape(x).equals(vector(*sizes)))
    return op("ReduceSum", widened(x), axes, noop_with_empty_axes=1)


@rule(reductions.prod)
def _prod(node: Node, x: Wire) -> Wire:
    if not (axes := node.attrs["axes"]):
        return x
    if x.dtype.kind in "fb":
        return op("ReduceProd", widened(x), axes, keepdims=0)
    rows = _in_rows(widened(x), node.inputs[0].type.ndim, axes)
    ones = expand(constant(1), shape(rows, 1))
    return loop(length(rows), True, ones, lambda i, total: (True, total * op("Gather", rows, i), ()))[0]  # type: ignore[no-any-return]


def _require_elements(node: Node, x: Wire, axes: Sequence[int]) -> None:
    if node.errors:
        require(op("Gather", shape(x), axes) > 0, f"ValueError: {node.op.name} of an empty array")


def _has_nan(x: Wire, axes: Sequence[int]) -> Wire:
    return op("ReduceMax", is_nan(x).cast(np.uint8), axes, keepdims=0).cast(BOOL)


@rule(reductions.max_, reductions.min_)
def _extreme(node: Node, x: Wire) -> Wire:
    if not (axes := node.attrs["axes"]):
        return x
    _require_elements(node, x, axes)
    found = op("ReduceMax" if node.op is reductions.max_ else "ReduceMin", ranked(x), axes, keepdims=0)
    return where(_has_nan(x, axes), np.nan, found) if x.dtype.kind == "f" else unranked(found, x.dtype)


@rule(reductions.argmax, reductions.argmin)
def _position(node: Node, x: Wire) -> Wire:
    axis = node.attrs["axis"]
    _require_elements(node, x, [axis])
    found = op("ArgMax" if node.op is reductions.argmax else "ArgMin", ranked(x), axis=axis, keepdims=0, dtype=INT)
    if x.dtype.kind != "f":
        return found
    return where(_has_nan(x, [axis]), op("ArgMax", is_nan(x).cast(np.uint8), axis=axis, keepdims=0, dtype=INT), found)


@rule(reductions.cumsum)
def _cumsum(node: Node, x: Wire) -> Wire:
    return op("CumSum", widened(x), node.attrs["axis"])


@rule(*_STEPS)
def _scan(node: Node, *operands: Wire) -> Wire:
    axis, ndim, combine = node.attrs["axis"], node.output.type.ndim, _STEPS[node.op]
    is_ordered = combine in (maximum, minimum)
    columns = [_in_rows(ranked(x) if is_ordered else widened(x), ndim, [axis]) for x in operands]

    def step(i: Wire, total: Wire) -> Any:
        row = [op("Gather", column, i) for column in columns]
        total = where(i.equals(0), row[-1], combine(total, *row))
        return True, total, of_rank(total, ndim - 1)

    totals = loop(length(columns[0]), True, zeros(columns[0].dtype, shape(columns[0], 1)), step)[1]
    result = op("Transpose", reshape(totals, shape(columns[0])), perm=[*range(1, axis + 1), 0, *range(axis + 1, ndim)])
    return unranked(result, operands[0].dtype) if is_ordered else result


@rule(reductions.matmul)
def _matmul(node: Node, a: Wire, b: Wire) -> Wire:
    return op("MatMul", widened(a), widened(b))


@rule(signals.convolve)
def _convolve(node: Node, a: Wire, v: Wire) -> Wire:
    if node.errors:
        require_scalar((length(a) > 0) & (length(v) > 0), "ValueError: an array to convolve cannot be empty")
    a, v = widened(a), widened(v)
    signal, kernel = branch(length(a) < length(v), lambda: (v, a), lambda: (a, v))
    last = length(kernel) - 1
    places = length(signal) + (last if node.attrs["mode"] == "full" else -last)
    firsts = iota(places) if node.attrs["mode"] == "full" else iota(places) + last
    taps = unsqueeze(firsts, 1) - iota(length(kernel))
    inside = (taps >= 0) & (taps < length(signal))
    terms = op("Gather", signal, where(inside, taps, 0)) * kernel
    return _sum(where(inside, terms, 0), [1])


def _stable_order(keys: Wire, axis: int) -> Wire:
    order = scope().new_wire(INT)
    add_node("TopK", [keys, shape(keys, axis, axis + 1)], [scope().new_wire(keys.dtype), order], axis=axis, largest=0)
    return order


def _order(x: Wire, axis: int) -> Wire:
    if x.dtype.kind != "f":
        return _stable_order(ranked(x), axis)
    nans = is_nan(x)
    order = _stable_order(where(nans, 0, ranked(x)), axis)
    nans_last = _stable_order(op("GatherElements", nans.cast(INT), order, axis=axis), axis)
    return op("GatherElements", order, nans_last, axis=axis)


@rule(sorting.sort, sorting.argsort)
def _sort(node: Node, x: Wire) -> Wire:
    axis = node.attrs["axis"]
    order = branch(op("Size", x, dtype=INT) > 0, lambda: _order(x, axis), lambda: zeros(INT, shape(x)))
    return order if node.op is sorting.argsort else op("GatherElements", x, order, axis=axis)


def _sorts_before(a: Wire, b: Wire) -> Wire:
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype.kind == "f" else a < b


@rule(sorting.searchsorted)
def _searchsorted(node: Node, edges: Wire, x: Wire) -> Wire:
    """Bisects for all of `x` at once: `low` counts the edges that are known to come before each element."""
    edges, x = (ranked(wire.cast(np.result_type(edges.dtype, x.dtype))) for wire in (edges, x))
    places = iota(maximum(length(edges), constant(1, INT)) - 1)
    falls = _sorts_before(op("Gather", edges, places + 1), op("Gather", edges, places))
    require(~falls, "UnsupportedError: the array that `searchsorted` searches is not sorted")

    def halve(_: Wire, state: Any) -> Any:
        low, span = state
        half = (span + 1) / 2
        edge = op("Gather", edges, low + half - 1)
        passes = _sorts_before(edge, x) if node.attrs["side"] == "left" else ~_sorts_before(x, edge)
        rest = span / 2
        return rest > 0, (low + passes.cast(INT) * (span - rest), rest), ()

    return loop(64, length(edges) > 0, (zeros(INT, shape(x)), length(edges)), halve)[0][0]  # type: ignore[no-any-return]
