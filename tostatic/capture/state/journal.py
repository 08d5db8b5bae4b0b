"""The journal: an undo log of every write made while tracing.

It gives a staged block its outputs, and lets the next block start from the same state. For

    y = 1
    if c:
        y = 2
        t = [y]

the arm opens an `UndoLog`, which records `y -> 1` and `t -> unbound` before each is first written. The new list is
younger than the arm, so writes to it need no record. `undo` then restores both variables and returns `{y: 2, t: [2]}`,
which the join merges with what the other arm wrote.
"""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

from tostatic_runtime.signature.stores import fill

from .values import BEFORE_TRACING, MISSING, Poison, next_serial

SEQUENCES = (list, collections.deque)
CONTAINERS = (*SEQUENCES, dict, set)


class Location:
    """A place that can be written to: a variable, an attribute, or the contents of a container."""

    key: Hashable
    name: str  # for messages
    born: int

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def unchanged(self, old: Any, new: Any) -> bool:
        return old is new


class CellVariable(Location):
    def __init__(self, cell: CellType, name: str, born: int) -> None:
        self.cell, self.key, self.name, self.born = cell, id(cell), name, born

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        self.cell.cell_contents = value


class Field(Location):
    """An attribute of an object that was made while tracing."""

    def __init__(self, owner: Any, attribute: str, born: int, name: str = "") -> None:
        self.owner, self.attribute, self.born = owner, attribute, born
        self.key, self.name = (id(owner), attribute), name or f".{attribute}"

    def get(self) -> Any:
        if self.attribute in getattr(self.owner, "__dict__", ()):
            return self.owner.__dict__[self.attribute]
        is_slot = hasattr(getattr(type(self.owner), self.attribute, None), "__objclass__")
        return getattr(self.owner, self.attribute, MISSING) if is_slot else MISSING

    def set(self, value: Any) -> None:
        if value is not MISSING:
            object.__setattr__(self.owner, self.attribute, value)
            return
        with contextlib.suppress(AttributeError):
            object.__delattr__(self.owner, self.attribute)


class Entries(NamedTuple):
    """The keys and values of a dict, or the keys of a set."""

    keys: tuple[Any, ...]
    values: tuple[Any, ...]


class Contents(Location):
    """The whole contents of a container, as one location: a tuple for a sequence, else `Entries`."""

    def __init__(self, container: Any, born: int) -> None:
        self.container, self.key, self.born = container, (id(container),), born
        self.name = f"a {type(container).__name__}"

    def get(self) -> Any:
        held = self.container
        if isinstance(held, SEQUENCES):
            return tuple(held)
        return Entries(tuple(held), tuple(held.values()) if isinstance(held, dict) else ())

    def set(self, value: Any) -> None:
        held = self.container
        if isinstance(value, Poison):
            value = (value,) if isinstance(held, SEQUENCES) else Entries((value,), (value,))
        fill(held, *(value if isinstance(value, Entries) else (value, ())))

    def unchanged(self, old: Any, new: Any) -> bool:
        old, new = ((*side.keys, *side.values) if isinstance(side, Entries) else side for side in (old, new))
        return len(old) == len(new) and all(map(operator.is_, old, new))


Writes = dict[Hashable, tuple[Location, Any]]


@dataclass
class UndoLog:
    """The old value of each location that one transaction has written, and that is older than the transaction."""

    start: int = field(default_factory=next_serial)
    old: Writes = field(default_factory=dict)


class Journal:
    def __init__(self) -> None:
        self.frames: list[UndoLog] = []
        self.outer: dict[Hashable, Location] = {}  # each that is older than the trace, and has ever been written to
        self.writes = self.outer_writes = 0
        self._set_orders: dict[Hashable, tuple[Any, ...]] = {}

    def record(self, location: Location) -> None:
        """Save the old value of `location`. Call this before writing to it."""
        self.writes += 1
        if location.born == BEFORE_TRACING:
            self.outer[location.key], self.outer_writes = location, self.outer_writes + 1
        if self.frames and location.born < self.frames[-1].start and location.key not in self.frames[-1].old:
            self.frames[-1].old[location.key] = location, location.get()

    def write(self, location: Location, value: Any) -> None:
        self.record(location)
        self._restore(location, value)

    def _restore(self, location: Location, value: Any) -> None:
        location.set(value)
        if isinstance(location, Contents) and type(location.container) is set and isinstance(value, Entries):
            self.note_order(location.container, value.keys)

    def note_order(self, held: set[Any], members: tuple[Any, ...]) -> None:
        """Note the order that a set has with these members. One that is filled anew with them may have another."""
        self._set_orders.setdefault((id(held), frozenset(map(id, members))), members)

    def in_order(self, held: set[Any]) -> tuple[Any, ...]:
        return self._set_orders.get((id(held), frozenset(map(id, held))), tuple(held))

    def written_since(self, start: int) -> list[Location]:
        """The locations older than `start` that the transactions opened since then have written."""
        records = (record for frame in self.frames if frame.start >= start for record in frame.old.items())
        return list({key: location for key, (location, _) in records if location.born < start}.values())

    def keep(self) -> None:
        """Commit the innermost log: its records become its parent's."""
        closed = self.frames.pop()
        for key, (location, old) in closed.old.items() if self.frames else ():
            if location.born < self.frames[-1].start:
                self.frames[-1].old.setdefault(key, (location, old))

    def undo(self) -> Writes:
        """Roll back the innermost log. Returns the final value of each location that had changed."""
        finals: Writes = {}
        for key, (location, old) in self.frames.pop().old.items():
            if not location.unchanged(old, new := location.get()):
                finals[key] = location, new
                self._restore(location, old)
        return finals
