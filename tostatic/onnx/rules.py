"""The table of rules that translate each op to ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tostatic_runtime.ir import Op

Function = TypeVar("Function", bound=Callable[..., Any])

# `rule(node, *wires)` gives the op's result, or a list of them, in any dtype that casts to the right one.
RULES: dict[Op, Callable[..., Any]] = {}


def rule(*ops: Op) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
