"""Chooses what to watch round each barrier: all that later code reads, and that the barrier does not reload."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.races import forget_own_writes
from tostatic_runtime.eager.writes import note_write
from tostatic_runtime.signature.rendering import Renderer

from ..boundary.environment import Environment
from ..boundary.host import HostFunction
from ..boundary.inputs import TracedInput
from ..boundary.places import Place, Route, follow
from ..boundary.watches import Frame, Watches
from ..state.arrays import TracedBuffer
from ..state.journal import CONTAINERS
from ..state.storage import ObjectStorage, Storage
from .reloads import Reloads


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
    start: int  # what is read after this serial may be read after the call
    error: int | None = None  # in a `try`, where the frame keeps the call's error until the reloads have been made
    written: list[TracedInput] = field(default_factory=list)  # the Tensors stored to since the last barrier
    unshared: list[TracedInput] = field(default_factory=list)  # the arrays that could not be read again
    made: list[MadeObject] = field(default_factory=list)


class BarrierChecks:
    """Generates the checks of one trace's barriers, once the last pass has shown what is read after each."""

    def __init__(self, env: Environment, frame: Frame) -> None:
        self.env, self.log, self.frame = env, env.accesses, frame

    def checked(self, barrier: Barrier) -> Callable[..., Any]:
        """The function for the barrier's node: its call, between the checks."""
        watches = Watches(Renderer(), barrier.reloads.site)
        self._watch_places(watches, barrier)
        self._watch_namespaces(watches, barrier.start)
        self._watch_made(watches, barrier)
        self._watch_arrays(watches, barrier)
        run = watches.around(barrier.function.run, barrier.error, barrier.function.returns)
        run.__name__ = barrier.function.name
        return run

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

    def _watch_arrays(self, watches: Watches, barrier: Barrier) -> None:
        code, name = watches.code, self.frame.name
        watches.before += [code.call(note_write, name(each.path)) for each in barrier.written]
        for each in barrier.unshared:
            watches.deep(each.path.label, name(each.path), ())
        for _, each in self.env.inputs.arrays():
            if isinstance(each.example, Tensor) and each.buffer and each.buffer.is_published:
                self._watch_tensor(watches, each, each.buffer, barrier.start)

    def _watch_tensor(self, watches: Watches, tensor: TracedInput, buffer: TracedBuffer, start: int) -> None:
        name, label = self.frame.name(tensor.path), tensor.path.label
        # While the frame holds its storage, no write gives it other memory.
        storage = self.frame.name(self.env.guards.attribute(tensor.path, "_buffer"))
        if buffer.last_read > start or buffer.is_ever_written:
            watches.identity(f"{name}._data", f"has changed the dtype or the device of `{label}`")
            watches.value(f"{name}._edge is None", f"has changed whether a gradient goes through `{label}`")
        if buffer.tracked_write or tensor.example._device:
            watches.after.append(watches.code.call(forget_own_writes, storage))
