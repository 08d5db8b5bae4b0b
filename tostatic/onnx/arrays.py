"""Everyday steps on wires, in forms that hold for every dtype and for empty arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, INT, DType

from .graph import Wire, constant, lift, op

_LOWEST = np.iinfo(INT).min


def vector(*parts: Any) -> Wire:
    """Integers and int64 wires, scalar or not, joined into one vector."""
    known = [part.constant if isinstance(part, Wire) else part for part in parts]
    pieces = []
    for is_known, run in itertools.groupby(zip(parts, known, strict=True), lambda pair: pair[1] is not None):
        if is_known:
            pieces.append(constant(np.concatenate([np.ravel(data) for _, data in run]), INT))
        else:
            pieces += [op("Reshape", part, [-1]) for part, _ in run]
    return op("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0] if pieces else constant([], INT)


def shape(x: Wire, start: int = 0, end: int | None = None) -> Wire:
    return op("Shape", x, dtype=INT, start=start, end=end)


def length(x: Wire, axis: int = 0) -> Wire:
    return op("Gather", shape(x), axis)


def count(sizes: Wire) -> Wire:
    """The product of a vector of sizes."""
    return op("ReduceProd", vector(sizes, 1), keepdims=0)


def reshape(x: Wire, *sizes: Any) -> Wire:
    return op("Reshape", x, vector(*sizes), allowzero=1)


def expand(x: Wire, *sizes: Any) -> Wire:
    return op("Expand", x, vector(*sizes))


def broadcast_to(x: Wire, *sizes: Any) -> Wire:
    """`Expand` also broadcasts the target to fit `x`. Where it did, the `Reshape` fails, as NumPy does."""
    target = vector(*sizes)
    return reshape(expand(x, target), target)


def unsqueeze(x: Wire, *axes: int) -> Wire:
    return op("Unsqueeze", x, axes) if axes else x


def zeros(dtype: DType, *sizes: Any) -> Wire:
    return expand(constant(0, dtype), *sizes)


def iota(n: Any) -> Wire:
    return op("Range", 0, n, 1)


def widened(x: Wire) -> Wire:
    """`x` in a dtype that runtimes reduce and multiply in. The wrap of integers survives the cast back."""
    return x.cast(np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else INT)


def ranked(x: Wire) -> Wire:
    """`widened`, but keeping the order of uint64 too."""
    return widened(x) + _LOWEST if x.dtype == np.uint64 else widened(x)


def unranked(x: Wire, dtype: DType) -> Wire:
    return (x + _LOWEST if dtype == np.uint64 else x).cast(dtype)


def is_nan(x: Wire) -> Wire:
    return op("IsNaN", x, dtype=BOOL)


def is_inf(x: Wire) -> Wire:
    return abs(x).equals(np.inf)


def where(condition: Wire, a: Any, b: Any) -> Wire:
    dtype = next((x.dtype for x in (a, b) if isinstance(x, Wire)), INT)
    a, b = lift(a, dtype), lift(b, dtype)
    return _select(condition, widened(a), widened(b)).cast(dtype)


def _select(condition: Wire, a: Wire, b: Wire) -> Wire:
    """onnxruntime's `Where` turns a -0.0 in its first choice into 0.0, so none is put there."""

    def is_safe(x: Wire) -> bool:
        return x.dtype == INT or (x.constant is not None and not np.any(np.signbit(x.constant) & (x.constant == 0)))

    if is_safe(a):
        return op("Where", condition, a, b, dtype=a.dtype)
    opposite = condition ^ True  # it would undo a `Not` by swapping the choices back
    if is_safe(b):
        return _select(opposite, b, a)
    one = constant(1, a.dtype)
    return _select(opposite, one, a) * _select(condition, one, b)


def last_writes(places: Wire, rows: Wire, size: Wire) -> Wire:
    """For each of `rows`, the last one that goes to the same place: ONNX leaves the order of writes open."""
    last = op("ScatterElements", zeros(INT, size), places, iota(length(places)), reduction="max")
    return op("Gather", rows, op("Gather", last, places))
