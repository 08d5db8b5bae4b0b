"""The table of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ....ir import Node
from ..frame import Frame

Rule = Callable[[Frame, Node], Any]
_R = TypeVar("_R", bound=Rule)
ANY_ELEMENTWISE = "elementwise"
_RULES: dict[str, tuple[Rule, Callable[[Node], Any]]] = {}


def rule(*names: str, when: Callable[[Node], Any] = lambda node: True) -> Callable[[_R], _R]:
    """Register the rule for the nodes of these ops that `when` accepts."""

    def register(lower: _R) -> _R:
        _RULES.update(dict.fromkeys(names, (lower, when)))
        return lower

    return register


def rule_for(node: Node) -> Rule | None:
    found = _RULES.get(node.op.name) or (_RULES[ANY_ELEMENTWISE] if node.op.elementwise else None)
    return found[0] if found and found[1](node) else None
