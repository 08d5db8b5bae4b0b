"""Enclosed state: what a closure, a bound method or an iterator holds. A join cannot rebuild those objects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

from ...convert import is_generated
from ..state.arrays import Traced
from ..state.journal import CellVariable, Location
from ..state.trace import Trace
from ..state.values import OwnIterator, is_primitive
from .patterns import Side


def enclosed_values(value: Any, read: Callable[[Location], Any]) -> Sequence[Any]:
    """What a function, a cell, a partial or a bound method refers to."""
    if isinstance(value, FunctionType):
        named = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        cells = [cell for name, cell in named if not is_generated(name)]
        return [*cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, CellType):
        return [read(CellVariable(value, "", 0))]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [getattr(value, name, None) for name in ("__self__", "__func__")] if inspect.isroutine(value) else ()


def birth_of(trace: Trace, value: Any) -> int | None:
    """The serial of an array, a container, an instance, a variable or an iterator. None for what has no state."""
    if id(value) in trace.births:
        return trace.births[id(value)][0]
    if isinstance(value, Traced):
        return value.buffer.born
    is_iterator = isinstance(value, OwnIterator)
    return value.born if is_iterator else getattr(trace.storages.get(id(value)), "born", None)


def enclosed_state(trace: Trace, value: Any, side: Side, start: int) -> list[Any]:
    """The objects with state, born since `start`, that `value` is or leads to."""
    found, seen, waiting = [], {}, [value]
    while waiting:
        if is_primitive(value := waiting.pop()) or id(value) in seen or trace.environment.holds(value):
            continue
        seen[id(value)], born = value, birth_of(trace, value)
        if born is None or born >= start:
            found += [value] * (born is not None)
            waiting += parts[1] if (parts := side.parts(value)) else enclosed_values(value, side.read)
    return found
