"""Data flow of objects: where each error and each generator of a program may get to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ..analysis.reachability import reachable
from ..ir import CALL, CALLER, ON_ERROR, Block, Function, Kind, LandingPad, Node, Program, Value, callee_of, flows
from ..ir.exits import each_with_cover
from ..ir.functions import call_flows, functions_held
from ..ops.primitives.draws import draw, new_generator
from ..ops.primitives.exceptions import error_matches, reraise
from .validity import expect

# A node or a function stands for the errors that it raises, and None for the program's caller.
Holder = Value | Node | Function | None


def _all_nodes(program: Program) -> list[Node]:
    return [node for body in [program.body, *(f.body for f in functions_held(program.body))] for node in body.walk()]


class ObjectFlow:
    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, _all_nodes(program)
        self._successors: dict[Holder, list[Holder]] = defaultdict(list)
        for node in self.nodes:
            for source, target in call_flows(node) if node.op is CALL else flows(node):
                if source.type.kind is Kind.OBJECT:
                    self._successors[source].append(target)
        for function in [None, *functions_held(program.body)]:
            self._link_errors(function.body if function else program.body, function)

    def _link_errors(self, body: Block, function: Function | None) -> None:
        for node, cover in each_with_cover(body):
            self._successors[node].append(LandingPad(cover).error if cover else function)
            if node.op is reraise or node.op is CALL:
                self._successors[callee_of(node) if node.op is CALL else node.inputs[0]].append(node)
            elif node.op is ON_ERROR and LandingPad(node).label == CALLER:
                self._successors[LandingPad(node).error].append(function)

    def reached_from(self, origins: Iterable[Holder]) -> set[Holder]:
        return reachable(origins, self._successors.get)

    def errors(self) -> set[Holder]:
        return self.reached_from(LandingPad(node).error for node in self.nodes if node.op is ON_ERROR)

    def generators(self) -> set[Holder]:
        return self.reached_from([*self.program.inputs, *(n.output for n in self.nodes if n.op is new_generator)])


def check_objects(program: Program) -> None:
    """A descriptor does not tell an error from a generator, so follow each to its uses."""
    if not any(node.op in (draw, reraise, error_matches) for node in _all_nodes(program)):
        return
    flow = ObjectFlow(program)
    errors, generators = flow.errors(), flow.generators()
    for node in flow.nodes:
        if node.op is draw:
            expect(node.inputs[0] in generators and node.inputs[0] not in errors, "it draws from what is no generator")
        elif node.op in (reraise, error_matches):
            expect(node.inputs[0] not in generators, f"`{node}` is given a generator")
