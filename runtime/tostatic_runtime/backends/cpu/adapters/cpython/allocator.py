"""A NumPy allocator, through which a result array owns a block that has escaped from a heap."""

from __future__ import annotations

import ctypes

from ...jit import linking
from ...llvm.builder import COLD, LLFunction, LLModule
from ...llvm.indices import minimum
from ...llvm.values import I64, PTR, LLValue
from ...runtime import heap
from ...runtime.context import words
from ...runtime.numpy_c import python_function

new_capsule = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class _DataMemHandler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = [("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("functions", ctypes.c_void_p * 5)]


def handler(code: linking.Code) -> object:
    functions = (code[f"tostatic.{name}"] for name in _FUNCTIONS)
    table = _DataMemHandler(b"tostatic", 1, (ctypes.c_void_p * 5)(None, *functions))
    name = ctypes.create_string_buffer(b"mem_handler")
    # Arrays are freed until the very end of the process, so none of this may ever be.
    python_function("Py_IncRef", None, ctypes.py_object)((table, name, code))
    return new_capsule(ctypes.addressof(table), ctypes.addressof(name), None)


def define(module: LLModule) -> None:
    for name, (emit, result, parameters) in _FUNCTIONS.items():
        with module.function(f"tostatic.{name}", result, [PTR, *parameters], export=True, attributes=COLD) as fn:
            emit(fn, *fn.arguments)  # type: ignore[operator]


def _malloc(fn: LLFunction, state: LLValue, size: LLValue) -> None:
    block = heap.new_escaped_block(size)
    fn.ret(fn.select(block.eq(0), fn.constant(PTR, 0), heap.data_of(block)))


def _calloc(fn: LLFunction, state: LLValue, count: LLValue, size: LLValue) -> None:
    data = fn.call("tostatic.malloc", PTR, state, count * size)
    with fn.when(data.ne(0)):
        heap.zero_bytes(data, count * size)
    fn.ret(data)


def _realloc(fn: LLFunction, state: LLValue, old: LLValue, size: LLValue) -> None:
    data = fn.call("tostatic.malloc", PTR, state, size)
    with fn.when(data.ne(0) & old.ne(0)):
        heap.copy_bytes(data, old, minimum(size, (words(old) - heap.HEADER)[heap.CAPACITY]))
        fn.call("tostatic.free", None, state, old, size)
    fn.ret(data)


def _free(fn: LLFunction, state: LLValue, data: LLValue, size: LLValue) -> None:
    with fn.when(data.ne(0)):
        heap.disown(words(data) - heap.HEADER)


_FUNCTIONS = {
    "malloc": (_malloc, PTR, [I64]),
    "calloc": (_calloc, PTR, [I64, I64]),
    "realloc": (_realloc, PTR, [PTR, I64]),
    "free": (_free, None, [PTR, I64]),
}
