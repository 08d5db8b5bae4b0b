"""The overlap test: whether two accesses to one array are proved to share no element.

An access is summarised by a `Span` for each axis. A basic index has one for each axis of its array, and a strided view
has a single one, over the memory of its buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir import Dim, Shape
from ..ir.sizes import terms_of
from .ranges import Ranges, is_multiple


class Span(NamedTuple):
    """The positions that an access may touch along one axis.

    They lie from `first` to `last`, where None is no known end, and differ from `anchor` by multiples of `period`.
    """

    first: Dim | None = None
    last: Dim | None = None
    anchor: Dim = 0
    period: int = 1


def are_disjoint(some: Sequence[Span], others: Sequence[Span], ranges: Ranges) -> bool:
    """Whether along some axis one access ends before the other starts, or they interleave (the GCD test)."""

    def ends_before(a: Span, b: Span) -> bool:
        return a.last is not None and b.first is not None and ranges.proves(b.first - a.last - 1)

    return any(_interleave(a, b) or ends_before(a, b) or ends_before(b, a) for a, b in zip(some, others, strict=True))


def _interleave(a: Span, b: Span) -> bool:
    if (period := math.gcd(a.period, b.period)) == 1:
        return False
    distance = a.anchor - b.anchor
    period = math.gcd(period, *(n for atoms, n in terms_of(distance) if atoms))
    return not is_multiple(distance, period) if period else distance != 0


def view_spans(offset: Dim, shape: Shape, strides: Sequence[Dim], ranges: Ranges) -> list[Span]:
    """The memory that a strided view covers: `offset + strides . index` for each index within `shape`."""
    period = math.gcd(*(n for stride in strides for _, n in terms_of(stride)))
    first = last = offset
    for length, stride in zip(shape, strides, strict=True):
        if ranges.proves(stride):
            last = last + (length - 1) * stride
        elif ranges.proves(-stride):
            first = first + (length - 1) * stride
        elif length != 1:
            return [Span(None, None, offset, period)]
    return [Span(first, last, offset, period)]


def key_spans(key: Sequence[Any], shape: Shape, ranges: Ranges) -> list[Span]:
    """The positions that a basic index may touch in an array of this shape. The key's slots hold exact polynomials."""
    entries = zip((entry for entry in key if entry is not None), shape, strict=True)
    return [_slice_span(n, ranges, *e) if type(e) is tuple else _point_span(n, ranges, e) for e, n in entries]


def from_front(index: Dim | None, length: Dim, ranges: Ranges) -> Dim | None:
    """The position that an index stands for, if its sign is proved: a negative one counts from the end."""
    if index is None or ranges.proves(index):
        return index
    return index + length if ranges.proves(-1 - index) else None


def _point_span(length: Dim, ranges: Ranges, index: Dim) -> Span:
    position = from_front(index, length, ranges)
    return Span(0, length - 1) if position is None else Span(position, position, position, 0)


def _slice_span(length: Dim, ranges: Ranges, start: Dim | None, stop: Dim | None, step: Dim | None) -> Span:
    begin, end = (from_front(bound, length, ranges) for bound in (start, stop))
    if step is None or ranges.proves(step):
        # Clamping a start that is before the front would shift every position.
        is_anchored = isinstance(step, int) and (start is None or begin == start)
        span = Span(begin or 0, (length if end is None else end) - 1)
        return span._replace(anchor=begin or 0, period=step) if is_anchored else span  # type: ignore[arg-type]
    if ranges.proves(-step):
        return Span(0 if end is None else end + 1, length - 1 if begin is None else begin)
    return Span(0, length - 1)
