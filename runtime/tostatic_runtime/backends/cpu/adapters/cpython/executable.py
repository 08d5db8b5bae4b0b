"""From a program to a Python builtin."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from .....ir import Descriptor, Kind, Program
from .....ir.exits import has_pads
from .....signals import interruptible
from .... import Executable
from ....interpreter import interpret
from ....interrupts import with_signals_held
from ....loops.explain import describe_kernels, left_to_numpy
from ...compiler import compile_for_cpu
from ...math.elements import is_storable
from .layouts import Layouts, Runner, Variants
from .library import library
from .lists import NativeList
from .tables import builtin


def compile_native(program: Program) -> Executable:
    blocks = [block for body in program.bodies for block in body.walk_blocks()]
    dtypes = {
        value.type.dtype for block in blocks for value in block.own_values() if value.type.kind is not Kind.OBJECT
    }
    if odd := [str(dtype) for dtype in dtypes if not is_storable(dtype)]:
        names = dict.fromkeys(node.op.name for node in program.body.walk())
        return Executable(interpret(program), (f"NumPy runs all of it, since it uses {min(odd)}",), tuple(names))
    code = compile_for_cpu(program, {}, library())
    variants = Variants(program, functools.partial(_variant, program))
    run = builtin(program, code, fallback=variants)
    variants.runs[()] = weakref.proxy(run)  # or they would keep each other alive
    if code.linkage.host_calls and any(map(has_pads, program.bodies)):  # Python's handlers run only where Python does.
        run = with_signals_held(run)
    if any(value.type.kind is Kind.LIST for value in program.outputs):
        run = functools.partial(_with_lists, run, [value.type for value in program.outputs])
    return Executable(run, ("one native call", *describe_kernels(code.procedures)), left_to_numpy(code.procedures))


@interruptible
def _variant(program: Program, layouts: Layouts) -> Runner:
    patterns = dict(layouts)
    return builtin(program, compile_for_cpu(program, patterns, library()), strided=patterns)


def _with_lists(run: Runner, types: Sequence[Descriptor], *inputs: Any) -> tuple[Any, ...]:
    results = zip(run(*inputs), types, strict=True)
    return tuple([NativeList(item, type) if type.kind is Kind.LIST else item for item, type in results])
