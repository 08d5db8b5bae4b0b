"""The dispatch tables through which higher layers model what the language semantics do not know.

A *replacement* is what converted code calls in the place of a builtin or a library's function. A *loader* and a
*storer* handle the attributes of one class of traced value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Register = Callable[[Function], Function]
_REPLACEMENTS: dict[int, Function] = {}
_LOADERS: dict[type, Function] = {}
_STORERS: dict[type, Function] = {}
ANY_OTHER = object()  # its replacement takes a callable that has none, and gives what to call instead


def _registering(table: dict[Any, Function], keys: Any) -> Register:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def replaces(*functions: Any) -> Register:
    return _registering(_REPLACEMENTS, list(map(id, functions)))


def loads_attributes(*classes: type) -> Register:
    """Register `load(owner, name)`. It gives NotImplemented to leave a name to Python's own rules."""
    return _registering(_LOADERS, classes)


def stores_attributes(*classes: type) -> Register:
    """Register `store(owner, name, value)`."""
    return _registering(_STORERS, classes)


def replacement_for(fn: Any) -> Function:
    return _REPLACEMENTS.get(id(fn)) or _REPLACEMENTS[id(ANY_OTHER)](fn)


def attribute_loader(owner: Any) -> Function | None:
    return _by_class(_LOADERS, owner)


def attribute_storer(owner: Any) -> Function | None:
    return _by_class(_STORERS, owner)


def _by_class(table: dict[type, Function], owner: Any) -> Function | None:
    return next((table[cls] for cls in type(owner).__mro__ if cls in table), None)
