"""Specialises a checkpointed program for the usual case, in which all residuals fit.

What is left is a gradient without snapshots or replays, which is quicker to compile and to run. If a budget is
exceeded it gives up, before anything has been seen, and the whole program can run in its place.
"""

from __future__ import annotations

from ..analysis.effects import has_effect
from ..ir import WHILE, Builder, Forwarded, Loop, Node, Program, rename_in, rewrite_nodes
from ..ops.primitives.memory import give_up_if, over_budget
from .dce import remove_dead_code
from .exits import spliced
from .simplify import simplify


def assume_within_budget(program: Program) -> Program | None:
    """None if the program checkpoints nothing, or if an effect may come before it gives up."""
    nodes = program.body.nodes
    asking = [k for k, node in enumerate(nodes) if any(each.op is over_budget for each in node.walk())]
    if not asking or has_effect(nodes[: asking[-1] + 1]):
        return None
    return _specialised(program, gives_up=True)


def without_checkpoints(program: Program) -> Program:
    """A program with the same results that keeps every residual, and so is easier to read."""
    return (
        _specialised(program, gives_up=False)
        if any(node.op is over_budget for node in program.body.walk())
        else program
    )


def _specialised(program: Program, *, gives_up: bool) -> Program:
    def assumed_false(node: Node) -> Forwarded | None:
        if node.op is not over_budget:
            return None
        builder = Builder()
        builder.imitate(node)
        if gives_up:
            builder.emit(give_up_if, node.inputs, {})
        return Forwarded([builder.const(False)], builder.block.nodes)

    program = program.clone()
    rewrite_nodes(program.body, assumed_false)
    simplify(program.body)
    remove_dead_code(program.body)
    rewrite_nodes(program.body, _only_segment)
    return program


def _only_segment(node: Node) -> Forwarded | None:
    """The body of a backward loop over segments, now that it runs once."""
    if node.op is not WHILE or not node.reassoc:
        return None
    loop = Loop(node)
    runs_once = loop.condition.constant and (loop.limit.constant or 0) > 0 and loop.next_condition.constant is False
    if not runs_once or not spliced(loop.body):
        return None
    builder = Builder()
    rename_in(loop.body, {loop.index: builder.const(0)} | dict(zip(loop.args, loop.starts, strict=True)))
    return Forwarded(loop.nexts, [*builder.block.nodes, *loop.body.nodes])
