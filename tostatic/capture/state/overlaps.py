"""Stages the test for a read-after-write hazard (see `eager/overlaps.py`) between two traced 1-D views.

A traced view has no address. So each side is mapped back through its steps to a line in its base, whose layout gives
that line's offset and stride. In a C-ordered `m` of shape (4, 4), `m.T[2, 1:]` starts at position (1, 2) and moves by
(1, 0): offset 6, stride 4.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tostatic_runtime.eager.overlaps import CAUSE, CURE, is_hazard
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Op
from tostatic_runtime.ops.numpy.basics import refuse_unless
from tostatic_runtime.ops.primitives.indexing import diagonal_of, fill, gather, index
from tostatic_runtime.ops.primitives.parts import part_of
from tostatic_runtime.ops.primitives.shapes import broadcast, iota, reshape, transpose
from tostatic_runtime.ops.primitives.signals import windows
from tostatic_runtime.ops.primitives.slices import SliceIndices
from tostatic_runtime.ops.staging.symbolic import Symbolic

from .aliases import Alias, ViewStep, require_tracking, weak_int
from .constants import constant
from .trace import Trace

if TYPE_CHECKING:
    from .arrays import Traced, TracedBuffer

Numbers = Sequence[Any]  # one for each axis: ints, or weak integers


def refuse_hazard(trace: Trace, make_target: Callable[[], Traced], source: Traced) -> None:
    """Refuse, or stage a check for, a hazard in assigning the 1-D `source` to the view that `make_target` gives."""
    work = trace.work
    with trace.transaction(staged=False) as tentative:
        with trace.unchecked():
            target = make_target()
            with trace.on_values():
                hazards = list(_hazards(trace, target, source)) if target.ndim == 1 else []
                tests = [trace.lift(np.logical_not(np.any(each))) for each in hazards]
        known = [constant(trace, test) for test in tests]
        for test, holds in zip(tests, known, strict=True):
            with trace.on_values():
                refuse_unless(Symbolic(test) if holds is None else holds, CAUSE, CURE, UnsupportedError)
        tentative.keep = None in known
    if not tentative.keep:
        trace.work = work  # so that a test which proved needless does not make a loop count as long


def _hazards(trace: Trace, target: Traced, source: Traced) -> Iterator[Any]:
    """A mask of the hazardous elements, for each pair of aliases that the two sides may be."""
    if target.buffer is source.buffer:
        pairs = [((Alias(target.buffer, target.steps), True), (Alias(source.buffer, source.steps), True))]
    elif all(layout.strides is None for side in (target, source) for layout in side.layouts.options):
        return  # both are dense, so their strides are equal
    else:
        pairs = list(itertools.product(_aliases(trace, target), _aliases(trace, source)))
    for (written, is_written), (read, is_read) in pairs:
        is_one = _are_one(trace, written.base, read.base)
        if is_one is not False and (hazard := _hazard(trace, written, read)) is not None:
            yield hazard & is_one & is_written & is_read


def _aliases(trace: Trace, array: Traced) -> Iterator[tuple[Alias, Any]]:
    """Each thing that it may be a view of, and the condition under which it is."""
    options, which = array.aliases
    for k, alias in enumerate(options):
        if alias and isinstance(alias.base.state, Symbolic):
            yield alias, True if which is None else Symbolic(which) == k
        else:
            require_tracking(trace)
            raise UnsupportedError("These two views may overlap, by more steps than a program can follow.", CURE)


def _are_one(trace: Trace, a: TracedBuffer, b: TracedBuffer) -> Any:
    if a is b or a.form != b.form or a.roots.isdisjoint(b.roots) or None in (a.identity, b.identity):
        return a is b
    return a.is_same(trace, b)


def _hazard(trace: Trace, written: Alias, read: Alias) -> Any:
    """The mask of hazardous elements for two views of one base. None if there is provably none."""
    parts = {step.attrs["imaginary"] for step in (*written.steps, *read.steps) if step.op is part_of}
    state = written.base.state
    assert isinstance(state, Symbolic)
    (target, n), (source, count) = (_line_in_base(state.shape, each.steps) for each in (written, read))
    if len(parts) > 1 or _are_plainly_safe(target.direction, source.direction):
        return None
    strides = _strides(trace, written.base, state.shape)
    sides = (tuple(_dot(numbers, strides) for numbers in line) for line in (target, source))
    return is_hazard(_candidates(target, source, n), n, *sides) & (n == count)


def _are_plainly_safe(target: Numbers, source: Numbers) -> bool:
    """Whether two directions are known to be equal, or opposite along each axis."""
    pairs = list(zip(target, source, strict=True))
    if not all(type(a) is type(b) is int for a, b in pairs):
        return False
    return all(a == b for a, b in pairs) or (sum(a != 0 or b != 0 for a, b in pairs) == 1 and _dot(target, source) < 0)


def _candidates(target: _Line, source: _Line, n: Any) -> Any:
    """The elements of the target that may lie in the source. A row crosses a column once at most."""
    for k, (step, source_step) in enumerate(zip(target.direction, source.direction, strict=True)):
        if type(step) is int and step and _is_zero(source_step):
            return (source.first[k] - target.first[k]) // step
    return iota(n)


# From a view to its base


class _Line(NamedTuple):
    first: Numbers
    direction: Numbers


class _Affine(NamedTuple):
    """A view of this `shape`. Each of `moves` is an axis of it, an axis of its source, and the steps along that."""

    shape: Numbers
    origin: Numbers
    moves: Sequence[tuple[int, int, Any]]

    def to_source(self, line: _Line) -> _Line:
        def moved(numbers: Numbers, axis: int) -> Any:
            moves = [(numbers[own], factor) for own, other, factor in self.moves if other == axis]
            return _dot([number for number, _ in moves], [factor for _, factor in moves])

        first = [start + moved(line.first, axis) for axis, start in enumerate(self.origin)]
        return _Line(first, [moved(line.direction, axis) for axis in range(len(first))])


class _Reshaped(NamedTuple):
    shape: Numbers
    source_shape: Numbers

    def to_source(self, line: _Line) -> _Line:
        start, step = (_dot(numbers, _dense_strides(self.shape)) for numbers in line)
        if len(self.source_shape) == 1:
            return _Line([start], [step])
        first, second = self._position(start), self._position(start + step)
        return _Line(first, [b - a for a, b in zip(first, second, strict=True)])

    def _position(self, offset: Any) -> Numbers:
        position = []
        for n in (n + (n == 0) for n in reversed(self.source_shape)):
            position.append(offset % n)
            offset = offset // n
        return position[::-1]


def _line_in_base(shape: Numbers, steps: Sequence[ViewStep]) -> tuple[_Line, Any]:
    """The line that these steps take from a base of this shape, and its length."""
    views = []
    for op, operands, attrs in steps:
        numbers = [operands[0].constant] if op is gather else list(map(weak_int, operands))
        make: Callable[..., _Affine | _Reshaped] = _VIEWS.get(op, _unmoved)
        views.append(make(shape, *numbers, **attrs))
        shape = views[-1].shape
    line = _Line([0], [1])
    for view in reversed(views):
        line = view.to_source(line)
    return line, shape[0]


def _unmoved(shape: Numbers, **_: Any) -> _Affine:
    return _transposed(shape, axes=range(len(shape)))


def _transposed(shape: Numbers, *, axes: Sequence[int]) -> _Affine:
    return _Affine([shape[axis] for axis in axes], [0] * len(shape), [(k, axis, 1) for k, axis in enumerate(axes)])


def _indexed(shape: Numbers, *operands: Any, key: Any, **_: Any) -> _Affine:
    new: list[Any] = []
    origin: list[Any] = []
    moves = []
    for entry in fill(key, operands):
        if entry is None:
            new.append(1)
        elif type(entry) is tuple:
            taken = SliceIndices.of(entry, shape[len(origin)])
            moves.append((len(new), len(origin), 1 if taken.step is None else taken.step))
            new.append(taken.length)
            origin.append(taken.first)
        else:
            origin.append(entry + shape[len(origin)] * (entry < 0))
    return _Affine(new, origin, moves)


def _diagonal(shape: Numbers, **_: Any) -> _Affine:
    *leading, m, n = shape
    moves = [(min(axis, len(leading)), axis, 1) for axis in range(len(shape))]
    return _Affine([*leading, m * (m < n) + n * (m >= n)], [0] * len(shape), moves)


def _broadcast(shape: Numbers, *new: Any, **_: Any) -> _Affine:
    added = len(new) - len(shape)
    return _Affine(new, [0] * len(shape), [(added + axis, axis, (n != 1) * 1) for axis, n in enumerate(shape)])


def _windows(shape: Numbers, width: Any, *, axis: int) -> _Affine:
    new = [*shape[:axis], shape[axis] - width + 1, *shape[axis + 1 :], width]
    return _Affine(new, [0] * len(shape), [*_unmoved(shape).moves, (len(shape), axis, 1)])


def _overlapping_argument(shape: Numbers, positions: Any, **_: Any) -> _Affine:
    """The view that an overlapping argument is of the shared memory. `positions` are evenly spaced on each axis."""
    steps = [int(np.diff(positions, axis=axis).ravel()[:1].sum()) for axis in range(positions.ndim)]
    return _Affine(positions.shape, [int(positions.ravel()[:1].sum())], [(k, 0, step) for k, step in enumerate(steps)])


_VIEWS: dict[Op, Callable[..., _Affine | _Reshaped]] = {
    index: _indexed,
    transpose: _transposed,
    diagonal_of: _diagonal,
    broadcast: _broadcast,
    windows: _windows,
    gather: _overlapping_argument,
    reshape: lambda shape, *new, **_: _Reshaped(new, shape),
}


# From a base to memory


def _is_zero(number: Any) -> bool:
    return type(number) is int and number == 0


def _dot(first: Numbers, second: Numbers) -> Any:
    """Terms that are known to be 0 are left out, so that the sum stays an int where it can."""
    return sum(a * b for a, b in zip(first, second, strict=True) if not (_is_zero(a) or _is_zero(b)))


def _dense_strides(shape: Numbers, order: Sequence[int] = ()) -> list[Any]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return strides


def _strides(trace: Trace, base: TracedBuffer, shape: Numbers) -> Numbers:
    """The strides of a dense array whose elements are in the same order in memory as those of `base`."""
    env, (layout, *_) = trace.environment, base.layouts.options
    env.inputs.rely_on(base.layouts, base.roots)
    strides = _dense_strides(shape, layout.order)
    if not base.path or layout.strides is None or env.inputs.is_for_saving:
        return strides  # only an argument that is not dense can run backwards
    signs = env.reversed_axes(base)
    return [-stride if sign == "-" else stride for stride, sign in zip(strides, signs, strict=True)]
