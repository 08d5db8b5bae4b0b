"""Reloads: after a host call, the numbers and arrays that it may have changed are read again, as run-time values.

That is a speculation. A number that the code needs as a constant stays one, and the barrier checks it instead.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import numpy as np

from tostatic_runtime.ir import INT, MAX_INT, Descriptor, Kind, Node, Tracking, Value, describe, weak
from tostatic_runtime.ops.primitives.conversion import overwrite, track
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature.rendering import Renderer, tuple_of

from ..boundary.environment import environment_of
from ..boundary.guards import Unread
from ..boundary.places import NEVER, ContainerPlace, ItemPlace, Place, SlotPlace
from ..boundary.watches import CallSite, Frame
from ..joining.patterns import ListSegment
from ..state.arrays import Traced, handle, plain_type
from ..state.journal import Contents
from ..state.trace import Trace
from ..state.values import BEFORE_TRACING, MISSING, Marker, TaggedUnion
from .branches import if_

RELOADED, EITHER_TYPE = "reloaded", "Python's or NumPy's"  # with a label, the choices that capture may take back
PLAIN_FLOATS = "plain floats"  # specialised where a float and a float64 would give arrays of different dtypes
_TWINS: dict[type, type] = {bool: np.bool, np.bool: bool, float: np.float64, np.float64: float}
_ABSENT = {NoneType: None, Marker: MISSING}
_MOST_ITEMS = 32  # a longer container is taken to be a table


@dataclass
class Reload:
    """A number that is read again. Its outputs are a position among `types`, and a value for each numeric one."""

    place: Place
    types: list[type]
    outputs: list[Value] = field(default_factory=list)

    @property
    def numeric(self) -> list[type]:
        return [cls for cls in self.types if cls not in _ABSENT]


@dataclass
class ArrayReload:
    """An array that the function has made and stored."""

    place: Place
    array: Traced
    output: Value | None = None


class Reloads:
    """The reloads of one barrier, which are one host node. What is dead code is left out when the trace has ended."""

    def __init__(self, trace: Trace, frame: Frame, site: CallSite) -> None:
        self.trace, self.frame, self.site, self.env = trace, frame, site, environment_of(trace)
        self.numbers: list[Reload] = []
        self.arrays: list[ArrayReload] = []
        self.outputs: list[Value] = []
        self.unfinished = stand_in("reload")

    def choose(self) -> None:
        log = self.env.accesses
        read = [place for place in log.slots.values() if place.last_read != NEVER and not _is_private(place)]
        for place in [*read, *(item for whole in log.containers.values() for item in _items_of(whole))]:
            if (RELOADED, place.label) not in self.trace.specialised and (types := self._types(place)):
                self.numbers.append(Reload(place, types))
        for place in log.written():
            if self._is_own_array(place) and all(each.array.buffer is not place.value.buffer for each in self.arrays):
                self.arrays.append(ArrayReload(place, place.value))

    def _is_own_array(self, place: Place) -> bool:
        if isinstance(place, ContainerPlace) or (RELOADED, place.label) in self.trace.specialised:
            return False
        array = place.value
        is_whole = isinstance(array, Traced) and not (array.steps or array.buffer.path or array.buffer.is_shared)
        return is_whole and array.kind is Kind.ARRAY and array.stop_gradient and not array.type.device

    def _types(self, place: Place) -> list[type]:
        """The types that a place may have after the call. Empty if it does not hold a number."""
        types = list(map(functools.partial(self._type_of, place), _options(place.value)))
        if Marker in types and isinstance(place, SlotPlace):  # the call may hide a default of the class
            default = inspect.getattr_static(type(place.owner), place.label.rpartition(".")[2], None)
            types += [type(default)] if _is_number(default) else []
        if None in types or _ABSENT.keys() >= set(types):
            return []
        return list(dict.fromkeys([*types, *(_TWINS[cls] for cls in types if self._has_twin(place, cls))]))  # type: ignore[list-item,index]

    def _type_of(self, place: Place, value: Any) -> type | None:
        if not isinstance(value, Traced):
            return type(value) if _is_number(value) or value is None or value is MISSING else None
        has_gradient = place.is_written and self.trace.may_need_gradient(value.value)
        return None if value.kind is Kind.ARRAY or value.tracking or has_gradient else plain_type(value)

    def _has_twin(self, place: Place, cls: type | None) -> bool:
        """A callback that computes with NumPy sets a flag to an `np.bool`, and a rate to an `np.float64`."""
        is_ours = type(place.owner).__module__.startswith("tostatic")
        is_plain = cls in (float, np.float64) and PLAIN_FLOATS in self.trace.specialised
        return cls in _TWINS and not (is_ours or is_plain or (EITHER_TYPE, place.label) in self.trace.specialised)

    def stage(self, frame: Value) -> None:
        if not (self.numbers or self.arrays):
            return
        returns = [type for each in self.numbers for type in (weak(INT), *map(_descriptor, each.numeric))]
        returns += [each.array.type.but(tracking=Tracking.PLAIN) for each in self.arrays]
        self.outputs = self.trace.emit(host, [frame], {"fn": self.unfinished, "returns": tuple(returns)})
        outputs = iter(self.outputs)
        for number in self.numbers:
            self._set_number(number, outputs)
        for array in self.arrays:
            self._set_array(array, next(outputs))

    def _set_number(self, reload: Reload, outputs: Iterator[Value]) -> None:
        tag, *values = reload.outputs = [next(outputs) for _ in range(1 + len(reload.numeric))]
        options = _ABSENT | dict(zip(reload.numeric, map(handle, values), strict=True))
        choices, place = self.env.inputs.optional, reload.place
        for value in reload.outputs:
            choices[value] = [(RELOADED, place.label)]
        choices[tag] += [(EITHER_TYPE, place.label)] * any(self._has_twin(place, cls) for cls in reload.types)

        def among(k: int) -> Any:
            option = options[reload.types[k]]
            return option if k == len(reload.types) - 1 else if_(handle(tag) == k, lambda: option, lambda: among(k + 1))

        _assign(self.trace, place, among(0))

    def _set_array(self, reload: ArrayReload, output: Value) -> None:
        trace, old, new = self.trace, Symbolic(reload.array.value), Symbolic(output)
        with trace.on_values():
            new = track(new, tracking=old.type.tracking) if old.type.tracking else new
            new = overwrite(old, new) if trace.may_need_gradient(old.value) else new
        reload.output = output
        reload.array.buffer.refresh(trace, new, (RELOADED, reload.place.label))

    def finish(self, node: Node, used: Collection[Value], start: int) -> list[Node]:
        """Give its node, or a copy of that, its function and only the outputs in `used`. An idle one is dropped."""
        code, results = Renderer(), dict[Value, str]()
        live = {own: value for own, value in zip(self.outputs, node.outputs, strict=True) if value in used}
        for k, number in enumerate(self.numbers):
            if self.env.accesses.last_read(number.place) > start or not live.keys().isdisjoint(number.outputs):
                results |= self._read_number(code, number, f"n{k}")
        for array in self.arrays:
            if array.output in live:
                copy = functools.partial(_copy_of, self.site, array.place.label, array.output.type)
                results[array.output] = code.call(copy, self.frame.last_stored(array.place.path))
        run = code.compile(["containers"], tuple_of(map(results.__getitem__, live)))
        run.__name__, node.outputs = "reload", list(live.values())
        node.attrs = {"fn": run, "returns": tuple(value.type for value in node.outputs)}
        return [node] if results else []

    def _read_number(self, code: Renderer, reload: Reload, name: str) -> dict[Value, str]:
        """Add the lines that read and check it. Gives an expression for each of its outputs."""
        tags = code.constant({cls: k for k, cls in enumerate(reload.types)})
        is_long = f" or type({name}) is int and not {-MAX_INT} <= {name} <= {MAX_INT}" * (int in reload.types)
        refuse = code.constant(functools.partial(_refuse_type, self.site, reload.place.label, reload.numeric))
        code.lines.append(f"{name} = {self.frame.found_again(code, reload.place.path)}")
        code.lines.append(f"if ({name}t := {tags}.get(type({name}))) is None{is_long}: {refuse}({name})")
        values = (
            f"({name} if {name}t == {reload.types.index(cls)} else {code.constant(cls(0))})" for cls in reload.numeric
        )
        return dict(zip(reload.outputs, [f"{name}t", *values], strict=True))


def stand_in(name: str) -> Callable[..., Any]:
    """The function of a barrier's node until the trace has ended. A copy of the node is known by it too."""

    def unfinished(*_: Any) -> Any:
        raise AssertionError("this barrier has not been finished")

    unfinished.__name__ = name
    return unfinished


