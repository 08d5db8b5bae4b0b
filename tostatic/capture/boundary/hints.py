"""Specialisation hints: which numbers and sizes have varied, and what a capture that restarts must keep constant."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tostatic_runtime.analysis.reachability import reachable
from tostatic_runtime.ir import Kind, Value


@dataclass
class Hints:
    """Keys are the labels of numbers and sizes, and the sites of loops."""

    first_seen: dict[Hashable, Hashable] = field(default_factory=dict)
    varied: set[Hashable] = field(default_factory=set)
    specialised: set[Hashable] = field(default_factory=set)  # kept constant, or unrolled, because the code needs it so
    read_whole: set[str] = field(default_factory=set)  # outer lists that are more than appended to
    overlapping: set[str] = field(default_factory=set)  # for the capture at hand: arrays that are views of one base
    gradient_memory: float | None = None  # in bytes; None for the default of the process that runs the program
    # For saving. The stand-ins, by id, whose layout is a run-time value, and how many layouts each may have.
    open_layouts: frozenset[int] = frozenset()
    most_layouts: int = 256
    kinds: Mapping[int, Kind] = field(default_factory=dict)  # by id: the 0-d arrays that stand in for scalars

    def has_varied(self, key: Hashable, value: Hashable) -> bool:
        if self.first_seen.setdefault(key, value) != value:
            self.varied.add(key)
        return key in self.varied

    def for_other_arguments(self) -> Hints:
        """The hints that hold for any arguments: the named switches of a whole capture, and its limits."""
        switches: set[Hashable] = {choice for choice in self.specialised if isinstance(choice, str)}
        return Hints(specialised=switches, gradient_memory=self.gradient_memory, most_layouts=self.most_layouts)

    def copy(self) -> Hints:
        sets = {"varied": set(self.varied), "specialised": set(self.specialised), "read_whole": set(self.read_whole)}
        return replace(self, first_seen=dict(self.first_seen), overlapping=set(), **sets)  # type: ignore[arg-type]


def choices_behind(blamed: Iterable[Any], choices: Mapping[Value, Iterable[Any]]) -> set[Hashable]:
    """The keys in `choices` that the `blamed` values were computed from. Anything else blamed is a key itself."""
    reached = _backward_slice(blamed, lambda value: choices.get(value, ()))
    return {item for item in reached if not isinstance(item, Value)}


def inputs_behind(value: Value, inputs: Collection[Value]) -> set[Value]:
    """The inputs that `value` may be computed from. What an unfinished loop carries may come from any of them."""
    known = set(inputs)
    return known & _backward_slice([value], lambda each: () if each.producer or each in known else known)


def _backward_slice(starts: Iterable[Any], more: Callable[[Value], Iterable[Any]]) -> set[Any]:
    """All that is reached through the operands of each value's producer, and through `more(value)`."""

    def sources(item: Any) -> list[Any]:
        return [*more(item), *(item.producer.reads() if item.producer else ())] if isinstance(item, Value) else []

    return reachable(starts, sources)
