"""Tensor arrays in memory: a block of slots, and the sequence that stands for one in Python.

A slot's first word is 0 if it is empty. For an item with axes that word is the item's block, and its sizes follow;
a scalar follows the word itself. Storing an array in a list therefore copies nothing.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Descriptor, Kind, conform
from . import heap as memory
from . import jit, runtime
from .emit import Function, Module
from .heap import CAPACITY, HEADER, ITEM_STRIDE, LENGTH, REFERENCES, WORDS, words
from .target import host_target
from .values import I64, PTR, Value


def slot_words(type: Descriptor) -> int:
    return 1 + (type.ndim or -(-type.dtype.itemsize // 8))


@functools.cache
def library() -> jit.Code:
    return jit.library(host_target(), _define)


class NativeList(Sequence[Any]):
    """A tensor array that native code made, and can read again as it is. Items are copied out when asked for."""

    __slots__ = ("capsule", "type")

    def __init__(self, capsule: object, type: Descriptor) -> None:
        self.capsule, self.type = capsule, type

    def __len__(self) -> int:
        return _words_at(runtime.capsule_address(self.capsule, None), HEADER)[LENGTH]  # type: ignore[no-any-return]

    def __getitem__(self, position: Any) -> Any:
        position, count = range(len(self))[position], slot_words(self.type)
        if isinstance(position, range):
            return tuple(self[k] for k in position)
        address = runtime.capsule_address(self.capsule, None) + 8 * (HEADER + position * count)
        block, *shape = _words_at(address, count)
        if not block:
            return None
        item = np.empty(shape[: self.type.ndim], self.type.dtype)
        ctypes.memmove(item.ctypes.data, block + 8 * HEADER if self.type.ndim else address + 8, item.nbytes)
        return conform(item, self.type.item_kind or Kind.ARRAY)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def capsule_of(items: Sequence[Any], type: Descriptor) -> object:
    """The frozen block of any sequence of items and None."""
    if isinstance(items, NativeList) and _same_layout(items.type, type):
        return items.capsule
    items, count = list(items), slot_words(type)
    address = _new_block(8 * count * len(items))
    header = _words_at(address, HEADER + count * len(items))
    header[LENGTH], header[ITEM_STRIDE] = 0, count if type.ndim else 0
    capsule = runtime.new_capsule(address, None, library()["tostatic.list_free"])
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


def _words_at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _new_block(size: int) -> int:
    address: int = runtime.library().function("tostatic.new_block", ctypes.c_int64, ctypes.c_int64)(size)
    if not address:
        raise MemoryError
    return address


def _define(module: Module) -> None:
    module.imports.update(runtime.library().addresses)
    with module.function("tostatic.list_reach", WORDS, [WORDS, WORDS, I64, I64], export=True) as fn:
        _reach(fn, *fn.arguments)
    with module.function("tostatic.list_item", WORDS, [WORDS, WORDS, PTR, I64], export=True) as fn:
        _item_block(fn, *fn.arguments)
    with module.function("tostatic.list_export", PTR, [WORDS, WORDS], export=True) as fn:
        _export(fn, *fn.arguments)
    with module.function("tostatic.list_free", None, [PTR], export=True) as fn:
        memory.disown(fn.call("PyCapsule_GetPointer", WORDS, fn.arguments[0], fn.constant(PTR, 0)))


def _reach(fn: Function, heap: Value, items: Value, position: Value, stride: Value) -> None:
    """Trade a reference to a list for the only one to an equal list, in which the given slot exists and is empty."""
    length = items[LENGTH]
    needed = fn.maximum(fn.minimum(position, 2**50) + 1, length)
    result = fn.variable(items)
    with fn.when(items[REFERENCES].ne(1) | (8 * stride * needed > items[CAPACITY])):
        grown = result.value = memory.allocate(heap, 16 * stride * needed)
        memory.copy_bytes(grown + HEADER, items + HEADER, 8 * stride * length)
        grown[LENGTH], grown[ITEM_STRIDE] = length, items[ITEM_STRIDE]
        with memory.each_item(grown) as item:
            memory.retain(item)
        memory.release(heap, items)
    items = result.value
    with fn.range(length, needed) as added:
        items[HEADER + added * stride] = 0
    slot = items + HEADER + position * stride
    with fn.when(items[ITEM_STRIDE].ne(0) & slot[0].ne(0)):
        memory.release(heap, words(slot[0]))
    items[LENGTH], slot[0] = needed, 0
    fn.ret(items)


def _item_block(fn: Function, heap: Value, block: Value, data: Value, size: Value) -> None:
    """A new reference to a block that starts with this data and holds little else."""
    with fn.when(data.eq(memory.data_of(block)) & (2 * size + 64 >= block[CAPACITY])):
        memory.retain(block)
        fn.ret(block)
    copy = memory.allocate(heap, size)
    memory.copy_bytes(memory.data_of(copy), data, size)
    fn.ret(copy)


def _export(fn: Function, heap: Value, items: Value) -> None:
    """A capsule that owns the list, or null."""
    capsule = fn.call("PyCapsule_New", PTR, items, fn.constant(PTR, 0), fn.symbol("tostatic.list_free"))
    with fn.when(capsule.ne(0)):
        with fn.when(items[REFERENCES].ne(memory.FROZEN)), memory.each_item(items) as item:
            memory.freeze(heap, item)
        memory.freeze(heap, items)
    fn.ret(capsule)
