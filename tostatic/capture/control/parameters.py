"""Mutable values that an outlined function takes by value: what they alias, and how a write reaches the caller.

Each has a *proxy*, a root that stands for whatever a caller passes in its place. A result that has the proxy among its
roots may be that argument. A write tells the proxy, and the parameter is then passed by copy-in, copy-out. That is
right only if nothing else in the call can reach it, which each call checks.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from tostatic_runtime.errors import AliasError
from tostatic_runtime.ir import Kind

from ..joining.patterns import ListSegment, Pattern, Roots
from ..state.arrays import Traced, TracedBuffer
from ..state.forms import parts_of
from ..state.journal import Contents, Field, Location
from ..state.storage import ObjectStorage, Storage, alias_poison, storage_of, will_write
from ..state.trace import Restart, Trace
from ..state.values import BEFORE_TRACING, Poison, TaggedUnion

# A key of the inputs, then a position in each container on the way. None is a position that only a run can tell.
ParameterRoute = tuple[Any, ...]
_CURE = "pass a `.copy()` and return it, or pass the whole array or list on every call, with indices into it."


class ParameterWritten(Restart):
    """Raised to trace a body again, now that it is known to write to one more parameter."""

    def __init__(self, parameters: MutableParameters) -> None:
        self.parameters = parameters


class CopyOut(NamedTuple):
    """One location of a parameter: an attribute, or with None the elements of an array or a container."""

    route: ParameterRoute
    attribute: str | None


class _Proxy(Storage):
    def __init__(self, parameters: MutableParameters, part: _Part) -> None:
        super().__init__(born=BEFORE_TRACING)
        self.parameters, self.route, self.is_written = parameters, part.route, False
        self._list_route = part.route[:-1] if isinstance(part.storage, ListSegment) else None

    def may_stand_for(self, route: ParameterRoute) -> bool:
        """The items of a run-time list stand for whatever the caller's list holds, but not for that list."""
        return route != self._list_route and _may_meet(route, self.route)

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        if None in self.route:
            _refuse("that it is given on some calls only, or in a list of run-time length")
        if not self.is_written:
            self.is_written = True
            raise ParameterWritten(self.parameters)


class _Part(NamedTuple):
    route: ParameterRoute
    value: Any
    storage: Storage


class MutableParameters:
    def __init__(self, trace: Trace, start: int) -> None:
        self.trace, self.start = trace, start
        self._proxies: dict[ParameterRoute, _Proxy] = {}
        self._written: dict[int, _Part] = {}  # in the body being traced, by the id of what owns their locations

    def without_proxies(self, roots: Iterable[Storage]) -> set[Storage]:
        return set(roots).difference(self._proxies.values())

    def receive(self, inputs: Mapping[Hashable, Any]) -> None:
        """Give each parameter its proxy. One that is written loses its other roots, which the body may not read."""
        self._written = {}
        for part in [part for part in self._parts(inputs) if part.storage.born > self.start]:
            storage, proxy = part.storage, self._proxies.setdefault(part.route, _Proxy(self, part))
            if proxy.is_written:
                for other in [other for other in storage.others(self.trace) if other.born < self.start]:
                    other.invalidate(self.trace, _second_name(self.trace))
                    self.trace.journal.write(Field(other, "roots", other.born), other.roots | {proxy})  # for `is`
                storage.roots = frozenset([storage])
                self._written[id(storage.held if isinstance(storage, ObjectStorage) else storage)] = part
            storage.roots |= {proxy}
            self.trace.sharing.append(storage)

    def copy_outs(self, written: Iterable[Location]) -> dict[CopyOut, Location]:
        """Those of these locations that belong to parameters."""
        found = {}
        for location in written:
            if part := self._written.get(id(owner_of(location))):
                is_attribute = isinstance(location, Field) and isinstance(part.storage, ObjectStorage)
                found[CopyOut(part.route, location.attribute if is_attribute else None)] = location  # type: ignore[attr-defined]
        return found

    def location_of(self, key: CopyOut) -> Location | None:
        part = next((part for part in self._written.values() if part.route == key.route), None)
        return part and _location(part, key.attribute)

    def at_call(self, inputs: Mapping[Hashable, Any]) -> PassedArguments:
        return PassedArguments(self.trace, self._proxies.values(), [*self._parts(inputs)] if self._proxies else [])

    def _parts(self, inputs: Mapping[Hashable, Any]) -> Iterator[_Part]:
        seen: set[int] = set()
        return (part for key, value in inputs.items() for part in self._parts_of(value, (key,), seen))

    def _parts_of(self, value: Any, route: ParameterRoute, seen: set[int]) -> Iterator[_Part]:
        if isinstance(value, Traced):
            yield from [_Part(route, value, value.buffer)] * (value.first_value.type.kind is Kind.ARRAY)
        elif isinstance(value, ListSegment):
            yield _Part((*route[:-1], None), value, value)
        elif isinstance(value, TaggedUnion):
            for option in value.options:
                yield from self._parts_of(option, (*route, None), seen)
        elif parts := parts_of(value):
            if id(value) in self.trace.storages:
                yield _Part(route, value, storage_of(value))
                if id(value) in seen:
                    return
                seen.add(id(value))
            for k, child in enumerate(parts[1]):
                yield from self._parts_of(child, (*route, k), seen)


