"""Generated code that fills records from Python objects, and makes objects of records, as a table of items says."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...llvm.builder import COLD, LLFunction, LLModule
from ...llvm.values import F64, I32, I64, PTR, U8, LLValue
from ...runtime import heap
from ...runtime.context import BLOCK, DATA, SHAPE, STATUS, WORDS, Status, words
from ...runtime.numpy_c import PAYLOAD
from . import objects
from .objects import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_RANK,
    CONVERT,
    DTYPE,
    FLAGS,
    FORM,
    ITEMSIZE,
    KEPT,
    RANK,
    TYPE,
    WRITEABLE,
    Form,
    int_field,
    tuple_items,
    type_of,
)

DECLINED = -1  # in the place of a status
_COPIED_BYTES = 4096  # A smaller array is copied to NumPy's memory; a larger one owns a block.


def define(module: LLModule) -> None:
    with module.function("keep", I64, [WORDS, PTR, PTR], attributes=COLD) as fn:
        _keep(fn, *fn.arguments)
    with module.function("hold_object", I64, [WORDS, PTR, WORDS], attributes=COLD) as fn:
        _hold_object(fn, *fn.arguments)
    with module.function("unpack", I64, [WORDS, WORDS, PTR.pointer, WORDS, I64], attributes=COLD) as fn:
        _unpack(fn, *fn.arguments)
    with module.function("new_array", PTR, [WORDS, WORDS, WORDS, WORDS, PTR], attributes=COLD) as fn:
        _new_array(fn, *fn.arguments)
    with module.function("pack", PTR, [WORDS, WORDS, WORDS, PTR.pointer], attributes=COLD) as fn:
        _pack(fn, *fn.arguments)
    with module.function("tostatic.list_free", None, [PTR], export=True, attributes=COLD) as fn:
        heap.disown(fn.call("PyCapsule_GetPointer", WORDS, fn.arguments[0], fn.constant(PTR, 0)))


def fail_if(condition: LLValue, context: LLValue, status: Status = Status.ABORTED) -> None:
    """Return a status that says that a Python exception is set."""
    with condition.fn.when(condition, unlikely=True):
        context[STATUS] = status
        condition.fn.ret(status)


@contextlib.contextmanager
def _each_item(side: LLValue, record: LLValue) -> Iterator[tuple[LLValue, LLValue, LLValue]]:
    """The position of each, its description and its words."""
    fn, cursor = side.fn, side.fn.variable(record)
    with fn.range(0, side[0]) as position:
        described, item = words(side[1]) + position * objects.ITEM_WORDS, cursor.value
        cursor.value = item + described[objects.WIDTH]
        yield position, described, item


def _keep(fn: LLFunction, context: LLValue, key: LLValue, kept: LLValue) -> None:
    """Keep an object alive until the call ends or another is kept under the same key."""
    with fn.when(context[KEPT].eq(0)):
        context[KEPT] = fn.call("PyDict_New", PTR).cast(I64)
    fail_if(context[KEPT].eq(0), context)
    fail_if(fn.call("PyDict_SetItem", I32, context[KEPT].cast(PTR), key, kept).ne(0), context)
    fn.ret(Status.OK)


def _hold_object(fn: LLFunction, context: LLValue, held: LLValue, item: LLValue) -> None:
    """Give an object a block. It is kept under the block's address, so it goes when that is used for another."""
    with fn.when((block := heap.allocate(context, 0)).eq(0)):
        fn.ret(Status.NO_MEMORY)
    item[DATA], item[BLOCK] = held.cast(I64), block.cast(I64)
    fail_if((key := fn.call("PyLong_FromVoidPtr", PTR, block)).eq(0), context)
    status = fn.call("keep", I64, context, key, held)
    fn.call("Py_DecRef", None, key)
    fn.ret(status)


def _unpack(fn: LLFunction, context: LLValue, side: LLValue, given: LLValue, record: LLValue, copies: LLValue) -> None:
    """Arrays are borrowed, unless it `copies` them to blocks: then neither side sees the other reuse its memory."""
    with _each_item(side, record) as (position, described, item):
        form, found = described[FORM], words(_accepted(context, described, given[position]))
        with fn.if_else(form.eq(Form.ARRAY)) as otherwise:
            _unpack_array(context, described, found, item, copies)
            otherwise()
            _unpack_other(context, described, found, item, copies)
    fn.ret(Status.OK)


