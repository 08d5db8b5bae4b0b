"""The generated code that every program shares: the builtin function that calls one, and the hooks of its context.

A call starts with the GIL. When its first budget of work runs out it lets the GIL go, and from then on it looks for
Ctrl-C a few times a second. So a short call pays for neither. The GIL also guards the idle contexts.
"""

from __future__ import annotations

import functools

from ... import platform
from ...jit import linking
from ...llvm.builder import COLD, LLFunction, LLModule
from ...llvm.indices import maximum
from ...llvm.target import host_target
from ...llvm.values import I32, I64, PTR, LLValue
from ...runtime import context as fields
from ...runtime import core, heap, numpy_c
from ...runtime.context import (
    BUDGET,
    FIRST_BUDGET,
    GENERATOR,
    GENERATOR_STATE,
    MAY_BE_INTERRUPTED,
    STATUS,
    WORDS,
    Status,
    words,
)
from . import allocator, marshalling, objects
from .marshalling import DECLINED, fail_if
from .objects import CALLEE, INPUTS, KEPT, NEXT_SIGNAL_CHECK, OUT_OF_MEMORY, OUTPUTS, TABLE, THREAD_STATE, tuple_items

_NUMPY_FUNCTIONS = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94}  # by their places in NumPy's table
_SIGNAL_PERIOD_NS = 50_000_000
_HOOKS = {
    fields.POLL_HOOK: "poll_hook",
    fields.INTERRUPT_HOOK: "interrupt_hook",
    fields.CALL_HOOK: "call_hook",
    fields.CATCH_HOOK: "catch_hook",
    fields.GENERATOR_HOOK: "generator_hook",
}


@functools.cache
def library() -> linking.Code:
    return linking.library(host_target(), _define)


@functools.cache
def array_allocator() -> object:
    return allocator.handler(library())


def _define(module: LLModule) -> None:
    module.imports.update({name: numpy_c.api_function(position) for name, position in _NUMPY_FUNCTIONS.items()})
    core.define(module)
    allocator.define(module)
    marshalling.define(module)
    with module.function("hold_gil", None, [WORDS], attributes=COLD) as fn:
        _hold_gil(fn, *fn.arguments)
    with module.function("poll_hook", I64, [WORDS], attributes=COLD) as fn:
        _poll(fn, *fn.arguments)
    with module.function("interrupt_hook", I64, [WORDS], attributes=COLD) as fn:
        _check_signals(fn, *fn.arguments)
    with module.function("catch_hook", I64, [WORDS, WORDS], attributes=COLD) as fn:
        _catch(fn, *fn.arguments)
    with module.function("call_hook", I64, [WORDS, I64, WORDS], attributes=COLD) as fn:
        _call_host(fn, *fn.arguments)
    with module.function("generator_hook", I64, [WORDS, PTR], attributes=COLD) as fn:
        _find_generator_state(fn, *fn.arguments)
    with module.function("run", I64, [WORDS, WORDS, PTR.pointer, PTR.pointer], attributes=COLD) as fn:
        _run(fn, *fn.arguments)
    with module.function("tostatic.builtin", PTR, [PTR, PTR.pointer, I64], export=True, attributes=COLD) as fn:
        _builtin(fn, *fn.arguments)


def _builtin(fn: LLFunction, owner: LLValue, arguments: LLValue, count: LLValue) -> None:
    """A `METH_FASTCALL` function. `owner` is a tuple that starts with the program's table, as an ndarray."""
    table, results = words(words(tuple_items(owner)[0])[objects.ARRAY_DATA]), fn.stack(PTR)
    with fn.when(count.eq(table[INPUTS])):
        with fn.when((context := heap.take_context(fn)).eq(0)):
            fn.ret(fn.call("PyErr_NoMemory", PTR))
        _prepare(context, table)
        status = fn.call("run", I64, context, table, arguments, results)
        kept, context[KEPT] = context[KEPT].cast(PTR), 0
        shortage = heap.take_shortage(context)
        heap.return_context(context, maximum(status, Status.OK))
        fn.call("Py_DecRef", None, kept)
        with fn.when(status.eq(Status.OK)):
            fn.ret(results[0])
        with fn.when(status.ne(DECLINED)):
            with fn.when(fn.call("PyErr_Occurred", PTR).eq(0)):
                record = fn.stack(I64, 3)
                record[0], record[1], record[2] = OUT_OF_MEMORY, *shortage
                _raise_failure(table, record.cast(I64))
            fn.ret(0)
    fn.ret(
        fn.call("PyObject_Vectorcall", PTR, table[objects.FALLBACK].cast(PTR), arguments, count, fn.constant(PTR, 0))
    )


