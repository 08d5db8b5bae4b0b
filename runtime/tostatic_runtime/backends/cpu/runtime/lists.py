"""Tensor arrays in memory: a block of slots.

A slot's first word is 0 if it is empty. For an item with axes that word is the item's block, and its sizes follow;
a scalar follows the word itself. Storing an array in a list therefore copies nothing.
"""

from __future__ import annotations

from ....ir import DType
from ..jit import linking
from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import maximum, minimum
from ..llvm.target import host_target
from ..llvm.values import I64, PTR, LLValue
from . import heap as memory
from .context import WORDS, words
from .heap import CAPACITY, HEADER, ITEM_STRIDE, LENGTH, REFERENCES


def slot_words(dtype: DType, rank: int) -> int:
    return 1 + (rank or -(-dtype.itemsize // 8))


def library(core: linking.Code) -> linking.Code:
    """Its routines give null, with the status set, if there is no memory."""
    return linking.library(host_target(), _define, core)


def _define(module: LLModule, core: linking.Code) -> None:
    module.imports.update(core.addresses)
    with module.function("tostatic.list_reach", WORDS, [WORDS, WORDS, I64, I64], export=True) as fn:
        _reach(fn, *fn.arguments)
    with module.function("tostatic.list_item", WORDS, [WORDS, WORDS, PTR, I64], export=True) as fn:
        _item_block(fn, *fn.arguments)


def _reach(fn: LLFunction, heap: LLValue, items: LLValue, position: LLValue, stride: LLValue) -> None:
    """Trade a reference to a list for the only one to an equal list, in which the given slot exists and is empty."""
    length = items[LENGTH]
    needed = maximum(minimum(position, 2**50) + 1, length)
    result = fn.variable(items)
    with fn.when(items[REFERENCES].ne(1) | (8 * stride * needed > items[CAPACITY])):
        grown = result.value = memory.allocate(heap, 16 * stride * needed)
        with fn.when(grown.eq(0), unlikely=True):
            fn.ret(0)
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


def _item_block(fn: LLFunction, heap: LLValue, block: LLValue, data: LLValue, size: LLValue) -> None:
    """A new reference to a block that starts with this data and holds little else."""
    with fn.when(data.eq(memory.data_of(block)) & (2 * size + 64 >= block[CAPACITY])):
        memory.retain(block)
        fn.ret(block)
    with fn.when((copy := memory.allocate(heap, size)).ne(0)):
        memory.copy_bytes(memory.data_of(copy), data, size)
    fn.ret(copy)