def has_narrow_floats(values: Sequence[Value]) -> bool:
    return any(v.type.dtype.kind in "fc" and np.finfo(v.type.dtype).bits < 64 for v in values if v.type.shape)


def _items_of(whole: ContainerPlace) -> list[ItemPlace]:
    """The items that are read, and whose keys are constants."""
    held = whole.shadow.container
    if whole.is_copied:
        return []
    if whole.last_read == NEVER or len(held) > _MOST_ITEMS:
        return [item for item in whole.items.values() if item.last_read != NEVER]
    if isinstance(held, dict):
        return [whole.item(key) for key in dict.keys(held) if type(key) in (str, int)]
    is_plain = isinstance(held, list) and not any(isinstance(item, ListSegment) for item in held)
    return list(map(whole.item, range(len(held)))) if is_plain and len(held) == len(whole.shadow.first) else []


def _is_private(place: Place) -> bool:
    """An optimiser keeps what a callback may set in Tensors. Its other numbers are better off as constants."""
    owner = place.owner if inspect.isclass(place.owner) else type(place.owner)
    return owner.__module__.startswith("tostatic.optim")


def _options(value: Any) -> list[Any]:
    if isinstance(value, Unread):
        return [value.adopted if value.is_adopted else value.real]
    return (
        [each for option in value.options for each in _options(option)] if isinstance(value, TaggedUnion) else [value]
    )