def _prepare(context: LLValue, table: LLValue) -> None:
    fn = context.fn
    context[TABLE], context[fields.CONSTANTS] = table.cast(I64), table[objects.CONSTANT_ARRAYS]
    context[BUDGET], context[NEXT_SIGNAL_CHECK], context[GENERATOR] = FIRST_BUDGET, 0, 0
    context[MAY_BE_INTERRUPTED] = 0
    context[fields.RECURSION_LIMIT] = fn.call("Py_GetRecursionLimit", I32).cast(I64)
    for word, name in _HOOKS.items():
        context[word] = fn.symbol(name).cast(I64)


def _run(fn: LLFunction, context: LLValue, table: LLValue, arguments: LLValue, results: LLValue) -> None:
    """Gives a status, with the GIL held. Leaves the tuple of results in `results`, or else perhaps an exception set."""
    with fn.when((block := heap.allocate(context, 8 * table[objects.RECORD_WORDS])).eq(0)):
        fn.ret(Status.NO_MEMORY)
    record = words(heap.data_of(block))
    outputs = record + table[objects.ARGUMENT_WORDS]
    status = fn.variable(fn.call("unpack", I64, context, table + INPUTS, arguments, record, 0))
    with fn.when(status.value.eq(Status.OK)):
        status.value = fn.call(table[CALLEE].cast(PTR), I64, context, record, outputs)
        fn.call("hold_gil", None, context)
    with fn.when(status.value.eq(Status.OK)):
        results[0] = fn.call("pack", PTR, context, table + OUTPUTS, outputs, arguments)
        status.value = fn.select(results[0].eq(0), Status.NO_MEMORY, Status.OK)
    with fn.when(status.value.eq(Status.CHECK_FAILED)):
        _raise_failure(words(context[TABLE]), context[fields.ERROR_RECORD])
    heap.release(context, block)
    fn.ret(status.value)


def _raise_failure(table: LLValue, record: LLValue) -> None:
    """Set the Python exception that an error record describes."""
    fn = table.fn
    with fn.when((address := fn.call("PyLong_FromLongLong", PTR, record)).ne(0)):
        fn.call("PyObject_CallOneArg", PTR, table[objects.RAISE_FAILURE].cast(PTR), address)
        fn.call("Py_DecRef", None, address)


def _catch(fn: LLFunction, context: LLValue, item: LLValue) -> None:
    """A failed check whose error is not wanted never reaches Python."""
    with fn.when(context[STATUS].eq(Status.CHECK_FAILED)):
        with fn.when(item.ne(0)):
            fn.call("hold_gil", None, context)
            _raise_failure(words(context[TABLE]), context[fields.ERROR_RECORD])
        heap.release(context, words(context[fields.ERROR_RECORD]) - heap.HEADER)
        with fn.when(item.eq(0)):
            fn.ret(Status.OK)
    fn.call("hold_gil", None, context)
    context[GENERATOR] = 0
    with fn.when(item.eq(0)):
        fn.call("PyErr_Clear", None)
        fn.ret(Status.OK)
    error = _taken_exception(fn)
    context[STATUS] = status = fn.call("hold_object", I64, context, error, item)
    fn.call("Py_DecRef", None, error)
    fn.ret(status)


def _taken_exception(fn: LLFunction) -> LLValue:
    """Clear the exception that is set, and give it with its traceback."""
    triple = fn.stack(PTR, 3)
    fn.call("PyErr_Fetch", None, triple, triple + 1, triple + 2)
    fn.call("PyErr_NormalizeException", None, triple, triple + 1, triple + 2)
    with fn.when(triple[2].ne(0)):
        fn.call("PyException_SetTraceback", I32, triple[1], triple[2])
    fn.call("Py_DecRef", None, triple[0])
    fn.call("Py_DecRef", None, triple[2])
    return triple[1]


def _hold_gil(fn: LLFunction, context: LLValue) -> None:
    with fn.when(context[THREAD_STATE].ne(0)):
        fn.call("PyEval_RestoreThread", None, context[THREAD_STATE].cast(PTR))
        context[THREAD_STATE], context[BUDGET] = 0, FIRST_BUDGET


