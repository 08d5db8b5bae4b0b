"""Writes a kernel: shares its rows among tasks, and runs its loops on one tile of rows after another.

How the rows are cut depends on their sizes alone, so a sum is the same for any number of threads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

from ...ir import Dim, DType, Shape, sizes
from . import runtime, totals
from .arrays import Array, Buffer, Read, Uniform, dense_strides, runs
from .elements import advance
from .extents import Extents, guess
from .nest import Nest, step
from .schedule import Kernel, Stage, keeps_to_row, row_axis
from .threads import run_tasks, thread_count
from .values import I64, Index, Value

_TASK_WORK = 2**17  # in instructions on one 32-bit lane: a few microseconds
_MOST_TASKS = 64
_TILE_BYTES = 2**13
_CACHE_BYTES, _STREAMED_RUN, _STREAMED_COST = 2**25, 256, 8
_GRANULE = 32  # Rows that go into vector lanes are cut in multiples of this.
_LONG_FUNCTION = 1500  # in lines
_UNNOTICED_ELEMENTS, _UNNOTICED_WORK = 2**10, 2**13

Temporary = Callable[[DType, Shape], Buffer]


class KernelWriter:
    """`private` buffers are made and last read by this kernel, so a tile of each is all that need exist."""

    def __init__(self, kernel: Kernel, private: Collection[Buffer], extents: Extents) -> None:
        self.loops, self.rows, self.extents, self.fn = kernel.loops, kernel.rows, extents, extents.fn
        self.stages = [stage for loop in self.loops for stage in loop]
        self.unstored = [buffer for buffer in private if self._stays_in_registers(buffer)]
        self.row_sizes = [sizes.product(self._shape(loop[0].shape)[1:]) for loop in self.loops]
        self.across_rows = [s for s in self.stages if s.combine and self._strides(s.target, s.shape)[0] == 0]
        self.row_work: Dim = sum(size * _work(loop) for size, loop in zip(self.row_sizes, self.loops, strict=True))
        self.row_bytes = max(map(guess, self.row_sizes)) * max(stage.term.dtype.itemsize for stage in self.stages)
        self.is_one_task = isinstance(work := self.rows * self.row_work, int) and self._task_count(work) == 1
        self.tile = self._tile_rows()
        self.tiled = {b: stride for b in private if b not in self.unstored and (stride := self._tile_stride(b))}
        self._data: dict[Buffer, Value] = {}

    def emit(self, heap: Value, temporary: Temporary) -> None:
        elements = self.rows * max(self.row_sizes, key=guess)
        is_brief = guess(elements) < _UNNOTICED_ELEMENTS and guess(self.rows * self.row_work) < _UNNOTICED_WORK
        if not (is_brief and isinstance(elements, int)):
            runtime.spend(heap, self.extents.index(elements))
        threads = 1 if self.is_one_task else thread_count()
        scratch = {b: temporary(b.dtype, (threads, stride * self.tile + 64)) for b, stride in self.tiled.items()}
        if self.is_one_task:
            with self._outlined_if_long():
                return self._task(0, self.rows, scratch, 0)
        self._share(scratch, temporary)

    def _share(self, scratch: dict[Buffer, Buffer], temporary: Temporary) -> None:
        """Give each task a total of its own. If there turns out to be one task, it is run here, straight into place."""
        fn, (tasks, span) = self.fn, self._cut()
        is_alone, most = self.extents.equal(tasks, 1), tasks if isinstance(tasks, int) else _MOST_TASKS
        partials = {}
        for stage in self.across_rows:
            is_fixed = isinstance(stage.output.size, int) and stage.output.size <= 4
            partials[stage.output] = temporary(stage.output.dtype, (most if is_fixed else tasks, stage.output.size))
        firsts = {b: fn.select(is_alone, self._whole(b), self._whole(partial)) for b, partial in partials.items()}
        with fn.closure(I64, I64) as body, self.extents.scope():
            task, thread = body.arguments
            for buffer, first in firsts.items():
                self._data[buffer] = advance(first, buffer.dtype, task * self.extents.index(buffer.size))
            start = task * self.extents.index(span)
            self._task(start, self.extents.piece(self.rows, start, span), scratch, thread)
        self._data.clear()
        with fn.if_else(is_alone) as otherwise, self.extents.scope():
            run_tasks(fn, body.function, body.context, 1)
            otherwise()
            run_tasks(fn, body.function, body.context, self.extents.index(tasks))
            for stage in self.across_rows:
                self._combine_partials(stage, partials[stage.output], tasks)

    # Planning

    def _shape(self, shape: Shape) -> Shape:
        return (self.rows, *shape[row_axis(shape, self.rows) + 1 :])

    def _strides(self, read: Read, shape: Shape) -> Shape:
        return read.strides[row_axis(shape, self.rows) :]

    def _accesses(self, buffer: Buffer) -> list[tuple[Stage, Read]]:
        return [(s, read) for s in self.stages for read in (s.target, *s.reads) if read.buffer is buffer]

    def _stays_in_registers(self, buffer: Buffer) -> bool:
        stages = {stage for stage, _ in self._accesses(buffer)}
        is_summed = any(stage.combine and stage.output is buffer for stage in stages)
        return not is_summed and any(stages.issubset(loop) for loop in self.loops)

    def _tile_stride(self, buffer: Buffer) -> Dim:
        """The size of a row of a buffer that is used row by row, else 0."""
        accesses = self._accesses(buffer)
        if self.tile and all(keeps_to_row(read, stage.shape, self.rows) for stage, read in accesses):
            return self._strides(accesses[0][1], accesses[0][0].shape)[0]
        return 0

    def _is_streamed(self, stage: Stage) -> bool:
        """Whether it fills more than the caches hold, quickly and in long runs, and the kernel reads none of that."""
        size, dtype = sizes.product(stage.shape), stage.target.dtype
        if not isinstance(size, int) or size * dtype.itemsize < _CACHE_BYTES or dtype.char not in "fdil":
            return False
        is_quick = sum(other.cost for other in self.stages) <= _STREAMED_COST and not stage.combine
        run = min(guess(runs(stage.shape, read.strides)[-1][0]) for read in (stage.target, *stage.reads))
        is_read = any(buffer.block is stage.output.block for other in self.stages for buffer in other.inputs)
        return is_quick and run >= _STREAMED_RUN and not is_read

    def _tile_rows(self) -> int:
        """0 if there is nothing to gain from tiles."""
        tile = 1 << max(_TILE_BYTES // max(self.row_bytes, 1), 1).bit_length() - 1
        is_small = self.is_one_task and guess(self.rows) <= 2 * tile
        return 0 if len(self.loops) == 1 or is_small else tile

    def _task_count(self, work: int) -> int:
        count = min(work // _TASK_WORK, self._most_tasks(), guess(self.rows))
        return 1 << max(count, 1).bit_length() - 1

    def _most_tasks(self) -> int:
        """Each task has its own copy of a total across rows, which must stay small beside its share of the input."""
        shares = [guess(sizes.product(s.shape)) // max(guess(s.output.size), 1) // 16 for s in self.across_rows]
        return max(min([_MOST_TASKS, *shares]), 2)

    def _cut(self) -> tuple[Dim, Dim]:
        """The number of tasks, and of rows in each."""
        granule = _GRANULE if self.row_bytes < 256 else 1
        work = self.rows * self.row_work
        if isinstance(work, int) and isinstance(self.rows, int):
            span = -(-self.rows // (self._task_count(work) * granule)) * granule
            return -(-self.rows // span), span
        fn, rows = self.fn, self.extents.value(self.rows)
        tasks, granules = fn.variable(1), fn.variable((rows + (granule - 1)) // granule)
        with fn.when(self.extents.value(work) >= 2 * _TASK_WORK):
            wanted = fn.minimum(self.extents.value(work) // _TASK_WORK & -2, self._most_tasks())
            total = granules.value
            granules.value = (total + wanted - 1) // wanted
            tasks.value = (total + granules.value - 1) // granules.value
        return self.extents.name(tasks.value, is_length=True), self.extents.name(granules.value) * granule

    # Emitting

    @contextlib.contextmanager
    def _outlined_if_long(self) -> Iterator[None]:
        """LLVM's time grows faster than a function's length, and kernels that are alike can share one of their own."""
        if self.fn.length < _LONG_FUNCTION:
            yield
            return
        with self.fn.closure() as closure, self.extents.scope():
            yield
        self.fn.call(closure.function, None, closure.context)

    def _whole(self, buffer: Buffer) -> Value:
        assert buffer.data is not None
        return buffer.data

    def _task(self, start: Index, count: Dim, scratch: dict[Buffer, Buffer], thread: Index) -> None:
        for stage in self.across_rows if self.tile else ():
            self._clear(stage, self._shape(stage.shape), 0)
        with self._tiles(start, count) as (first, rows):
            for buffer, stride in self.tiled.items():
                position = thread * self.extents.index(scratch[buffer].shape[1]) - first * self.extents.index(stride)
                self._data[buffer] = advance(self._whole(scratch[buffer]), buffer.dtype, position)
            for loop in self.loops:
                self._loop(loop, first, rows)

    @contextlib.contextmanager
    def _tiles(self, start: Index, count: Dim) -> Iterator[tuple[Index, Dim]]:
        if not self.tile or (isinstance(count, int) and count <= self.tile):
            yield start, count
            return
        with self.fn.range(0, self.extents.index(count), self.tile) as offset, self.extents.scope():
            yield start + offset, self.extents.piece(count, offset, self.tile)

    def _loop(self, stages: Sequence[Stage], first: Index, rows: Dim) -> None:
        whole = stages[0].shape
        shape = (rows, *self._shape(whole)[1:])
        used = [read for stage in stages for read in (*stage.reads, stage.target) if read.buffer not in self.unstored]
        strides = {read: self._strides(read, whole) for read in used}
        nest = Nest(self.extents, stages, shape, strides, self.unstored, [*filter(self._is_streamed, stages)])
        for stage in nest.reductions:
            if self.tile and stage in self.across_rows:
                nest.accumulating.add(stage)
            elif stage in nest.accumulating:
                self._clear(stage, shape, first)
        nest.emit({read: self._start(read, first, strides[read][0]) for read in strides})

    def _start(self, read: Read, row: Index, stride: Dim) -> Value:
        position = self.extents.index(read.offset) + row * self.extents.index(stride)
        if read.buffer is None:
            return self.fn.value(position)
        data = self._data.get(read.buffer, read.buffer.data)
        assert data is not None
        return step(data, read, position)

    def _clear(self, stage: Stage, shape: Shape, first: Index) -> None:
        """Fill the part of a reduction's target that these rows add to with the identity."""
        strides, dtype = self._strides(stage.target, stage.shape), stage.target.dtype
        shape = tuple(1 if stride == 0 else dim for dim, stride in zip(shape, strides, strict=True))
        target = Array(shape, stage.target._replace(strides=strides))
        fill = Stage(target, Array(shape, Uniform(totals.identity(self.fn, stage.combine, dtype), dtype)), None, "")
        nest = Nest(self.extents, [fill], fill.shape, {fill.target: fill.target.strides})
        nest.emit({fill.target: self._start(stage.target, first, strides[0])})

    def _combine_partials(self, stage: Stage, partial: Buffer, tasks: Dim) -> None:
        shape = tasks, stage.output.size
        target = Array(shape, Read(stage.output, 0, (0, dense_strides(shape)[1])))
        last = Stage(target, Array(shape, Read(partial, 0, dense_strides(shape))), None, "", stage.combine)
        KernelWriter(Kernel([last.shape[0]], [[last]]), (), self.extents)._task(0, last.shape[0], {}, 0)


def _work(loop: Sequence[Stage]) -> int:
    """A copy counts for more than its instructions: on one thread it would draw its data out of the others' caches."""
    instructions = sum((stage.cost + len(stage.reads)) * max(stage.term.dtype.itemsize // 4, 1) for stage in loop)
    return max(instructions, *(2 * stage.term.dtype.itemsize for stage in loop))
