"""The memory of a running program: blocks with reference counts, recycled through free lists by size.

Each context has a heap to itself, so nothing here needs a lock; idle ones wait in a stack that the host must guard.
A heap knows all its blocks, so a call that fails need free nothing: the heap takes them all back.

A block that is handed to the host has *escaped*: it leaves its heap, programs no longer count their references to it,
and its owners in the host count theirs in `OWNERS`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .. import platform
from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import minimum
from ..llvm.values import BOOL, I64, PTR, U8, U64, Index, LLValue
from .context import HEAP_WORDS, STATUS, WORDS, Status, words

# The words of a block's header. A list has LENGTH slots, and ITEM_STRIDE words between its items' blocks, if any.
REFERENCES, SIZE_CLASS, CAPACITY, _PREVIOUS, _NEXT, OWNERS, LENGTH, ITEM_STRIDE, HEADER = range(9)
_NEXT_FREE = OWNERS
ESCAPED = -1

# The heap's words of a context.
_NEXT_IDLE, _BLOCKS, _BYTES, _CALLS, _LARGE_CALLS, _REFUSED, _FREE_LISTS = range(HEAP_WORDS, HEAP_WORDS + 7)
_SIZE_CLASSES = 256
_LENT = _FREE_LISTS + _SIZE_CLASSES  # For each class, how many blocks have escaped and not yet come back.

# Past the first size a heap grows only by what one call needs at once. It keeps up to the second, for a few calls.
_CACHED_BYTES, _MOST_IDLE_BYTES, _CALLS_BETWEEN_TRIMS = 256 * 2**20, 2**30, 64
_SMALL_BYTES = 2**16
_LARGEST_BLOCK = 2**47


def data_of(block: LLValue) -> LLValue:
    return (block + HEADER).cast(PTR)


def foreign_block(fn: LLFunction) -> LLValue:
    """Stands for the block of memory that belongs to the caller."""
    return fn.symbol("tostatic.foreign", WORDS)


def allocate(heap: LLValue, size: Index) -> LLValue:
    """A block with one reference; or null, with the status set. `heap` is the context, here and below."""
    return heap.fn.call("tostatic.allocate", WORDS, heap, size)


def retain(block: LLValue) -> None:
    references = block[REFERENCES]
    with block.fn.when(references > 0):
        block[REFERENCES] = references + 1


def release(heap: LLValue, block: LLValue) -> None:
    heap.fn.call("tostatic.release", None, heap, block)


def unshare(heap: LLValue, block: LLValue, data: LLValue, size: Index) -> LLValue:
    """Trade a reference for the only one to a block with the same data, which is a copy if need be. Or null."""
    return heap.fn.call("tostatic.unshare", WORDS, heap, block, data, size)


def copy_bytes(to: LLValue, source: LLValue, size: Index) -> None:
    to.fn.call("llvm.memcpy.p0.p0.i64", None, to, source, size, False)


def zero_bytes(to: LLValue, size: Index) -> None:
    to.fn.call("llvm.memset.p0.i64", None, to, to.fn.constant(U8, 0), size, False)


def escape(heap: LLValue, block: LLValue) -> None:
    """Give a block one more owner in the host."""
    with heap.fn.when(block[REFERENCES].ne(ESCAPED)):
        _unlink(heap, block)
        block[REFERENCES], block[OWNERS] = ESCAPED, 0
        heap[_LENT + block[SIZE_CLASS]] += 1
    block[OWNERS] += 1


def disown(block: LLValue) -> None:
    block.fn.call("tostatic.disown", None, block)


def new_escaped_block(size: LLValue) -> LLValue:
    """A block with one owner in the host, or null."""
    return size.fn.call("tostatic.new_block", WORDS, size)


def take_context(fn: LLFunction) -> LLValue:
    """An idle context or a new one; null if there is no memory."""
    heap = fn.variable(_idle_heaps(fn)[0].cast(WORDS))
    with fn.if_else(heap.value.eq(0)) as otherwise:
        heap.value = fn.call("calloc", WORDS, _LENT + _SIZE_CLASSES, 8)
        otherwise()
        _idle_heaps(fn)[0] = heap.value[_NEXT_IDLE]
    return heap.value


def take_shortage(heap: LLValue) -> tuple[LLValue, LLValue]:
    """After a failed call: the bytes that it was refused, or 0, and those that it had."""
    refused, heap[_REFUSED] = heap[_REFUSED], 0
    return refused, heap[_BYTES]


def return_context(heap: LLValue, status: LLValue) -> None:
    fn, failed = heap.fn, status.ne(Status.OK)
    with fn.when(failed, unlikely=True):
        cursor = fn.variable(heap[_BLOCKS])
        with fn.loop() as leave_if:
            block = words(cursor.value)
            leave_if(block.eq(0))
            cursor.value = block[_NEXT]
            with fn.when(block[REFERENCES] > 0):
                _push_free(heap, block)
        with fn.when(status.eq(Status.NO_MEMORY)):  # The host needs all that there is.
            fn.call("trim", None, heap, 0)
    with fn.when(heap[_BYTES] > _CACHED_BYTES, unlikely=True):
        is_due = (heap[_LARGE_CALLS] % _CALLS_BETWEEN_TRIMS).eq(0)
        fn.call("trim", None, heap, fn.select(is_due | failed, _CACHED_BYTES, _MOST_IDLE_BYTES))
        heap[_LARGE_CALLS] += 1
    heap[_NEXT_IDLE], _idle_heaps(fn)[0] = _idle_heaps(fn)[0], heap.cast(I64)
    heap[_CALLS] += 1
    with fn.when((heap[_CALLS] % _CALLS_BETWEEN_TRIMS).eq(0), unlikely=True):
        _trim_those_below(heap)


def _trim_those_below(heap: LLValue) -> None:
    """The idle heaps under this one were made for threads that may never call again."""
    fn, cursor = heap.fn, heap.fn.variable(heap[_NEXT_IDLE])
    with fn.loop() as leave_if:
        leave_if(cursor.value.eq(0))
        fn.call("trim", None, words(cursor.value), _CACHED_BYTES)
        cursor.value = words(cursor.value)[_NEXT_IDLE]


@contextmanager
def waiting_for_host(heap: LLValue) -> Iterator[None]:
    """Round a host call: meanwhile the heap takes back its escaped blocks, as an idle one does."""
    _waiting_heap(heap.fn)[0] = heap.cast(I64)
    yield
    _waiting_heap(heap.fn)[0] = 0  # not what it was: that heap may be running again in another thread


def define(module: LLModule) -> None:
    module.zeroed("idle_heaps", 8, export=True)  # The tests look for leaks there.
    module.zeroed("waiting_heap", 8)
    module.table("tostatic.foreign", I64, [ESCAPED] + [0] * (HEADER - 1), export=True)
    with module.function("tostatic.new_block", WORDS, [I64], export=True) as fn:
        _new_block(fn, *fn.arguments)
    with module.function("trim", None, [WORDS, I64]) as fn:
        _trim(fn, *fn.arguments)
    with module.function("tostatic.allocate", WORDS, [WORDS, I64], export=True) as fn:
        _allocate(fn, *fn.arguments)
    with module.function("tostatic.release", None, [WORDS, WORDS], export=True) as fn:
        _release(fn, *fn.arguments)
    with module.function("tostatic.unshare", WORDS, [WORDS, WORDS, PTR, I64], export=True) as fn:
        _unshare(fn, *fn.arguments)
    with module.function("tostatic.disown", None, [WORDS], export=True) as fn:
        _disown(fn, *fn.arguments)


def _idle_heaps(fn: LLFunction) -> LLValue:
    return fn.symbol("idle_heaps", WORDS)


def _waiting_heap(fn: LLFunction) -> LLValue:
    return fn.symbol("waiting_heap", WORDS)


def _size_class(size: LLValue) -> tuple[LLValue, LLValue]:
    """A number and a capacity. There are four classes to each doubling, in whole cache lines."""
    fn = size.fn
    last = minimum(size.cast(U64), _LARGEST_BLOCK + 1).cast(I64) - size.ne(0).cast(I64)
    shift = 61 - fn.call("llvm.ctlz.i64", I64, last | 256, fn.constant(BOOL, 1))
    return 4 * (shift - 6) + (last >> shift), ((last >> shift) + 1) << shift


def _new_block(fn: LLFunction, size: LLValue) -> None:
    size_class, capacity = _size_class(size)
    with fn.when(capacity <= _LARGEST_BLOCK):
        block = words(platform.allocate_aligned(fn, capacity + 8 * HEADER))
        with fn.when(block.eq(0)):
            fn.ret(0)
        platform.prefer_huge_pages(block, capacity)
        block[REFERENCES], block[OWNERS], block[ITEM_STRIDE] = ESCAPED, 1, 0
        block[SIZE_CLASS], block[CAPACITY] = size_class, capacity
        fn.ret(block)
    fn.ret(0)


def _allocate(fn: LLFunction, heap: LLValue, size: LLValue) -> None:
    free_list = heap + _FREE_LISTS + _size_class(size)[0]
    found = fn.variable(words(free_list[0]))
    with fn.if_else(found.value.ne(0)) as otherwise:
        free_list[0] = found.value[_NEXT_FREE]
        otherwise()
        with fn.when((size > _SMALL_BYTES) & (heap[_BYTES] > _CACHED_BYTES)):
            fn.call("trim", None, heap, heap[_BYTES] - size)
        found.value = new_escaped_block(size)
        with fn.when(found.value.eq(0)):
            fn.call("trim", None, heap, 0)
            found.value = new_escaped_block(size)
            with fn.when(found.value.eq(0)):
                heap[STATUS], heap[_REFUSED] = Status.NO_MEMORY, size
                fn.ret(0)
        _link(heap, found.value)
    block = found.value
    block[REFERENCES], block[ITEM_STRIDE] = 1, 0
    fn.ret(block)


def _release(fn: LLFunction, heap: LLValue, block: LLValue) -> None:
    references = block[REFERENCES]
    with fn.when(references > 1):
        block[REFERENCES] = references - 1
    with fn.when(references.eq(1)):
        with each_item(block) as item:
            release(heap, item)
        _push_free(heap, block)


def _unshare(fn: LLFunction, heap: LLValue, block: LLValue, data: LLValue, size: LLValue) -> None:
    with fn.when(block[REFERENCES].eq(1) & data.eq(data_of(block))):
        fn.ret(block)
    with fn.when((copy := allocate(heap, size)).ne(0)):
        copy_bytes(data_of(copy), data, size)
        release(heap, block)
    fn.ret(copy)


def _disown(fn: LLFunction, block: LLValue) -> None:
    """On its last release, a block is recycled by an idle heap that has room and gave out one of its size, or freed."""
    block[OWNERS] -= 1
    with fn.when(block[OWNERS].eq(0)):
        with each_item(block) as item:
            disown(item)
        waiting = _waiting_heap(fn)[0]
        heap = words(fn.select(waiting.ne(0), waiting, _idle_heaps(fn)[0]))
        with fn.when(heap.ne(0)):
            lent = heap + _LENT + block[SIZE_CLASS]
            is_wanted = (lent[0] > 1) & heap[_FREE_LISTS + block[SIZE_CLASS]].eq(0)  # as the next result in a series
            room = fn.select(is_wanted, _MOST_IDLE_BYTES, _CACHED_BYTES)
            with fn.when((lent[0] > 0) & (heap[_BYTES] + block[CAPACITY] <= room)):
                lent[0] -= 1
                _link(heap, block)
                _push_free(heap, block)
                fn.ret()
        platform.free_aligned(block)


@contextmanager
def each_item(block: LLValue) -> Iterator[LLValue]:
    """Loop over the blocks that a list holds."""
    fn, stride = block.fn, block[ITEM_STRIDE]
    with fn.range(0, block[LENGTH] * stride, stride) as position:
        item = words(block[HEADER + position])
        with fn.when(item.ne(0)):
            yield item


def _trim(fn: LLFunction, heap: LLValue, limit: LLValue) -> None:
    """Give free blocks back to the system until the heap is within `limit`. The largest cost least to have again."""
    with fn.range(_SIZE_CLASSES - 1, -1, -1) as size_class, fn.loop() as leave_if:
        free_list = heap + _FREE_LISTS + size_class
        block = words(free_list[0])
        leave_if(block.eq(0) | (heap[_BYTES] <= limit))
        free_list[0] = block[_NEXT_FREE]
        _unlink(heap, block)
        platform.free_aligned(block)


def _push_free(heap: LLValue, block: LLValue) -> None:
    free_list = heap + _FREE_LISTS + block[SIZE_CLASS]
    block[REFERENCES], block[_NEXT_FREE], free_list[0] = 0, free_list[0], block.cast(I64)


def _link(heap: LLValue, block: LLValue) -> None:
    """`_PREVIOUS` is the address of the word that points to a block."""
    first = heap[_BLOCKS]
    block[_PREVIOUS], block[_NEXT], heap[_BLOCKS] = (heap + _BLOCKS).cast(I64), first, block.cast(I64)
    with heap.fn.when(first.ne(0)):
        words(first)[_PREVIOUS] = (block + _NEXT).cast(I64)
    heap[_BYTES] += block[CAPACITY]


def _unlink(heap: LLValue, block: LLValue) -> None:
    previous, following = block[_PREVIOUS], block[_NEXT]
    words(previous)[0] = following
    with heap.fn.when(following.ne(0)):
        words(following)[_PREVIOUS] = previous
    heap[_BYTES] -= block[CAPACITY]
