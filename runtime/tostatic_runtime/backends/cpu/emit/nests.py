"""Emits one nest of stages, whose innermost axis runs in vector lanes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from ....analysis.cost import likely_size
from ....analysis.ranges import is_multiple
from ....ir import Dim, Shape, sizes
from ...loops.ir.arrays import merged_axes
from ...loops.ir.expressions import Access, Apply, Buffer, Expr, Ownership, Predicated, Uniform, accesses, operands_of
from ...loops.ir.statements import Stage
from ..llvm.indices import is_exactly, minimum
from ..llvm.values import Index, LLValue
from ..math.elements import SCALAR, Element, Lanes, load, store
from . import accumulators
from .accumulators import VectorTotal
from .environment import EmitEnv
from .expressions import Evaluator, LanePointer, step

_VECTORS_IN_BLOCK = 32  # How many numbers a lane adds in a row before a sum turns pairwise.
_STRIP = 32


class NestEmitter:
    """Stages over `shape`, with `strides` for each of their loads and stores.

    Buffers in `registers` are never stored. A reduction in `accumulating` adds to what its target holds.
    Stages in `streamed` write past the caches. `reuses` are the kernel's.
    """

    def __init__(
        self,
        env: EmitEnv,
        stages: Sequence[Stage],
        shape: Shape,
        strides: dict[Access, Shape],
        registers: Collection[Buffer] = (),
        streamed: Collection[Stage] = (),
        reuses: Mapping[Buffer, Buffer] | None = None,
    ) -> None:
        self.env, self.fn, self.stages, self.registers = env, env.fn, stages, registers
        self.streamed, self.reuses = streamed, reuses or {}
        self.cost = sum(stage.cost for stage in stages)
        self.reductions = [stage for stage in stages if stage.combiner]
        widest = max(_widest(stage.source.expr) for stage in stages)
        self.width = max(self.fn.module.target.vector_bytes // min(widest, 8), 1)
        merged = merged_axes(shape, set(strides.values()))
        self.shape = tuple(length for length, _ in merged) or (1,)
        self.strides = {access: tuple(dims[axis] for _, axis in merged) or (0,) for access, dims in strides.items()}
        self._put_last(min(reversed(range(len(self.shape))), key=self._lane_cost))
        self.accumulating = {stage for stage in self.reductions if self._is_revisited(stage)}
        self._totals: dict[Stage, VectorTotal] = {}

    def emit(self, starts: dict[Access, LLValue]) -> None:
        length = self.shape[-1]
        is_transposed = any(
            likely_size(strides[-1]) >= _STRIP and 1 in strides[:-1] for strides in self.strides.values()
        )
        if self.reductions or not is_transposed or likely_size(length) <= _STRIP:
            return self._level(0, starts)
        # Going down a strip of columns uses up the cache lines of a transposed operand before they are lost.
        with self.fn.range(0, self.env.index(length), _STRIP) as start:
            self.shape = (*self.shape[:-1], self.env.chunk_length(length, start, _STRIP))
            self._level(0, self._moved(starts, -1, start))

    # Planning

    def _lane_cost(self, axis: int) -> float:
        """The estimated instructions for each element if this axis is the one that is vectorised."""
        length = max(likely_size(self.shape[axis]), 1)
        each, once = float(self.cost), 6
        for strides in self.strides.values():
            is_likely_unit = strides[axis] in (1, -1) or (isinstance(strides[axis], sizes.Size) and 1 not in strides)
            each += 0 if strides[axis] == 0 else 1 if is_likely_unit else 2 * min(self.width, length)
        for stage in self.reductions:
            once += 8 if self.strides[stage.store][axis] == 0 else 0 if length >= self.width else 24
        return (-(-length // self.width) * each + once) / length

    def _put_last(self, axis: int) -> None:
        def moved(dims: Shape) -> Shape:
            return (*dims[:axis], *dims[axis + 1 :], dims[axis])

        self.shape, self.strides = moved(self.shape), {access: moved(dims) for access, dims in self.strides.items()}

    def _total_depth(self, stage: Stage) -> int:
        """How many loops lie outside those that a reduction's total stays in registers for."""
        strides = self.strides[stage.store]
        return max((axis + 1 for axis, stride in enumerate(strides) if stride != 0), default=0)

    def _is_revisited(self, stage: Stage) -> bool:
        return 0 in self.strides[stage.store][: self._total_depth(stage)]

    def _unrolling(self, length: Dim) -> int:
        """Several vectors at a time hide the latency of a total, and the cost of counting."""
        stores = any(stage not in self._totals and stage.output not in self.registers for stage in self.stages)
        if not isinstance(length, int) and stores and not is_multiple(length, 4 * self.width):
            return 1
        wanted = (4 if self.cost <= 6 else 2 if self.cost <= 16 else 1) if self._totals else 2 if self.cost <= 8 else 1
        return wanted if likely_size(length) >= 4 * wanted * self.width else 1

    # Emitting

    def _level(self, depth: int, at: dict[Access, LLValue]) -> None:
        starting = [stage for stage in self.reductions if self._total_depth(stage) == depth]
        count = sizes.product(self.shape[depth:])
        for stage in starting:
            dtype = stage.source.expr.dtype
            is_long = not isinstance(count, int) or count > 4 * _VECTORS_IN_BLOCK * self.width
            pairwise = is_long and stage.combiner == "add" and dtype.kind in "fc"
            self._totals[stage] = VectorTotal(self.fn, stage.combiner, dtype, self._narrowed(self.shape[-1]), pairwise)
        if depth == len(self.shape) - 1:
            self._row(at)
            for stage, total in self._totals.items():
                if stage not in starting:
                    total.end_block()
        else:
            with self.fn.range(0, self.env.index(self.shape[depth])) as index:
                self._level(depth + 1, self._moved(at, depth, index))
        for stage in starting:
            self._finish(stage, self._totals.pop(stage).result(), LanePointer(at[stage.store]), SCALAR)

    def _narrowed(self, length: Dim) -> int:
        return min(self.width, 1 << max(length - 1, 0).bit_length()) if isinstance(length, int) else self.width

    def _moved(self, at: dict[Access, LLValue], axis: int, index: Index) -> dict[Access, LLValue]:
        return {access: step(at[access], access, index * self.env.index(self.strides[access][axis])) for access in at}

    def _row(self, at: dict[Access, LLValue]) -> None:
        fn, length = self.fn, self.shape[-1]
        width, count = self._narrowed(length), self.env.index(length)
        with contextlib.nullcontext() if isinstance(count, int) else fn.when(count > 0):
            constants = self._invariants(at)
            wide = width * self._unrolling(length)
            whole = count if is_multiple(length, wide) else count & -wide
            if not isinstance(whole, int) or whole:
                self._whole_vectors(at, whole, wide, constants)
            if isinstance(count, int):
                for start in range(whole, count, width):  # type: ignore[arg-type]
                    lanes = Lanes(width, count - start if count - start < width else None)
                    self._body(self._moved(at, -1, start), lanes, constants, self._totals)
            elif whole is not count:
                with fn.range(whole, count, width) as index:
                    lanes = Lanes(width, minimum(count - index, width))
                    self._body(self._moved(at, -1, index), lanes, constants, self._totals)

    def _whole_vectors(self, at: dict[Access, LLValue], count: Index, width: int, known: dict[Expr, Element]) -> None:
        with self._blocks(count, width * _VECTORS_IN_BLOCK) as (start, stop):
            running = {stage: VectorTotal(self.fn, t.name, t.dtype, width) for stage, t in self._totals.items()}
            with self.fn.range(start, stop, width) as index:
                self._body(self._moved(at, -1, index), Lanes(width), known, running)
            for stage, total in self._totals.items():
                total.add(running[stage].result(total.width))

    @contextlib.contextmanager
    def _blocks(self, count: Index, size: int) -> Iterator[tuple[Index, Index]]:
        if not any(total.pairwise for total in self._totals.values()) or (isinstance(count, int) and count <= size):
            yield 0, count
            return
        with self.fn.range(0, count, size) as start:
            stop = minimum(start + size, count)
            yield start, stop
            with self.fn.when(stop < count):
                for total in self._totals.values():
                    total.end_block()

    def _invariants(self, at: dict[Access, LLValue]) -> dict[Expr, Element]:
        """Compute once what does not change along the row."""
        cursors = {access: LanePointer(at[access]) for access in at if self.strides[access][-1] == 0}
        written = {stage.output for stage in self.stages}
        known: dict[Expr, Element] = {}

        def visit(expr: Expr) -> None:
            if isinstance(expr, Predicated):
                visit(expr.test)
                visit(expr.outside)
            elif all(access in cursors and access.buffer not in written for access in accesses(expr)):
                Evaluator(self.env, cursors, SCALAR, known).value(expr)
            else:
                for operand in operands_of(expr):
                    visit(operand)

        for stage in self.stages:
            visit(stage.source.expr)
        return known

    def _body(
        self, at: dict[Access, LLValue], lanes: Lanes, known: dict[Expr, Element], sums: dict[Stage, VectorTotal]
    ) -> None:
        cursors = {access: LanePointer(at[access], self.env.index(self.strides[access][-1])) for access in at}
        evaluator = Evaluator(self.env, cursors, lanes, dict(known))
        for stage in self.stages:
            element = evaluator.value(stage.source.expr)
            if stage in sums:
                sums[stage].add(element, lanes.mask(self.fn))
                continue
            if stage.is_masked:
                _store_masked(stage, evaluator)
            elif stage.output not in self.registers:
                self._finish(stage, element, cursors[stage.store], lanes)
            evaluator.note_store(stage.store, element)

    def _finish(self, stage: Stage, element: Element, cursor: LanePointer, lanes: Lanes) -> None:
        dtype = stage.store.dtype
        if stage in self.accumulating:
            element = accumulators.combine(stage.combiner, dtype, load(cursor.at, dtype, cursor.stride, lanes), element)
        is_whole_vector = lanes.width > 1 and lanes.inside is None and is_exactly(cursor.stride, 1)
        if is_whole_vector and isinstance(element, LLValue) and stage in self.streamed:
            cursor.at.stream(element.splat(lanes.width))
        elif is_whole_vector and isinstance(element, LLValue) and _may_keep_old_elements(stage, self.reuses):
            cursor.at.store(element.splat(lanes.width), volatile=True)  # or LLVM masks it, which is far slower
        else:
            store(cursor.at, dtype, element, cursor.stride, lanes)


