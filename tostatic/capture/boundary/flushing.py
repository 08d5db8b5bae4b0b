"""Stores to Python objects that a program makes while it runs, so that a host call sees them."""

from __future__ import annotations

import functools
import traceback
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.ir import Value
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.signature import Store, Tree
from tostatic_runtime.signature.rendering import Renderer
from tostatic_runtime.signature.trees import constant, rewriter

from ...convert import is_converted
from ..joining.patterns import ListSegment
from ..state.arrays import Traced
from ..state.storage import ObjectStorage, Storage
from ..state.trace import Trace
from ..state.values import BEFORE_TRACING, next_serial
from .aliasing import computed
from .environment import environment_of
from .host import convert_operands
from .identities import IdentityDescriber
from .places import ContainerPlace, Place, TailPlace
from .results import Describer
from .stores import PendingStores
from .watches import Frame


class _FlushDescriber(IdentityDescriber):
    def _take_hooks(self, tensor: Traced) -> None:
        """A barrier hands over no hooks: they stay in the program, which has not ended."""


class StoredCopy(NamedTuple):
    """A store's copy of something that the function may still hold. The frame keeps it at `position`."""

    place: Place
    storage: Storage
    position: int
    is_named: bool  # a variable holds it too, and may be read where that is not logged, as by a join
    stored: int  # a serial


def flush(trace: Trace, frame: Frame, frame_input: Value, places: Sequence[Place]) -> list[StoredCopy]:
    """Stage the stores of these places, as one node."""
    describer, code, copies = _FlushDescriber(trace), Renderer(), []
    with environment_of(trace).accesses.paused():
        stores = [place.store(describer) for place in places]
        named = _named_arrays()
        for place, storage, part in _copied_parts(trace, places):
            is_named = not named.isdisjoint(storage.roots)
            copies.append(StoredCopy(place, storage, frame.scratch(), is_named, next_serial()))
            keep = functools.partial(_keep, copies[-1].position)
            stores.append(Store(computed(frame_input), describer.describe([part]), constant(True), keep))
        stores, _, values = PendingStores(describer).placed(stores)
    held = rewriter(lambda x: Tree("argument", frame.position(x.detail)) if x.sort == "outer" else None)
    convert_operands(code, values, np.array)
    code.finish([store.rewritten(held) for store in stores], constant(None))
    for place in places:
        if not isinstance(place, ContainerPlace | TailPlace):
            code.lines.append(f"{frame.last_stored(place.path)} = {frame.found_again(code, place.path)}")
    run = code.compile(["containers", *(f"o{k}" for k in range(len(values)))], "()")
    run.__name__ = "store"
    trace.emit(host, [frame_input, *values], {"fn": run, "returns": ()})
    return copies


def _copied_parts(trace: Trace, places: Sequence[Place]) -> Iterator[tuple[Place, Storage, Any]]:
    """The arrays that the function has made in these places, and all that it has made among their appended items."""
    log = environment_of(trace).accesses
    for place in places:
        is_tail = isinstance(place, ContainerPlace | TailPlace) and place.is_appended_to
        for part in log.parts_in(tuple(place.tail) if is_tail else place.value):  # type: ignore[attr-defined]
            storage = log.storage_of(part)
            if storage and storage.born != BEFORE_TRACING and (is_tail or not isinstance(storage, ObjectStorage)):
                yield place, storage, part


def _named_arrays() -> set[Storage]:
    """The storage of the arrays in the variables of all the converted code that is running."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if is_converted(frame.f_code))
    arrays = (held for frame in frames for held in frame.f_locals.values() if isinstance(held, Traced))
    return {root for array in arrays for root in array.buffer.roots}


def _keep(position: int, frame: list[Any], items: list[Any]) -> None:
    """Of a run-time number of items only the last is kept, or checking a history would take time in its length."""
    frame[position] = items[-1:]


def has_history(trace: Trace, value: Value) -> bool:
    """Whether the caller could take a gradient through it. Only the end of the call can give it that history."""
    if trace.differentiated.intersection(trace.open[0].args):
        return value.type.dtype.kind in "fc"
    return not value.type.stop_gradient and value not in trace.spent


def holds_history(trace: Trace, held: Any) -> bool:
    parts = environment_of(trace).accesses.parts_in(held)
    values = [part.value for part in parts if isinstance(part, Traced)]
    values += [column for part in parts if isinstance(part, ListSegment) for column in part.columns]
    return any(has_history(trace, value) for value in values)


def reuse_stored(describer: Describer, result: Any) -> None:
    """Have the result hold the very lists and dicts that a barrier has stored. Other objects are stored again."""
    log, reused = environment_of(describer.trace).accesses, set()
    returned = {id(part) for part in log.parts_in(result)}
    for place in log.written():
        if isinstance(place, ContainerPlace | TailPlace) or place.is_pending is True:
            continue
        if (
            type(held := place.value) in (list, dict)
            and id(held) in returned
            and log.holders_of(log.roots_in(held)) == [place]
        ):
            options = describer.describe(place.is_pending), place.found_again(), describer.describe(held)
            describer.describe_as(held, Tree("choice", None, options))
            log.read_place(place)
            reused.add(place)
    keep_identities(describer.trace, result, reused)


def keep_identities(trace: Trace, result: Any = None, reused: Collection[Place] = ()) -> None:
    """Store together the places that hold one new array or list, since each store makes an object of its own."""
    log = environment_of(trace).accesses
    places = (place for place in log.written() if not (place.is_appended_to or place in reused))
    roots, returned = {place: log.roots_in(place.value) for place in places}, log.roots_in(result)
    counts = Counter(root for some in [*roots.values(), returned] for root in some)
    count = None
    while count != (count := sum(place.is_pending is True for place in roots)):
        due = returned.union(*(some for place, some in roots.items() if place.is_pending is not False))
        for place, some in roots.items():
            if any(counts[root] > 1 for root in some & due):
                log.store_again(place)
