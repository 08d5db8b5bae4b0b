"""Values on their way between Python and native code: arguments, results, callbacks and errors.

A callback is given copies, and what it returns is copied in, so neither side sees the other reuse its memory. Only
a store's kernel is given a view, of the caller's memory.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ... import ir
from ...errors import located
from ...ir import Descriptor, Kind, Node, conform, tracing
from ...ir.descriptor import WEAK_DTYPES
from ...ops.primitives.stores import STORES
from ..interpreter import is_foreseen, run_kernel
from . import heap as memory
from . import runtime, slots
from .arrays import UNKNOWN_SPAN, Array, Buffer
from .elements import Complex, load, part_type, store, typed
from .frame import Frame, Held
from .heap import WORDS, words
from .layouts import Above, Layout, require_type
from .values import F64, I64, PTR, Index, Value

_PYTHON_TYPES = {dtype: type for type, dtype in WEAK_DTYPES.items()}


def constant(frame: Frame, item: object) -> Value:
    """A Python object that lives as long as the code."""
    frame.unit.constants.append(item)
    return runtime.tuple_items(frame.unit.constants_tuple)[len(frame.unit.constants) - 1]


def borrowed(frame: Frame, array: Value, dtype: ir.DType, shape: ir.Shape) -> Array:
    """The memory of a dense ndarray that outlives the call."""
    return Buffer(dtype, shape, typed(words(array)[runtime.ARRAY_DATA].cast(PTR), dtype)).whole()


# From Python


def receive(frame: Frame, objects: Value, values: Sequence[ir.Value]) -> list[Held]:
    """Read one object for each value, refusing any that does not fit its descriptor. Memory is borrowed."""
    return [_receive(frame, objects[position], value.type) for position, value in enumerate(values)]


def receive_argument(frame: Frame, item: Value, value: ir.Value, layout: Layout | None) -> Held:
    """With a layout, it is an array that `Variants` has checked."""
    type, is_donated = value.type, value in frame.unit.references
    if layout is not None and (type.shape or is_donated):
        array = _strided(frame, item, type, layout)
    elif is_donated:
        item = _accepted(frame, item, type)
        array = borrowed(frame, item, type.dtype, _received_shape(frame, item, type))
    else:
        return _receive(frame, item, type)
    if is_donated:
        array.buffer.is_donated, frame.unit.donated[value] = True, array.buffer
    return array


def _strided(frame: Frame, item: Value, type: Descriptor, layout: Layout) -> Array:
    shape, found = _received_shape(frame, item, type), words(words(item)[runtime.ARRAY_STRIDES])

    def stride(axis: int) -> ir.Dim:
        if isinstance(entry := layout[axis], Above):
            return stride(entry.axis) * shape[entry.axis]
        return frame.extents.name(found[axis] // type.dtype.itemsize) if entry is None else entry

    return borrowed(frame, item, type.dtype, UNKNOWN_SPAN).buffer.strided(
        shape, [stride(axis) for axis in range(type.ndim)]
    )


def _accepted(frame: Frame, item: Value, type: Descriptor) -> Value:
    dtype, rank = type.dtype, type.ndim if type.kind is Kind.ARRAY else -1
    exact = {Kind.ARRAY: np.ndarray, Kind.SCALAR: dtype.type, Kind.WEAK: _PYTHON_TYPES.get(dtype)}.get(type.kind)
    form = constant(frame, (exact, np.dtype(dtype.type), functools.partial(_converted, type)))
    return frame.fn.call("tostatic.accept", PTR, frame.heap, item, form, rank)


def _receive(frame: Frame, item: Value, type: Descriptor) -> Held:
    fn, dtype = frame.fn, type.dtype
    if type.kind is Kind.OBJECT:
        return item
    item = _accepted(frame, item, type)
    if type.kind is Kind.LIST:
        block = fn.call("PyCapsule_GetPointer", WORDS, item, fn.constant(PTR, 0))
        return Buffer(dtype, (), memory.data_of(block), block)
    if type.kind is Kind.ARRAY:
        array = borrowed(frame, item, dtype, _received_shape(frame, item, type))
        return array if type.shape else frame.element_at(array)
    if type.kind is Kind.WEAK and dtype.kind in "bi":
        number = fn.call("PyLong_AsLongLong", I64, item)
        with fn.when(number.eq(-1), unlikely=True), fn.when(fn.call("PyErr_Occurred", PTR).ne(0)):
            memory.abandon(frame.heap)
        return number.cast(part_type(dtype))
    return load(typed(words(item) + runtime.PAYLOAD, dtype), dtype)


def _received_shape(frame: Frame, array: Value, type: Descriptor) -> ir.Shape:
    extents, shape = frame.extents, []
    found = [words(words(array)[runtime.ARRAY_SHAPE])[axis] for axis in range(type.ndim)]
    differs: Value | bool = False
    for described, length in zip(type.shape, found, strict=True):
        if (expected := extents.resolve(described)) is not None:
            differs = length.ne(extents.index(expected)) | differs
        shape.append(extents.define(described, extents.name(length, is_length=True)))
    if differs is not False:
        with frame.fn.when(differs, unlikely=True):
            raise_from(frame, functools.partial(_refuse_shape, type), found)
    return tuple(shape)


def _converted(type: Descriptor, item: Any) -> object:
    if type.kind is Kind.LIST:
        return slots.capsule_of(item, type)
    if type.kind is Kind.WEAK:
        return _PYTHON_TYPES[type.dtype](item)
    array = np.asarray(item)
    require_type(array, type)
    return conform(np.require(array, type.dtype, ["C", "A"]), type.kind)


def _refuse_shape(type: Descriptor, numbers: Sequence[int]) -> NoReturn:
    raise ValueError(f"the program expects {type}, but got an array of shape {tuple(numbers)}")


# To Python


def send_results(frame: Frame, values: Sequence[ir.Value], arguments: Mapping[ir.Value, Value]) -> None:
    """They take their memory with them. A donated input is the object that came as that argument."""

    def result(value: ir.Value) -> Value:
        if value not in frame.unit.references:
            return _new_object(frame, value, for_good=True)
        frame.fn.call("Py_IncRef", None, arguments[value])
        return arguments[value]

    settle(frame, values, "it is a result")
    frame.flush()
    _send(frame, values, result)


def _send(frame: Frame, values: Sequence[ir.Value], make: Callable[[ir.Value], Value]) -> None:
    """Make a pending tuple of values that `settle` has been through."""
    frame.fn.call("tostatic.begin_tuple", None, frame.heap, len(values))
    for position, value in enumerate(values):
        frame.fn.call("tostatic.set_item", None, frame.heap, position, make(value))


def settle(frame: Frame, values: Sequence[ir.Value], why: str) -> None:
    """Bring arrays into dense memory, and scalars into registers."""
    arrays = [v for v in values if isinstance(frame.values[v], Array) and v not in frame.unit.references]
    for value in arrays:
        if value.type.shape:
            frame.stored(value, why, dense=True)
    for value in arrays:
        frame.wait_for(frame.array(value).buffers)
        if not value.type.shape:
            frame.element(value)


def _new_object(frame: Frame, value: ir.Value, *, for_good: bool = False) -> Value:
    fn, held, type = frame.fn, frame.values[value], value.type
    null = fn.constant(PTR, 0)
    if value in frame.unit.references:
        return _new_view(frame, frame.array(value))
    if isinstance(held, Buffer):
        assert held.block is not None
        if for_good:
            return fn.call("tostatic.list_export", PTR, frame.heap, held.block)
        return fn.call("PyCapsule_New", PTR, held.block, null, null)
    if isinstance(held, Array):
        block = held.buffer.block if for_good else None
        return _new_array(frame, held, frame.address(held.view), block)
    if type.kind is Kind.WEAK and isinstance(held, Complex):
        return fn.call("PyComplex_FromDoubles", PTR, *held)
    if type.kind in (Kind.WEAK, Kind.OBJECT):
        assert isinstance(held, Value)
        if type.kind is Kind.OBJECT:
            fn.call("Py_IncRef", None, held)
            return held
        maker = {"b": "PyBool_FromLong", "i": "PyLong_FromLongLong", "f": "PyFloat_FromDouble"}[type.dtype.kind]
        return fn.call(maker, PTR, held if type.dtype.kind == "f" else held.cast(I64))
    data = typed(_scratch(frame, 2), type.dtype)
    store(data, type.dtype, held)
    if type.kind is Kind.ARRAY:
        return _new_array(frame, frame.array(value), data, None)
    return fn.call("PyArray_Scalar", PTR, data, constant(frame, np.dtype(type.dtype.type)), null)


def _new_array(frame: Frame, array: Array, data: Value, block: Value | None) -> Value:
    shape = _spilled(frame, [frame.extents.index(dim) for dim in array.shape])
    form = constant(frame, (np.ndarray, np.dtype(array.dtype.type), runtime.allocator()))
    contents = memory.foreign_block(frame.fn) if block is None else block, data, frame.byte_count(array)
    return frame.fn.call("tostatic.new_array", PTR, frame.heap, form, len(array.shape), shape, *contents)


def _new_view(frame: Frame, array: Array) -> Value:
    dims, rank = [*array.shape, *(stride * array.dtype.itemsize for stride in array.view.strides)], len(array.shape)
    spilled = _spilled(frame, [frame.extents.index(dim) for dim in dims])
    dtype, ndarray = constant(frame, np.dtype(array.dtype.type)), constant(frame, np.ndarray)
    return runtime.new_view(dtype, ndarray, rank, spilled, spilled + rank, frame.address(array.view))


def _scratch(frame: Frame, count: int) -> Value:
    shared = frame.unit.scratch
    return shared if count <= frame.unit.SCRATCH_WORDS else frame.fn.stack(I64, count)


def _spilled(frame: Frame, numbers: Sequence[Index]) -> Value:
    found = _scratch(frame, len(numbers))
    for position, number in enumerate(numbers):
        found[position] = number
    return found


# Callbacks


def call_back(frame: Frame, node: Node) -> list[Held]:
    """Run a node's NumPy kernel."""
    settle(frame, node.inputs, "NumPy needs it")
    if node.op in STORES:
        frame.preserve_readers(frame.array(node.inputs[0]).buffer)
    if node.op.effect:
        frame.wait_for(frame.unit.donated.values())
    objects = invoke(frame, node)
    if any(value.type.kind is Kind.OBJECT for value in node.outputs):
        frame.fn.call(
            "tostatic.keep", None, frame.heap, constant(frame, object()), frame.heap[memory.PENDING].cast(PTR)
        )
    return [_copied_in(frame, held) for held in receive(frame, objects, node.outputs)]


