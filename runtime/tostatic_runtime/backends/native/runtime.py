"""The code that every program shares: entering and leaving a call, the GIL, and NumPy's C interface.

A call starts with the GIL and a little *fuel*. Loops and kernels spend it, and whenever it runs out `refuel`
lets the GIL go and, a few times a second, looks for Ctrl-C. So a short call pays for neither.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from . import heap as memory
from . import jit
from .emit import COLD, Function, Module
from .heap import FUEL, GENERATOR, KEPT, NEXT_SIGNAL_CHECK, PENDING, THREAD_STATE, WORDS, words
from .target import host_target
from .values import I32, I64, PTR, Index, Operand, Value

# Word offsets in objects, from the headers of CPython and of NumPy 2.
PAYLOAD = object.__basicsize__ // 8
_TYPE, _TUPLE_ITEMS = PAYLOAD - 1, tuple.__basicsize__ // 8
ARRAY_DATA, _RANK, ARRAY_SHAPE, ARRAY_STRIDES, _, _DTYPE, _FLAGS, _, _, _ALLOCATOR = range(PAYLOAD, PAYLOAD + 10)
_DENSE_AND_ALIGNED, _OWNS_DATA, _WRITEABLE = 0x101, 0x4, 0x400
_NUMPY_FUNCTIONS = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94}
_GET_ARR_FUNCS = 365
_METH_FASTCALL = 0x80

FIRST_FUEL, _REFILL = 2**15, 2**17
_IMPOSSIBLE_WORK = 2**44  # in elements: NumPy could not have allocated them
_SIGNAL_PERIOD_NS = 50_000_000
_COPIED_BYTES = 4096  # A smaller array is copied to NumPy's memory; a larger one owns a block.


def python_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_address = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
new_capsule = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def builtin(code: jit.Code, name: str, constants: list[object]) -> Callable[..., Any]:
    """An exported `f(constants, arguments, count)` as a Python function, which keeps all that it needs alive."""
    definition = _MethodDefinition(b"run", code[name], _METH_FASTCALL, None)
    create = python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return create(ctypes.addressof(definition), (*constants, code, definition), None)  # type: ignore[no-any-return]


def type_of(pointer: Value) -> Value:
    return words(pointer)[_TYPE].cast(PTR)


def tuple_items(pointer: Value) -> Value:
    return (words(pointer) + _TUPLE_ITEMS).cast(PTR.pointer)


def is_dense_array(item: Value, ndarray: Value, must_be_writable: Value) -> Value:
    """`ndarray` is the type."""
    fn = item.fn
    wanted, found = must_be_writable.cast(I32) * _WRITEABLE | _DENSE_AND_ALIGNED, fn.variable(0, I32)
    with fn.when(type_of(item).eq(ndarray)):
        found.value = (words(item) + _FLAGS).cast(I32.pointer)[0]
    return (found.value & wanted).eq(wanted)


def new_view(dtype: Value, ndarray: Value, rank: int, shape: Value, strides: Value, data: Value) -> Value:
    """A writable ndarray on memory that it does not own, or null."""
    fn = dtype.fn
    fn.call("Py_IncRef", None, dtype)
    arguments = fn.constant(I32, rank), shape, strides, data, fn.constant(I32, _WRITEABLE), fn.constant(PTR, 0)
    return fn.call("PyArray_NewFromDescr", WORDS, ndarray, dtype, *arguments).cast(PTR)


def spend(heap: Value, work: Index) -> None:
    left = heap[FUEL] - work
    heap[FUEL] = left
    with heap.fn.when(left < 0, unlikely=True):
        heap.fn.call("tostatic.refuel", None, heap)


@functools.cache
def library() -> jit.Code:
    return jit.library(host_target(), _define)


def _word_at(address: int, word: int) -> int:
    return ctypes.c_size_t.from_address(address + 8 * word).value


def _numpy_function(position: int) -> int:
    return _word_at(capsule_address(np._core._multiarray_umath._ARRAY_API, None), position)  # type: ignore[attr-defined]


@functools.cache
def numpy_functions() -> dict[str, int]:
    return {name: _numpy_function(position) for name, position in _NUMPY_FUNCTIONS.items()}


def dtype_function(dtype: np.dtype[Any], word: int) -> int:
    """The address in a word of the dtype's `PyArray_ArrFuncs`, which may be null."""
    table_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(_numpy_function(_GET_ARR_FUNCS))
    return _word_at(table_of(dtype), word)


