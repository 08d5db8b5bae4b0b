"""Reachability in any directed graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T] | None]) -> set[T]:
    """The starts, and all that they lead to. `successors` may give None for no edges, so it can be a dict's `get`."""
    found, waiting = set[T](), list(starts)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += successors(item) or ()
    return found
