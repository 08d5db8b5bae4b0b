"""The table of how each op is said in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# `rule(node, *wires)` gives the op's result, or a list of them, in any dtype that casts to the right one.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
