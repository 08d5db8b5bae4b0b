"""Arithmetic on the bounds of slices."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...ir import INT, Kind, Op, Schema, weak
from ..operands.queries import constant_of
from .conversion import cast


class SliceIndices(NamedTuple):
    """A normalised slice. Its parts may be staged integers, so the arithmetic here has no branches."""

    first: Any
    step: Any  # None for 1
    length: Any

    @classmethod
    def of(cls, entry: tuple[Any, ...], n: Any) -> SliceIndices:
        """As `slice.indices`."""
        start, stop, given = entry
        step = 1 if given is None else given + (given == 0)  # 0 is a placeholder, on a path that has no such view
        backwards = 0 if given is None else (step < 0) * 1

        def clamped(bound: Any) -> Any:
            return _larger(-_larger(-(bound + n * (bound < 0)), backwards - n), -backwards)

        first = backwards * (n - 1) if start is None else clamped(start)
        end = n - backwards * (n + 1) if stop is None else clamped(stop)
        length = end - first if given is None else -((first - end) // step)
        return cls(first, None if given is None else step, _larger(length, 0))


def _larger(a: Any, b: Any) -> Any:
    return a * (a >= b) + b * (a < b)


def _subslice(n: Any, *bounds: Any) -> tuple[int, int, int]:
    taken = range(int(n))
    for start, stop, step in (bounds[:3], bounds[3:]):
        taken = taken[int(start) : int(stop) : int(step) or 1]
    if len(taken) < 2:
        return (taken[0], taken[0] + 1, 1) if taken else (0, 0, 1)
    stop = taken[-1] + (1 if taken.step > 0 else -1)
    return taken[0], stop if stop >= 0 else -1 - int(n), taken.step


def _subslice_by_arithmetic(*operands: Any) -> list[Any]:
    # NumPy's integers wrap, and a product that does is of a slice with one element or none, where it is not used.
    n, *bounds = (cast(x, dtype=INT, kind=Kind.SCALAR) for x in operands)
    steps = [None if constant_of(operands[k]) == 1 else bounds[k - 1] for k in (3, 6)]
    outer = SliceIndices.of((*bounds[:2], steps[0]), n)
    inner = SliceIndices.of((*bounds[3:5], steps[1]), outer.length)
    outer_step, inner_step = (1 if each.step is None else each.step for each in (outer, inner))
    start = (outer.first + inner.first * outer_step) * (inner.length > 0)
    step = 1 + (outer_step * inner_step - 1) * (inner.length > 1)
    stop = start + (inner.length - 1) * step + 1 - 2 * (step < 0)
    return [cast(x, dtype=INT, kind=Kind.WEAK) for x in (start, stop - n * (stop < 0), step)]


# `subslice(n, *outer, *inner)` gives the start, stop and step of the one slice that takes `x[outer][inner]` from an
# axis of size `n`. A step of 0 counts as 1. As one node, it keeps a join of views small, however often that is traced.
subslice = Op(
    "subslice",
    _subslice,
    lambda *operands: (weak(INT),) * 3,
    decomposition=_subslice_by_arithmetic,
    schema=Schema("i{7}"),
    many=True,
)
