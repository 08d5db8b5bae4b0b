"""Diagonals and triangles."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..operands.dispatch import composes
from ..primitives.elementwise import where
from ..primitives.indexing import diagonal_of
from ..primitives.shapes import filled, iota
from .basics import as_size, asarray, flattened, require
from .creation import diagonal_offsets
from .operators import weak
from .reducing import sum_
from .shaping import moveaxis
from .subscripts import cycled, getitem, if_any, replaced, setitem


@composes(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x, offset = asarray(a), as_size(offset)
    require(x.ndim >= 2, ValueError, "diag requires an array of at least two dimensions")
    axes = normalize_axis_tuple((axis1, axis2), x.ndim)
    x = x if axes == (x.ndim - 2, x.ndim - 1) else moveaxis(x, axes, (-2, -1))
    if (offset == 0) is not True:
        x = getitem(x, (..., slice(weak(np.maximum, -offset, 0), None), slice(weak(np.maximum, offset, 0), None)))
    return diagonal_of(x)


@composes(np.trace)
def trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


composes(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))
composes(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@composes(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    x, k = asarray(v), as_size(k)
    require(x.ndim in (1, 2), ValueError, "Input must be 1- or 2-d.")
    if x.ndim == 2:
        return diagonal(x, k)
    if (k == 0) is True:
        return where(diagonal_offsets(x.shape[0], None) == 0, x, x.dtype.type(0))
    n, places = x.shape[0] + abs(k), iota(x.shape[0])
    return replaced(filled(0, x.dtype, (n, n)), (places + weak(np.maximum, -k, 0), places + weak(np.maximum, k, 0)), x)


composes(np.diagflat)(lambda v, k=0: diag(flattened(asarray(v)), k))


def _offsets(x: Any) -> Any:
    require(x.ndim, TypeError, "a triangle needs an array with at least one dimension")
    return diagonal_offsets(x.shape[-2:][0], x.shape[-1])


@composes(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    x = asarray(m)
    return where(_offsets(x) <= k, x, x.dtype.type(0))


@composes(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    x = asarray(m)
    return where(_offsets(x) >= k, x, x.dtype.type(0))


@composes(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    require(a.ndim >= 2, ValueError, "array must be at least 2-d")
    for n in a.shape[1:] if a.ndim > 2 else ():
        require(n == a.shape[0], ValueError, "All dimensions of input must be of equal length")
    places, values = iota(weak(np.minimum, *a.shape[:2])), asarray(val)
    places = if_any(places, values)
    setitem(a, (places,) * a.ndim, cycled(values, places) if values.ndim else val)


composes(np.diag_indices)(lambda n, ndim=2: (iota(as_size(n)),) * ndim)


@composes(np.diag_indices_from)
def _diag_indices_from(arr: Any) -> Any:
    require(arr.ndim >= 2, ValueError, "input array must be at least 2-d")
    for n in arr.shape[1:]:
        require(n == arr.shape[0], ValueError, "All dimensions of input must be of equal length")
    return (iota(arr.shape[0]),) * arr.ndim
