"""Draws through the samplers behind the methods of NumPy's `Generator`."""

from __future__ import annotations

from ....loops.ir.arrays import LazyArray
from ....loops.ir.expressions import Expr
from ....loops.ir.statements import Intrinsic
from ...llvm.values import F64, I32, I64, PTR
from ...math.elements import Element
from ...runtime import numpy_c
from ...runtime.context import GENERATOR, GENERATOR_HOOK, GENERATOR_STATE, call_hook
from ..environment import EmitEnv
from ..expressions import address, noncomplex
from .registry import intrinsic


@intrinsic("draw")
def _draw(
    env: EmitEnv, statement: Intrinsic, out: LazyArray, source: LazyArray, *operands: Expr, routine: str
) -> list[Element]:
    """Fills `out` and gives true, if the generator has a `bitgen_t` and the parameters are valid."""
    fn, context, count = env.fn, env.context, env.index(out.size)
    generator = address(env, source.view)
    are_valid, *numbers = (noncomplex(env, operand) for operand in operands)
    fn.module.imports[routine] = numpy_c.routine(routine, out.dtype)
    env.count_work(count)
    with fn.when(context[GENERATOR].ne(generator.cast(I64)), unlikely=True):
        env.require_ok(call_hook(context, GENERATOR_HOOK, generator))
    state, data = context[GENERATOR_STATE].cast(PTR), address(env, out.view)
    with fn.when(can_draw := state.ne(0) & are_valid):
        if out.dtype.kind == "i":
            fn.call(routine, None, state, *numbers, count, fn.constant(I32, 0), data)
        else:
            with fn.range(0, count) as position:
                data[position] = fn.call(routine, F64, state, *numbers)
    return [can_draw]