def _accepted(context: LLValue, described: LLValue, given: LLValue) -> LLValue:
    """`given`, or an equal object in the exact form that is described."""
    fn, form, convert = context.fn, described[FORM], described[CONVERT].cast(PTR)
    has_layout = fn.variable(type_of(given).eq(described[TYPE]))
    is_exact, found = fn.variable(has_layout.value), fn.variable(given)
    with fn.when(has_layout.value & (form <= Form.VIEW)):
        flags, rank = (int_field(given, word)[0].cast(I64) for word in (ARRAY_FLAGS, ARRAY_RANK))
        has_layout.value = (flags & described[FLAGS]).eq(described[FLAGS])
        is_exact.value = has_layout.value & rank.eq(described[RANK]) & words(given)[ARRAY_DTYPE].eq(described[DTYPE])
    with fn.when(~is_exact.value & form.ne(Form.OBJECT), unlikely=True):
        with fn.when(~has_layout.value & described[objects.DECLINES].ne(0)):
            fn.ret(DECLINED)
        found.value = converted = fn.call("PyObject_CallOneArg", PTR, convert, given)
        fail_if(converted.eq(0), context)
        status = fn.call("keep", I64, context, convert, converted)
        fn.call("Py_DecRef", None, converted)
        fail_if(status.ne(Status.OK), context)
    return found.value


def _unpack_array(context: LLValue, described: LLValue, array: LLValue, item: LLValue, copies: LLValue) -> None:
    fn, rank, size = context.fn, described[RANK], context.fn.variable(described[ITEMSIZE])
    item[DATA], shape, strides = (
        array[ARRAY_DATA],
        words(array[objects.ARRAY_SHAPE]),
        words(array[objects.ARRAY_STRIDES]),
    )
    with fn.range(0, rank) as axis:
        item[SHAPE + axis], item[SHAPE + rank + axis] = shape[axis], strides[axis]
        size.value *= shape[axis]
    with fn.when(copies.ne(0)):
        with fn.when((block := heap.allocate(context, size.value)).eq(0)):
            fn.ret(Status.NO_MEMORY)
        heap.copy_bytes(heap.data_of(block), item[DATA].cast(PTR), size.value)
        item[DATA], item[BLOCK] = heap.data_of(block).cast(I64), block.cast(I64)


def _unpack_other(context: LLValue, described: LLValue, found: LLValue, item: LLValue, copies: LLValue) -> None:
    fn, form = context.fn, described[FORM]
    with fn.when(form <= Form.COMPLEX):
        data = fn.select(form.eq(Form.ZERO_DIMENSIONAL), found[PAYLOAD], (found + PAYLOAD).cast(I64))
        heap.copy_bytes(item, data.cast(PTR), described[ITEMSIZE])
    with fn.when(form.eq(Form.INT) | form.eq(Form.BOOL)):
        item[0] = number = fn.call("PyLong_AsLongLong", I64, found)
        with fn.when(number.eq(-1)):
            fail_if(fn.call("PyErr_Occurred", PTR).ne(0), context)
    with fn.when(form.eq(Form.OBJECT)):
        item[DATA] = found.cast(I64)
        with fn.when(copies.ne(0)), fn.when((status := fn.call("hold_object", I64, context, found, item)).ne(0)):
            fn.ret(status)
    with fn.when(form.eq(Form.LIST)):
        item[BLOCK] = fn.call("PyCapsule_GetPointer", WORDS, found, fn.constant(PTR, 0)).cast(I64)


def _pack(fn: LLFunction, context: LLValue, side: LLValue, record: LLValue, arguments: LLValue) -> None:
    """A tuple, or null. It takes over the references in the record."""
    with fn.when((packed := fn.call("PyTuple_New", PTR, side[0])).eq(0)):
        fn.ret(0)
    with _each_item(side, record) as (position, described, item):
        tuple_items(packed)[position] = made = _new_object(context, described, item, arguments)
        with fn.when(made.eq(0)):
            fn.call("Py_DecRef", None, packed)
            fn.ret(0)
    fn.ret(packed)


