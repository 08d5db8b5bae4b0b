"""Writes one loop of stages as a nest whose innermost axis runs in vector lanes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...ir import Dim, Shape, sizes
from . import totals
from .arrays import Apply, Buffer, Read, Term, Uniform, Within, operands_of, reads
from .elements import SCALAR, Cell, Element, Lanes, advance, lane_numbers, load, partwise, store, width_of
from .extents import Extents, guess, is_multiple
from .indices import is_exactly
from .schedule import Stage
from .totals import Total
from .values import Index, Value

_VECTORS_IN_BLOCK = 32  # How many numbers a lane adds in a row before a sum turns pairwise.
_STRIP = 32


class Place(NamedTuple):
    """Where a `Read` is now: a pointer, or with no buffer an integer, and its stride along the lanes."""

    at: Value
    stride: Index = 0


def step(at: Value, read: Read, elements: Index) -> Value:
    return at + elements if read.buffer is None else advance(at, read.dtype, elements)


def evaluate(term: Term, places: dict[Read, Place], lanes: Lanes, known: dict[Term, Element]) -> Element:
    """The term at the current index: a vector, or a scalar if it is the same in every lane."""
    if isinstance(term, Uniform):
        return term.element
    if (found := known.get(term)) is not None:
        return found
    if isinstance(term, Within):
        return (_shortcut if term.is_shortcut else _masked)(term, places, lanes, known)
    operands = [evaluate(operand, places, lanes, known) for operand in operands_of(term)]
    if isinstance(term, Apply):
        width = max(map(width_of, operands))
        found = term.operation.emit(*(partwise(lambda part: part.splat(width), x) for x in operands))
    else:
        found = _read(term, places[term], lanes, *operands)  # type: ignore[arg-type]
    known[term] = found
    return found


def _shortcut(term: Within, places: dict[Read, Place], lanes: Lanes, known: dict[Term, Element]) -> Element:
    if lanes.inside is not None:
        return evaluate(term.outside, places, lanes, known)
    # A box that holds the first lane and the last holds them all.
    scalars = {each: element for each, element in known.items() if width_of(element) == 1}
    first = {read: places[read] for read in reads(term.test)}
    last = {read: Place(at + stride * (lanes.width - 1)) for read, (at, stride) in first.items()}
    holds = (_test(term, first, SCALAR, dict(scalars)) & _test(term, last, SCALAR, scalars)) < 0
    result = Cell(holds.fn, term.dtype, width=lanes.width)
    with holds.fn.if_else(holds, likely=True) as otherwise:
        result.value = evaluate(term.inside, places, lanes, dict(known))
        otherwise()
        result.value = evaluate(term.outside, places, lanes, dict(known))
    return result.value


def _masked(term: Within, places: dict[Read, Place], lanes: Lanes, known: dict[Term, Element]) -> Element:
    holds = (_test(term, places, lanes, known) < 0).splat(lanes.width)
    mask = holds if (tail := lanes.mask(holds.fn)) is None else holds & tail
    inside = evaluate(term.inside, places, lanes._replace(only=mask), {})
    return partwise(lambda a, b: mask.fn.select(mask, a, b), inside, evaluate(term.outside, places, lanes, known))


def _test(term: Within, places: dict[Read, Place], lanes: Lanes, known: dict[Term, Element]) -> Value:
    test = evaluate(term.test, places, lanes, known)
    assert isinstance(test, Value)
    return test


def _read(read: Read, place: Place, lanes: Lanes, shift: Value | None = None) -> Element:
    at, stride = place
    moves = lanes.width > 1 and not (isinstance(stride, int) and stride == 0)
    if read.buffer is None:
        position = at + lane_numbers(at.fn, lanes.width) * stride if moves else at
        return position if shift is None else position + shift
    if shift is not None:
        apart = lane_numbers(at.fn, lanes.width) * stride if moves and shift.type.lanes > 1 else 0
        at = step(at, read, shift + apart)
    return load(at, read.dtype, stride, lanes)


class Nest:
    """Stages over `shape`, with `strides` for each of their reads and targets.

    Buffers in `unstored` live only in registers. A reduction in `accumulating` adds to what its target holds.
    Stages in `streamed` write past the caches.
    """

    def __init__(
        self,
        extents: Extents,
        stages: Sequence[Stage],
        shape: Shape,
        strides: dict[Read, Shape],
        unstored: Collection[Buffer] = (),
        streamed: Collection[Stage] = (),
    ) -> None:
        self.extents, self.fn, self.stages, self.unstored = extents, extents.fn, stages, unstored
        self.streamed = streamed
        self.cost = sum(stage.cost for stage in stages)
        self.reductions = [stage for stage in stages if stage.combine]
        widest = max(_widest(stage.term) for stage in stages)
        self.width = max(self.fn.module.target.vector_bytes // min(widest, 8), 1)
        self.shape, self.strides = _merged(shape, strides)
        self._put_last(min(reversed(range(len(self.shape))), key=self._lane_cost))
        self.accumulating = {stage for stage in self.reductions if self._is_revisited(stage)}
        self._totals: dict[Stage, Total] = {}

    def emit(self, starts: dict[Read, Value]) -> None:
        length = self.shape[-1]
        is_transposed = any(guess(strides[-1]) >= _STRIP and 1 in strides[:-1] for strides in self.strides.values())
        if self.reductions or not is_transposed or guess(length) <= _STRIP:
            return self._level(0, starts)
        # Going down a strip of columns uses up the cache lines of a transposed operand before they are lost.
        with self.fn.range(0, self.extents.index(length), _STRIP) as start, self.extents.scope():
            self.shape = (*self.shape[:-1], self.extents.piece(length, start, _STRIP))
            self._level(0, self._moved(starts, -1, start))

    # Planning

    def _lane_cost(self, axis: int) -> float:
        """A guess at the instructions for each element if this axis is the one in the lanes."""
        length = max(guess(self.shape[axis]), 1)
        each, once = float(self.cost), 6
        for strides in self.strides.values():
            is_likely_unit = strides[axis] in (1, -1) or (isinstance(strides[axis], sizes.Size) and 1 not in strides)
            each += 0 if strides[axis] == 0 else 1 if is_likely_unit else 2 * min(self.width, length)
        for stage in self.reductions:
            once += 8 if self.strides[stage.target][axis] == 0 else 0 if length >= self.width else 24
        return (-(-length // self.width) * each + once) / length

    def _put_last(self, axis: int) -> None:
        def moved(dims: Shape) -> Shape:
            return (*dims[:axis], *dims[axis + 1 :], dims[axis])

        self.shape, self.strides = moved(self.shape), {read: moved(dims) for read, dims in self.strides.items()}

    def _total_depth(self, stage: Stage) -> int:
        """How many loops lie outside those that a reduction's total stays in registers for."""
        strides = self.strides[stage.target]
        return max((axis + 1 for axis, stride in enumerate(strides) if stride != 0), default=0)

    def _is_revisited(self, stage: Stage) -> bool:
        return 0 in self.strides[stage.target][: self._total_depth(stage)]

    def _unrolling(self, length: Dim) -> int:
        """Several vectors at a time hide the latency of a total, and the cost of counting."""
        stores = any(stage not in self._totals and stage.output not in self.unstored for stage in self.stages)
        if not isinstance(length, int) and stores and not is_multiple(length, 4 * self.width):
            return 1
        wanted = (4 if self.cost <= 6 else 2 if self.cost <= 16 else 1) if self._totals else 2 if self.cost <= 8 else 1
        return wanted if guess(length) >= 4 * wanted * self.width else 1

    # Emitting

    def _level(self, depth: int, at: dict[Read, Value]) -> None:
        starting = [stage for stage in self.reductions if self._total_depth(stage) == depth]
        count = sizes.product(self.shape[depth:])
        for stage in starting:
            dtype = stage.term.dtype
            is_long = not isinstance(count, int) or count > 4 * _VECTORS_IN_BLOCK * self.width
            pairwise = is_long and stage.combine == "add" and dtype.kind in "fc"
            self._totals[stage] = Total(self.fn, stage.combine, dtype, self._narrowed(self.shape[-1]), pairwise)
        if depth == len(self.shape) - 1:
            self._row(at)
            for stage, total in self._totals.items():
                if stage not in starting:
                    total.end_block()
        else:
            with self.fn.range(0, self.extents.index(self.shape[depth])) as index:
                self._level(depth + 1, self._moved(at, depth, index))
        for stage in starting:
            self._finish(stage, self._totals.pop(stage).result(), Place(at[stage.target]), SCALAR)

    def _narrowed(self, length: Dim) -> int:
        return min(self.width, 1 << max(length - 1, 0).bit_length()) if isinstance(length, int) else self.width

    def _moved(self, at: dict[Read, Value], axis: int, index: Index) -> dict[Read, Value]:
        return {read: step(at[read], read, index * self.extents.index(self.strides[read][axis])) for read in at}

    def _row(self, at: dict[Read, Value]) -> None:
        fn, length = self.fn, self.shape[-1]
        width, count = self._narrowed(length), self.extents.index(length)
        with contextlib.nullcontext() if isinstance(count, int) else fn.when(count > 0):
            constants = self._constant_terms(at)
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
                    lanes = Lanes(width, fn.minimum(count - index, width))
                    self._body(self._moved(at, -1, index), lanes, constants, self._totals)

    def _whole_vectors(self, at: dict[Read, Value], count: Index, width: int, known: dict[Term, Element]) -> None:
        with self._blocks(count, width * _VECTORS_IN_BLOCK) as (start, stop):
            running = {stage: Total(self.fn, t.name, t.dtype, width) for stage, t in self._totals.items()}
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
            stop = self.fn.minimum(start + size, count)
            yield start, stop
            with self.fn.when(stop < count):
                for total in self._totals.values():
                    total.end_block()

    def _constant_terms(self, at: dict[Read, Value]) -> dict[Term, Element]:
        """Compute once what does not change along the row."""
        places = {read: Place(at[read]) for read in at if self.strides[read][-1] == 0}
        written = {stage.output for stage in self.stages}
        known: dict[Term, Element] = {}

        def visit(term: Term) -> None:
            if isinstance(term, Within):
                visit(term.test)
                visit(term.outside)
            elif all(read in places and read.buffer not in written for read in reads(term)):
                evaluate(term, places, SCALAR, known)
            else:
                for operand in operands_of(term):
                    visit(operand)

        for stage in self.stages:
            visit(stage.term)
        return known

    def _body(self, at: dict[Read, Value], lanes: Lanes, known: dict[Term, Element], sums: dict[Stage, Total]) -> None:
        places = {read: Place(at[read], self.extents.index(self.strides[read][-1])) for read in at}
        known = dict(known)
        for stage in self.stages:
            element = evaluate(stage.term, places, lanes, known)
            if stage in sums:
                sums[stage].add(element, lanes.mask(self.fn))
                continue
            if stage.is_masked:
                _store_masked(stage, places, lanes, known)
            elif stage.output not in self.unstored:
                self._finish(stage, element, places[stage.target], lanes)
            if stage.target in known:
                known = {term: x for term, x in known.items() if stage.target not in reads(term)}
            known[stage.target] = element

    def _finish(self, stage: Stage, element: Element, place: Place, lanes: Lanes) -> None:
        dtype = stage.target.dtype
        if stage in self.accumulating:
            element = totals.combine(stage.combine, dtype, load(place.at, dtype, place.stride, lanes), element)
        is_whole_vector = lanes.width > 1 and lanes.inside is None and is_exactly(place.stride, 1)
        if is_whole_vector and isinstance(element, Value) and stage in self.streamed:
            place.at.stream(element.splat(lanes.width))
        elif is_whole_vector and isinstance(element, Value) and _may_keep_old_elements(stage):
            place.at.store(element.splat(lanes.width), volatile=True)  # or LLVM masks it, which is far slower
        else:
            store(place.at, dtype, element, place.stride, lanes)