def _poll(fn: LLFunction, context: LLValue) -> None:
    now, due = platform.monotonic_nanoseconds(fn), context[NEXT_SIGNAL_CHECK]
    with fn.when(now > due):
        context[NEXT_SIGNAL_CHECK] = now + _SIGNAL_PERIOD_NS
        context[MAY_BE_INTERRUPTED] |= due.ne(0).cast(I64)
    with fn.when(context[THREAD_STATE].eq(0)):
        context[THREAD_STATE] = fn.call("PyEval_SaveThread", PTR).cast(I64)
    fn.ret(Status.OK)


def _check_signals(fn: LLFunction, context: LLValue) -> None:
    had_let_go = context[THREAD_STATE].ne(0)
    fn.call("hold_gil", None, context)
    context[MAY_BE_INTERRUPTED] = context[GENERATOR] = 0
    fail_if(fn.call("PyErr_CheckSignals", I32).ne(0), context, Status.HOST_FAILED)
    with fn.when(_is_error_held(context)):
        answer = fn.call("PyObject_CallNoArgs", PTR, words(context[TABLE])[objects.RAISE_HELD].cast(PTR))
        fail_if(answer.eq(0), context, Status.HOST_FAILED)
        fn.call("Py_DecRef", None, answer)
    with fn.when(had_let_go):
        context[THREAD_STATE] = fn.call("PyEval_SaveThread", PTR).cast(I64)
    fn.ret(Status.OK)


def _is_error_held(context: LLValue) -> LLValue:
    return objects.length_of_list(words(context[TABLE])[objects.HELD_ERRORS]).ne(0)


def _call_host(fn: LLFunction, context: LLValue, number: LLValue, record: LLValue) -> None:
    fn.call("hold_gil", None, context)
    call, results = words(words(context[TABLE])[objects.HOST_CALLS]) + number * objects.CALL_WORDS, fn.stack(PTR)
    operands = fn.call("pack", PTR, context, call + INPUTS, record, fn.constant(PTR.pointer, 0))
    fail_if(operands.eq(0), context)
    with heap.waiting_for_host(context):
        results[0] = fn.call("PyObject_CallObject", PTR, call[CALLEE].cast(PTR), operands)
        fn.call("Py_DecRef", None, operands)
    context[GENERATOR] = 0
    context[MAY_BE_INTERRUPTED] |= _is_error_held(context).cast(I64)
    with fn.when(results[0].eq(0)):
        fail_if(fn.call("PyErr_ExceptionMatches", I32, call[objects.ABORTED_BY].cast(PTR)).ne(0), context)
        fail_if(fn.value(True), context, Status.HOST_FAILED)
    given = fn.select(call[objects.IS_BARE].ne(0), results, tuple_items(results[0]))
    context[STATUS] = status = fn.call("unpack", I64, context, call + OUTPUTS, given, record, 1)
    with heap.waiting_for_host(context):
        fn.call("Py_DecRef", None, results[0])
    fn.ret(status)


def _find_generator_state(fn: LLFunction, context: LLValue, generator: LLValue) -> None:
    """Once its lock has been free, no other thread can draw for as long as this one keeps the GIL."""
    table, state = words(context[TABLE]), fn.variable(0)
    with fn.when(objects.type_of(generator).eq(table[objects.GENERATOR_TYPE])):
        fn.call("hold_gil", None, context)
        handles = fn.call("PyObject_CallOneArg", PTR, table[objects.GENERATOR_HANDLES].cast(PTR), generator)
        fail_if(handles.eq(0), context)
        state.value = fn.call("PyLong_AsLongLong", I64, tuple_items(handles)[0])
        answer = fn.variable(fn.call("PyObject_CallNoArgs", PTR, tuple_items(handles)[1]))
        with fn.when(answer.value.ne(0)):
            fn.call("Py_DecRef", None, answer.value)
            answer.value = fn.call("PyObject_CallNoArgs", PTR, tuple_items(handles)[2])
        fn.call("Py_DecRef", None, answer.value)
        fn.call("Py_DecRef", None, handles)
        fail_if(answer.value.eq(0), context)
    context[GENERATOR], context[GENERATOR_STATE] = generator.cast(I64), state.value
    fn.ret(Status.OK)