def _new_object(context: LLValue, described: LLValue, item: LLValue, arguments: LLValue) -> LLValue:
    fn, form = context.fn, described[FORM]
    made, null, numbers = fn.variable(0, PTR), fn.constant(PTR, 0), item.cast(F64.pointer)

    def shared(found: LLValue) -> LLValue:
        fn.call("Py_IncRef", None, found)
        return found

    def array() -> LLValue:
        found = fn.call("new_array", PTR, context, described, item + SHAPE, words(item[BLOCK]), item[DATA].cast(PTR))
        heap.release(context, words(item[BLOCK]))
        return found

    def held_object() -> LLValue:
        heap.release(context, words(item[BLOCK]))
        return shared(item[DATA].cast(PTR))

    makers: dict[Form, Callable[[], LLValue]] = {
        Form.ARRAY: array,
        Form.NUMPY_SCALAR: lambda: fn.call("PyArray_Scalar", PTR, item, described[DTYPE].cast(PTR), null),
        Form.FLOAT: lambda: fn.call("PyFloat_FromDouble", PTR, numbers[0]),
        Form.INT: lambda: fn.call("PyLong_FromLongLong", PTR, item[0]),
        Form.BOOL: lambda: fn.call("PyBool_FromLong", PTR, item.cast(U8.pointer)[0].cast(I64)),
        Form.OBJECT: held_object,
        Form.ARGUMENT: lambda: shared(arguments[described[objects.POSITION]]),
        Form.ZERO_DIMENSIONAL: lambda: fn.call(
            "new_array", PTR, context, described, item, heap.foreign_block(fn), item
        ),
        Form.COMPLEX: lambda: fn.call("PyComplex_FromDoubles", PTR, numbers[0], numbers[1]),
        Form.LIST: lambda: _new_list(context, words(item[BLOCK])),
        Form.BORROWED_LIST: lambda: fn.call("PyCapsule_New", PTR, words(item[BLOCK]), null, null),
        Form.VIEW: lambda: _ndarray(described, item + SHAPE, item + SHAPE + described[RANK], item[DATA].cast(PTR)),
    }
    done = fn.label()
    for case, make in makers.items():
        with fn.when(form.eq(case)):
            made.value = make()
            fn.jump(done)
    fn.place(done)
    return made.value


def _ndarray(described: LLValue, shape: LLValue, strides: LLValue, data: LLValue) -> LLValue:
    """A writable ndarray, or null. With no `data` it has NumPy's memory."""
    fn, dtype = described.fn, described[DTYPE].cast(PTR)
    fn.call("Py_IncRef", None, dtype)
    arguments = described[RANK].cast(I32), shape, strides, data, data.ne(0).cast(I32) * WRITEABLE, fn.constant(PTR, 0)
    return fn.call("PyArray_NewFromDescr", PTR, described[TYPE].cast(PTR), dtype, *arguments)


def _new_array(fn: LLFunction, context: LLValue, described: LLValue, shape: LLValue, *contents: LLValue) -> None:
    """A dense ndarray of what lies at `data`, or null. It takes the block over if nothing else needs that."""
    (given, data), total, null = contents, fn.variable(described[ITEMSIZE]), fn.constant(PTR, 0)
    with fn.range(0, described[RANK]) as axis:
        total.value *= shape[axis]
    size, taken = total.value, fn.variable(given)
    with fn.when(size <= _COPIED_BYTES):
        with fn.when((array := words(_ndarray(described, shape, null, null))).ne(0)):
            heap.copy_bytes(array[ARRAY_DATA].cast(PTR), data, size)
        fn.ret(array)
    is_alone = given[heap.REFERENCES].eq(1) & data.eq(heap.data_of(given)) & (2 * size > given[heap.CAPACITY])
    with fn.when(~is_alone):  # Fresh pages from `malloc` would cost several times the copy.
        taken.value = heap.allocate(context, size)
        with fn.when(taken.value.eq(0)):
            fn.ret(0)
        heap.copy_bytes(heap.data_of(taken.value), data, size)
    with fn.when((array := words(_ndarray(described, shape, null, heap.data_of(taken.value)))).ne(0)):
        heap.escape(context, taken.value)
        array[objects.ARRAY_ALLOCATOR] = allocator = words(context[objects.TABLE])[objects.ALLOCATOR]
        fn.call("Py_IncRef", None, allocator.cast(PTR))
        int_field(array, ARRAY_FLAGS)[0] |= objects.OWNS_DATA
    fn.ret(array)


def _new_list(context: LLValue, items: LLValue) -> LLValue:
    """A capsule that owns the list, or null."""
    fn = context.fn
    capsule = fn.call("PyCapsule_New", PTR, items, fn.constant(PTR, 0), fn.symbol("tostatic.list_free"))
    with fn.when(capsule.ne(0)):
        with fn.when(items[heap.REFERENCES].ne(heap.ESCAPED)), heap.each_item(items) as item:
            heap.escape(context, item)
        heap.escape(context, items)
    return capsule
