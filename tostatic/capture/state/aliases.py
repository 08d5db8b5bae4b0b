"""Must-alias information for joined arrays: on each path, a base buffer and the view steps from it.

Indexing and transposing steps are folded into one of each. So `x[1:][1:]` has the same form as `x[1:]`, and a view that
a loop keeps narrowing reaches a fixed point.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tostatic_runtime.ir import INT, Attrs, Kind, Op, Value
from tostatic_runtime.ops.primitives.conversion import cast, detach, part_of
from tostatic_runtime.ops.primitives.indexing import ALL, SLOT, fill, index
from tostatic_runtime.ops.primitives.shapes import broadcast, contiguous, reshape, transpose
from tostatic_runtime.ops.staging.symbolic import Symbolic

from .trace import Trace

if TYPE_CHECKING:
    from .arrays import TracedBuffer

# Specialised once a result is found to need them. Until then joins do not keep them.
TRACKED_ALIASES = "tracked aliases"


def require_tracking(trace: Trace) -> None:
    """Restart the capture with aliases and identities carried across joins, unless they are already."""
    trace.require_specialised(TRACKED_ALIASES)


class ViewStep(NamedTuple):
    """One view op on the way from a buffer to a handle."""

    op: Op
    operands: tuple[Value, ...]
    attrs: Attrs


class Alias(NamedTuple):
    base: TracedBuffer
    steps: tuple[ViewStep, ...] = ()


class Aliases(NamedTuple):
    """The aliases that an array may be, with the run-time tag `which`. None is an alias that is not tracked."""

    options: Sequence[Alias | None]
    which: Value | None = None

    def through(self, steps: Sequence[ViewStep]) -> Aliases:
        return Aliases([each and Alias(each.base, (*each.steps, *steps)) for each in self.options], self.which)


UNTRACKED = Aliases([None])


def folded(trace: Trace, base: Value, steps: Sequence[ViewStep]) -> tuple[ViewStep, ...]:
    """Normalise the steps of a view of `base`.

    The resulting ops and attributes do not depend on the integer operands.
    """
    found: list[ViewStep] = []
    with trace.on_values(), trace.unchecked():
        selection: FoldedIndex | None = FoldedIndex(Symbolic(base).shape)
        for step in steps:
            operands = list(map(weak_int, step.operands))
            if selection and step.op is transpose:
                selection.transpose(step.attrs["axes"])
            elif selection and step.op is index and None not in step.attrs["key"]:
                selection.index(fill(step.attrs["key"], operands))
            else:
                found += selection.steps(trace) if selection else ()
                found.append(ViewStep(step.op, tuple(operand.value for operand in operands), step.attrs))
                if step.op in (reshape, broadcast):
                    selection = FoldedIndex(operands)
                elif selection:
                    selection = selection.rest() if step.op in (contiguous, detach, part_of) else None
        found += selection.steps(trace) if selection else ()
    if steps and not found:  # `x.T.T` is still another object than `x`
        found.append(ViewStep(transpose, (), {"axes": tuple(range(base.type.ndim))}))
    return tuple(found)


class FoldedIndex:
    """A composition of indexing and transposing: a position or a slice for each axis, and an order of those left."""

    def __init__(self, shape: Sequence[Any]) -> None:
        self.shape, self.axes = shape, list(range(len(shape)))
        self.entries: list[Any] = [ALL] * len(shape)

    def transpose(self, axes: Sequence[int]) -> None:
        self.axes = [self.axes[axis] for axis in axes]

    def index(self, key: Sequence[Any]) -> None:
        for axis, entry in zip(self.axes, key, strict=True):
            if self.entries[axis] is ALL:
                self.entries[axis] = ALL if _is_all(entry) else entry
            elif not _is_all(entry):
                self.entries[axis] = _within(
                    SliceIndices.of(self.entries[axis], self.shape[axis]), entry, self.shape[axis]
                )
        self.axes = [axis for axis in self.axes if type(self.entries[axis]) is tuple]

    def rest(self) -> FoldedIndex:
        """An empty `FoldedIndex` on the result of this one."""
        return FoldedIndex([SliceIndices.of(self.entries[axis], self.shape[axis]).length for axis in self.axes])

    def steps(self, trace: Trace) -> list[ViewStep]:
        key, operands = [], []
        for entry in self.entries:
            parts = entry if type(entry) is tuple else (entry,)
            operands += [trace.lift(part) for part in parts if part is not None]
            key.append(tuple(None if part is None else SLOT for part in parts) if type(entry) is tuple else SLOT)
        steps = [ViewStep(index, tuple(operands), {"key": tuple(key), **({} if self.axes else {"view": True})})]
        axes = tuple(map(sorted(self.axes).index, self.axes))
        return steps * bool(operands) + [ViewStep(transpose, (), {"axes": axes})] * (self.axes != sorted(self.axes))


def weak_int(value: Value) -> Any:
    return cast(Symbolic(value), dtype=INT, kind=Kind.WEAK)


def _is_all(entry: Any) -> bool:
    return type(entry) is tuple and all(part is None for part in entry)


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
        backwards = (step < 0) * 1

        def clamped(bound: Any) -> Any:
            return _larger(-_larger(-(bound + n * (bound < 0)), backwards - n), -backwards)

        first = backwards * (n - 1) if start is None else clamped(start)
        end = n - backwards * (n + 1) if stop is None else clamped(stop)
        return cls(first, None if given is None else step, _larger(-((first - end) // step), 0))

    def at(self, position: Any) -> Any:
        return self.first + (position if self.step is None else position * self.step)


def _larger(a: Any, b: Any) -> Any:
    return a * (a >= b) + b * (a < b)


def _within(outer: SliceIndices, entry: Any, n: Any) -> Any:
    """The position or the slice, on an axis of size `n`, that `entry` takes of `outer`."""
    if type(entry) is not tuple:
        return outer.at(entry + outer.length * (entry < 0))
    inner = SliceIndices.of(entry, outer.length)
    step = inner.step if outer.step is None else outer.step if inner.step is None else outer.step * inner.step
    start = outer.at(inner.first) * (inner.length > 0)
    stop = start + inner.length * (1 if step is None else step)
    return start, stop - n * (stop < 0), step  # a negative stop would count from the end
