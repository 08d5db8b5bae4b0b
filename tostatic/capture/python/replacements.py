"""The table of what converted code calls in the place of a builtin or a library's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_REPLACEMENTS: dict[int, Function] = {}


def replaces(*functions: Any) -> Callable[[Function], Function]:
    def register(replacement: Function) -> Function:
        _REPLACEMENTS.update(dict.fromkeys(map(id, functions), replacement))
        return replacement

    return register


def replacement_for(fn: Any) -> Function | None:
    return _REPLACEMENTS.get(id(fn))