def _store_masked(stage: Stage, evaluator: Evaluator) -> None:
    lanes, (chosen, new) = evaluator.lanes, map(evaluator.value, operands_of(stage.source.expr)[:2])
    assert isinstance(chosen, LLValue)
    (at, stride), mask = evaluator.cursors[stage.store], chosen.splat(lanes.width)
    mask = mask if (tail := lanes.mask(at.fn)) is None else mask & tail
    store(at, stage.store.dtype, new, stride, lanes._replace(only=mask))


def _may_keep_old_elements(stage: Stage, reuses: Mapping[Buffer, Buffer]) -> bool:
    """Whether it chooses between values, of which one may be what its target holds."""
    expr = stage.source.expr
    chooses = isinstance(expr, Apply) and expr.instruction in ("where", "minimum", "maximum")
    is_own = stage.output.ownership is Ownership.COUNTED
    return chooses and is_own and reuses.get(stage.output, stage.output) in stage.source.buffers


def _widest(expr: Expr) -> int:
    """The bytes of the widest element that it computes with, constants and positions aside."""
    operands = (expr.inside,) if isinstance(expr, Predicated) else operands_of(expr)
    is_free = [isinstance(x, Uniform) or (isinstance(x, Access) and x.buffer is None) for x in operands]
    return max([expr.dtype.itemsize, *(_widest(x) for x, free in zip(operands, is_free, strict=True) if not free)])