class _Allocator(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, through which a result array owns a frozen block."""

    _fields_ = [("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("functions", ctypes.c_void_p * 5)]


@functools.cache
def allocator() -> object:
    functions = (library()[f"tostatic.{name}"] for name in ("malloc", "calloc", "realloc", "free"))
    handler = _Allocator(b"tostatic", 1, (ctypes.c_void_p * 5)(None, *functions))
    name = ctypes.create_string_buffer(b"mem_handler")
    # Arrays are freed until the very end of the process, so none of this may ever be.
    python_function("Py_IncRef", None, ctypes.py_object)((handler, name, library()))
    return new_capsule(ctypes.addressof(handler), ctypes.addressof(name), None)


def _define(module: Module) -> None:
    memory.define(module)
    module.imports.update(numpy_functions())
    module.declarations["_setjmp"] = "declare i32 @_setjmp(ptr) nonlazybind returns_twice"
    with module.function("attempt", I64, [WORDS, PTR, PTR, PTR, I64], attributes="noinline") as fn:
        heap, body, *arguments = fn.arguments
        with fn.when(fn.call("_setjmp", I32, heap + memory.JUMP_BUFFER).ne(0)):
            fn.ret(0)
        fn.call(body, None, heap, *arguments)
        fn.ret(1)
    for name, (define, result, parameters) in _EXPORTS.items():
        with module.function(f"tostatic.{name}", result, parameters, export=True, attributes=COLD) as fn:
            define(fn, *fn.arguments)


def _call(fn: Function, body: Value, constants: Value, arguments: Value, count: Value) -> None:
    """Run a program's body, which leaves the tuple of its results pending."""
    heap = memory.take_heap(fn)
    with fn.when(heap.eq(0), unlikely=True):
        fn.ret(fn.call("PyErr_NoMemory", PTR))
    heap[FUEL], heap[NEXT_SIGNAL_CHECK], heap[GENERATOR] = FIRST_FUEL, 0, 0
    failed = fn.call("attempt", I64, heap, body, constants, arguments, count).eq(0)
    fn.call("tostatic.hold_gil", None, heap)
    results, kept = heap[PENDING].cast(PTR), heap[KEPT].cast(PTR)
    heap[PENDING], heap[KEPT] = 0, 0
    memory.return_heap(heap, failed)
    fn.call("Py_DecRef", None, kept)
    with fn.when(~failed):
        fn.ret(results)
    fn.call("Py_DecRef", None, results)
    with fn.when(fn.call("PyErr_Occurred", PTR).eq(0)):
        fn.call("PyErr_NoMemory", PTR)
    fn.ret(0)


def _hold_gil(fn: Function, heap: Value) -> None:
    with fn.when(heap[THREAD_STATE].ne(0)):
        fn.call("PyEval_RestoreThread", None, heap[THREAD_STATE].cast(PTR))
        heap[THREAD_STATE], heap[FUEL] = 0, FIRST_FUEL


def _refuel(fn: Function, heap: Value) -> None:
    with fn.when(heap[FUEL] < -_IMPOSSIBLE_WORK):
        memory.abandon(heap)
    clock = fn.stack(I64, 2)
    fn.call("clock_gettime", I32, fn.constant(I32, time.CLOCK_MONOTONIC), clock)
    now, due = clock[0] * 10**9 + clock[1], heap[NEXT_SIGNAL_CHECK]
    with fn.when(now > due):
        heap[NEXT_SIGNAL_CHECK] = now + _SIGNAL_PERIOD_NS
        with fn.when(due.ne(0)):
            fn.call("tostatic.hold_gil", None, heap)
            with fn.when(fn.call("PyErr_CheckSignals", I32).ne(0)):
                memory.abandon(heap)
    with fn.when(heap[THREAD_STATE].eq(0)):
        heap[THREAD_STATE] = fn.call("PyEval_SaveThread", PTR).cast(I64)
    heap[FUEL], heap[GENERATOR] = _REFILL, 0


def _set_pending(fn: Function, heap: Value, new: Value) -> None:
    """The pending tuple is the one being built or read. Its reference is the heap's, so an error cannot leak it."""
    with fn.when(new.eq(0), unlikely=True):
        memory.abandon(heap)
    old = heap[PENDING].cast(PTR)
    heap[PENDING], heap[GENERATOR] = new.cast(I64), 0
    fn.call("Py_DecRef", None, old)


def _begin_tuple(fn: Function, heap: Value, count: Value) -> None:
    fn.call("tostatic.hold_gil", None, heap)
    fn.call("tostatic.set_pending", None, heap, fn.call("PyTuple_New", PTR, count))


def _set_item(fn: Function, heap: Value, position: Value, item: Value) -> None:
    with fn.when(item.eq(0), unlikely=True):
        memory.abandon(heap)
    tuple_items(heap[PENDING])[position] = item


def _invoke(fn: Function, heap: Value, function: Value) -> None:
    """Call with the pending tuple, and make the tuple that is returned pending."""
    operands, heap[PENDING] = heap[PENDING].cast(PTR), 0
    with memory.waiting_for_python(heap):
        results = fn.call("PyObject_CallObject", PTR, function, operands)
        fn.call("Py_DecRef", None, operands)
    fn.call("tostatic.set_pending", None, heap, results)
    fn.ret(tuple_items(heap[PENDING]))


def _fail(fn: Function, heap: Value, function: Value, numbers: Value, count: Value) -> None:
    """Call a function that raises, with some words as bytes."""
    fn.call("tostatic.begin_tuple", None, heap, 1)
    fn.call("tostatic.set_item", None, heap, 0, fn.call("PyBytes_FromStringAndSize", PTR, numbers, 8 * count))
    fn.call("tostatic.invoke", PTR, heap, function)
    memory.abandon(heap)


def _keep(fn: Function, heap: Value, key: Value, item: Value) -> None:
    """Keep an object alive until the call ends or another is kept under the same key."""
    with fn.when(heap[KEPT].eq(0)):
        heap[KEPT] = fn.call("PyDict_New", PTR).cast(I64)
    with fn.when(heap[KEPT].ne(0)), fn.when(fn.call("PyDict_SetItem", I32, heap[KEPT].cast(PTR), key, item).eq(0)):
        fn.ret()
    memory.abandon(heap)


def _accept(fn: Function, heap: Value, item: Value, form: Value, rank: Value) -> None:
    """`item`, or an equal object in the exact form that native code reads. A negative rank means a scalar.

    `form` is a tuple of a type, a dtype and the function that converts whatever does not have them.
    """
    fields, (type, dtype, convert) = words(item), (tuple_items(form)[k] for k in range(3))
    with fn.when(type_of(item).eq(type)):
        with fn.when(rank < 0):
            fn.ret(item)
        flags, found_rank = ((fields + word).cast(I32.pointer)[0] for word in (_FLAGS, _RANK))
        is_dense = (flags & _DENSE_AND_ALIGNED).eq(_DENSE_AND_ALIGNED)
        with fn.when(is_dense & found_rank.cast(I64).eq(rank) & fields[_DTYPE].cast(PTR).eq(dtype)):
            fn.ret(item)
    converted = fn.call("PyObject_CallOneArg", PTR, convert, item)
    with fn.when(converted.eq(0)):
        memory.abandon(heap)
    fn.call("tostatic.keep", None, heap, convert, converted)
    fn.call("Py_DecRef", None, converted)
    fn.ret(converted)


def _new_array(fn: Function, heap: Value, form: Value, rank: Value, shape: Value, *contents: Value) -> None:
    """An ndarray of `size` bytes from `data`, or null. It takes `block` over if nothing else needs that.

    `form` is a tuple of the ndarray type, a dtype and the allocator.
    """
    given, data, size = contents
    type, dtype, handler = (tuple_items(form)[k] for k in range(3))
    is_alone = given[memory.REFERENCES].eq(1) & data.eq(memory.data_of(given)) & (2 * size > given[memory.CAPACITY])
    takes, taken = size > _COPIED_BYTES, fn.variable(given)
    with fn.when(takes & ~is_alone):  # Fresh pages from `malloc` would cost several times the copy.
        taken.value = memory.allocate(heap, size)
        memory.copy_bytes(memory.data_of(taken.value), data, size)
    block, null = taken.value, fn.constant(PTR, 0)
    memory_and_flags: tuple[Operand, ...] = fn.select(takes, memory.data_of(block), null), takes.cast(I32) * _WRITEABLE
    fn.call("Py_IncRef", None, dtype)
    array = fn.call("PyArray_NewFromDescr", WORDS, type, dtype, rank.cast(I32), shape, null, *memory_and_flags, null)
    with fn.when(array.ne(0)), fn.if_else(takes) as otherwise:
        memory.freeze(heap, block)
        fn.call("Py_IncRef", None, handler)
        array[_ALLOCATOR] = handler.cast(I64)
        (array + _FLAGS).cast(I32.pointer)[0] |= _OWNS_DATA
        otherwise()
        memory.copy_bytes(array[ARRAY_DATA].cast(PTR), data, size)
    fn.ret(array)


def _malloc(fn: Function, context: Value, size: Value) -> None:
    block = memory.new_frozen_block(size)
    fn.ret(fn.select(block.eq(0), fn.constant(PTR, 0), memory.data_of(block)))


def _calloc(fn: Function, context: Value, count: Value, size: Value) -> None:
    data = fn.call("tostatic.malloc", PTR, context, count * size)
    with fn.when(data.ne(0)):
        memory.zero_bytes(data, count * size)
    fn.ret(data)


def _realloc(fn: Function, context: Value, old: Value, size: Value) -> None:
    data = fn.call("tostatic.malloc", PTR, context, size)
    with fn.when(data.ne(0) & old.ne(0)):
        memory.copy_bytes(data, old, fn.minimum(size, (words(old) - memory.HEADER)[memory.CAPACITY]))
        fn.call("tostatic.free", None, context, old, size)
    fn.ret(data)


def _free(fn: Function, context: Value, data: Value, size: Value) -> None:
    with fn.when(data.ne(0)):
        memory.disown(words(data) - memory.HEADER)


_EXPORTS: dict[str, tuple[Callable[..., None], Any, list[Any]]] = {
    "call": (_call, PTR, [PTR, PTR, PTR, I64]),
    "hold_gil": (_hold_gil, None, [WORDS]),
    "refuel": (_refuel, None, [WORDS]),
    "set_pending": (_set_pending, None, [WORDS, PTR]),
    "begin_tuple": (_begin_tuple, None, [WORDS, I64]),
    "set_item": (_set_item, None, [WORDS, I64, PTR]),
    "invoke": (_invoke, PTR.pointer, [WORDS, PTR]),
    "fail": (_fail, None, [WORDS, PTR, WORDS, I64]),
    "keep": (_keep, None, [WORDS, PTR, PTR]),
    "accept": (_accept, PTR, [WORDS, PTR, PTR, I64]),
    "new_array": (_new_array, PTR, [WORDS, PTR, I64, WORDS, WORDS, PTR, I64]),
    "malloc": (_malloc, PTR, [PTR, I64]),
    "calloc": (_calloc, PTR, [PTR, I64, I64]),
    "realloc": (_realloc, PTR, [PTR, PTR, I64]),
    "free": (_free, None, [PTR, PTR, I64]),
}
