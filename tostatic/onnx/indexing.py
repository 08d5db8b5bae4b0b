"""Shapes, and the reads and writes of parts of an array."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import INT, MAX_INT, Dim, Node
from tostatic_runtime.ops.primitives import indexing, outputs, shapes
from tostatic_runtime.ops.primitives.indexing import ALL, fill

from .arithmetic import maximum, minimum
from .arrays import (
    broadcast_to,
    count,
    expand,
    iota,
    last_writes,
    length,
    ranked,
    reshape,
    shape,
    unranked,
    unsqueeze,
    vector,
    where,
    widened,
)
from .graph import Wire, constant, lift, op, require, require_scalar
from .rules import RULES, rule

OUT_OF_BOUNDS = "IndexError: index out of bounds"
_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}

RULES[shapes.size] = lambda node, x: length(x, node.attrs["axis"])
RULES[shapes.iota] = lambda node, n: iota(n)
RULES[shapes.contiguous] = lambda node, x: x
RULES[shapes.transpose] = lambda node, x: op("Transpose", x, perm=node.attrs["axes"]) if node.attrs["axes"] else x


@rule(shapes.reshape, shapes.broadcast)
def _reshape_or_broadcast(node: Node, x: Wire, *sizes: Wire) -> Wire:
    target = vector(*sizes)
    if node.errors and target.constant is None:
        require(target >= 0, "ValueError: negative dimensions are not allowed")
    return reshape(x, target) if node.op is shapes.reshape else (broadcast_to if node.errors else expand)(x, target)


@rule(shapes.concatenate)
def _concatenate(node: Node, *parts: Wire) -> Wire:
    axis = node.attrs["axis"]
    if node.errors:  # a runtime may skip an empty part, whatever its other sizes
        first, *others = (vector(shape(part, 0, axis), shape(part, axis + 1)) for part in parts)
        for other in others:
            require(other.equals(first), "ValueError: the arrays to concatenate differ in size")
    return op("Concat", *parts, axis=axis)


def _entries(node: Node, operands: Sequence[Wire]) -> list[Any]:
    """The key of an `index` or an `update`, with wires where it holds numbers that are not known yet."""
    return list(fill(node.attrs["key"], (x if x.constant is None else int(x.constant) for x in operands)))


def _bounds(x: Wire, axis: int, size: Dim, entry: tuple[Any, ...]) -> list[Wire]:
    """`slice(*entry).indices(size)`."""
    if isinstance(size, int) and not any(isinstance(part, Wire) for part in entry):
        return list(map(lift, slice(*entry).indices(size)))
    n, step = length(x, axis), lift(1 if entry[2] is None else entry[2])
    backwards = step < 0
    low = -backwards.cast(INT)
    high = n + low

    def clamped(bound: Any, default: Wire) -> Wire:
        return default if bound is None else minimum(maximum(_wrapped(lift(bound), n), low), high)

    if step.constant is None:
        require_scalar(~step.equals(0), "ValueError: slice step cannot be zero")
    start, stop = clamped(entry[0], where(backwards, high, low)), clamped(entry[1], where(backwards, low, high))
    return [start, stop, step]


def _wrapped(index: Wire, n: Wire) -> Wire:
    return index + (index < 0).cast(INT) * n


def _within(index: Wire, n: Wire) -> Wire:
    return (index >= -n) & (index < n)


@rule(outputs.output_check)
def _output_check(node: Node, *sizes: Wire) -> list[Wire]:
    """It only words an error that the ops after it raise too."""
    return []


@rule(indexing.bounds_check)
def _bounds_check(node: Node, position: Wire, n: Wire) -> list[Wire]:
    require_scalar(_within(position, n), OUT_OF_BOUNDS)
    return []


def _check_integers(node: Node, x: Wire, entries: Sequence[Any]) -> None:
    for axis, entry in enumerate(entries):
        if IndexError in node.errors and not isinstance(entry, tuple):
            require_scalar(_within(lift(entry), length(x, axis)), OUT_OF_BOUNDS)


@rule(indexing.index)
def _index(node: Node, x: Wire, *operands: Wire) -> Wire:
    key = _entries(node, operands)
    entries, sizes = [entry for entry in key if entry is not None], node.inputs[0].type.shape
    if 0 in sizes or not all(isinstance(size, int) for size in sizes):  # else the `Gather` checks, having data to read
        _check_integers(node, x, entries)
    for axis, entry in enumerate(entries):
        if not isinstance(entry, tuple):
            x = op("Gather", x, entry, axis=sum(isinstance(before, tuple) for before in entries[:axis]))
    slices = [(entry, size) for entry, size in zip(entries, sizes, strict=True) if isinstance(entry, tuple)]
    for axis, (entry, size) in enumerate(slices):
        x = _sliced(x, axis, size, entry)
    kept = [entry for entry in key if entry is None or isinstance(entry, tuple)]
    return unsqueeze(x, *(axis for axis, entry in enumerate(kept) if entry is None))


def _sliced(x: Wire, axis: int, size: Dim, entry: tuple[Any, ...]) -> Wire:
    start, stop, step = entry
    if entry == ALL:
        return x
    if isinstance(step, Wire) or (step or 1) < 0:
        # Going backwards, `Slice` clamps otherwise than Python, and takes a bound of -1 for the last element.
        start, stop, step = _bounds(x, axis, size, entry)
        start, stop = maximum(start, lift(0)), where(start < 0, 0, where(stop < 0, -MAX_INT, stop))
    return op("Slice", x, vector(start or 0), vector(MAX_INT if stop is None else stop), [axis], vector(step or 1))


@rule(indexing.update)
def _update(node: Node, x: Wire, new: Wire, *operands: Wire) -> Wire:
    key, sizes = _entries(node, operands), node.inputs[0].type.shape
    entries = [entry for entry in key if entry is not None]
    _check_integers(node, x, entries)
    depth = max((axis + 1 for axis, entry in enumerate(entries) if entry != ALL), default=0)
    picks = [
        op("Range", *_bounds(x, axis, sizes[axis], entry)) if isinstance(entry, tuple) else vector(entry)
        for axis, entry in enumerate(entries[:depth])
    ]
    counts = [*(shape(pick) for pick in picks), *(shape(x, axis, axis + 1) for axis in range(depth, len(sizes)))]
    remaining = iter(counts)
    spelled = [(entry, 1 if entry is None else next(remaining)) for entry in key]
    new = reshape(expand(new, *(n for entry, n in spelled if entry is None or isinstance(entry, tuple))), *counts)
    if not depth:
        return widened(x) + widened(new) if node.attrs.get("add") else new
    spread = [unsqueeze(pick, *(k for k in range(depth + 1) if k != axis)) for axis, pick in enumerate(picks)]
    grid = spread[0] if depth == 1 else op("Concat", *(expand(s, *counts[:depth], 1) for s in spread), axis=depth)
    if node.attrs.get("add"):
        return op("ScatterND", widened(x), grid, widened(new), reduction="add")
    return op("ScatterND", x, grid, new)


def _as_rows(node: Node, x: Wire, indices: Sequence[Wire]) -> tuple[Wire, Wire]:
    """`x` with the indexed axes merged into one, and the indices into that."""
    sizes = [length(x, axis) for axis in range(len(indices))]
    places = _wrapped(indices[0], sizes[0])
    for index, n in zip(indices[1:], sizes[1:], strict=True):
        places = places * n + _wrapped(index, n)
    if node.errors:
        require(functools.reduce(operator.and_, map(_within, indices, sizes)), OUT_OF_BOUNDS)
    return reshape(x, functools.reduce(operator.mul, sizes), shape(x, len(indices))), places


@rule(indexing.gather)
def _gather(node: Node, x: Wire, *indices: Wire) -> Wire:
    return op("Gather", *_as_rows(node, x, indices))


@rule(indexing.scatter, indexing.scatter_with, indexing.scatter_extreme)
def _scatter(node: Node, x: Wire, new: Wire, *indices: Wire) -> Wire:
    function = node.attrs.get("function", "add" if node.attrs.get("add") else None)
    if function and (function not in _REDUCTIONS or not np.can_cast(new.dtype, x.dtype)):
        raise NotImplementedError(f"`np.{function}.at` of {new.dtype} into {x.dtype}")
    rows, places = _as_rows(node, x, [index.cast(INT) for index in indices])
    writes, width = count(shape(places)), count(shape(rows, 1))
    new = reshape(broadcast_to(new.cast(x.dtype), shape(places), shape(rows, 1)), writes, width)
    rows, places = reshape(rows, length(rows), width), reshape(places, writes)
    if function:
        rows = _combined(_REDUCTIONS[function], rows, expand(unsqueeze(places, 1), writes, width), new)
    else:
        rows = op("ScatterND", rows, unsqueeze(places, 1), last_writes(places, new, length(rows)))
    return reshape(rows, shape(x))


def _combined(reduction: str, rows: Wire, places: Wire, new: Wire) -> Wire:
    if reduction in ("add", "mul"):
        return op("ScatterElements", widened(rows), places, widened(new), reduction=reduction)
    result = op("ScatterElements", ranked(rows), places, ranked(new), reduction=reduction)
    if rows.dtype.kind == "f":
        marks = [where(x.equals(x), constant(1, x.dtype), np.nan) for x in (ranked(rows), ranked(new))]
        result = result * op("ScatterElements", marks[0], places, marks[1], reduction="mul")
    return unranked(result, rows.dtype)


@rule(indexing.nonzero)
def _nonzero(node: Node, mask: Wire) -> list[Wire]:
    found = op("NonZero", mask, dtype=INT)
    return [op("Gather", found, axis) for axis in range(len(node.outputs))]
