"""The memory of a running program: counted blocks, recycled by size.

Each call has a heap to itself, so nothing here needs a lock; idle heaps wait in a stack that the GIL guards.
A heap knows all its blocks, so a call that fails just jumps out and takes them all back.

A block that is handed to Python is *frozen*: it leaves its heap, programs no longer count their references to it,
and its Python owners count theirs in `OWNERS`.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from .emit import Function, Module
from .values import BOOL, I32, I64, PTR, U8, U64, Index, Value

WORDS = I64.pointer

# The words of a block's header. A list has LENGTH slots, and ITEM_STRIDE words between its items' blocks, if any.
REFERENCES, SIZE_CLASS, CAPACITY, _PREVIOUS, _NEXT, OWNERS, LENGTH, ITEM_STRIDE, HEADER = range(9)
_NEXT_FREE = OWNERS
FROZEN = -1

# The words of a heap.
_NEXT_IDLE, _BLOCKS, _BYTES, _LARGE_CALLS, FUEL, THREAD_STATE, NEXT_SIGNAL_CHECK, KEPT, PENDING = range(9)
GENERATOR, GENERATOR_STATE, JUMP_BUFFER = range(9, 12)  # The first is cleared whenever another thread may have run.
_FREE_LISTS, _SIZE_CLASSES = JUMP_BUFFER + 71, 256
_LENT = _FREE_LISTS + _SIZE_CLASSES  # For each class, how many blocks were frozen and have not been made good.

# Past the first size a heap grows only by what one call needs at once. It keeps up to the second, for a few calls.
_CACHED_BYTES, _MOST_IDLE_BYTES, _CALLS_BETWEEN_TRIMS = 256 * 2**20, 2**30, 64
_HUGE_BYTES = 4 * 2**20  # From here on NumPy asks for huge pages too.
_SMALL_BYTES = 2**16
_LARGEST_BLOCK = 2**47


def words(pointer: Value) -> Value:
    return pointer.cast(WORDS)


def data_of(block: Value) -> Value:
    return (block + HEADER).cast(PTR)


def foreign_block(fn: Function) -> Value:
    """Stands for the block of memory that belongs to the caller."""
    return fn.symbol("tostatic.foreign", WORDS)


def allocate(heap: Value, size: Index) -> Value:
    return heap.fn.call("tostatic.allocate", WORDS, heap, size)


def retain(block: Value) -> None:
    references = block[REFERENCES]
    with block.fn.when(references > 0):
        block[REFERENCES] = references + 1


def release(heap: Value, block: Value) -> None:
    heap.fn.call("tostatic.release", None, heap, block)


def own(heap: Value, block: Value, data: Value, size: Index) -> Value:
    """Trade a reference for the only one to a block with the same data, which is a copy if need be."""
    return heap.fn.call("tostatic.own", WORDS, heap, block, data, size)


def copy_bytes(to: Value, source: Value, size: Index) -> None:
    to.fn.call("llvm.memcpy.p0.p0.i64", None, to, source, size, False)


def zero_bytes(to: Value, size: Index) -> None:
    to.fn.call("llvm.memset.p0.i64", None, to, to.fn.constant(U8, 0), size, False)


def abandon(heap: Value) -> None:
    """Leave the call, with a Python exception set or else as out of memory."""
    heap.fn.call("_longjmp", None, heap + JUMP_BUFFER, heap.fn.constant(I32, 1))
    heap.fn.unreachable()


def freeze(heap: Value, block: Value) -> None:
    """Give a block one more owner in Python."""
    with heap.fn.when(block[REFERENCES].ne(FROZEN)):
        _unlink(heap, block)
        block[REFERENCES], block[OWNERS] = FROZEN, 0
        heap[_LENT + block[SIZE_CLASS]] += 1
    block[OWNERS] += 1


def disown(block: Value) -> None:
    block.fn.call("tostatic.disown", None, block)


def new_frozen_block(size: Value) -> Value:
    """A block with one owner in Python, or null."""
    return size.fn.call("tostatic.new_block", WORDS, size)


def take_heap(fn: Function) -> Value:
    """An idle heap or a new one; null if there is no memory."""
    heap = fn.variable(_idle_heaps(fn)[0].cast(WORDS))
    with fn.if_else(heap.value.eq(0)) as otherwise:
        heap.value = fn.call("calloc", WORDS, _LENT + _SIZE_CLASSES, 8)
        otherwise()
        _idle_heaps(fn)[0] = heap.value[_NEXT_IDLE]
    return heap.value


def return_heap(heap: Value, failed: Value) -> None:
    fn = heap.fn
    with fn.when(failed, unlikely=True):
        cursor = fn.variable(heap[_BLOCKS])
        with fn.loop() as leave_if:
            block = words(cursor.value)
            leave_if(block.eq(0))
            cursor.value = block[_NEXT]
            with fn.when(block[REFERENCES] > 0):
                _shelve(heap, block)
        with fn.when(fn.call("PyErr_Occurred", PTR).eq(0)):  # Out of memory, so Python needs all that there is.
            fn.call("trim", None, heap, 0)
    with fn.when(heap[_BYTES] > _CACHED_BYTES, unlikely=True):
        is_due = (heap[_LARGE_CALLS] % _CALLS_BETWEEN_TRIMS).eq(0)
        fn.call("trim", None, heap, fn.select(is_due | failed, _CACHED_BYTES, _MOST_IDLE_BYTES))
        heap[_LARGE_CALLS] += 1
    heap[_NEXT_IDLE], _idle_heaps(fn)[0] = _idle_heaps(fn)[0], heap.cast(I64)


@contextmanager
def waiting_for_python(heap: Value) -> Iterator[None]:
    """Round a callback: meanwhile the heap takes back its frozen blocks, as an idle one does. Nothing may jump out."""
    _waiting_heap(heap.fn)[0] = heap.cast(I64)
    yield
    _waiting_heap(heap.fn)[0] = 0  # not what it was: that heap may be running again in another thread


def define(module: Module) -> None:
    module.zeroed("idle_heaps", 8)
    module.zeroed("waiting_heap", 8)
    module.table("tostatic.foreign", I64, [FROZEN] + [0] * (HEADER - 1), export=True)
    with module.function("tostatic.new_block", WORDS, [I64], export=True) as fn:
        _new_block(fn, *fn.arguments)
    with module.function("trim", None, [WORDS, I64]) as fn:
        _trim(fn, *fn.arguments)
    with module.function("tostatic.allocate", WORDS, [WORDS, I64], export=True) as fn:
        _allocate(fn, *fn.arguments)
    with module.function("tostatic.release", None, [WORDS, WORDS], export=True) as fn:
        _release(fn, *fn.arguments)
    with module.function("tostatic.own", WORDS, [WORDS, WORDS, PTR, I64], export=True) as fn:
        _own(fn, *fn.arguments)
    with module.function("tostatic.disown", None, [WORDS], export=True) as fn:
        _disown(fn, *fn.arguments)


def _idle_heaps(fn: Function) -> Value:
    return fn.symbol("idle_heaps", WORDS)


def _waiting_heap(fn: Function) -> Value:
    return fn.symbol("waiting_heap", WORDS)


def _size_class(size: Value) -> tuple[Value, Value]:
    """A number and a capacity. There are four classes to each doubling, in whole cache lines."""
    fn = size.fn
    last = fn.minimum(size.cast(U64), _LARGEST_BLOCK + 1).cast(I64) - size.ne(0).cast(I64)
    shift = 61 - fn.call("llvm.ctlz.i64", I64, last | 256, fn.constant(BOOL, 1))
    return 4 * (shift - 6) + (last >> shift), ((last >> shift) + 1) << shift


def _new_block(fn: Function, size: Value) -> None:
    size_class, capacity = _size_class(size)
    found = fn.stack(WORDS)
    with fn.when(capacity <= _LARGEST_BLOCK), fn.when(fn.call("posix_memalign", I32, found, 64, capacity + 64).eq(0)):
        block = found[0]
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with fn.when(capacity >= _HUGE_BYTES):
                page = (block.cast(I64) + mmap.PAGESIZE) & -mmap.PAGESIZE
                fn.call("madvise", I32, page.cast(PTR), capacity - mmap.PAGESIZE, fn.constant(I32, mmap.MADV_HUGEPAGE))
        block[REFERENCES], block[OWNERS], block[ITEM_STRIDE] = FROZEN, 1, 0
        block[SIZE_CLASS], block[CAPACITY] = size_class, capacity
        fn.ret(block)
    fn.ret(0)


def _allocate(fn: Function, heap: Value, size: Value) -> None:
    shelf = heap + _FREE_LISTS + _size_class(size)[0]
    found = fn.variable(words(shelf[0]))
    with fn.if_else(found.value.ne(0)) as otherwise:
        shelf[0] = found.value[_NEXT_FREE]
        otherwise()
        with fn.when((size > _SMALL_BYTES) & (heap[_BYTES] > _CACHED_BYTES)):
            fn.call("trim", None, heap, heap[_BYTES] - size)
        found.value = new_frozen_block(size)
        with fn.when(found.value.eq(0)):
            fn.call("trim", None, heap, 0)
            found.value = new_frozen_block(size)
            with fn.when(found.value.eq(0)):
                abandon(heap)
        _link(heap, found.value)
    block = found.value
    block[REFERENCES], block[ITEM_STRIDE] = 1, 0
    fn.ret(block)


def _release(fn: Function, heap: Value, block: Value) -> None:
    references = block[REFERENCES]
    with fn.when(references > 1):
        block[REFERENCES] = references - 1
    with fn.when(references.eq(1)):
        with each_item(block) as item:
            release(heap, item)
        _shelve(heap, block)


def _own(fn: Function, heap: Value, block: Value, data: Value, size: Value) -> None:
    with fn.when(block[REFERENCES].eq(1) & data.eq(data_of(block))):
        fn.ret(block)
    copy = allocate(heap, size)
    copy_bytes(data_of(copy), data, size)
    release(heap, block)
    fn.ret(copy)


def _disown(fn: Function, block: Value) -> None:
    """When its last owner goes, a block joins a heap at rest that has room, and has lent one of its size."""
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
                _shelve(heap, block)
                fn.ret()
        fn.call("free", None, block)


@contextmanager
def each_item(block: Value) -> Iterator[Value]:
    """Loop over the blocks that a list holds."""
    fn, stride = block.fn, block[ITEM_STRIDE]
    with fn.range(0, block[LENGTH] * stride, stride) as position:
        item = words(block[HEADER + position])
        with fn.when(item.ne(0)):
            yield item


def _trim(fn: Function, heap: Value, limit: Value) -> None:
    """Give free blocks back to the system until the heap is within `limit`. The largest cost least to have again."""
    with fn.range(_SIZE_CLASSES - 1, -1, -1) as size_class, fn.loop() as leave_if:
        shelf = heap + _FREE_LISTS + size_class
        block = words(shelf[0])
        leave_if(block.eq(0) | (heap[_BYTES] <= limit))
        shelf[0] = block[_NEXT_FREE]
        _unlink(heap, block)
        fn.call("free", None, block)


def _shelve(heap: Value, block: Value) -> None:
    shelf = heap + _FREE_LISTS + block[SIZE_CLASS]
    block[REFERENCES], block[_NEXT_FREE], shelf[0] = 0, shelf[0], block.cast(I64)


def _link(heap: Value, block: Value) -> None:
    """`_PREVIOUS` is the address of the word that points to a block."""
    first = heap[_BLOCKS]
    block[_PREVIOUS], block[_NEXT], heap[_BLOCKS] = (heap + _BLOCKS).cast(I64), first, block.cast(I64)
    with heap.fn.when(first.ne(0)):
        words(first)[_PREVIOUS] = (block + _NEXT).cast(I64)
    heap[_BYTES] += block[CAPACITY]


def _unlink(heap: Value, block: Value) -> None:
    previous, following = block[_PREVIOUS], block[_NEXT]
    words(previous)[0] = following
    with heap.fn.when(following.ne(0)):
        words(following)[_PREVIOUS] = previous
    heap[_BYTES] -= block[CAPACITY]
