"""The kernels that copy, rearrange, index and write. See `kernels` for what they are given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..ir import INT
from ..ops.primitives import indexing, parts, shapes
from .device import Device, Raw
from .kernels import doubling, kernel, positions

kernel(shapes.broadcast, arrays=1)(lambda device, x, *dims: device.xp.broadcast_to(x, dims))
kernel(shapes.reshape, arrays=1)(lambda device, x, *dims: device.xp.reshape(x, dims))
kernel(shapes.transpose)(lambda device, x, axes: device.xp.permute_dims(x, axes))
kernel(shapes.concatenate)(lambda device, *parts, axis: device.xp.concat(parts, axis=axis))
kernel(indexing.nonzero)(lambda device, x: device.xp.nonzero(x))


def copy_of(device: Device, x: Raw) -> Raw:
    """A copy in C order."""
    copy = device.xp.empty(x.shape, dtype=x.dtype, device=device.handle)
    copy[...] = x
    return copy


@kernel(shapes.contiguous)
def _contiguous(device: Device, x: Raw) -> Raw:
    return x if device.memory(x).flags.c_contiguous else copy_of(device, x)


@kernel(parts.part_of, "c")
def _part_of(device: Device, x: Raw, *, imaginary: bool) -> Raw:
    return device.xp.imag(x) if imaginary else device.xp.real(x)


def _within(entry: Any, size: int) -> Any:
    """An entry of a key, with a slice kept within its axis as the standard demands."""
    if not isinstance(entry, slice):
        return entry
    span = range(size)[entry]
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0, 0)


@kernel(indexing.index, arrays=1)
def _index(device: Device, x: Raw, *slots: int, key: indexing.Key, view: bool = False) -> Raw:
    sizes = iter(x.shape)
    return x[(*(None if e is None else _within(e, next(sizes)) for e in indexing.numpy_key(key, slots)), ...)]


@kernel(indexing.update, arrays=2)
def _update(device: Device, x: Raw, new: Raw, *slots: int, key: indexing.Key, add: bool = False) -> Raw:
    result = copy_of(device, x)
    part = _index(device, result, *slots, key=key)
    part[...] = _add(device)(part, new) if add else new
    return result


def _add(device: Device) -> Callable[[Raw, Raw], Raw]:
    return lambda a, b: a | b if a.dtype == device.xp.bool else a + b


def _row_numbers(device: Device, x: Raw, indices: Sequence[Raw]) -> Raw:
    """The row that the indices name, once the axes that they index are flattened into one.

    The bounds are checked here, since CuPy would wrap round.
    """
    xp, rows = device.xp, 0
    for axis, (places, size) in enumerate(zip(xp.broadcast_arrays(*indices), x.shape, strict=False)):
        outside = (places < -size) | (places >= size)
        if xp.any(outside):
            raise IndexError(f"index {int(places[outside][0])} is out of bounds for axis {axis} with size {size}")
        rows = rows * size + xp.where(places < 0, places + size, places)
    return rows


def _as_rows(device: Device, x: Raw, leading: int) -> Raw:
    return device.xp.reshape(x, (math.prod(x.shape[:leading]), math.prod(x.shape[leading:])))


@kernel(indexing.gather)
@indexing.naming_axes
def _gather(device: Device, x: Raw, *indices: Raw) -> Raw:
    xp, rows = device.xp, _row_numbers(device, x, indices)
    taken = xp.take(_as_rows(device, x, len(indices)), xp.reshape(rows, (-1,)), axis=0)
    return xp.reshape(taken, rows.shape + x.shape[len(indices) :])


def _scattered(device: Device, x: Raw, new: Raw, indices: Sequence[Raw], combine: Callable[..., Raw] | None) -> Raw:
    """`x` with the writes to each row combined into it, or else with the last of them.

    The standard cannot write through integer arrays, and CuPy leaves open which of two writes stays. So the writes
    are sorted by row, and each row looks up its last.
    """
    xp, rows = device.xp, _row_numbers(device, x, indices)
    writes = _as_rows(device, xp.broadcast_to(new, rows.shape + x.shape[len(indices) :]), rows.ndim)
    if not math.prod(writes.shape):
        return copy_of(device, x)
    rows, old = xp.reshape(rows, (-1,)), _as_rows(device, x, len(indices))
    order = xp.argsort(rows, stable=True)
    rows, writes = xp.take(rows, order, axis=0), xp.take(writes, order, axis=0)
    if combine:
        _accumulate_runs(device, rows, writes, combine)
    every = positions(device, old.shape[0])
    ends = xp.astype(xp.searchsorted(rows, every, side="right"), device.dtypes[INT])
    last = xp.where(ends > 0, ends - 1, ends)
    is_written, found = xp.take(rows, last, axis=0) == every, xp.take(writes, last, axis=0)
    return xp.reshape(xp.where(is_written[:, None], combine(old, found) if combine else found, old), x.shape)


def _accumulate_runs(device: Device, rows: Raw, writes: Raw, combine: Callable[..., Raw]) -> None:
    """Combine each of `writes`, in place, with those before it that go to the same row."""
    for shift in doubling(rows.shape[0]):
        same, later = rows[shift:] == rows[:-shift], writes[shift:, :]
        if not device.xp.any(same):
            return
        later[...] = device.xp.where(same[:, None], combine(writes[:-shift, :], later), later)


@kernel(indexing.scatter)
@indexing.naming_axes
def _scatter(device: Device, x: Raw, new: Raw, *indices: Raw, add: bool = False) -> Raw:
    return _scattered(device, x, new, indices, _add(device) if add else None)
