"""NumPy's own sorts and LAPACK loops, run on one row or one matrix after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....loops.ir.arrays import LazyArray
from ....loops.ir.statements import Intrinsic
from ...llvm.values import I32, I64, PTR, LLValue
from ...math.elements import Element
from ...matmul.layout import on_stack
from ...runtime import numpy_c
from ...runtime.context import Status
from ..environment import EmitEnv
from ..expressions import address, noncomplex
from .registry import each_index, intrinsic

_WORK_OF_A_CALL = 256


@intrinsic("sort_rows")
def _sort_rows(env: EmitEnv, statement: Intrinsic, *arrays: LazyArray, routine: str) -> None:
    """Sorts the last of the arrays, by the first."""
    fn, shape, name = env.fn, arrays[0].shape, f"numpy.{routine}.{arrays[0].dtype.name}"
    fn.module.imports[name], length = numpy_c.routine(routine, arrays[0].dtype), env.value(shape[-1])
    with fn.when(length > 1), each_index(env, shape[:-1]) as index:
        env.count_work(length)
        status = fn.call(name, I32, *(address(env, x.view, *index) for x in arrays), length, fn.constant(PTR, 0))
        env.fail_if(status < 0, Status.NO_MEMORY)


@intrinsic("gufunc")
def _gufunc(env: EmitEnv, statement: Intrinsic, *operands: Any, gufunc: Any) -> list[Element]:
    """Takes its arrays, and then the lengths of its core axes. Gives whether it may have failed."""
    fn, arrays = env.fn, operands[: gufunc.nargs]
    lengths = [noncomplex(env, length) for length in operands[gufunc.nargs :]]
    name = f"numpy.{gufunc.__name__}.{arrays[0].dtype.char}"
    fn.module.imports[name] = numpy_c.gufunc_loop(gufunc, arrays[0].dtype)
    may_have_failed = fn.variable(False)
    with each_index(env, arrays[0].shape[:-2]) as index:
        env.count_work(_WORK_OF_A_CALL + lengths[0] * sum(lengths))
        steps = [env.index(stride * x.dtype.itemsize) for x in arrays for stride in x.view.strides[len(index) :]]
        pointers = on_stack(fn, PTR, [address(env, x.view, *index).cast(PTR) for x in arrays])
        tables = on_stack(fn, I64, [1, *lengths]), on_stack(fn, I64, [*[0] * len(arrays), *steps])
        fn.call(name, None, pointers, *tables, fn.constant(PTR, 0))
        may_have_failed.value |= _starts_with_nan(env, arrays[gufunc.nin], index)
    return [may_have_failed.value]


def _starts_with_nan(env: EmitEnv, result: LazyArray, index: Sequence[LLValue]) -> LLValue:
    """A loop that fails fills its result with NaN. An empty result counts, since it has no room to tell."""
    is_nan = env.fn.variable(True)
    with env.fn.when(env.value(result.size) > 0):
        first = address(env, result.view, *index).load()
        is_nan.value = first.ne(first)
    return is_nan.value
