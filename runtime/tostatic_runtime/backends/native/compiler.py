"""From a program to a Python builtin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...ir import WHILE, Block, Descriptor, Kind, Node, Program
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
from .prepare import prepare
from .values import I64, PTR, Value


def compile_native(program: Program) -> Executable:
    types = [type for type in _descriptors(program.body) if type.kind is not Kind.OBJECT]
    if odd := {str(type.dtype) for type in types if not is_storable(type.dtype)}:
        names = dict.fromkeys(node.op.name for node in program.body.walk())
        return Executable(interpret(program), (f"NumPy runs all of it, since it uses {min(odd)}",), tuple(names))
    module = Module()
    module.imports.update(runtime.numpy_functions() | runtime.library().addresses)
    if any(type.kind is Kind.LIST for type in types):
        module.imports.update(slots.library().addresses)
    with module.function("program", None, [WORDS, PTR, PTR.pointer, I64]) as fn:
        unit = _write_program(fn, program.clone().body, *fn.arguments)
    with module.function("entry", PTR, [PTR, PTR, I64], export=True) as fn:
        fn.ret(fn.call("tostatic.call", PTR, fn.symbol("program"), *fn.arguments))
    run = runtime.builtin(jit.load(module, _passes(program)), "entry", unit.constants)
    if any(value.type.kind is Kind.LIST for value in program.outputs):
        run = functools.partial(_with_lists, run, [value.type for value in program.outputs])
    return Executable(run, ("one native call", *unit.notes), tuple(dict.fromkeys(unit.left_to_numpy)))


def _passes(program: Program) -> tuple[str, ...]:
    """Loops over single elements are LLVM's to optimise. Kernels come out of our hands as they should run."""
    has_scalar_loop = any(node.op is WHILE and not any(map(_is_bulk, node.walk())) for node in program.body.walk())
    return ("O2",) if has_scalar_loop else jit.LEAN_PASSES


def _is_bulk(node: Node) -> bool:
    """Whether it works on whole arrays, rather than finding or changing one element."""
    if node.blocks or node.op.name in ("index", "size", "transpose", "reshape", "list_length", "list_has"):
        return False
    operands = node.inputs[1:] if node.op.name in ("update", "list_put", "list_drop") else node.inputs
    return any(value.type.shape for value in operands)


def _descriptors(block: Block) -> Iterator[Descriptor]:
    yield from (value.type for value in block.args)
    yield from (value.type for node in block.walk() for value in node.outputs)


def _write_program(fn: Function, body: Block, heap: Value, constants: Value, arguments: Value, count: Value) -> Unit:
    prepare(body)
    frame = Frame(Unit(fn, heap, constants, Extents(fn), fn.stack(I64, Unit.SCRATCH_WORDS)))
    if any(node.op.name == "matmul" for node in body.walk()):
        with fn.when(workspace.find(fn).eq(0), unlikely=True):
            abandon(heap)
    with fn.when(count.ne(len(body.args)), unlikely=True):
        boundary.raise_from(frame, functools.partial(_refuse_count, len(body.args)), [count])
    for value, held in zip(body.args, boundary.receive(frame, arguments, body.args), strict=True):
        frame.define(value, held)
    BlockWriter(Analysis(body)).write(frame, body)
    boundary.settle(frame, body.yields, "it is a result")
    frame.flush()
    boundary.send(frame, body.yields, for_good=True)
    frame.end_node()
    return frame.unit


def _refuse_count(expected: int, given: Sequence[int]) -> None:
    raise TypeError(f"the program takes {expected} inputs, but got {given[0]}")


def _with_lists(run: Callable[..., tuple[Any, ...]], types: Sequence[Descriptor], *inputs: Any) -> tuple[Any, ...]:
    results = zip(run(*inputs), types, strict=True)
    return tuple([slots.NativeList(item, type) if type.kind is Kind.LIST else item for item, type in results])
