"""Basic indices as offsets and strides, with the checks and clamps that cannot be proved away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .... import ir
from ....ir import Dim, Shape, sizes
from ....ops.primitives import indexing
from ..arrays import Array
from ..extents import Extents
from ..frame import Frame
from ..values import U64
from .broadcasting import check
from .registry import rule


class Selection(NamedTuple):
    """Where a key starts along each axis of the array; and for each axis that it gives, which it steps along."""

    starts: Shape
    shape: Shape
    steps: tuple[tuple[int, Dim] | None, ...]

    def of(self, array: Array) -> Array:
        def layout(strides: Shape) -> tuple[Dim, Shape]:
            offset: Dim = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
            return offset, tuple(0 if step is None else strides[step[0]] * step[1] for step in self.steps)

        return array.viewed(self.shape, layout)


def select(frame: Frame, x: ir.Value, key: indexing.Key, operands: Sequence[ir.Value]) -> Selection:
    """What a key picks from `x`."""
    lengths = frame.array(x).shape
    starts: list[Dim] = []
    shape: list[Dim] = []
    steps: list[tuple[int, Dim] | None] = []
    for entry in indexing.fill(key, [frame.dim(value) for value in operands]):
        if entry is None:
            shape.append(1)
            steps.append(None)
        elif type(entry) is tuple:
            start, count, step = _slice(frame, lengths[len(starts)], *entry)
            shape.append(count)
            steps.append((len(starts), step))
            starts.append(start)
        else:
            starts.append(_position(frame, entry, lengths[len(starts)]))
    if shape:
        types = [value.type for value in (x, *operands)]
        shape = list(map(frame.extents.define, indexing.index.infer(*types, key=key).shape, shape))
    return Selection(tuple(starts), tuple(shape), tuple(steps))


@rule("bounds_check")
def _bounds_check(frame: Frame, node: ir.Node) -> list[Any]:
    _position(frame, *map(frame.dim, node.inputs))
    return []


def _from_front(extents: Extents, index: Dim, length: Dim) -> Dim:
    if extents.holds(index):
        return index
    if extents.holds(-1 - index):
        return index + length
    if (checked := extents.resolve(sizes.function_of("position", index, length))) is not None:
        return checked
    number = extents.value(index)
    return extents.name(extents.fn.select(number < 0, number + extents.index(length), number))


def _position(frame: Frame, index: Dim, length: Dim) -> Dim:
    extents = frame.extents
    if frame.node and frame.node.errors and not (extents.holds(index) or extents.holds(-1 - index)):
        return _position_of_any_sign(frame, index, length)
    position = _from_front(extents, index, length)
    if not (extents.holds(position) and extents.holds(length - 1 - position)):
        check(frame, extents.value(position).cast(U64) < extents.value(length).cast(U64))
    return position


def _position_of_any_sign(frame: Frame, index: Dim, length: Dim) -> Dim:
    """Most indices are in range as they are, so one comparison is all that they pay."""
    extents, name = frame.extents, sizes.function_of("position", index, length)
    if (known := extents.resolve(name)) is not None:
        return known
    number, limit = extents.value(index), extents.value(length)
    position = frame.fn.variable(number)
    with frame.fn.when(number.cast(U64) >= limit.cast(U64), unlikely=True):
        check(frame, (number + limit).cast(U64) < limit.cast(U64))
        position.value = number + limit
    return extents.define(name, extents.name(position.value, is_length=True))


def _slice(frame: Frame, length: Dim, start: Any, stop: Any, step: Any) -> tuple[Dim, Dim, Dim]:
    """The first position, the count and the step."""
    extents, fn = frame.extents, frame.fn
    step = 1 if step is None else step
    if isinstance(step, int) and step:
        first, span = _span(extents, length, start, stop, step > 0)
        if abs(step) == 1 or isinstance(span, int):
            return first, span if abs(step) == 1 else -(-span // abs(step)), step  # type: ignore[operator]
        first_at, span_at = extents.value(first), extents.value(span)
    else:
        check(frame, extents.value(step).ne(0))
        both = [_span(extents, length, start, stop, forwards) for forwards in (True, False)]
        first_at, span_at = (
            fn.select(extents.value(step) > 0, *map(extents.value, x)) for x in zip(*both, strict=True)
        )
        first = extents.name(first_at)
    stride = abs(extents.value(step)).cast(U64)
    count = (span_at.cast(U64) + stride - 1) // fn.maximum(stride, 1)
    return first, extents.name(count.cast(span_at.type), is_length=True), step


def _span(extents: Extents, length: Dim, start: Dim | None, stop: Dim | None, forwards: bool) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it goes."""
    low, high = (0, length) if forwards else (-1, length - 1)

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        return default if bound is None else extents.clamp(_from_front(extents, bound, length), low, high)

    first, last = (clamped(start, low), clamped(stop, high)) if forwards else (clamped(start, high), clamped(stop, low))
    return first, extents.maximum(last - first if forwards else first - last, 0)
