"""Basic indices as offsets and strides, with the checks and clamps that cannot be proved away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .....analysis.accesses import from_front
from .....ir import INT, Dim, Node, Shape, Value, sizes
from .....ops.primitives import indexing
from ...ir.arrays import LazyArray, dot
from ...ir.expressions import Expr, apply, converted, immediate, integer
from ...ir.statements import Body, Conditional, Passed
from ..checks import check
from ..scope import BlockScope
from .registry import rule

_UNSIGNED = np.dtype(np.uint64)


class Selection(NamedTuple):
    """Where a key starts along each axis of the array; and for each axis that it gives, which it steps along."""

    starts: Shape
    shape: Shape
    steps: tuple[tuple[int, Dim] | None, ...]

    def of(self, array: LazyArray) -> LazyArray:
        def restride(strides: Shape) -> tuple[Dim, Shape]:
            steps = tuple(0 if step is None else strides[step[0]] * step[1] for step in self.steps)
            return dot(self.starts, strides), steps

        return array.viewed(self.shape, restride)


def select(scope: BlockScope, x: Value, key: indexing.Key, operands: Sequence[Value]) -> Selection:
    """What a key picks from `x`."""
    lengths = scope.array(x).shape
    starts: list[Dim] = []
    shape: list[Dim] = []
    steps: list[tuple[int, Dim] | None] = []
    for entry in indexing.fill(key, [scope.dim(value) for value in operands]):
        if entry is None:
            shape.append(1)
            steps.append(None)
        elif type(entry) is tuple:
            start, count, step = _slice(scope, lengths[len(starts)], *entry)
            shape.append(count)
            steps.append((len(starts), step))
            starts.append(start)
        else:
            starts.append(_position(scope, entry, lengths[len(starts)]))
    if shape:
        types = [value.type for value in (x, *operands)]
        shape = list(map(scope.sizes.define, indexing.index.infer(*types, key=key).shape, shape))
    return Selection(tuple(starts), tuple(shape), tuple(steps))


@rule(indexing.bounds_check)
def _bounds_check(scope: BlockScope, node: Node) -> list[Passed]:
    """The position that it finds is remembered, for the op that it guards."""
    _position(scope, *map(scope.dim, node.inputs))
    return []


def _position(scope: BlockScope, index: Dim, length: Dim) -> Dim:
    """The position that an index stands for, checked to be in range if the current node may fail."""
    holds, is_checked = scope.builder.ranges.holds, scope.node and scope.node.errors
    if is_checked and not (holds(index) or holds(-1 - index)):
        return _position_of_any_sign(scope, index, length)
    found = _from_front(scope, index, length)
    if is_checked and not (holds(found) and holds(length - 1 - found)):
        check(scope, apply("below", found, length))
    return found


def _from_front(scope: BlockScope, index: Dim, length: Dim) -> Dim:
    if (known := _known_position(scope, index, length)) is not None:
        return known
    return scope.builder.select(apply("less", index, 0), index + length, index)


def _known_position(scope: BlockScope, index: Dim, length: Dim) -> Dim | None:
    """If the index's sign is proved, or it has been checked before."""
    ranges = scope.builder.ranges
    found = from_front(index, length, ranges) if ranges.is_exact(index) else None
    return scope.sizes.resolve(sizes.function_of("position", index, length)) if found is None else found


def _position_of_any_sign(scope: BlockScope, index: Dim, length: Dim) -> Dim:
    """Most indices are in range as they are, so one comparison is all that they pay."""
    builder, name = scope.builder, sizes.function_of("position", index, length)
    if (known := scope.sizes.resolve(name)) is not None:
        return known
    with scope.inside(Body(yields=[integer(index + length)])) as from_end:
        check(scope, apply("below", index + length, length))
    is_outside, result = apply("logical_not", apply("below", index, length)), builder.scalar()
    builder.append(Conditional(is_outside, from_end, Body(yields=[integer(index)]), [result], is_unlikely=True))
    return scope.sizes.define(name, builder.dim(result, is_length=True))


def _slice(scope: BlockScope, length: Dim, start: Any, stop: Any, step: Any) -> tuple[Dim, Dim, Dim]:
    """The first position, the count and the step."""
    builder, step = scope.builder, 1 if step is None else step
    stride: Expr
    if isinstance(step, int) and step:
        first, span = _span(scope, length, start, stop, step > 0)
        if abs(step) == 1 or isinstance(span, int):
            return first, span if abs(step) == 1 else -(-span // abs(step)), step  # type: ignore[operator]
        stride = immediate(min(abs(step), 2**63), _UNSIGNED)
    else:
        check(scope, apply("not_equal", step, 0))
        both = [_span(scope, length, start, stop, forwards) for forwards in (True, False)]
        first, span = (builder.select(apply("greater", step, 0), *pair) for pair in zip(*both, strict=True))
        stride = converted(apply("absolute", step), _UNSIGNED)
    rounded_up = apply("add", converted(integer(span - 1), _UNSIGNED), stride)
    return first, builder.dim(converted(apply("floor_divide", rounded_up, stride), INT), is_length=True), step


def _span(scope: BlockScope, length: Dim, start: Dim | None, stop: Dim | None, forwards: bool) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it goes."""
    low, high = (0, length) if forwards else (-1, length - 1)

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        return default if bound is None else scope.builder.clamp(_from_front(scope, bound, length), low, high)

    first, last = (clamped(start, low), clamped(stop, high)) if forwards else (clamped(start, high), clamped(stop, low))
    return first, scope.builder.maximum(last - first if forwards else first - last, 0)