class PassedArguments(Roots):
    """The mutable arguments of one call. As the `Roots` of its results, it puts their roots for each proxy."""

    def __init__(self, trace: Trace, proxies: Iterable[_Proxy], parts: list[_Part]) -> None:
        super().__init__()
        self.trace, self.proxies, self.parts = trace, set(proxies), parts

    def of(self, pattern: Pattern) -> list[Storage]:
        roots = super().of(pattern)
        proxies = self.proxies.intersection(roots)
        passed = (part for part in self.parts if any(proxy.may_stand_for(part.route) for proxy in proxies))
        return [*(x for x in roots if x not in self.proxies), *(x for part in passed for x in part.storage.roots)]

    def copy_out(self, key: CopyOut, value: Any) -> None:
        part = next((part for part in self.parts if part.route == key.route), None)
        if part is None:
            _refuse("that is chosen at run time")
        if not isinstance(part.storage, TracedBuffer):
            will_write(part.value, key.attribute)
            _location(part, key.attribute).set(value)
        elif isinstance(value, Poison):
            part.storage.invalidate(self.trace, value)
            part.storage.invalidate_others(self.trace)
        else:
            _assign(part.value, value)
        if any(other is not part and other.storage.roots & part.storage.roots for other in self.parts):
            _refuse("that the same call can also reach under another name")


def _assign(array: Traced, new: Any) -> None:
    try:
        if array.is_read_only:
            raise ValueError
        array._assign(new)
    except ValueError:  # which would be raised whether or not this call writes
        _refuse("that may be read-only")


def _location(part: _Part, attribute: str | None) -> Location:
    if isinstance(part.storage, TracedBuffer):
        return Field(part.storage, "state", part.storage.born, "an array")
    born = part.storage.born
    return Contents(part.value, born) if attribute is None else Field(part.value, attribute, born)


def owner_of(location: Location) -> Any:
    return location.container if isinstance(location, Contents) else getattr(location, "owner", None)


def _may_meet(first: ParameterRoute, second: ParameterRoute) -> bool:
    for a, b in zip(first, second, strict=False):
        if a != b:
            return a is None or b is None
    return True


def _refuse(which: str) -> NoReturn:
    raise AliasError(f"A recursive function writes to an argument {which}.", _CURE)


def _second_name(trace: Trace) -> Poison:
    cause = "A recursive function writes to an argument, and also reads under another name what that may be."
    return Poison(AliasError, cause, _CURE, trace.where())


def update_aliases(trace: Trace, location: Location, start: int) -> None:
    """Pass a callee's write on to the aliases that it could not see, which are those born after `start`."""
    owner = owner_of(location)
    storage = owner if isinstance(owner, Storage) else trace.storages.get(id(owner))
    if storage is None or (isinstance(storage, TracedBuffer) and location.key != (id(storage), "state")):
        return
    others = [other for other in storage.others(trace) if other.born > start]
    if isinstance(storage, TracedBuffer) and not isinstance(storage.state, Poison):
        storage.update_others(trace, others)
    else:
        for other in others:
            other.invalidate(trace, alias_poison(trace))
