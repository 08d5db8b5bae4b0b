"""Inlining, for the consumers of a program that do not look into functions."""

from __future__ import annotations

from .builder import Builder
from .functions import CALL, callee_of, calls_in
from .graph import Block, Node, Value, rename
from .program import Program


def inline_calls(program: Program) -> Program:
    """The program with the callee's body in the place of each call, unless the callee is recursive.

    It is `program` itself if there is no such call. Descriptors are inferred again, since each call has its own sizes.
    """
    if all(callee_of(call).is_recursive for call in calls_in(program.body)):
        return program
    inliner = _Inliner(Block([Value(value.type, name=value.name) for value in program.inputs]))
    inliner.block.yields = inliner.replay(program.body, inliner.block.args)
    return Program(program.name, inliner.block)


class _Inliner(Builder):
    keeps_unchecked = True

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        if node.op is CALL and not callee_of(node).is_recursive:
            return self.replay(callee_of(node).body, rename(node.inputs, values))
        return super().replay_node(node, values)
