"""Snapshots: the traced state at a point that tracing then goes past, such as a node that may fail.

The journal can roll back only what is older than a transaction. A snapshot also keeps the younger arrays, containers
and instances that its locations lead to, since later code may change those with no record.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import CellType
from typing import Any

from tostatic_runtime.ir import Block, Value
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.arrays import Traced
from ..state.forms import ContainerForm
from ..state.journal import CellVariable, Field, Location
from ..state.trace import Trace
from ..state.values import TaggedUnion, is_primitive
from .enclosed import birth_of, enclosed_values
from .patterns import ListSegment, Side


class Snapshot(Side):
    """A side of a join, with the present values of `roots`, and of what they hold that was born since `start`."""

    def __init__(self, trace: Trace, block: Block, roots: Iterable[Location], start: int, also: Any = None) -> None:
        super().__init__(block, {})
        self.roots = list(roots)
        self.values: list[Value] = []  # the states of the buffers in it
        self._parts: dict[int, tuple[Any, Any]] = {}  # by the id of each container and instance
        waiting = [also, *map(self._keep, self.roots)]
        while waiting:
            if not is_primitive(value := waiting.pop()):
                waiting += self._inside(trace, value, start)

    def _keep(self, location: Location) -> Any:
        self.finals[location.key] = location, (value := location.get())
        return value

    def _inside(self, trace: Trace, value: Any, start: int) -> Sequence[Any]:
        if isinstance(value, Symbolic):
            self.values.append(value.value)
            return ()
        if isinstance(value, Traced):
            return [self._keep(Field(value.buffer, "state", value.buffer.born))]
        if isinstance(value, ListSegment):
            return [self._keep(Field(value, "fault", value.born))]
        if isinstance(value, TaggedUnion):
            return value.options
        born = birth_of(trace, value)
        if id(value) in self._parts or id(value) in self.finals or (born is not None and born < start):
            return ()
        if parts := self.parts_by(value, self._keep):
            self._parts[id(value)] = value, parts
            return parts[1]
        return () if trace.environment.holds(value) else enclosed_values(value, self._keep)

    def has_changed(self, value: Any) -> bool:
        if isinstance(value, Traced):
            return self.state_of(value.buffer) is not value.buffer.state
        if isinstance(value, CellType):
            return self.read(variable := CellVariable(value, "", 0)) is not variable.get()
        then, now = self.parts(value), Side(self.block).parts(value)
        if not (then and now):  # an iterator, which may have advanced
            return True
        return then[0].identity() != now[0].identity() or [*map(id, then[1])] != [*map(id, now[1])]

    def parts(self, value: Any) -> tuple[ContainerForm, Sequence[Any]] | None:
        return self._parts[id(value)][1] if id(value) in self._parts else super().parts(value)

    def is_current(self, roots: Sequence[Location]) -> bool:
        """Whether nothing that it holds has changed since it was taken, and there are no new roots."""
        unchanged = (location.unchanged(value, location.get()) for location, value in self.finals.values())
        return len(roots) == len(self.roots) and all(unchanged) and all(map(self._has_same_names, self._parts.values()))

    @staticmethod
    def _has_same_names(kept: tuple[Any, Any]) -> bool:
        value, (form, _) = kept
        return isinstance(value, BaseException | tuple) or set(getattr(value, "__dict__", ())).issubset(form.keys)