def _is_number(value: Any) -> bool:
    return (
        type(value) in (bool, float, complex)
        or isinstance(value, np.number | np.bool)
        or (type(value) is int and abs(value) <= MAX_INT)
    )


def _descriptor(cls: type) -> Descriptor:
    return describe(cls(0)).but()


def _assign(trace: Trace, place: Place, value: Any) -> None:
    """Write to a place what the real one holds already, which leaves nothing to store."""
    if isinstance(place, SlotPlace):
        return trace.journal.write(place.slot.cell, value)
    assert isinstance(place, ItemPlace)
    held = place.shadow.container
    trace.journal.record(Contents(held, BEFORE_TRACING))
    base: Any = dict if isinstance(held, dict) else list
    base.__setitem__(held, place.key, value)


def _refuse_type(site: CallSite, label: str, types: Sequence[type], found: Any) -> None:
    if found is MISSING:
        site.refuse(f"has deleted `{label}`")
    was, now = types[0].__name__, "an int past 64 bits" if type(found) is int and int in types else type(found).__name__
    cure = f"keep it to one type: give it its first value in the new one, or set it to `{was}(...)`."
    site.refuse(f"has changed, from {was} to {now}, the type of `{label}`", cure)


def _copy_of(site: CallSite, label: str, type_: Descriptor, real: Any) -> Any:
    data = np.array(getattr(real, "_data", real), order="C")
    if (data.dtype, data.ndim) != (type_.dtype, type_.ndim):
        site.refuse(f"has changed the dtype or the axes of `{label}`")
    return data


def reload_choices(trace: Trace) -> list[Hashable]:
    """The reloads that this trace has made, with that of the place which was read last at the end."""
    env = environment_of(trace)
    made = {key for keys in env.inputs.optional.values() for key in keys}
    places = sorted([*env.accesses.slots.values(), *env.accesses.items()], key=env.accesses.last_read)
    return [key for key in dict.fromkeys((RELOADED, place.label) for place in places) if key in made]


def of_sort(sort: str, choices: Iterable[Hashable]) -> set[Hashable]:
    return {choice for choice in choices if isinstance(choice, tuple) and choice[0] is sort}
