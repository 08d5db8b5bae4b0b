"""Fusion: gathers the stages that are waiting to run into loops, and the loops into kernels.

Stages in one *loop* share an index and pass values in registers. Loops in one *kernel* share their leading axes,
the kernel's *rows*: it runs them all on a few rows, then on the next few, so what one stores is still in cache
for the next. That fuses a reduction along the other axes with both its producers and its consumers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...ir import Dim, Node, Shape, sizes
from .arrays import Array, Buffer, Read, cost, lie_apart, reads, runs
from .extents import guess

_MOST_STAGES_IN_LOOP, _MOST_LOOPS_IN_KERNEL, _MOST_STREAMS = 24, 16, 20
_FEW_ROWS = 32


class Stage:
    """Stores `source` in `target`, or combines it into that along the axes where the target's stride is 0.

    Stages of one `family` are known to write different elements. The source of one that `is_masked` is
    `where(mask, new, target)`, and only the elements under the mask are stored.
    """

    def __init__(
        self, target: Array, source: Array, node: Node | None, why: str, combine: str = "", *, is_masked: bool = False
    ) -> None:
        axes = _loop_order(target, source, is_reduction=bool(combine))
        if axes != list(range(len(source.shape))):
            shape = tuple(1 if axis is None else source.shape[axis] for axis in axes)
            target, source = target.picked(shape, axes), source.picked(shape, axes)
        self.shape, self.target, self.term = source.shape, target.view, source.term
        self.node, self.why, self.combine, self.is_masked = node, why, combine, is_masked
        self.family: object = self
        self.reads = list(dict.fromkeys(reads(self.term)))
        self.cost = cost(self.term) + 1
        self.inputs, self.output = list(source.buffers), target.buffer

    def row_counts(self) -> list[Dim]:
        """The numbers of rows that it can be cut into: the products of leading axes that step as one."""
        layouts = {read.strides for read in (self.target, *self.reads)}
        counts: list[Dim] = []
        for rank in range(1, len(self.shape) + 1):
            if any(len(runs(self.shape[:rank], strides[:rank])) > 1 for strides in layouts):
                break
            counts.append(sizes.product(self.shape[:rank]))
        return counts


class Call:
    """Work that is not a loop of ours, such as a matmul. By itself it only makes its output exist."""

    def __init__(self, inputs: list[Buffer], output: Buffer) -> None:
        self.inputs, self.output = inputs, output

    def emit(self) -> None:
        pass


@dataclass(eq=False)
class Kernel:
    row_counts: list[Dim]
    loops: list[list[Stage]] = field(default_factory=list)
    call: Call | None = None

    @property
    def rows(self) -> Dim:
        return self.row_counts[-1]

    @property
    def work(self) -> Sequence[Stage | Call]:
        return [self.call] if self.call else [stage for loop in self.loops for stage in loop]


def row_axis(shape: Shape, rows: Dim) -> int:
    """The last of the leading axes that make up the rows."""
    return next(axis for axis in range(len(shape)) if sizes.product(shape[: axis + 1]) == rows)


def keeps_to_row(read: Read, shape: Shape, rows: Dim) -> bool:
    """Whether row r touches only the r-th part of its buffer. Being in bounds, it must if the stride says so."""
    assert read.buffer is not None
    return read.shift is None and read.strides[row_axis(shape, rows)] * rows == read.buffer.size


def fuse(queue: Sequence[Stage | Call]) -> list[Kernel]:
    """Kernels that, run in order, do what the queue does."""
    kernels: list[Kernel] = []
    touched: dict[Buffer, list[tuple[Stage | Call, int]]] = defaultdict(list)
    for item in queue:
        buffers = dict.fromkeys([*item.inputs, item.output])
        neighbours = dict(entry for buffer in buffers for entry in touched[buffer])
        before = {other: position for other, position in neighbours.items() if _must_follow(item, other)}
        first = max(before.values(), default=0)
        for position in sorted({position for position in neighbours.values() if position >= first}):
            needed = [other for other in before if before[other] == position]
            if isinstance(item, Stage) and _join(kernels[position], item, needed):
                break
        else:
            position = len(kernels)
            kernels.append(Kernel(item.row_counts(), [[item]]) if isinstance(item, Stage) else Kernel([], call=item))
        for buffer in buffers:
            touched[buffer].append((item, position))
    return kernels


def can_take_over(kernel: Kernel, new: Buffer, old: Buffer) -> bool:
    """Whether a kernel could write `new` over `old`, because it has by then read each element for the last time."""
    stages = [stage for loop in kernel.loops for stage in loop]
    writers = [stage for stage in stages if stage.output is new]
    if (new.dtype, new.size) != (old.dtype, old.size) or len(writers) != 1 or writers[0].combine:
        return False
    (writer,), rows = writers, kernel.rows
    loop = next(loop for loop in kernel.loops if writer in loop)
    return all(
        stages.index(stage) <= stages.index(writer)
        and stage.output is not old
        and (
            read == writer.target._replace(buffer=old)
            if stage in loop
            else keeps_to_row(read, stage.shape, rows) and keeps_to_row(writer.target, writer.shape, rows)
        )
        for stage in stages
        for read in (stage.target, *stage.reads)
        if read.buffer is old
    )


def _loop_order(target: Array, source: Array, is_reduction: bool) -> list[int | None]:
    """Unit axes go. A reduction follows its source's memory, but a short one is cut along the axes that it keeps."""
    shape, strides = target.shape, target.view.strides
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    kept = [axis for axis in axes if strides[axis] != 0]
    if is_reduction and kept:
        axes = _memory_order(source, axes)
        first_kept = next(k for k, axis in enumerate(axes) if axis in kept)
        leading, outputs = (guess(sizes.product(shape[k] for k in some)) for some in (axes[:first_kept], kept))
        if leading < _FEW_ROWS and outputs > 32 * _FEW_ROWS:
            axes.sort(key=lambda axis: axis not in kept)
    return [*axes] or [None]


