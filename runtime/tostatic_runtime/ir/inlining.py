"""Inlining, for the consumers of a program that do not look into functions."""

from __future__ import annotations

from .builder import Builder
from .functions import CALL, callee_of, calls_in
from .graph import Block, Node, Value, rename
from .program import Program


def inline_calls(program: Program) -> Program:
    """The program with the callee's body in the place of each call, where the callee can be inlined.

    It is `program` itself if there is no such call. Descriptors are inferred again, since each call has its own sizes.
    """
    if not any(callee_of(call).can_be_inlined for call in calls_in(program.body)):
        return program
    inliner = _Inliner(Block([Value(value.type, name=value.name) for value in program.inputs]))
    inliner.block.yields = inliner.replay(program.body, inliner.block.args)
    return Program(program.name, inliner.block)


class _Inliner(Builder):
    keeps_unchecked = True

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        if node.op is CALL and callee_of(node).can_be_inlined:
            return self.replay(callee_of(node).body, rename(node.inputs, values))
        return super().replay_node(node, values)
