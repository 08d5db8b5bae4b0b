"""Emits a kernel: a task that runs its nests on one tile of rows after another, and the call of its tasks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ....analysis.cost import likely_size
from ....ir import Dim, Shape, sizes
from ...loops.ir.arrays import LazyArray, runs, strided
from ...loops.ir.expressions import Access, Buffer, Ownership, identity
from ...loops.ir.statements import FusedKernel, Stage
from ...loops.schedule.rows import row_shape, row_sizes, row_strides, sums_across_rows, work
from ..llvm.values import I64, Index, LLValue
from ..math.elements import advance
from ..runtime.threads import run_tasks
from .environment import EmitEnv
from .expressions import address
from .nests import NestEmitter

_CACHE_BYTES, _STREAMED_RUN, _STREAMED_COST = 2**25, 256, 8
_LONG_FUNCTION = 1500  # in lines
_UNNOTICED_ELEMENTS, _UNNOTICED_WORK = 2**10, 2**13


def emit_kernel(env: EmitEnv, kernel: FusedKernel) -> None:
    elements = kernel.rows * max(row_sizes(kernel), key=likely_size)
    if not (
        isinstance(elements, int) and elements < _UNNOTICED_ELEMENTS and likely_size(work(kernel)) < _UNNOTICED_WORK
    ):
        env.count_work(env.index(elements))
    for new, old in kernel.reuses.items():
        env.bind(new, *env.parts(old))
    if kernel.tasks != 1:
        _emit_tasks(env, kernel)
    elif env.fn.length < _LONG_FUNCTION and env.frame is None:
        _Task(env, kernel).emit(0, kernel.rows, 0)
    else:  # LLVM's time grows faster than a function's length, and kernels that are alike can share a closure.
        with env.closure(kernel.free_names().union(kernel.reuses)) as (inner, closure):
            _Task(inner, kernel).emit(0, kernel.rows, 0)
        env.fn.call(closure.address, None, closure.environment)


def _emit_tasks(env: EmitEnv, kernel: FusedKernel) -> None:
    """Each task has totals of its own. If there turns out to be one task, it is run here, straight into place."""
    with env.closure(kernel.free_names().union(kernel.reuses), I64, I64) as (inner, closure):
        task, (number, thread) = _Task(inner, kernel), closure.arguments
        for total, partial in kernel.partials.items():
            own = advance(inner.data(partial), total.dtype, number * inner.index(total.size))
            task.data[total] = own if isinstance(kernel.tasks, int) else _choose(inner, kernel, inner.data(total), own)
        start = number * inner.index(kernel.span)
        task.emit(start, inner.chunk_length(kernel.rows, start, kernel.span), thread)
    is_alone = False if isinstance(kernel.tasks, int) else env.value(kernel.tasks).eq(1)
    with env.fn.if_else(is_alone) as otherwise:
        run_tasks(env.fn, closure.address, closure.environment, 1)
        otherwise()
        run_tasks(env.fn, closure.address, closure.environment, env.index(kernel.tasks))
        for stage in sums_across_rows(kernel):
            _combine_partials(env, stage, kernel.partials[stage.output], kernel.tasks)


def _choose(env: EmitEnv, kernel: FusedKernel, if_alone: LLValue, otherwise: LLValue) -> LLValue:
    return env.fn.select(env.value(kernel.tasks).eq(1), if_alone, otherwise)


def _combine_partials(env: EmitEnv, stage: Stage, partial: Buffer, tasks: Dim) -> None:
    shape = tasks, stage.output.size
    last = Stage(strided(stage.output, shape, (0, 1)), strided(partial, shape, (shape[1], 1)), combiner=stage.combiner)
    _Task(env, FusedKernel(tasks, [[last]])).emit(0, tasks, 0)


class _Task:
    def __init__(self, env: EmitEnv, kernel: FusedKernel) -> None:
        self.env, self.kernel, self.across_rows = env, kernel, sums_across_rows(kernel)
        self.data: dict[Buffer | None, LLValue] = {}  # for the buffers of which it has a part of its own

    def emit(self, start: Index, count: Dim, thread: Index) -> None:
        env, kernel = self.env, self.kernel
        for stage in self.across_rows if kernel.tile else ():
            self._clear(stage, (kernel.rows, *row_shape(stage, kernel.rows)), 0)
        with self._tiles(start, count) as (first, rows):
            for buffer, (scratch, row_size) in kernel.tiles.items():
                position = thread * env.index(scratch.shape[1]) - first * env.index(row_size)
                self.data[buffer] = advance(env.data(scratch), buffer.dtype, position)
            for nest in kernel.nests:
                self._nest(nest, first, rows)

    @contextlib.contextmanager
    def _tiles(self, start: Index, count: Dim) -> Iterator[tuple[Index, Dim]]:
        tile = self.kernel.tile
        if not tile or (isinstance(count, int) and count <= tile):
            yield start, count
            return
        with self.env.fn.range(0, self.env.index(count), tile) as offset:
            yield start + offset, self.env.chunk_length(count, offset, tile)

    def _nest(self, stages: Sequence[Stage], first: Index, rows: Dim) -> None:
        kernel, shape = self.kernel, (rows, *row_shape(stages[0], self.kernel.rows))
        used = [x for stage in stages for x in (*stage.loads, stage.store) if x.buffer not in kernel.registers]
        strides = {access: row_strides(access, stages[0], kernel.rows) for access in used}
        streamed = [*filter(self._is_streamed, stages)]
        nest = NestEmitter(self.env, stages, shape, strides, kernel.registers, streamed, kernel.reuses)
        for stage in nest.reductions:
            if kernel.tile and stage in self.across_rows:
                nest.accumulating.add(stage)
            elif stage in nest.accumulating:
                self._clear(stage, shape, first)
        nest.emit({access: self._start(access, first, strides[access][0]) for access in strides})

    def _start(self, access: Access, row: Index, stride: Dim) -> LLValue:
        return address(self.env, access._replace(strides=(stride,)), row, data=self.data.get(access.buffer))

    def _clear(self, stage: Stage, shape: Shape, first: Index) -> None:
        """Fill the part of a reduction's target that these rows add to with the identity."""
        strides = row_strides(stage.store, stage, self.kernel.rows)
        shape = tuple(1 if stride == 0 else dim for dim, stride in zip(shape, strides, strict=True))
        target = LazyArray(shape, stage.store._replace(strides=strides))
        fill = Stage(target, LazyArray(shape, identity(stage.combiner, target.dtype)))
        nest = NestEmitter(self.env, [fill], shape, {fill.store: strides})
        nest.emit({fill.store: self._start(stage.store, first, strides[0])})

    def _is_streamed(self, stage: Stage) -> bool:
        """Whether it fills more than the caches hold, quickly and in long runs, and the kernel reads none of that.

        Only on x86 is it known what orders such stores.
        """
        size, dtype, output, stages = sizes.product(stage.shape), stage.store.dtype, stage.output, self.kernel.stages
        if (
            not isinstance(size, int)
            or size * dtype.itemsize < _CACHE_BYTES
            or dtype.kind not in "fi"
            or dtype.itemsize < 4
        ):
            return False
        is_quick = sum(other.cost for other in stages) <= _STREAMED_COST and not stage.combiner
        run = min(likely_size(runs(stage.shape, access.strides)[-1][0]) for access in (stage.store, *stage.loads))
        is_read = output in self.kernel.reuses or any(output in other.source.buffers for other in stages)
        is_fresh = output.ownership is Ownership.COUNTED and not is_read
        return is_quick and run >= _STREAMED_RUN and is_fresh and self.env.fn.module.target.is_x86