def _store_masked(stage: Stage, places: dict[Read, Place], lanes: Lanes, known: dict[Term, Element]) -> None:
    chosen, new = (evaluate(term, places, lanes, known) for term in operands_of(stage.term)[:2])
    assert isinstance(chosen, Value)
    (at, stride), mask = places[stage.target], chosen.splat(lanes.width)
    mask = mask if (tail := lanes.mask(at.fn)) is None else mask & tail
    store(at, stage.target.dtype, new, stride, lanes._replace(only=mask))


def _may_keep_old_elements(stage: Stage) -> bool:
    """Whether it chooses between values, of which one may be what its target holds."""
    chooses = isinstance(stage.term, Apply) and stage.term.operation.name in ("where", "minimum", "maximum")
    return chooses and stage.output.block is not None and any(b.block is stage.output.block for b in stage.inputs)


def _widest(term: Term) -> int:
    """The bytes of the widest element that it computes with, constants and positions aside."""
    operands = (term.inside,) if isinstance(term, Within) else operands_of(term)
    is_free = [isinstance(x, Uniform) or (isinstance(x, Read) and x.buffer is None) for x in operands]
    return max([term.dtype.itemsize, *(_widest(x) for x, free in zip(operands, is_free, strict=True) if not free)])


def _merged(shape: Shape, strides: dict[Read, Shape]) -> tuple[Shape, dict[Read, Shape]]:
    """Drop unit axes, and merge neighbours that every access steps through as one."""
    layouts = set(strides.values())
    lengths: list[Dim] = []
    axes: list[int] = []
    for axis, dim in enumerate(shape):
        if dim == 1:
            continue
        if axes and all(layout[axes[-1]] == layout[axis] * dim for layout in layouts):
            lengths[-1], axes[-1] = lengths[-1] * dim, axis
        else:
            lengths.append(dim)
            axes.append(axis)
    return tuple(lengths) or (1,), {read: tuple(dims[k] for k in axes) or (0,) for read, dims in strides.items()}
