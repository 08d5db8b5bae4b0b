"""Bookkeeping for buffer donation through calls: which functions take the caller's memory in the place of a value.

A function that *threads* an array gives a later version of one parameter as one result. If every call of it threads
the same input in the same way, the parameter becomes a reference to that input, and the function stores through it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..ir import Function, Node, Program, Value, callee_of
from ..ir.functions import calls_in
from .barriers import publishes_of


class Threading(NamedTuple):
    parameter: int
    result: int


class DonatedCalls:
    def __init__(self, program: Program, excluded: set[int]) -> None:
        """`excluded` are the positions of the functions that must take values."""
        self.functions = program.functions
        self.excluded = {self.functions[k] for k in excluded}
        self.are_followed = not publishes_of(program)  # a barrier in a function works on values, and copies them
        self.threadings: dict[Value, Threading] = {}  # by a call's result
        self.inputs: dict[Value, Value] = {}  # the input that each reference parameter stands for
        self._all = [call for body in program.bodies for call in calls_in(body)]
        self._donating: dict[tuple[Function, Value], dict[Node, Threading]] = defaultdict(dict)
        self._ways: dict[tuple[Function, int], set[Value]] = defaultdict(set)

    def donate(self, memory: Value, call: Node, threading: Threading) -> bool:
        """Note that this call passes `memory`. Tells whether it is the first to pass that parameter a reference."""
        callee, origin = callee_of(call), self.inputs.get(memory, memory)
        self._donating[callee, origin][call] = threading
        is_first = not self._ways[callee, threading.parameter]
        self._ways[callee, threading.parameter].add(origin)
        return is_first

    def conflicts(self) -> set[int]:
        """The positions of the functions whose calls disagree on what they pass, and so cannot store."""
        found = {callee for (callee, _), origins in self._ways.items() if len(origins) > 1}
        for (callee, _), calls in self._donating.items():
            if len(set(calls.values())) > 1 or len(calls) != sum(callee_of(call) is callee for call in self._all):
                found.add(callee)
        return set(map(self.functions.index, found))
