"""May-alias analysis for mutable things: arrays, containers and instances.

After `a = x if c else y`, `a` has storage of its own whose `roots` include those of `x` and `y`. Two storages may alias
if their roots intersect, so a write to `a` must update or poison both `x` and `y`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from tostatic_runtime.errors import AliasError
from tostatic_runtime.ir import Value, active

from .journal import CONTAINERS, Contents, Field
from .trace import Trace, current
from .values import BEFORE_TRACING, MISSING, Poison, next_serial

MERGED_VIEWS = "merged views"  # a choice that capture takes back if it leads to poison


class Storage:
    """An abstract memory location. A bare one stands for memory that no name reaches, but that several may share."""

    last_read = BEFORE_TRACING  # a serial, for host calls
    last_write = BEFORE_TRACING

    def __init__(self, roots: Iterable[Storage] = (), born: int | None = None) -> None:
        self.born = next_serial() if born is None else born
        self.roots = frozenset([self, *roots])
        if len(self.roots) > 1:
            current().sharing.append(self)

    def others(self, trace: Trace) -> Iterator[Storage]:
        """The storages that may alias this one."""
        overlapping = (other for other in trace.sharing if not other.roots.isdisjoint(self.roots))
        found = dict.fromkeys([*sorted(self.roots, key=lambda root: root.born), *overlapping])
        return (other for other in found if other is not self)

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        """Poison it, so that any later read fails."""

    def invalidate_others(self, trace: Trace) -> None:
        for other in self.others(trace):
            other.invalidate(trace, alias_poison(trace))


class NumberedStorage(Storage):
    """Storage with a run-time identity: an integer that no other has in the same call. An outer one's is negative."""

    def __init__(self, roots: Iterable[Storage] = (), born: int | None = None) -> None:
        super().__init__(roots, born)
        trace = current()
        self.serial = trace.next_identity() * (1 if born is None else -1)
        self._clock: Any = trace.clock if born is None else 0
        # Two whose roots overlap are the same storage just when these are equal. None: the program does not carry it.
        self.identity: int | Value | None = self.serial

    def number(self, trace: Trace) -> Value:
        """Its identity as an IR value."""
        with trace.on_values(), trace.unchecked():
            return trace.lift(self.identity if isinstance(self.identity, Value) else self._clock + self.serial)


class Borrowed(Storage):
    """Memory that an outside owner holds, such as a cache. The program has only a copy, so it may only read it."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner = owner

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        self.refuse("written to")

    def refuse(self, use: str) -> NoReturn:
        raise AliasError(f"A value that belongs to {self.owner} is {use}.", "take a `.copy()` of it first.")


def alias_poison(trace: Trace, blamed: tuple[Any, ...] = ()) -> Poison:
    return Poison(
        AliasError,
        "This write may also change an array or a list that is read later under another name: one that it is on "
        "some paths only, a list of run-time length that holds it, or a reshape that may or may not be a view.",
        "write to a `.copy()`, or store a `.copy()` under the other name.",
        trace.where(),
        blamed or (MERGED_VIEWS,),
    )


class ObjectStorage(NumberedStorage):
    """The storage of a container or an instance."""

    def __init__(self, held: Any, roots: Iterable[Storage] = (), born: int | None = None) -> None:
        super().__init__(roots, born)
        self.held = held
        current().storages[id(held)] = self

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        trace.environment.accesses.write_storage(self)
        if isinstance(self.held, CONTAINERS):
            trace.journal.write(Contents(self.held, self.born), poison)
        for name in attribute_names(self.held):
            trace.journal.write(Field(self.held, name, self.born), poison)


def attribute_names(held: Any) -> list[str]:
    slots = (name for cls in type(held).__mro__ for name, member in vars(cls).items() if _is_slot(member))
    return [*getattr(held, "__dict__", ()), *(name for name in slots if hasattr(held, name))]


def _is_slot(member: Any) -> bool:
    return type(member).__name__ == "member_descriptor" and not member.__name__.startswith("__")


def storage_of(held: Any) -> ObjectStorage:
    """The storage of a container or an instance. One that was not seen being made counts as older than every block."""
    return current().storages.get(id(held)) or ObjectStorage(held, born=BEFORE_TRACING)


def new(made: Any) -> Any:
    """Note that a container or an instance has just been made."""
    if id(made) not in current().storages:
        ObjectStorage(made)
    return made


class Appended(NamedTuple):
    item: Any


def will_read(held: Any, key: Any = MISSING, *, is_copied: bool = False) -> None:
    """Call when the code reads a container, or only its item at `key`."""
    if (trace := getattr(active.tracer, "trace", None)) and (storage := trace.storages.get(id(held))):
        trace.environment.accesses.read_container(storage, key, is_copied=is_copied)


def will_write(held: Any, attribute: str | None = None, *, change: Any = MISSING) -> None:
    """Call before a container's contents, or an instance's attribute, change.

    `change` is the one key that is set, or an `Appended`, if that is all.
    """
    trace, storage = current(), storage_of(held)
    trace.environment.accesses.write_storage(storage, change)
    born = storage.born
    trace.journal.record(Contents(held, born) if attribute is None else Field(held, attribute, born))
    if trace.sharing:
        storage.invalidate_others(trace)
