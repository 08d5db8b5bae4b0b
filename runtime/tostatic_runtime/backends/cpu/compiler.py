"""From a program to machine code in this process, for any host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import DType, Program
from ...passes.exits import stops_only_at_safepoints
from ..loops import lower
from ..loops.bufferize.host import StridePattern
from ..loops.ir.arrays import LazyArray
from ..loops.ir.statements import Allocate, CallHost, For, FusedKernel, MatMul, Procedure, Statement
from .emit import ENTRY, emit_procedures
from .emit.environment import Linkage
from .jit import linking
from .llvm.builder import LLModule
from .math import arithmetic
from .math.elements import HALF, part_type
from .matmul import packed_size, packing_pays
from .runtime import lists, numpy_c


class Cpu:
    """This machine, as lowering sees it."""

    def cost(self, instruction: str, dtypes: Sequence[DType]) -> int | None:
        if instruction == "cast":
            return None if HALF in dtypes else 1
        found = arithmetic.instruction(instruction, dtypes)
        return found.cost if found else None

    def has_routine(self, name: str, dtype: DType) -> bool:
        return bool(numpy_c.routine(name, dtype))

    def packed_size(self, dtype: DType, m: int, n: int, k: int) -> int:
        module, element = LLModule(), part_type(dtype)
        size = packed_size(module, element, n, k) if packing_pays(module, element, m, n) else 0
        assert isinstance(size, int)
        return size


class MachineCode(NamedTuple):
    code: linking.Code
    linkage: Linkage
    procedures: list[Procedure]

    @property
    def entry(self) -> int:
        return self.code[ENTRY]


def compile_for_cpu(program: Program, patterns: Mapping[int, StridePattern], core: linking.Code) -> MachineCode:
    """`core` has the routines of `runtime.core`."""
    module, procedures = LLModule(), lower(program, Cpu(), patterns)
    linkage = emit_procedures(module, procedures, stops_anywhere=not stops_only_at_safepoints(program))
    module.imports.update(core.addresses)
    if "tostatic.list_reach" in module.declarations:
        module.imports.update(lists.library(core).addresses)
    # Loops and recursions over single elements are LLVM's to optimise. Kernels are emitted as they should run.
    loops = [x.body for procedure in procedures for x in procedure.body.walk() if isinstance(x, For) and x.counts_work]
    is_scalar = any(not any(map(_is_bulk, body.walk())) for body in [*loops, *(x.body for x in procedures[1:])])
    return MachineCode(linking.load(module, ("O2",) if is_scalar else linking.LEAN_PASSES), linkage, procedures)


def _is_bulk(statement: Statement) -> bool:
    """Whether it works on whole arrays, rather than on single elements."""
    if isinstance(statement, CallHost):
        return not statement.is_fallback and any(isinstance(x, LazyArray) and x.shape for x in statement.arguments)
    if isinstance(statement, Allocate):
        return bool(statement.buffer.shape)
    return isinstance(statement, FusedKernel | MatMul) or (isinstance(statement, For) and not statement.counts_work)
