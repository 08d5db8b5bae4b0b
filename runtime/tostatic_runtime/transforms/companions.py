"""Threads further values through a program, each beside a value that it already has.

A *companion* says something about its value at run time: it is its tangent, say, or a flag of its tracking. Wherever
the value crosses the edge of a block, so does the companion:

    %y = while(%x0) { (%x): yield sin(%x) }      %y, %dy = while(%x0, %dx0) { (%x, %dx): yield sin(%x), %dx * cos(%x) }

The program is edited in place, and keeps all its values.
"""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from ..ir import (
    CALL,
    IF,
    ON_ERROR,
    TRY,
    WHILE,
    Block,
    Descriptor,
    Function,
    If,
    LandingPad,
    Loop,
    Node,
    Try,
    Value,
    callee_of,
)
from ..ir.exits import empty_pad
from ..ops.staging.symbolic import Staging

Role = TypeVar("Role", bound=Hashable)  # which of a value's companions
Places = Sequence[tuple[int, Role]]  # for each companion in a row: the position of its value, and its role


class Companions(Staging, Generic[Role], abc.ABC):
    """A subclass says which values have companions, and how an op computes them. New nodes are unchecked."""

    def __init__(self, functions: Iterable[Function]) -> None:
        """`functions` are those whose calls are to pass companions."""
        super().__init__()
        self.checked = False
        self.companions: dict[tuple[Value, Role], Value] = {}
        self._passed = {function: self._widen(function) for function in functions}
        self._caught: dict[int, Places[Role]] = {}  # by the label of each open `try`: what its handler takes
        self._cover: Node | None = None  # the last pad, if it leads to one of those

    @abc.abstractmethod
    def roles_of(self, value: Value) -> Sequence[Role]:
        """The companions that it needs."""

    @abc.abstractmethod
    def type_of(self, type: Descriptor, role: Role) -> Descriptor:
        """The descriptor of a companion, given that of its value."""

    @abc.abstractmethod
    def default(self, value: Value, role: Role) -> Value:
        """What stands for the companion of a value that has none."""

    @abc.abstractmethod
    def after_op(self, node: Node) -> None:
        """Compute the companions of the results of an op that is no control flow."""

    def results_of(self, function: Function) -> Places[Role]:
        """The companions that a function is to give."""
        return self._places(function.body.yields)

    def companion(self, value: Value, role: Role) -> Value:
        return self.companions.get((value, role)) or self.default(value, role)

    def extend(self, block: Block, wanted: Places[Role]) -> None:
        """Add companions to a block, and make it yield those of the yields that are `wanted`."""
        block.yields = [*block.yields, *self._extended(block, [(block.yields[k], role) for k, role in wanted])]

    def extend_functions(self) -> None:
        for function, (_, results) in self._passed.items():
            self.extend(function.body, results)

    def _extended(self, block: Block, wanted: Sequence[tuple[Value, Role]]) -> list[Value]:
        nodes, block.nodes, cover = block.nodes, [], self._cover
        with self.inside(block), self.active():
            for node in nodes:
                self.source = node.source
                self._add(node)
            self._cover = cover
            return [self.companion(*each) for each in wanted]

    def _add(self, node: Node) -> None:
        if node.op is IF:
            self._branch(If(node))
        elif node.op is WHILE:
            self._loop(Loop(node))
        elif node.op is TRY:
            self._try(Try(node))
        elif node.op is ON_ERROR:
            self._cover = None
            self.extend(LandingPad(node).body, self._caught.get(LandingPad(node).label, ()))
            self._cover = node if LandingPad(node).label in self._caught else None
        elif node.op is CALL:
            self._call(node)
        self.block.nodes.append(node)
        if node.op not in (IF, WHILE, TRY, ON_ERROR, CALL):
            start = len(self.block.nodes)
            self.after_op(node)
            self._keep_from_handlers(start)

    def _keep_from_handlers(self, start: int) -> None:
        """An error in the nodes since `start` passes the program's own handlers, since they would change its values."""
        added = Block(nodes=self.block.nodes[start:])
        if self._cover and any(each.errors for each in added.walk()):
            again = Block(nodes=[self._cover]).clone({}).nodes
            self.block.nodes[start:] = [empty_pad(self.source), *added.nodes, *again]

    def _places(self, values: Sequence[Value]) -> Places[Role]:
        return [(k, role) for k, value in enumerate(values) for role in self.roles_of(value)]

    def _take(self, block: Block) -> Places[Role]:
        places = self._places(block.args)
        for k, role in places:
            self.companions[block.args[k], role] = block.add_arg(self.type_of(block.args[k].type, role))
        return places

    def _give(self, node: Node, places: Places[Role]) -> None:
        for k, role in places:
            self.companions[node.outputs[k], role] = node.add_output(self.type_of(node.outputs[k].type, role))

    def _widen(self, function: Function) -> tuple[Places[Role], Places[Role]]:
        """Declare the companions of a function's parameters and results."""
        results = self.results_of(function)
        function.results += [self.type_of(function.results[k], role) for k, role in results]
        return self._take(function.body), results

    def _call(self, call: Node) -> None:
        parameters, results = self._passed.get(callee_of(call), ((), ()))
        call.inputs += [self.companion(call.inputs[k], role) for k, role in parameters]
        self._give(call, results)

    def _try(self, region: Try) -> None:
        outer, results = self._caught, self._places(region.results)
        self._caught = {**outer, region.label: self._take(region.handler)}
        self.extend(region.body, results)
        self._caught = outer
        cover, self._cover = self._cover, None
        self.extend(region.handler, results)
        self._cover = cover
        self._give(region.node, results)

    def _branch(self, branch: If) -> None:
        results = self._places(branch.results)
        for arm in (branch.then, branch.otherwise):
            self.extend(arm, results)
        self._give(branch.node, results)

    def _loop(self, loop: Loop) -> None:
        pairs = [(carry, role) for carry in loop.carries for role in self.roles_of(carry.arg)]
        added = [loop.add_carry(self.companion(c.start, role), self.type_of(c.arg.type, role)) for c, role in pairs]
        for (carry, role), own in zip(pairs, added, strict=True):
            own.result.type = self.type_of(carry.result.type, role)
            self.companions[carry.arg, role], self.companions[carry.result, role] = own.arg, own.result
        lasts = self._extended(loop.body, [(carry.next, role) for carry, role in pairs])
        for own, last in zip(added, lasts, strict=True):
            loop.set_carry(own, next=last)
