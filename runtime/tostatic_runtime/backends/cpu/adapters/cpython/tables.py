"""Describes a compiled program to the shared builtin function, in the tables that `objects.py` lays out."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..... import signals
from .....ir import FLOAT, Descriptor, Errors, Kind, Program, conform, python_type, weak
from .....ops.primitives.draws import checked_draw, draw
from .....ops.primitives.generic import filler, is_fixed
from .....ops.primitives.stores import STORES, first_writes, references
from ....exits import aborting_errors
from ....loops.ir.statements import CallHost
from ...compiler import MachineCode
from ...runtime.context import item_words
from ...runtime.numpy_c import capsule_address, python_function
from .failures import raise_failure
from .host_calls import callback
from .layouts import Runner, array_inputs, require_type
from .library import array_allocator, library
from .lists import capsule_of
from .objects import DENSE_AND_ALIGNED, WIDTH, WRITEABLE, Form

_METH_FASTCALL = 0x80
_WEAK_FORMS = {"b": Form.BOOL, "i": Form.INT, "f": Form.FLOAT, "c": Form.COMPLEX}
_FORMS = {Kind.SCALAR: Form.NUMPY_SCALAR, Kind.OBJECT: Form.OBJECT, Kind.LIST: Form.LIST}
_new_function = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def builtin(
    program: Program, code: MachineCode, strided: Collection[int] = (), fallback: Runner | None = None
) -> Runner:
    """The program as a function, which keeps all that it needs alive.

    `fallback` takes the calls whose arrays are not plain, dense and, if stored to, writable. Without one, the caller
    has checked the inputs that are `strided`.
    """
    tables, linkage, donated, arrays = _Tables(), code.linkage, references(program.body), array_inputs(program)
    inputs, outputs, written = [], [], first_writes(program.body)
    for k, value in enumerate(program.inputs):
        if k in strided and k in arrays:
            inputs.append(tables.item(value.type, Form.ARRAY, flags=0, convert=_unchanged))
        elif k in arrays and fallback:
            flags = DENSE_AND_ALIGNED | WRITEABLE * (k in written)
            inputs.append(tables.item(value.type, Form.ARRAY, flags=flags, declines=True))
        else:
            inputs.append(tables.item(value.type, Form.ARRAY if k in arrays else None))
    for value in program.outputs:
        position = program.inputs.index(value) if value in donated else None
        outputs.append(tables.item(value.type, None if position is None else Form.ARGUMENT, position=position or 0))
    argument_words, result_words = (sum(item[WIDTH] for item in side) for side in (inputs, outputs))
    hooks = (
        functools.partial(_fall_back, len(inputs), fallback),
        functools.partial(raise_failure, program, linkage.failures),
        array_allocator(),
        np.random.Generator,
        _generator_handles,
        signals.held,
        signals.raise_held,
    )
    words = [
        *tables.call(code.entry, inputs, outputs),
        argument_words,
        argument_words + result_words,
        tables.table([array.ctypes.data for array in linkage.constants]),
        tables.table([_host_call(tables, call) for call in linkage.host_calls]),
        *map(tables.object, hooks),
    ]
    definition = _MethodDefinition(b"run", library()["tostatic.builtin"], _METH_FASTCALL, None)
    owner = np.array(words, np.int64), tables.kept, code.code, linkage.constants, definition
    return _new_function(ctypes.addressof(definition), owner, None)  # type: ignore[no-any-return]


class _Tables:
    def __init__(self) -> None:
        self.kept: list[object] = []  # all that the tables point to

    def object(self, item: object) -> int:
        self.kept.append(item)
        return id(item)

    def table(self, rows: Sequence[Any]) -> int:
        self.kept.append(words := np.array(rows, np.int64))
        return words.ctypes.data

    def call(
        self, callee: int, inputs: list[list[int]], outputs: list[list[int]], aborts: Errors = (), is_bare: bool = False
    ) -> list[int]:
        sides = len(inputs), self.table(inputs), len(outputs), self.table(outputs)
        return [callee, *sides, is_bare, self.object(aborts)]

    def item(
        self,
        type: Descriptor,
        form: Form | None = None,
        *,
        flags: int = DENSE_AND_ALIGNED,
        convert: Callable[[Descriptor, Any], Any] | None = None,
        declines: bool = False,
        position: int = 0,
    ) -> list[int]:
        form = _form_of(type) if form is None else form
        rank = type.ndim if form <= Form.VIEW else 0
        width = 0 if form is Form.ARGUMENT else item_words(rank)
        # Each item has a converter of its own, since that is also the key under which its result is kept.
        objects = _exact_type(type, form), np.dtype(type.dtype.type), functools.partial(convert or _converted, type)
        exact, dtype, converter = map(self.object, objects)
        return [form, width, rank, type.dtype.itemsize, exact, dtype, flags, converter, declines, position]


def _form_of(type: Descriptor) -> Form:
    if type.kind is Kind.ARRAY:
        return Form.ARRAY if type.shape else Form.ZERO_DIMENSIONAL
    return _WEAK_FORMS[type.dtype.kind] if type.kind is Kind.WEAK else _FORMS[type.kind]


def _exact_type(type: Descriptor, form: Form) -> type | None:
    if form <= Form.VIEW:
        return np.ndarray
    return python_type(type.dtype) if type.kind is Kind.WEAK else type.dtype.type if type.kind is Kind.SCALAR else None


def _host_call(tables: _Tables, call: CallHost) -> list[int]:
    node, aborts = call.node, aborting_errors(call.node)
    forms = [Form.BORROWED_LIST if value.type.kind is Kind.LIST else None for value in node.inputs]
    forms[:1] = [Form.VIEW] if node.op in STORES else forms[:1]
    inputs = [tables.item(value.type, form) for value, form in zip(node.inputs, forms, strict=True)]
    results = [value.type for value in node.outputs[: len(call.results)]]
    if node.op is draw and is_fixed(node.attrs["template"]) and results == [weak(FLOAT)]:
        # One float with fixed parameters, as most draws in loops are, needs no Python code round the method.
        method, (args, kwargs) = node.attrs["method"], filler(node.attrs["template"])(())
        drawn = tables.item(results[0], convert=lambda _, x: float(*checked_draw(x, method, node.attrs["results"])))
        callee = tables.object(operator.methodcaller(method, *args, **dict(kwargs)))
        return tables.call(callee, inputs, [drawn], aborts, is_bare=True)
    return tables.call(tables.object(callback(node)), inputs, [*map(tables.item, results)], aborts)


def _converted(type: Descriptor, item: Any) -> object:
    if type.kind is Kind.LIST:
        return capsule_of(item, type)
    if type.kind is Kind.WEAK:
        return python_type(type.dtype)(item)
    array = np.asarray(item)
    require_type(array, type)
    return conform(np.require(array, type.dtype, ["C", "A"]), type.kind)


def _unchanged(type: Descriptor, item: Any) -> Any:
    return item


def _fall_back(count: int, fallback: Runner | None, *inputs: Any) -> tuple[Any, ...]:
    if len(inputs) != count or fallback is None:
        raise TypeError(f"the program takes {count} inputs, but got {len(inputs)}")
    return fallback(*inputs)


def _generator_handles(generator: np.random.Generator) -> tuple[Any, ...]:
    bits = generator.bit_generator
    return capsule_address(bits.capsule, b"BitGenerator"), bits.lock.acquire, bits.lock.release
