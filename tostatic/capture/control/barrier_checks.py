"""Chooses what to watch round each barrier: all that later code reads, and that the barrier does not reload."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.races import forget_own_writes
from tostatic_runtime.eager.writes import note_write
from tostatic_runtime.ir import Value
from tostatic_runtime.signature.guards import TYPE
from tostatic_runtime.signature.rendering import Renderer

from ..boundary.environment import Environment
from ..boundary.flushing import StoredCopy
from ..boundary.host import HostFunction
from ..boundary.inputs import TracedInput
from ..boundary.places import Place, Route, follow
from ..boundary.roles import is_library_class
from ..boundary.watches import Frame, Watches
from ..state.arrays import TracedBuffer
from ..state.journal import CONTAINERS
from ..state.storage import ObjectStorage, Storage
from ..state.values import BEFORE_TRACING
from .reloads import Reloads

_FIXTURES = "__dict__", "__code__", "__defaults__", "__kwdefaults__", "__mro__"  # of outer objects


class MadeObject(NamedTuple):
    """Something mutable that the function has made, and that a place holds at a route."""

    place: Place
    route: Route
    storages: list[Storage]
    is_shallow: bool  # its items have routes of their own
    is_list: bool


@dataclass
class Barrier:
    """What staging has learnt about one host call."""

    function: HostFunction
    reloads: Reloads
    starts: list[int]  # the serials of the loops round it, from the outermost, and then its own
    error: int | None = None  # in a `try`, where the frame keeps the call's error until the reloads have been made
    written: list[TracedInput] = field(default_factory=list)  # the Tensors stored to since the last barrier
    unshared: list[TracedInput] = field(default_factory=list)  # the arrays that could not be read again
    made: list[MadeObject] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    pair: BarrierPair | None = None

    @property
    def start(self) -> int:
        """What is read after this serial may be read after the call."""
        return self.starts[0]

    def precedes_write(self, storage: Storage, since: int = BEFORE_TRACING) -> bool:
        """Whether it may be written to after the call. A loop that makes it anew writes to another on its next trip."""
        *loops, own = self.starts
        return any(
            root.last_write > next((start for start in loops if start > root.born), max(own, since))
            for root in storage.roots
        )


class BarrierPair(NamedTuple):
    """Two barriers with other nodes between them. They make the checks of the last, and share an item of the frame."""

    first: Barrier
    last: Barrier
    position: int


class BarrierChecks:
    """Generates the checks of one trace's barriers, once the last pass has shown what is read after each."""

    def __init__(self, env: Environment, frame: Frame, copies: Sequence[StoredCopy]) -> None:
        self.env, self.log, self.frame, self.copies = env, env.accesses, frame, copies

    def checked(self, barrier: Barrier) -> Callable[..., Any]:
        """The function for the barrier's node: its call between the checks, or its half of the checks of a pair."""
        if loan := barrier.function.loan:
            loan.watched = [k for k, storage in enumerate(loan.storages) if barrier.precedes_write(storage)]
        if (pair := barrier.pair) is None:
            run = self._watches(barrier).around(barrier.function.run, barrier.error, barrier.function.returns)
        else:
            watches = self._watches(replace(pair.last, written=pair.first.written + pair.last.written))
            run = watches.halves(pair.position)[barrier is not pair.first]
        run.__name__ = barrier.function.name
        return run

    def _watches(self, barrier: Barrier) -> Watches:
        watches = Watches(Renderer(), barrier.reloads.site)
        self._watch_fixtures(watches)
        self._watch_places(watches, barrier)
        self._watch_namespaces(watches, barrier.start)
        self._watch_made(watches, barrier)
        self._watch_copies(watches, barrier)
        self._watch_arrays(watches, barrier)
        return watches

    def _watch_fixtures(self, watches: Watches) -> None:
        """Code, classes and a library's names seldom change, so their reads are not logged and all are watched."""
        guards = self.env.guards
        for path in (path for path in guards.paths if path.step == "attribute"):
            (owner,) = path.parents
            if path.detail in _FIXTURES or inspect.ismodule(owner.detail):
                change = f"has rebound `{owner.label}.{path.detail}`"
                watches.identity(self.frame.found_again(watches.code, path), change)
        for path in (guard.subjects[0].detail for guard in guards.all if guard.test is TYPE):
            if not is_library_class(path.type):
                watches.identity(f"type({self.frame.name(path)})", f"has changed the class of `{path.label}`")
        watches.float_errors()

    def _watch_places(self, watches: Watches, barrier: Barrier) -> None:
        log, code, reloaded = self.log, watches.code, {each.place for each in barrier.reloads.numbers}
        for place in [*log.slots.values(), *log.items()]:
            if place.last_read > barrier.start and place not in reloaded:
                watches.binding(place.label, self.frame.found_again(code, place.path))
        for whole in log.containers.values():
            if whole.last_read > barrier.start:
                free = {key for key, item in whole.items.items() if item in reloaded}
                watches.contents(whole.label, self.frame.name(whole.shadow.path), free)

    def _watch_namespaces(self, watches: Watches, start: int) -> None:
        for cls, names in self.log.absences.items():
            if later := {name for name, last_read in names.items() if last_read > start}:
                watches.absence(cls, later)
        for item, last_read in self.log.peeked.items():
            if last_read > start:
                watches.binding(item.label, self.frame.found_again(watches.code, item))
        for keys, last_read in self.log.listings.items():
            if last_read > start:
                watches.value(self.frame.found_again(watches.code, keys), f"has added an attribute to `{keys.label}`")

    def _watch_made(self, watches: Watches, barrier: Barrier) -> None:
        """Watch what the function has made and stored. The host has copies, so a change to one would be missed."""
        for place, route, storages, is_shallow, is_list in barrier.made:
            objects = [each for each in storages if isinstance(each, ObjectStorage)]
            is_read = max([place.last_repeated, *(each.last_read for each in objects)]) > barrier.start
            held = self.frame.last_stored(place.path)
            found = watches.code.call(follow, watches.code.constant(route), held) if route else held
            label = place.label + "".join(f"[{key!r}]" for key in route)
            # Only a container's reads are logged.
            is_logged = is_list or all(isinstance(getattr(each, "held", None), CONTAINERS) for each in storages)
            if is_read and is_shallow:
                watches.contents(label, found, ())
            elif is_read or not is_logged:
                watches.deep(label, found, {type(each.held) for each in objects})

    def _watch_copies(self, watches: Watches, barrier: Barrier) -> None:
        """Watch the latest copy of each store, if the function may read the original under a name of its own.

        If it may write to the original, the call must not keep the copy.
        """
        reloaded = {root for each in barrier.reloads.arrays for root in each.array.buffer.roots}
        for place, storage, position, is_named, stored in self.copies:
            if barrier.precedes_write(storage, stored):
                watches.not_kept(place.label, f"containers[{position}]")
            is_read = is_named or max(root.last_read for root in storage.roots) > barrier.start
            if is_read and reloaded.isdisjoint(storage.roots):
                classes = [type(storage.held)] if isinstance(storage, ObjectStorage) else []
                watches.deep(place.label, f"containers[{position}]", classes)

    def _watch_arrays(self, watches: Watches, barrier: Barrier) -> None:
        code, name = watches.code, self.frame.name
        watches.before += [code.call(note_write, name(each.path)) for each in barrier.written]
        for each in barrier.unshared:
            watches.deep(each.path.label, name(each.path), ())
        for _, each in self.env.inputs.arrays():
            if isinstance(each.example, Tensor) and each.buffer and each.buffer.is_published:
                self._watch_tensor(watches, each, each.buffer, barrier.start)
            elif isinstance(each.example, np.ndarray):
                form = f"{name(each.path)}.shape, {name(each.path)}.dtype"
                watches.value(form, f"has changed the shape or the dtype of `{each.path.label}`")

    def _watch_tensor(self, watches: Watches, tensor: TracedInput, buffer: TracedBuffer, start: int) -> None:
        name, label = self.frame.name(tensor.path), tensor.path.label
        # While the frame holds its storage, no write gives it other memory.
        storage = self.frame.name(self.env.guards.attribute(tensor.path, "_buffer"))
        if buffer.last_read > start or buffer.is_ever_written:
            watches.identity(f"{name}._data", f"has changed the dtype or the device of `{label}`")
            watches.value(f"{name}._edge is None", f"has changed whether a gradient goes through `{label}`")
        if buffer.tracked_write or tensor.example._device:
            watches.after.append(watches.code.call(forget_own_writes, storage))
