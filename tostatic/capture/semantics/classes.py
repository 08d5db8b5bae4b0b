"""Lookup of a name in a class and its bases, with a guard on each class that is searched."""

from __future__ import annotations

import inspect
from typing import Any

from ..boundary.environment import current_environment
from ..boundary.guards import Unread
from ..boundary.roles import is_library_class
from ..state.values import MISSING
from .variables import attribute_slot, load_slot


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    """What the class or a base defines, before any binding. With `after`, only later bases are searched."""
    env = current_environment()
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    if not is_library_class(cls):
        env.guard_bases(cls)
    return next((found for base in bases if (found := _held_by_class(base, name)) is not MISSING), MISSING)


def _held_by_class(cls: type, name: str) -> Any:
    env = current_environment()
    if is_library_class(cls):
        return vars(cls).get(name, MISSING)
    if name not in vars(cls) and (id(cls), name) not in env.slots:
        env.guard_absent(cls, name)
        return MISSING
    held = load_slot(attribute_slot(cls, name))
    if isinstance(held, Unread) and cls.__module__.startswith("tostatic.") and inspect.isfunction(held.real):
        env.guard_is(held.path, held.real)  # a method of our own needs no more
        return held.real
    return env.resolved(held)
