"""What earlier captures of a function have taught, and what a capture that failed should do differently."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tostatic_runtime.ir import Value


@dataclass
class Hints:
    """Keys are the labels of numbers and sizes, and the sites of loops."""

    first_seen: dict[Hashable, Hashable] = field(default_factory=dict)
    varied: set[Hashable] = field(default_factory=set)
    pinned: set[Hashable] = field(default_factory=set)  # kept constant, or unrolled, because the code needs it so
    read_whole: set[str] = field(default_factory=set)  # outer lists that are more than appended to
    overlapping: set[str] = field(default_factory=set)  # for the capture at hand: arrays that are views of one base

    def has_varied(self, key: Hashable, value: Hashable) -> bool:
        if self.first_seen.setdefault(key, value) != value:
            self.varied.add(key)
        return key in self.varied

    def copy(self) -> Hints:
        return Hints(dict(self.first_seen), set(self.varied), set(self.pinned), set(self.read_whole))


def choices_behind(blamed: Iterable[Any], choices: Mapping[Value, Iterable[Any]]) -> set[Hashable]:
    """The keys in `choices` that the `blamed` values were computed from. Anything else blamed is a key itself."""
    found: set[Hashable] = set()
    waiting, seen = list(blamed), set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, Value):
            found.add(item)
        elif item not in seen:
            seen.add(item)
            waiting += [*choices.get(item, ()), *(item.producer.reads() if item.producer else ())]
    return found
