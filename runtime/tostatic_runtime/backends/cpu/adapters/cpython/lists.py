"""Tensor arrays in Python: the sequence that stands for a block of slots, and the block for a sequence."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from .....ir import Descriptor, Kind, conform
from ...runtime.heap import HEADER, ITEM_STRIDE, LENGTH
from ...runtime.lists import slot_words
from ...runtime.numpy_c import capsule_address
from .allocator import new_capsule
from .library import library


class NativeList(Sequence[Any]):
    """A tensor array that native code made, and can read again as it is. Items are copied out when asked for."""

    __slots__ = ("capsule", "type")

    def __init__(self, capsule: object, type: Descriptor) -> None:
        self.capsule, self.type = capsule, type

    def __len__(self) -> int:
        return words_at(capsule_address(self.capsule, None), HEADER)[LENGTH]  # type: ignore[no-any-return]

    def __getitem__(self, position: Any) -> Any:
        position, count = range(len(self))[position], slot_words(self.type.dtype, self.type.ndim)
        if isinstance(position, range):
            return tuple(self[k] for k in position)
        address = capsule_address(self.capsule, None) + 8 * (HEADER + position * count)
        block, *shape = words_at(address, count)
        if not block:
            return None
        item = np.empty(shape[: self.type.ndim], self.type.dtype)
        ctypes.memmove(item.ctypes.data, block + 8 * HEADER if self.type.ndim else address + 8, item.nbytes)
        return conform(item, self.type.item_kind or Kind.ARRAY)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def capsule_of(items: Sequence[Any], type: Descriptor) -> object:
    """The escaped block of any sequence of items and None."""
    if isinstance(items, NativeList) and _same_layout(items.type, type):
        return items.capsule
    items, count = list(items), slot_words(type.dtype, type.ndim)
    address = _new_block(8 * count * len(items))
    header = words_at(address, HEADER + count * len(items))
    header[LENGTH], header[ITEM_STRIDE] = 0, count if type.ndim else 0
    capsule = new_capsule(address, None, library()["tostatic.list_free"])
    for start, item in zip(range(HEADER, len(header), count), items, strict=True):
        header[start] = 0
        header[LENGTH] += 1
        if item is None:
            continue
        data = np.asarray(item, type.dtype, order="C")
        if data.ndim != type.ndim:
            raise TypeError(f"a {type} cannot hold an item of shape {data.shape}")
        header[start] = _new_block(data.nbytes) if type.ndim else 1
        header[start + 1 : start + 1 + type.ndim] = data.shape
        destination = header[start] + 8 * HEADER if type.ndim else address + 8 * (start + 1)
        ctypes.memmove(destination, data.ctypes.data, data.nbytes)
    return capsule


def _same_layout(a: Descriptor, b: Descriptor) -> bool:
    return a.dtype == b.dtype and len(a.shape) == len(b.shape)


def words_at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _new_block(size: int) -> int:
    address: int = library().function("tostatic.new_block", ctypes.c_int64, ctypes.c_int64)(size)
    if not address:
        raise MemoryError
    return address
