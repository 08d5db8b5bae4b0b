"""The access log of a function with host calls: for each piece of outer state, its pending store and its last read.

A host call is a barrier (`control/barriers.py`). It stores the places that are pending, and afterwards it has to
answer only for those that are read later. For

    state.step = step
    ts.host_call(callback)
    if state.stop: ...

the write makes `state.step` pending, the barrier stores it and clears the flag, and the read stamps `state.stop` with a
serial later than the barrier's. The flag is journalled, so where paths differ it is a run-time value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from tostatic_runtime.ir import Kind
from tostatic_runtime.signature import Path

from ..joining.patterns import ListSegment
from ..state.arrays import Traced, TracedBuffer
from ..state.forms import parts_of
from ..state.journal import CellVariable, Contents, Field
from ..state.storage import Appended, ObjectStorage, Storage, will_read, will_write
from ..state.trace import Restart
from ..state.values import BEFORE_TRACING, MISSING, TaggedUnion, next_serial
from .places import NEVER, ContainerPlace, ItemPlace, Place, SlotPlace, TailPlace, routes

if TYPE_CHECKING:
    from .environment import Environment, Slot
    from .shadows import Shadow

BARRIERS = "barriers"  # specialised once the function is found to have one. Until then nothing is logged


class AccessLog:
    def __init__(self, env: Environment) -> None:
        self.env, self.is_on = env, BARRIERS in env.hints.specialised
        self.has_barrier = False  # in this pass over the function
        self.slots: dict[Hashable, SlotPlace] = {}  # by the key of the slot's cell
        self.containers: dict[int, ContainerPlace] = {}  # by the id of the shadow
        self.variables: dict[str, list[SlotPlace]] = {}  # the free variables, by name
        self.absences: dict[type, dict[str, int]] = {}  # the names that each class lacks, with their last reads
        self.listings: dict[Path, int] = {}  # the last reads of the names in an object's namespace
        self.peeked: dict[Path, int] = {}  # the last reads of the items of dicts that have no shadow
        self.findings = 0  # grows with each discovery that changes what a barrier stages, and so needs another pass

    def add_slot(self, slot: Slot, *, is_variable: bool) -> None:
        if self.is_on:
            place = self.slots[slot.cell.key] = SlotPlace(slot)
            if is_variable:
                self.variables.setdefault(place.label, []).append(place)

    def add_shadow(self, shadow: Shadow) -> None:
        if self.is_on:
            self.containers[id(shadow.container)] = ContainerPlace(shadow)

    def written(self) -> list[Place]:
        """The places that have stores, in the order of those."""
        places: list[Place] = []
        for whole in self.containers.values():
            is_by_key = isinstance(whole.shadow.container, dict) and not whole.is_rewritten
            places += whole.items.values() if is_by_key else [whole]
        places += [self.slots[slot.cell.key] for slot in self.env.slots_as_bound() if slot.cell.key in self.slots]
        return [each for place in places for each in (place, *place.tails.values()) if each.is_written]

    def pending(self) -> list[Place]:
        return [place for place in self.written() if place.is_pending is not False]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context for accesses that the user's code does not make."""
        before, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = before

    # Reads

    def read_place(self, place: Place) -> None:
        self.findings += place.last_read == NEVER
        place.last_read = next_serial()

    def read_slot(self, variable: CellVariable) -> None:
        if self.is_on and (place := self.slots.get(variable.key)) and place.is_pending is not True:
            self.read_place(place)

    def read_variable(self, name: str) -> None:
        """Note a read of every free variable of this name, since converted code does not say which cell it reads."""
        for place in self.variables.get(name, ()):
            self.read_slot(place.slot.cell)

    def read_absence(self, cls: type, name: str) -> None:
        if self.is_on:
            self.absences.setdefault(cls, {})[name] = next_serial()

    def read_names(self, keys: Path) -> None:
        self.listings[keys] = next_serial()

    def read_peeked(self, item: Path) -> None:
        self.peeked[item] = next_serial()

    def read_container(self, storage: ObjectStorage, key: Any, *, is_copied: bool = False) -> None:
        """Note a read of a container, or of one item if `key` is a constant key of a dict."""
        for root in storage.roots if self.is_on and self.env.trace.is_covering else ():  # a join is no read
            root.last_read = next_serial()
            if not (isinstance(root, ObjectStorage) and (whole := self.containers.get(id(root.held)))):
                continue
            if (is_copied or root is not storage) and not whole.is_copied:
                whole.is_copied, self.findings = True, self.findings + 1
            place = whole.item(key) if isinstance(root.held, dict) and type(key) in (str, int) else whole
            if place is whole or place.is_pending is not True:
                self.read_place(place)

    def last_read(self, place: Place) -> int:
        """The serial of the last read of a place. A read of a whole container counts for each item."""
        whole = self.containers[id(place.owner)] if isinstance(place, ItemPlace) else place
        return max(place.last_read, whole.last_read)

    def items(self) -> list[ItemPlace]:
        return [item for whole in self.containers.values() for item in whole.items.values()]

    # Writes

    def set_pending(self, place: Place, is_pending: bool) -> None:
        place.is_written |= is_pending
        if place.is_pending is not is_pending:
            self.env.trace.journal.write(Field(place, "is_pending", BEFORE_TRACING), is_pending)

    def write_slot(self, variable: CellVariable) -> None:
        if self.is_on and (place := self.slots.get(variable.key)):
            self.set_pending(place, True)

    def write_storage(self, storage: Storage, change: Any = MISSING) -> None:
        """Note a write to an array, a container or an instance. `change` is the key that is set, or an `Appended`."""
        if not self.is_on:
            return
        for root in storage.roots:
            root.last_write = next_serial()
        if isinstance(storage, ObjectStorage) and (whole := self.containers.get(id(storage.held))):
            self._write_container(whole, change)
        elif self.has_barrier and not (isinstance(storage, TracedBuffer) and storage.path):
            holders = self.holders_of({root for root in storage.roots if root.born != BEFORE_TRACING})
            if not (isinstance(change, Appended) and len(holders) == 1 and self._extend(holders[0], storage, change)):
                for place in holders:
                    self.store_again(place)

    def _extend(self, holder: Place, storage: Storage, change: Appended) -> bool:
        """Note an append to a list inside what a place holds. False if the place has to be stored whole for it."""
        held = storage.held if isinstance(storage, ObjectStorage) else None
        found = dict(routes(holder.value))
        leading = [route for route, part in found.items() if part is held]
        is_own = type(held) is list and all(root.born != BEFORE_TRACING for root in storage.roots)
        if not (is_own and len(leading) == 1) or isinstance(holder, ContainerPlace) or holder.is_pending is True:
            return False
        (route,) = leading
        self.read_place(holder)
        for k in range(len(route)):
            will_read(found[route[:k]])
        self._append(holder.tails.get(route) or holder.tails.setdefault(route, TailPlace(holder, route)), change)
        return True

    def _append(self, place: ContainerPlace | TailPlace, change: Appended) -> None:
        with self.paused():
            will_write(place.tail)
        place.tail.append(change.item)
        self.set_pending(place, True)

    def _write_container(self, whole: ContainerPlace, change: Any) -> None:
        held = whole.shadow.container
        if isinstance(change, Appended) and isinstance(held, list):
            self._append(whole, change)
        elif isinstance(held, dict) and type(change) in (str, int) and change in whole.shadow.first.keys:
            self.set_pending(whole.item(change), True)
        else:
            self._rewrite(whole)
        self.set_pending(whole, True)
        if whole.is_rewritten:  # its store would undo a change to any item
            self.read_place(whole)
            whole.last_repeated = whole.last_read

    def _rewrite(self, whole: ContainerPlace) -> None:
        if whole.shadow.is_tail:
            self.env.hints.read_whole.add(whole.label)
            raise Restart
        self.findings += not whole.is_rewritten
        whole.is_rewritten = True

    def mark_stored(self, place: Place) -> None:
        self.set_pending(place, False)
        for tail in place.tails.values():
            self.mark_stored(tail)
        if isinstance(place, ContainerPlace | TailPlace) and place.tail:
            self.env.trace.journal.write(Contents(place.tail, BEFORE_TRACING), ())

    def store_again(self, place: Place) -> None:
        """Make a place pending that the code has not written again. It could undo a change, so it counts as read."""
        if isinstance(place, ContainerPlace):
            self._rewrite(place)
        place = place.holder if isinstance(place, TailPlace) else place
        if place.is_pending is not True:
            self.read_place(place)
            place.last_repeated = place.last_read
            self.set_pending(place, True)

    # What places hold

    def holders_of(self, roots: set[Storage]) -> list[Place]:
        places = (place for place in self.written() if not isinstance(place, TailPlace))
        return [place for place in places if not roots.isdisjoint(self.roots_in(place.value))]

    def roots_in(self, value: Any) -> set[Storage]:
        """The mutable things that the function has made, and that `value` may hold."""
        storages = (self.storage_of(part) for part in self.parts_in(value))
        return {root for storage in storages if storage for root in storage.roots if root.born != BEFORE_TRACING}

    def storage_of(self, value: Any) -> Storage | None:
        if isinstance(value, Traced):
            return value.buffer if value.first_value.type.kind is Kind.ARRAY else None
        return value if isinstance(value, ListSegment) else self.env.trace.storages.get(id(value))

    def parts_in(self, value: Any) -> list[Any]:
        """`value` and all that it holds, without outer objects."""
        found, waiting = dict[int, Any](), [value]
        with self.paused():
            while waiting:
                if id(part := waiting.pop()) not in found and not self.env.holds(part):
                    found[id(part)], parts = part, parts_of(part)
                    waiting += part.options if isinstance(part, TaggedUnion) else parts[1] if parts else ()
        return list(found.values())
