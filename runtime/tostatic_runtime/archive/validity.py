"""How the loader says that a file is at fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Invalid(Exception):
    """What is wrong with a file."""


def expect(holds: Any, fault: str) -> None:
    if not holds:
        raise Invalid(fault)


def typed(value: Any, cls: type[T]) -> T:
    expect(type(value) is cls, f"{value!r:.40} stands where the format has {cls.__name__}")
    return value  # type: ignore[no-any-return]


def printable(value: Any) -> str:
    expect(typed(value, str).isprintable(), f"{value!r:.40} is not a name")
    return value  # type: ignore[no-any-return]


def at(items: Sequence[T], position: Any) -> T:
    expect(0 <= typed(position, int) < len(items), f"there is no item {position} among {len(items)}")
    return items[position]  # type: ignore[no-any-return]
