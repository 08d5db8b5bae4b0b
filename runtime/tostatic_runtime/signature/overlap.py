"""Which arrays share memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..devices import shares_memory
from ..eager import Tensor

Array = np.ndarray[Any, Any]


def data_of(array: Any) -> Any:
    return array._data if isinstance(array, Tensor) else array


def memory_of(array: Any) -> Array:
    """The ndarray that owns an array's memory, as far as NumPy knows."""
    data: Array = data_of(array)
    while isinstance(data.base, np.ndarray):
        data = data.base
    return data


def overlapping_pairs(arrays: Sequence[Array], written: int) -> Iterator[tuple[int, int]]:
    """The pairs of positions of arrays that share memory, where one of the two is among the first `written`."""
    spans = sorted((*np.lib.array_utils.byte_bounds(array), k) for k, array in enumerate(arrays) if array.size)
    for position, (_, end, first) in enumerate(spans):
        for start, _, second in spans[position + 1 :]:
            if start >= end:
                break
            if min(first, second) < written and np.shares_memory(arrays[first], arrays[second]):
                yield first, second


def overlapping(written: int, *arrays: Any) -> tuple[int, int] | None:
    """The first of `overlapping_pairs` among ndarrays and Tensors on the CPU."""
    owners = [memory_of(array) for array in arrays]
    if len(set(map(id, owners))) == len(owners) and all(owner.base is None for owner in owners):
        return None
    return next(overlapping_pairs(list(map(data_of, arrays)), written), None)


def overlapping_anywhere(written: int, *arrays: Any) -> tuple[int, int] | None:
    """As `overlapping`, among any inputs. On a device, only views of one base can overlap."""
    on_host: list[int] = []
    relatives: dict[object, list[int]] = {}
    for k, array in enumerate(arrays):
        if isinstance(data_of(array), np.ndarray):
            on_host.append(k)
        elif isinstance(array, Tensor) and array._device:
            for j in relatives.setdefault(array._buffer, []):
                if j < written and shares_memory(arrays[j]._data, array._data):
                    return j, k
            relatives[array._buffer].append(k)
    pair = overlapping(sum(k < written for k in on_host), *(arrays[k] for k in on_host))
    return pair and (on_host[pair[0]], on_host[pair[1]])


def placement(array: Array) -> tuple[Any, ...]:
    """Where an array lies in the one that owns its memory."""
    owner = memory_of(array)
    offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return offset, array.shape, array.strides, array.dtype, owner.size, owner.dtype, owner.flags.forc
