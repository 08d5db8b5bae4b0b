"""Finds the *versions* of the written inputs: the values that lead from each to its final one.

They lead through assignments, branches, loops, handlers and calls.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.cost import Guess, selects_most
from ..ir import (
    CALL,
    IF,
    TRY,
    WHILE,
    Block,
    If,
    Loop,
    Node,
    Try,
    Value,
    callee_of,
)
from ..ops.primitives.elementwise import where
from ..ops.primitives.indexing import key_operands, update
from ..ops.primitives.shapes import reshape
from .assignments import RecoveredAssignment, find_assignment
from .donated_calls import DonatedCalls, Threading

_LONG_AXES = Guess(size=2**20, slice=2**20)


class Versions:
    def __init__(self, bodies: Sequence[Block], inputs: Sequence[Value], calls: DonatedCalls) -> None:
        self.calls = calls
        self.assignments: dict[Value, RecoveredAssignment] = {}
        self.previous: dict[Value, Value | None] = dict.fromkeys(inputs)  # for each value that may be a version
        self.defining_block: dict[Value, Block] = {}
        known = None
        while known != self.previous and (known is None or bodies[1:]):  # a call's versions follow from its callee's
            known = dict(self.previous)
            for body in bodies:
                self._find_versions(body)

    def _find_versions(self, block: Block) -> None:
        for node in block.nodes:
            self.defining_block.update(dict.fromkeys(node.outputs, block))
            for carry in Loop(node).carries if node.op is WHILE else ():
                self.previous |= {carry.arg: None, carry.result: carry.start} if carry.start in self.previous else {}
            for inner in node.blocks:
                self._find_versions(inner)
                if node.op is TRY and inner is Try(node).body:
                    self._find_caught_versions(Try(node))
            if node.op is IF:
                for result in node.outputs:
                    firsts = (self.chain(arm, last)[0] for arm, last in arms_of(If(node), result)[::-1])
                    if first := next((value for value in firsts if value in self.previous), None):
                        self.previous[result] = first
            elif node.op is TRY:
                self._find_versions_after(Try(node))
            elif node.op is CALL and self.calls.are_followed:
                self._find_threaded_versions(node)
            elif found := find_assignment(node, self.assignments):
                self.assignments[node.output] = found
                self.previous |= {node.output: found.base} if found.base in self.previous else {}

    def _find_caught_versions(self, region: Try) -> None:
        columns = zip(*(pad.body.yields for pad in region.pads), strict=True)
        for arg, values in zip(region.handler.args, columns, strict=False):
            self.previous |= {arg: None} if all(value in self.previous for value in values) else {}

    def _find_versions_after(self, region: Try) -> None:
        for result, last in zip(region.results, region.body.yields, strict=True):
            if (first := self.chain(region.body, last)[0]) in self.previous:
                self.previous[result] = first

    def _find_threaded_versions(self, call: Node) -> None:
        body = callee_of(call).body
        given = {arg: k for k, arg in enumerate(body.args) if call.inputs[k] in self.previous}
        self.previous |= dict.fromkeys(given)
        for position, (result, last) in enumerate(zip(call.outputs, body.yields, strict=True)):
            if (k := given.get(self.chain(body, last)[0])) is not None:
                self.previous[result], self.calls.threadings[result] = call.inputs[k], Threading(k, position)

    def chain(self, block: Block, last: Value) -> list[Value]:
        """The chain of versions in a block that ends at `last`, headed by the value that it starts from."""
        found = [last]
        while self.defining_block.get(found[-1]) is block and (previous := self.previous.get(found[-1])):
            found.append(previous)
        return found[::-1]

    def assignment_to_alias(self, arm: Block, last: Value) -> RecoveredAssignment | None:
        """A write to an array that may be this one is made outside, and copied here by the arm in which it is."""
        if self.defining_block.get(last) is not arm or last.producer is None or last.producer.op is not reshape:
            return None
        alias = last.producer.inputs[0]
        found = None if self.defining_block.get(alias) is arm else self.assignments.get(alias)
        is_doubtful = found and found.write and found.write.op is where and found.base not in self.previous
        return None if is_doubtful else found

    def _rewrites_most(self, block: Block, first: Value | None, last: Value) -> bool:
        """Whether a block may compute most of the array anew. A reset, such as `if full: a[:] = 0`, does not count."""
        start, *versions = self.chain(block, last)
        if start is not first:
            found = self.assignment_to_alias(block, last)
            return _replaces_most(found) if found else True
        return any(map(self.is_mostly_new, versions))

    def is_mostly_new(self, version: Value) -> bool:
        """A guess at whether most of its elements differ from those of the version before it."""
        node = version.producer
        if version in self.calls.threadings:
            return False
        if node is None or not node.blocks:
            return _replaces_most(self.assignments[version])
        if node.op is TRY:
            body = Try(node).body
            return self._rewrites_most(body, self.previous[version], body.yields[node.outputs.index(version)])
        if node.op is IF:
            arms = arms_of(If(node), version)
            return any(self._rewrites_most(arm, self.previous[version], last) for arm, last in arms)
        carry = Loop(node).carry_of(version)
        return self._rewrites_most(Loop(node).body, carry.arg, carry.next)


def arms_of(branch: If, result: Value) -> list[tuple[Block, Value]]:
    return list(zip((branch.then, branch.otherwise), branch.choices(result), strict=True))


def _replaces_most(assignment: RecoveredAssignment) -> bool:
    write = assignment.write
    if write is None or write.op is not update or assignment.views or key_operands(write):
        return False
    return bool(write.inputs[1].type.shape) and selects_most(write.attrs["key"], write.output.type.shape, _LONG_AXES)
