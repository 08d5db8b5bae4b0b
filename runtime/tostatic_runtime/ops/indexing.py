"""Ops that read and write parts of an array.

A `key` is a basic index with one entry for each axis of the array, plus new axes:
an int, a `(start, stop, step)` triple, or None for a new axis. `SLOT` in the place of any int takes the next
integer operand. Negative numbers and slices past the end mean what they do in NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..ir import INT, Descriptor, DType, Errors, Kind, Node, Op, Shape, array, computed, sizes
from ..ir.sizes import Dim
from .shapes import broadcast_shapes, broadcasts_statically, check_broadcast, value_error_unless

SLOT = "?"
ALL = (None, None, None)
Key = tuple[Any, ...]


def fill(key: Key, operands: Iterable[Any]) -> Key:
    """`key` with its slots filled."""
    remaining = iter(operands)

    def filled(entry: Any) -> Any:
        return tuple(map(filled, entry)) if type(entry) is tuple else next(remaining) if entry == SLOT else entry

    return tuple(map(filled, key))


def numpy_key(key: Key, operands: Iterable[Any]) -> Key:
    return tuple(slice(*entry) if type(entry) is tuple else entry for entry in fill(key, map(int, operands)))


def _slice_length(n: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Dim:
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if not any(isinstance(part, sizes.Size) for part in (n, start, stop, step)):
        return len(range(n)[start:stop:step])  # type: ignore[arg-type,misc]
    if step == -1 and start is None and stop is None:
        return n
    if step in (None, 1) and sizes.is_nonnegative(start or 0):
        if stop is None or stop == n:
            return sizes.at_least_zero(n - (start or 0))
        if isinstance(stop, int) and stop < 0:
            return sizes.at_least_zero(n + stop - (start or 0))
    return sizes.function_of("slice", n, start, stop, step)


def _indexed_shape(x: Descriptor, operands: Iterable[Descriptor], key: Key) -> Shape:
    if sum(entry is not None for entry in key) != x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional")
    shape: list[Dim] = []
    axes = iter(enumerate(x.shape))
    for entry in fill(key, (operand.known for operand in operands)):
        if entry is None:
            shape.append(1)
            continue
        axis, n = next(axes)
        if type(entry) is tuple:
            shape.append(_slice_length(n, *entry))
        elif isinstance(entry, int) and isinstance(n, int) and not -n <= entry < n:
            raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {n}")
    return tuple(shape)


def _key_errors(node: Node) -> Errors:
    entries = list(zip((e for e in node.attrs["key"] if e is not None), node.inputs[0].type.shape, strict=True))
    unproved = any(e == SLOT or (type(e) is int and not isinstance(n, int)) for e, n in entries)
    zero_step = any(type(e) is tuple and e[2] == SLOT for e, _ in entries)
    return (IndexError,) * unproved + value_error_unless(not zero_step)


def _index(x: Any, *operands: Any, key: Key, view: bool = False) -> Any:
    return np.asarray(x)[numpy_key(key, operands) + (...,) * view]


def _infer_index(x: Descriptor, *operands: Descriptor, key: Key, view: bool = False) -> Descriptor:
    return (array if view else computed)(x.dtype, _indexed_shape(x, operands, key))


# One element is a NumPy scalar, or with `view` a 0-d array.
index = Op(
    "index",
    _index,
    _infer_index,
    raises=_key_errors,
    operand_dtypes=lambda x, *operands, **_: [None, *[INT] * len(operands)],
    write_back=lambda base, new, *operands, key, view=False: update(base, new, *operands, key=key),
)


def _update(x: Any, new: Any, *operands: Any, key: Key, add: bool = False) -> Any:
    result, where = np.array(x), numpy_key(key, operands)
    result[where] = result[where] + new if add else new
    return result


def _infer_update(x: Descriptor, new: Descriptor, *operands: Descriptor, key: Key, add: bool = False) -> Descriptor:
    check_broadcast(new.shape, _indexed_shape(x, operands, key))
    return array(x.dtype, x.shape)


def _update_errors(node: Node) -> Errors:
    x, new, *operands = (value.type for value in node.inputs)
    fits = broadcasts_statically(new.shape, _indexed_shape(x, operands, node.attrs["key"]))
    return _key_errors(node) + value_error_unless(fits)


def _write_dtypes(x: Descriptor, new: Descriptor, *indices: Descriptor, **attrs: Any) -> list[DType | None]:
    return [None, x.dtype, *[INT] * len(indices)]


# `x` with `new` broadcast into the keyed part, or with `add` added to it.
update = Op("update", _update, _infer_update, raises=_update_errors, operand_dtypes=_write_dtypes)


def _gathered_shape(x: Descriptor, indices: tuple[Descriptor, ...]) -> Shape:
    if not 0 < len(indices) <= x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional")
    try:
        return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]
    except ValueError:
        raise IndexError("shape mismatch: indexing arrays could not be broadcast together") from None


# Integer arrays, broadcast together, index the leading axes. Always a copy.
gather = Op(
    "gather",
    lambda x, *indices: x[tuple(map(np.asarray, indices))].copy(),
    lambda x, *indices: computed(x.dtype, _gathered_shape(x, indices)),
    raises=lambda node: (IndexError,),
    operand_dtypes=lambda x, *indices: [None, *[INT] * len(indices)],
)


def _scatter(x: Any, new: Any, *indices: Any, add: bool = False) -> Any:
    result = np.array(x)
    if add:
        np.add.at(result, indices, new)
    else:
        result[indices] = new
    return result


def _infer_scatter(x: Descriptor, new: Descriptor, *indices: Descriptor, add: bool = False) -> Descriptor:
    check_broadcast(new.shape, _gathered_shape(x, indices))
    return array(x.dtype, x.shape)


# `x` with `new` broadcast into the places that `gather` reads. Of two writes to a place the last stays; `add` sums.
scatter = Op(
    "scatter", _scatter, _infer_scatter, raises=lambda node: (IndexError, ValueError), operand_dtypes=_write_dtypes
)


def _infer_nonzero(x: Descriptor) -> tuple[Descriptor, ...]:
    if x.kind is not Kind.ARRAY or not x.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    return (array(INT, (sizes.fresh(),)),) * x.ndim


nonzero = Op("nonzero", np.nonzero, _infer_nonzero, operand_dtypes=lambda x: [np.dtype(bool)], many=True)
