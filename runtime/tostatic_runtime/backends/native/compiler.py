"""From a program to a Python builtin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import WHILE, Block, Descriptor, Kind, Node, Program
from ...ops.primitives.stores import first_writes
from .. import Executable
from ..interpreter import interpret
from . import boundary, jit, runtime, slots, workspace
from .analysis import Analysis
from .control import BlockWriter
from .elements import is_storable
from .emit import Function, Module
from .extents import Extents
from .frame import Frame, Unit
from .heap import WORDS, abandon
from .layouts import Layout, Layouts, Run, Variants, array_inputs
from .prepare import prepare
from .values import I64, PTR, Value

_READING_NO_ELEMENTS = ("index", "size", "transpose", "reshape", "list_length", "list_has", "load", "is_contiguous")
_WRITING_PARTS = ("update", "store", "store_at", "list_put", "list_drop")


def compile_native(program: Program) -> Executable:
    types = [type for type in _descriptors(program.body) if type.kind is not Kind.OBJECT]
    if odd := {str(type.dtype) for type in types if not is_storable(type.dtype)}:
        names = dict.fromkeys(node.op.name for node in program.body.walk())
        return Executable(interpret(program), (f"NumPy runs all of it, since it uses {min(odd)}",), tuple(names))
    code, unit = _compile(program, ())
    variants = Variants(program, runtime.builtin(code, "entry", unit.constants), functools.partial(_variant, program))
    run = runtime.builtin(code, "guarded_entry", [*unit.constants, np.ndarray, variants])
    if any(value.type.kind is Kind.LIST for value in program.outputs):
        run = functools.partial(_with_lists, run, [value.type for value in program.outputs])
    return Executable(run, ("one native call", *unit.notes), tuple(dict.fromkeys(unit.left_to_numpy)))


def _variant(program: Program, layouts: Layouts) -> Run:
    code, unit = _compile(program, layouts)
    return runtime.builtin(code, "entry", unit.constants)


def _compile(program: Program, layouts: Layouts) -> tuple[jit.Code, Unit]:
    module = Module()
    module.imports.update(runtime.numpy_functions() | runtime.library().addresses)
    if any(type.kind is Kind.LIST for type in _descriptors(program.body)):
        module.imports.update(slots.library().addresses)
    with module.function("program", None, [WORDS, PTR, PTR.pointer, I64]) as fn:
        unit = _write_program(fn, program.clone().body, dict(layouts), *fn.arguments)
    with module.function("entry", PTR, [PTR, PTR, I64], export=True) as fn:
        fn.ret(fn.call("tostatic.call", PTR, fn.symbol("program"), *fn.arguments))
    with module.function("guarded_entry", PTR, [PTR, PTR.pointer, I64], export=True) as fn:
        _guard_layouts(fn, program, runtime.tuple_items(fn.arguments[0]) + len(unit.constants), *fn.arguments[1:])
        fn.ret(fn.call("tostatic.call", PTR, fn.symbol("program"), *fn.arguments))
    return jit.load(module, _passes(program)), unit


def _guard_layouts(fn: Function, program: Program, constants: Value, arguments: Value, count: Value) -> None:
    """Pass the call on unless its arrays are dense. `constants` are the ndarray type and the `Variants`."""
    arrays, donated = array_inputs(program), first_writes(program.body)
    fn.module.table("array_inputs", I64, [number for k in arrays for number in (k, k in donated)] or [0])
    table = fn.symbol("array_inputs", WORDS)
    with fn.when(count.eq(len(program.inputs))), fn.range(0, 2 * len(arrays), 2) as row:
        is_dense = runtime.is_dense_array(arguments[table[row]], constants[0], table[row + 1])
        with fn.when(~is_dense, unlikely=True):
            fn.ret(fn.call("PyObject_Vectorcall", PTR, constants[1], arguments, count, fn.constant(PTR, 0)))


def _passes(program: Program) -> tuple[str, ...]:
    """Loops over single elements are LLVM's to optimise. Kernels come out of our hands as they should run."""
    has_scalar_loop = any(node.op is WHILE and not any(map(_is_bulk, node.walk())) for node in program.body.walk())
    return ("O2",) if has_scalar_loop else jit.LEAN_PASSES


def _is_bulk(node: Node) -> bool:
    """Whether it works on whole arrays, rather than finding or changing one element."""
    if node.blocks or node.op.name in _READING_NO_ELEMENTS:
        return False
    operands = node.inputs[1:] if node.op.name in _WRITING_PARTS else node.inputs
    return any(value.type.shape for value in operands)


def _descriptors(block: Block) -> Iterator[Descriptor]:
    yield from (value.type for value in block.args)
    yield from (value.type for node in block.walk() for value in node.outputs)


def _write_program(fn: Function, body: Block, layouts: Mapping[int, Layout], *parameters: Value) -> Unit:
    heap, constants, arguments, count = parameters
    prepare(body)
    analysis = Analysis(body, [body.args[k] for k in layouts])
    frame = Frame(Unit(fn, heap, constants, Extents(fn), fn.stack(I64, Unit.SCRATCH_WORDS), analysis.references))
    if any(node.op.name == "matmul" for node in body.walk()):
        with fn.when(workspace.find(fn).eq(0), unlikely=True):
            abandon(heap)
    with fn.when(count.ne(len(body.args)), unlikely=True):
        boundary.raise_from(frame, functools.partial(_refuse_count, len(body.args)), [count])
    objects = {value: arguments[k] for k, value in enumerate(body.args)}
    for k, value in enumerate(body.args):
        frame.define(value, boundary.receive_argument(frame, objects[value], value, layouts.get(k)))
    BlockWriter(analysis).write(frame, body)
    boundary.send_results(frame, body.yields, objects)
    frame.end_node()
    return frame.unit


def _refuse_count(expected: int, given: Sequence[int]) -> None:
    raise TypeError(f"the program takes {expected} inputs, but got {given[0]}")


def _with_lists(run: Callable[..., tuple[Any, ...]], types: Sequence[Descriptor], *inputs: Any) -> tuple[Any, ...]:
    results = zip(run(*inputs), types, strict=True)
    return tuple([slots.NativeList(item, type) if type.kind is Kind.LIST else item for item, type in results])
