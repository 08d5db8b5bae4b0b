"""NumPy's own FFT loops, run on batches of rows that the threads share.

The batches depend on the sizes alone. A loop gets memory from `malloc`, and can report a lack of it only to Python, for
which it needs the GIL. So the memory is tried first, and workers get only what is enough work to have let the GIL go.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from numpy.fft import _pocketfft_umath  # type: ignore[attr-defined]

from .....ir import DType, real_dtype
from ....loops.ir.arrays import LazyArray, merged_axes
from ....loops.ir.expressions import Expr
from ....loops.ir.statements import Intrinsic
from ... import platform
from ...llvm.builder import LLFunction
from ...llvm.indices import ceil_div, maximum, minimum
from ...llvm.values import I64, PTR, U8, LLValue
from ...math.elements import Element, part_type
from ...matmul.layout import on_stack
from ...runtime import numpy_c
from ...runtime.context import REFILL
from ...runtime.threads import run_tasks, running_thread_count
from ..environment import EmitEnv
from ..expressions import address, noncomplex
from .registry import intrinsic

_WORK_OF_A_POINT, _WORK_OF_A_CALL = 8, 256
_BATCH_POINTS = 2**14  # Each call makes its plan anew, which costs about as much as one row.
_ROWS_AT_ONCE = 4  # the most that a loop puts in vector lanes
_BYTES_FOR_A_POINT = 512  # more than the plan and the buffers of Bluestein's algorithm take


class _Rows(NamedTuple):
    """Where the rows of an operand or a result lie. Strides are in bytes, and the last is within a row."""

    start: LLValue
    length: LLValue
    strides: Sequence[LLValue]


@intrinsic("fft_rows")
def _fft_rows(
    env: EmitEnv, statement: Intrinsic, x: LazyArray, result: LazyArray, points: Expr, *, transform: str, norm: str
) -> list[Element]:
    """Transforms along the last axis, in batches of the last of the others. Gives whether it had the memory to."""
    fn, n = env.fn, noncomplex(env, points)
    axes = merged_axes(x.shape[:-1], [x.view.strides, result.view.strides])
    counts = [env.value(count) for count, _ in axes] or [fn.value(1)]
    sides = [_rows_of(env, array, [axis for _, axis in axes]) for array in (x, result)]
    batch = maximum(fn.value(_BATCH_POINTS // _ROWS_AT_ONCE) // n, 1) * _ROWS_AT_ONCE
    tasks = math.prod(counts[:-1], start=fn.value(ceil_div(counts[-1], batch)))
    env.count_work(work := math.prod(counts, start=n) * _WORK_OF_A_POINT + _WORK_OF_A_CALL)
    is_shared = (tasks > 1) & (work > REFILL)
    at_once = fn.select(is_shared, minimum(tasks, running_thread_count(fn)), 1) if axes else 1
    has_memory = platform.can_allocate(fn, n * at_once * _BYTES_FOR_A_POINT)

    captured = [n, batch, *counts, *(value for side in sides for value in (side.start, side.length, *side.strides))]
    with fn.closure(captured, I64, I64) as task:
        own = iter(task.captured)
        n, batch, *counts = (next(own) for _ in range(2 + len(counts)))
        sides = [_Rows(next(own), next(own), [next(own) for _ in side.strides]) for side in sides]
        index, size = _batch_of(task.arguments[0], counts, batch)
        _call_loop(task.fn, transform, x.dtype, n, _scale(n, x.dtype, transform, norm), sides, index, size)
    with fn.when(has_memory), fn.if_else(is_shared) as otherwise:
        run_tasks(fn, task.address, task.environment, tasks if axes else 1)
        otherwise()
        with fn.range(0, tasks) as number:
            fn.call(task.address, None, task.environment, number, 0)
    return [has_memory]


def _rows_of(env: EmitEnv, array: LazyArray, axes: Sequence[int]) -> _Rows:
    strides = [*([array.view.strides[axis] for axis in axes] or [0]), array.view.strides[-1]]
    in_bytes = [env.value(stride * array.dtype.itemsize) for stride in strides]
    return _Rows(address(env, array.view).cast(U8.pointer), env.value(array.shape[-1]), in_bytes)


def _batch_of(task: LLValue, counts: Sequence[LLValue], batch: LLValue) -> tuple[list[LLValue], LLValue]:
    """The index of a task's first row, and how many rows it has."""
    index, rest = list[LLValue](), task
    for count in [ceil_div(counts[-1], batch), *counts[-2::-1]]:
        index.insert(0, rest % count)
        rest = rest // count
    index[-1] = index[-1] * batch
    return index, minimum(counts[-1] - index[-1], batch)


def _scale(n: LLValue, dtype: DType, transform: str, norm: str) -> LLValue:
    points = n.cast(part_type(real_dtype(dtype)))
    if norm == "ortho":
        return 1 / n.fn.intrinsic("sqrt", points)
    return 1 / points if (norm == "backward") == transform.startswith("i") else n.fn.constant(points.type, 1)


def _call_loop(
    fn: LLFunction,
    transform: str,
    dtype: DType,
    n: LLValue,
    scale: LLValue,
    sides: Sequence[_Rows],
    index: Sequence[LLValue],
    size: LLValue,
) -> None:
    x, result = sides
    starts = [side.start + sum(k * stride for k, stride in zip(index, side.strides, strict=False)) for side in sides]
    pointers = on_stack(fn, PTR, [each.cast(PTR) for each in (starts[0], on_stack(fn, scale.type, [scale]), starts[1])])
    lengths = on_stack(fn, I64, [size, x.length, result.length])
    steps = on_stack(fn, I64, [x.strides[-2], 0, result.strides[-2], x.strides[-1], result.strides[-1]])

    def call(gufunc_name: str) -> None:
        gufunc, name = getattr(_pocketfft_umath, gufunc_name), f"numpy.{gufunc_name}.{dtype.char}"
        fn.module.imports[name], data = numpy_c.gufunc_loop(gufunc, dtype), numpy_c.gufunc_data(gufunc, dtype)
        if data:
            fn.module.imports[f"{name}.data"] = data
        fn.call(name, None, pointers, lengths, steps, fn.symbol(f"{name}.data") if data else fn.constant(PTR, 0))

    if transform != "rfft":
        call(transform)
        return
    with fn.if_else((n & 1).eq(0)) as otherwise:
        call("rfft_n_even")
        otherwise()
        call("rfft_n_odd")
