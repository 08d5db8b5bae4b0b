"""The checkpointing schedule: integer arithmetic that the program does as it runs. See `checkpoints.py`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...ir import INT, MAX_INT, Descriptor, Kind, Value, sizes
from ...ops.primitives.conversion import cast
from ...ops.primitives.elementwise import maximum, minimum, where
from ...ops.staging.symbolic import Staging, Symbolic

Number = Any  # an int, or a staged one

_SCALAR_BYTES = 32  # a slot, and the room that a stack keeps for growth
_ARRAY_OVERHEAD = 160  # the same, and a block's header
# With fewer snapshots the time would be nearly quadratic, so these are taken whatever the budget.
_FEWEST_FORWARDS, _FEWEST_BACKWARDS = 4, 3
_NEGLIGIBLE_BYTES = 2**14
_SNAPSHOTS_PER_GAP = 4  # Once snapshots take this many times the memory of a gap's residuals, more would not help.


def item_bytes(type: Descriptor, shape: Iterable[Number]) -> Number:
    """What one more item costs a stack."""
    return type.dtype.itemsize * math.prod(shape) + _ARRAY_OVERHEAD if type.shape else _SCALAR_BYTES


def stacked_bytes(values: Iterable[Value]) -> Number:
    """The same for these values together, by the sizes that they have when the program runs."""
    ordered = sorted(values, key=lambda value: not sizes.is_static(value.type.shape))  # Constants add up now.
    return sum(item_bytes(value.type, Symbolic(value).shape) for value in ordered)


def as_int(number: Any) -> Number:
    return cast(number, dtype=INT, kind=Kind.WEAK)


def select(condition: Any, then: Number, otherwise: Number) -> Number:
    return as_int(where(condition, then, otherwise))


def larger(a: Number, b: Number) -> Number:
    return maximum(a, b, weak=True)


def smaller(a: Number, b: Number) -> Number:
    return minimum(a, b, weak=True)


class Pace(NamedTuple):
    """A loop stores its residuals for as long as they take no more than `slack + iterations * quota` bytes."""

    slack: Number
    quota: Number = 0

    @classmethod
    def within(cls, allowance: Number, count: Number | None) -> Pace:
        """A counted loop stops as soon as it is on course for over three quarters. Any other stops at a half."""
        if count is None:
            return cls(allowance // 2)
        slack = allowance // 32
        return cls(slack, (allowance - allowance // 4 - slack) // larger(count, 1))

    @classmethod
    def of_snapshots(cls, snapshot_bytes: Number, invariant_bytes: Number, count: Number | None) -> Pace:
        """Below this, storing takes less than the fewest snapshots would, as for a few steps of a large state."""
        fewest = _FEWEST_FORWARDS + _FEWEST_BACKWARDS + 1
        least = fewest * snapshot_bytes + invariant_bytes - _NEGLIGIBLE_BYTES
        return cls(least // 2) if count is None else cls(0, least // larger(count, 1))

    def is_exceeded(self, spent: Number, iterations: Number) -> Any:
        has_quota = not isinstance(self.quota, int) or self.quota
        return spent > (self.slack + iterations * self.quota if has_quota else self.slack)


def room_left(allowance: Number, spent: Number) -> Number:
    """The bytes for the rest of a loop: a half for snapshots, a quarter for more of them backwards, and a window."""
    return larger(allowance - spent, allowance // 4)


def even_stride(count: Number, snapshot_bytes: Number, room: Number) -> Number:
    """For a counted loop: the least stride with which no snapshot need be dropped for lack of room."""
    return count // larger(room // 2 // snapshot_bytes - 2, _FEWEST_FORWARDS) + 1


def should_thin(count: Number, snapshot_bytes: Number, gap_bytes: Number, room: Number) -> Any:
    """Whether to drop every other one of `count` evenly spaced snapshots, before another is taken."""
    is_full = (count + 2) * snapshot_bytes > smaller(room // 2, _SNAPSHOTS_PER_GAP * gap_bytes)
    return is_full & (count >= _FEWEST_FORWARDS) & (count % 2 == 0)


def window_length(room: Number, iteration_bytes: Number) -> Number:
    """How many iterations may have their residuals made again at once."""
    return larger(room // 4 // larger(iteration_bytes, 1), 1)


def spare_snapshots(room: Number, snapshot_bytes: Number) -> Number:
    return larger(room // 4 // snapshot_bytes, _FEWEST_BACKWARDS)


def next_snapshot(builder: Staging, length: Number, window: Number, snapshots: Number) -> Number:
    """How far into a gap to take a snapshot, given how many there may be, with the one at its start.

    This is Griewank's binomial rule. With s snapshots, C(s + r, s) windows can be reversed by running none more than r
    times. A share r / (s + r) of those lie before the second snapshot. For 20 windows and 3 snapshots, r is 3: the
    last 10 are then reversed with 2 snapshots in 3 runs, and the first 10, which have had one run, with 3 in 2 more.
    """
    windows = (length + window - 1) // window

    def repeat(index: Value, covered: Value, _: Value) -> list[Value]:
        runs = Symbolic(index) + 1
        more = Symbolic(covered) * (snapshots + runs) // runs
        return [builder.lift(x) for x in (more < windows, more, runs)]

    starts = [builder.const(1), builder.const(0)]
    runs = Symbolic(builder.loop(builder.const(MAX_INT), builder.lift(windows > 1), starts, repeat)[1])
    return window * larger(windows * runs // (snapshots + runs), 1)