def call_back_into(frame: Frame, node: Node, result: Array) -> None:
    """`call_back` on one path only: its operands are settled, and there is memory for its one result."""
    (held,) = receive(frame, invoke(frame, node), node.outputs)
    if isinstance(held, Array):
        memory.copy_bytes(frame.address(result.view), frame.address(held.view), frame.byte_count(result))
    else:
        assert not isinstance(held, Buffer)
        store(frame.address(result.view), result.dtype, held)


def invoke(frame: Frame, node: Node) -> Value:
    """Call the kernel on operands that `settle` has been through, and give the objects that it returns."""
    _send(frame, node.inputs, functools.partial(_new_object, frame))
    return frame.fn.call("tostatic.invoke", PTR.pointer, frame.heap, constant(frame, _callback(node)))


def _callback(node: Node) -> Callable[..., tuple[Any, ...]]:
    """The function that native code calls for a node. That may be in a tight loop, so all choices are made here."""
    if any(value.type.kind is Kind.LIST for value in node.inputs):
        return functools.partial(_run_on_lists, node)
    kernel = node.op.bind(**node.attrs) if node.op.bind else _untraced(functools.partial(node.op.kernel, **node.attrs))
    many = node.op.many
    if node.op.bind and node.op.effect:
        return kernel

    def run(*operands: Any) -> tuple[Any, ...]:
        try:
            return tuple(kernel(*operands)) if many else (kernel(*operands),)
        except BaseException as error:
            if not is_foreseen(error, node):
                raise
            raise located(error, node.source) from None

    return run


