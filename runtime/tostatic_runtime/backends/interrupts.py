"""Where Ctrl-C, and any other exception of a signal handler, may stop a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir import ON_ERROR, SAFEPOINT, WHILE, Loop, Node, Program
from ..ops.primitives.stores import references
from ..signals import HeldSignals
from .exits import leave, pass_on_exit


def place_safepoints(program: Program) -> None:
    """A program with stores that has neither pads nor safepoints gets one at the top of each loop and function."""
    nodes = [node for body in program.bodies for node in body.walk()] if references(program.body) else []
    if nodes and not any(node.op in (ON_ERROR, SAFEPOINT) for node in nodes):
        loops = [Loop(node).body for node in nodes if node.op is WHILE]
        for block in [*loops, *(function.body for function in program.functions)]:
            block.nodes.insert(0, Node(SAFEPOINT, []))


def runs_users_code(node: Node) -> bool:
    """Such a node may raise anything, so it may also be interrupted."""
    return node.op.effect and node.op is not leave and BaseException in node.errors


def with_signals_held(run: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """An interrupt that no safepoint has taken is raised at the end. It takes over the exit of an error."""

    def run_held(*inputs: Any) -> tuple[Any, ...]:
        try:
            with HeldSignals():
                return run(*inputs)
        except BaseException as error:
            pass_on_exit(error.__context__, error)
            raise

    return run_held
