"""Recursions: functions that call each other, and the parameters that they only hand on."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function, Node, Value, callee_of
from ..ir.functions import calls_in, functions_called


def mutually_recursive(function: Function) -> list[Function]:
    """The functions that this one reaches and that reach it: its strongly connected component, if it is recursive."""
    return [other for other in functions_called(function.body) if function in functions_called(other.body)]


class RecursiveGroup:
    """Some functions that only they themselves call, and one call from outside, the `entry`.

    It is much like a loop, with the entry for its node. A parameter that every call hands on unchanged is `invariant`,
    and is like a value that the loop's body reads from outside.
    """

    def __init__(self, entry: Node, functions: Sequence[Function]) -> None:
        self.entry, self.functions = entry, functions
        self.calls = [call for each in functions for call in calls_in(each.body) if callee_of(call) in functions]
        self.invariant = self._invariant_parameters()  # each with its operand at the entry

    def _invariant_parameters(self) -> dict[Value, Value]:
        parameters = {arg for function in self.functions for arg in function.body.args}
        pairs = [pair for call in self.calls for pair in zip(call.inputs, callee_of(call).body.args, strict=True)]
        found: dict[Value, Value | None] = dict(zip(callee_of(self.entry).body.args, self.entry.inputs, strict=True))
        before = None
        while found != before:
            before = dict(found)
            for operand, parameter in pairs:
                if operand in found or operand not in parameters:
                    given = found.get(operand)
                    found[parameter] = given if found.get(parameter, given) is given else None
        return {parameter: operand for parameter, operand in found.items() if operand}
