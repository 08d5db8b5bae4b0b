"""Must-alias information for joined arrays: on each path, a base buffer and the view steps from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tostatic_runtime.ir import INT, Attrs, Kind, Op, Value, weak
from tostatic_runtime.ops.primitives.conversion import cast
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


class WritableBroadcast(ViewStep):
    """A step of `np.broadcast_arrays`. NumPy lets code write through it, unlike one of `np.broadcast_to`."""

    __slots__ = ()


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


def weak_int(value: Value) -> Any:
    return Symbolic(value) if value.type == weak(INT) else cast(Symbolic(value), dtype=INT, kind=Kind.WEAK)