def _untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @np.errstate(all="ignore")
    def run(*operands: Any) -> Any:
        with tracing(None):
            return kernel(*operands)

    return run


def _run_on_lists(node: Node, *operands: Any) -> tuple[Any, ...]:
    pairs = zip(operands, node.inputs, strict=True)
    given = [tuple(slots.NativeList(x, v.type)) if v.type.kind is Kind.LIST else x for x, v in pairs]
    return tuple(run_kernel(node, given))


def _copied_in(frame: Frame, held: Held) -> Held:
    if isinstance(held, Buffer):
        raise TypeError("only the ops of tensor arrays may give one")
    if not isinstance(held, Array):
        return held
    copy = frame.allocate(frame.new_buffer(held.dtype, held.shape))
    assert copy.data is not None
    memory.copy_bytes(copy.data, frame.address(held.view), frame.byte_count(held))
    return copy.whole()


# Errors


def require(frame: Frame, holds: Value | bool, samples: Mapping[ir.Value, Value] | None = None) -> None:
    """Unless `holds`, raise the error that the current node's kernel does.

    The kernel is run on stand-ins with the operands' shapes, filled with a scalar's value or an array's sample.
    """
    node = frame.node
    assert node is not None
    if holds is True or not frame.fn.is_first(f"require {holds}"):
        return
    with frame.fn.when(~holds if isinstance(holds, Value) else True, unlikely=True):
        numbers: list[Index] = []
        plan = [_stand_in(frame, value, (samples or {}).get(value), numbers) for value in node.inputs]
        raise_from(frame, functools.partial(_fail, node, plan), numbers)


