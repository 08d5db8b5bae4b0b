"""A few numbers from a `Generator`, through the C functions behind its methods.

The stream is the method's own. Another kind of generator, or a parameter that may be invalid, goes to the method.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from typing import Any

import numpy as np

from .... import ir
from ....ir import FLOAT, INT, Node, sizes, weak
from ....ops.primitives.draws import checked_draw
from ....ops.primitives.generic import filler, is_fixed
from .. import boundary, runtime
from ..arrays import Array
from ..elements import part_type
from ..frame import Frame, Held
from ..heap import GENERATOR, GENERATOR_STATE, abandon
from ..values import F64, I32, I64, PTR, Value
from .registry import rule

_MOST_NUMBERS = 1024  # Beside more, a call into Python costs little, and it lets the GIL go.
# For each method: its C function, and its parameters with their defaults.
_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "random": ("random_standard_uniform", {}),
    "standard_normal": ("random_standard_normal", {}),
    "standard_exponential": ("random_standard_exponential", {}),
    "exponential": ("random_exponential", {"scale": 1.0}),
    "normal": ("random_normal", {"loc": 0.0, "scale": 1.0}),
    "lognormal": ("random_lognormal", {"mean": 0.0, "sigma": 1.0}),
    "uniform": ("random_uniform", {"low": 0.0, "high": 1.0}),
    "integers": ("random_bounded_uint64_fill", {"low": None, "high": None}),
}


def _has_sampler(node: Node) -> bool:
    if node.attrs["method"] not in _SAMPLERS or not node.outputs or (parameters := _parameters(node)) is None:
        return False
    type, is_integers = node.output.type, node.attrs["method"] == "integers"
    is_small = sizes.is_static(type.shape) and 0 < math.prod(type.shape) <= _MOST_NUMBERS  # type: ignore[operator]
    fits = all(_is_number(x, "i" if is_integers else "if") for x in parameters)
    is_exported = hasattr(_library(), _SAMPLERS[node.attrs["method"]][0])
    return is_small and fits and is_exported and type.dtype == (INT if is_integers else FLOAT)


def _parameters(node: Node) -> list[Any] | None:
    """Numbers and IR values, in the order of the C function. None if it has options, or a size that may vary."""
    defaults = _SAMPLERS[node.attrs["method"]][1]
    args, kwargs = filler(node.attrs["template"])(node.inputs[1:])
    given = defaults | dict(zip([*defaults, "size"], args, strict=False)) | dict(kwargs)
    size = given.pop("size", None)
    if len(args) > len(defaults) + 1 or given.keys() != defaults.keys() or np.asarray(size or 0).dtype != INT:
        return None
    return [0, given["low"]] if given.get("high", 0) is None else [*given.values()]


def _is_number(x: Any, kinds: str) -> bool:
    type = x.type if isinstance(x, ir.Value) else np.asarray(x)
    return not type.shape and type.dtype.kind in kinds and type.dtype.char not in "eg"


def _is_one_float(node: Node) -> bool:
    return is_fixed(node.attrs["template"]) and [value.type for value in node.outputs] == [weak(FLOAT)]


@rule("draw", when=lambda node: _has_sampler(node) or _is_one_float(node))
def _draw(frame: Frame, node: Node) -> list[Held]:
    type = node.output.type
    boundary.settle(frame, node.inputs, "NumPy needs it")
    result = frame.allocate(frame.new_buffer(type.dtype, type.shape), is_brief=not type.shape).whole()
    (_sample if _has_sampler(node) else _call_method)(frame, node, result)
    return [result]


def _sample(frame: Frame, node: Node, result: Array) -> None:
    fn, element, symbol = frame.fn, part_type(result.dtype), _SAMPLERS[node.attrs["method"]][0]
    fn.module.imports[symbol] = ctypes.cast(_library()[symbol], ctypes.c_void_p).value or 0
    given = [frame.register(x) if isinstance(x, ir.Value) else x for x in _parameters(node) or ()]
    numbers, are_valid = _checked(node, [fn.value(x).cast(element) for x in given])
    out, count = frame.address(result.view), frame.extents.index(result.size)
    runtime.spend(frame.heap, count)
    generator = frame.register(node.inputs[0])
    is_generator = runtime.type_of(generator).eq(boundary.constant(frame, np.random.Generator))
    with fn.if_else(is_generator & are_valid, likely=True) as otherwise, frame.extents.scope():
        state = _state(frame, generator)
        if element is I64:
            fn.call(symbol, None, state, *numbers, count, fn.constant(I32, 0), out)
        else:
            with fn.range(0, count) as position:
                out[position] = fn.call(symbol, F64, state, *numbers)
        otherwise()
        _call_method(frame, node, result)


def _call_method(frame: Frame, node: Node, result: Array) -> None:
    """One float with fixed parameters, as most draws in loops are, needs no Python code round the method."""
    if not _is_one_float(node):
        return boundary.call_back_into(frame, node, result)
    fn, method, (args, kwargs) = frame.fn, node.attrs["method"], filler(node.attrs["template"])(())
    caller = boundary.constant(frame, operator.methodcaller(method, *args, **dict(kwargs)))
    form = boundary.constant(frame, (float, None, lambda x: float(*checked_draw(x, method, node.attrs["results"]))))
    fn.call("tostatic.hold_gil", None, frame.heap)
    drawn = fn.call("PyObject_CallOneArg", PTR, caller, frame.register(node.inputs[0]))
    fn.call("tostatic.set_pending", None, frame.heap, drawn)
    drawn = fn.call("tostatic.accept", PTR, frame.heap, drawn, form, -1)
    frame.address(result.view).store(fn.call("PyFloat_AsDouble", F64, drawn))


def _checked(node: Node, numbers: list[Value]) -> tuple[list[Value], Value | bool]:
    """What the C function takes, which for two bounds is a start and a width; and whether the last is surely valid."""
    if node.attrs["method"] == "integers":
        low, high = numbers
        return [low, high - low - 1], low < high
    if node.attrs["method"] == "uniform":
        numbers = [numbers[0], numbers[1] - numbers[0]]
    return numbers, (numbers[-1] > 0) & (numbers[-1] < math.inf) if numbers else True


@functools.cache
def _library() -> ctypes.CDLL:
    """NumPy's manual opens the same file, in its example for CFFI."""
    return ctypes.CDLL(np.random._generator.__file__)


def _handles(generator: np.random.Generator) -> tuple[Any, ...]:
    bits = generator.bit_generator
    return runtime.capsule_address(bits.capsule, b"BitGenerator"), bits.lock.acquire, bits.lock.release


def _state(frame: Frame, generator: Value) -> Value:
    """Its `bitgen_t`. Once its lock has been free, no other thread can draw for as long as this one keeps the GIL."""
    fn, heap = frame.fn, frame.heap
    with fn.when(heap[GENERATOR].ne(generator.cast(I64)), unlikely=True):
        fn.call("tostatic.hold_gil", None, heap)
        handles = fn.call("PyObject_CallOneArg", PTR, boundary.constant(frame, _handles), generator)
        fn.call("tostatic.set_pending", None, heap, handles)
        address, *methods = (runtime.tuple_items(handles)[k] for k in range(3))
        for method in methods:
            with fn.when((answer := fn.call("PyObject_CallNoArgs", PTR, method)).eq(0)):
                abandon(heap)
            fn.call("Py_DecRef", None, answer)
        heap[GENERATOR], heap[GENERATOR_STATE] = generator.cast(I64), fn.call("PyLong_AsLongLong", I64, address)
    return heap[GENERATOR_STATE].cast(PTR)
