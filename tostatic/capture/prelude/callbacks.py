"""The functions of NumPy that call the user's, or that branch on an argument."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np


def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = axis % np.ndim(arr)
    moved = np.moveaxis(arr, axis, -1)
    rows = [np.array(func1d(row, *args, **kwargs)) for row in moved.reshape(-1, moved.shape[-1])]
    results = np.stack(rows).astype(rows[0].dtype, copy=False)  # as NumPy does, take the type of the first
    results = results.reshape(moved.shape[:-1] + results.shape[1:])
    added = range(moved.ndim - 1, results.ndim)
    return np.moveaxis(results, tuple(added), tuple(range(axis, axis + len(added))))


def from_function(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*np.indices(shape, dtype=dtype), **kwargs)


def vectorized(function: Any, dtype: Any, *args: Any) -> Any:
    arrays = np.broadcast_arrays(*args)
    flat = [array.ravel() for array in arrays]
    if dtype is None:  # as NumPy does, take the type of the first result
        dtype = np.asarray(function(*[array[0] for array in flat])).dtype
    results = np.empty(flat[0].shape, dtype)
    for k in range(len(results)):
        results[k] = function(*[float(a[k]) if a.dtype.kind == "f" else a[k].item() for a in flat])
    return results.reshape(arrays[0].shape)


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = np.asarray(x)
    masks = [np.asarray(mask, bool) for mask in (condlist if isinstance(condlist, (list, tuple)) else [condlist])]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(masks, axis=0))
    if len(funclist) != len(masks):
        raise ValueError(
            f"with {len(masks)} condition(s), either {len(masks)} or {len(masks) + 1} functions are expected"
        )
    result = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif mask.any():
            result[mask] = piece(x[mask], *args, **kw)
    return result


def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m = np.asarray(m)[...]
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), axes[0], axes[1])
    return m


def from_iterable(iter: Any, dtype: Any, count: Any = -1) -> Any:
    items = list(iter) if count < 0 else list(itertools.islice(iter, count))
    if len(items) < count:
        raise ValueError("iterator too short")
    array = np.array(items, dtype)
    if array.ndim > 1:
        raise ValueError("setting an array element with a sequence.")
    return array