# For each size and then the fill of a stand-in: a constant, or the dtype to read the next passed word as.
_StandIn = list[int | str]


def _stand_in(frame: Frame, value: ir.Value, sample: Value | None, numbers: list[Index]) -> _StandIn:
    held = frame.values[value]
    fill = held if isinstance(held, Value) and held.type.kind != "p" else sample
    plan: _StandIn = []
    for item in [*map(frame.extents.index, held.shape if isinstance(held, Array) else ()), 0 if fill is None else fill]:
        if isinstance(item, Value):
            numbers.append(item.cast(F64).bitcast(I64) if item.type.kind == "f" else item.cast(I64))
        plan.append(item if isinstance(item, int) else "f8" if item.type.kind == "f" else "i8")
    return plan


def raise_from(frame: Frame, function: Any, numbers: Sequence[Index]) -> None:
    """Leave the call with what `function` raises when it is given these numbers."""

    def unpack(data: bytes) -> None:
        function(struct.unpack(f"{len(data) // 8}q", data))

    frame.fn.call("tostatic.fail", None, frame.heap, constant(frame, unpack), _spilled(frame, numbers), len(numbers))
    frame.fn.unreachable()


def _repeated(fill: Any, dtype: ir.DType, shape: Sequence[Any]) -> np.ndarray[Any, Any]:
    """Writable, so that a store fails for the reason that it should."""
    return np.ndarray(shape, dtype, np.array(fill).astype(dtype), strides=(0,) * len(shape))


def _fail(node: Node, plan: Sequence[_StandIn], numbers: Sequence[int]) -> NoReturn:
    passed, operands = iter(numbers), []
    for value, stand_in in zip(node.inputs, plan, strict=True):
        *shape, fill = (x if isinstance(x, int) else np.int64(next(passed)).view(x) for x in stand_in)
        type = value.type
        operands.append(() if type.kind is Kind.LIST else conform(_repeated(fill, type.dtype, shape), type.kind))
    try:
        run_kernel(node, operands)
    except Exception as error:
        raise located(error, node.source) from None
    raise located((*node.errors, ValueError)[0](f"invalid operands for {node.op.name}"), node.source)
