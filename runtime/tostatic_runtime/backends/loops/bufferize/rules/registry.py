"""The table of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .....ir import Node, Op
from ...machine import Machine
from ..scope import BlockScope

Rule = Callable[[BlockScope, Node], Any]
Applies = Callable[[Node, Machine], Any]
_R = TypeVar("_R", bound=Rule)

ANY_ELEMENTWISE = None  # stands for each elementwise op that has no rule of its own
_RULES: dict[Op | None, tuple[Rule, Applies]] = {}


def rule(*ops: Op | None, when: Applies = lambda node, machine: True) -> Callable[[_R], _R]:
    """Register the rule for the nodes of these ops that `when` accepts."""

    def register(lower: _R) -> _R:
        _RULES.update(dict.fromkeys(ops, (lower, when)))
        return lower

    return register


def rule_for(node: Node, machine: Machine) -> Rule | None:
    found = _RULES.get(node.op) or (_RULES[ANY_ELEMENTWISE] if node.op.elementwise else None)
    return found[0] if found and found[1](node, machine) else None


def has_binary(machine: Machine, instruction: str, node: Node) -> bool:
    """Whether the machine has an instruction for two elements of the node's first operand."""
    return machine.cost(instruction, [node.inputs[0].type.dtype] * 2) is not None