def _memory_order(source: Array, axes: list[int]) -> list[int]:
    """The axes by falling stride, if the reads that move along them all agree on that."""
    full = [read.strides for read in reads(source.term) if read.buffer and all(read.strides[k] != 0 for k in axes)]
    orders = {tuple(sorted(axes, key=lambda k: -abs(guess(strides[k])))) for strides in full}
    return list(orders.pop()) if len(orders) == 1 else axes


def _must_follow(item: Stage | Call, earlier: Stage | Call) -> bool:
    if isinstance(item, Stage) and isinstance(earlier, Stage) and item.family is earlier.family:
        return False
    return item.output is earlier.output or item.output in earlier.inputs or earlier.output in item.inputs


def _clashes(stage: Stage, earlier: Stage) -> Iterator[tuple[Read, Read]]:
    """Pairs of accesses that may touch one element, of which one or both are writes."""
    # Steps of a recurrence would wait for each other in one loop, so they get no benefit of a proof.
    is_chained = stage.output is earlier.output and earlier.target in stage.reads
    is_strict = is_chained or stage.combine or earlier.combine
    for mine in (stage.target, *stage.reads):
        for theirs in (earlier.target, *earlier.reads):
            may_clash = mine.buffer is theirs.buffer and (mine is stage.target or theirs is earlier.target)
            if may_clash and (is_strict or not lie_apart(mine, stage.shape, theirs, earlier.shape)):
                yield mine, theirs


def _in_step(stage: Stage, earlier: Stage) -> bool:
    """Whether each index of `stage` depends on no index of `earlier` but the same one."""
    return stage.shape == earlier.shape and all(
        mine == theirs and not (earlier.combine and theirs.buffer is earlier.output)
        for mine, theirs in _clashes(stage, earlier)
    )


def _row_by_row(stage: Stage, earlier: Stage, rows: Dim) -> bool:
    return _in_step(stage, earlier) or all(
        keeps_to_row(mine, stage.shape, rows) and keeps_to_row(theirs, earlier.shape, rows)
        for mine, theirs in _clashes(stage, earlier)
    )


def _join(kernel: Kernel, stage: Stage, needed: Sequence[Stage | Call]) -> bool:
    """Add a stage to a kernel, after the `needed` ones in it, if that is legal."""
    earlier = [other for other in needed if isinstance(other, Stage)]
    counts = [rows for rows in stage.row_counts() if rows in kernel.row_counts]
    counts = [rows for rows in counts if all(_row_by_row(stage, other, rows) for other in earlier)]
    if not counts or len(kernel.loops) >= _MOST_LOOPS_IN_KERNEL:
        return False
    kernel.row_counts = counts
    first = max((k for k, loop in enumerate(kernel.loops) if any(other in loop for other in earlier)), default=0)
    for loop in kernel.loops[first:]:
        if _has_room(loop, stage) and all(_in_step(stage, other) for other in earlier if other in loop):
            loop.append(stage)
            return True
    kernel.loops.append([stage])
    return True


def _has_room(loop: list[Stage], stage: Stage) -> bool:
    streams = {read for other in loop for read in (other.target, *other.reads)}
    fits = len(loop) < _MOST_STAGES_IN_LOOP and len(streams) < _MOST_STREAMS + len(loop)
    return fits and loop[0].shape == stage.shape
