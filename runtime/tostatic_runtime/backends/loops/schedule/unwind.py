"""Unwinding: finds the references that each failure has to give up. It runs last, since other passes move frees."""

from __future__ import annotations

from collections import Counter

from ..ir.expressions import Buffer, Ownership
from ..ir.statements import (
    Allocate,
    Binding,
    Body,
    ErrorPath,
    Fallible,
    Reference,
    Retain,
    Statement,
    TryCatch,
    buffers_passed,
)


def release_on_errors(body: Body, *, may_be_caught: bool) -> None:
    """Unless an error that leaves the procedure `may_be_caught`, it frees nothing: the heap takes it all back."""
    _Unwinder(may_be_caught).body(body, Counter())


class _Unwinder:
    def __init__(self, may_be_caught: bool) -> None:
        self.may_be_caught = may_be_caught
        self.outside: dict[TryCatch, Counter[Buffer]] = {}  # the references that are held where its handler starts
        self.visited: set[ErrorPath] = set()

    def body(self, body: Body, held: Counter[Buffer]) -> None:
        """Changes `held` as the body does."""
        held.update(_counted(body.arguments))
        for statement in body.statements:
            self._statement(statement, held)
        _give_up(held, buffers_passed(body.yields))

    def _statement(self, statement: Statement, held: Counter[Buffer]) -> None:
        _give_up(held, [*statement.consumed()])
        if isinstance(statement, Retain):
            held[statement.buffer] += 1
        elif isinstance(statement, Fallible):
            self._failure(statement, held)
        elif isinstance(statement, TryCatch):
            self.outside[statement] = held - Counter(statement.takes)
            self.body(statement.handler, self.outside[statement].copy())
            self.body(statement.body, held)
        elif bodies := statement.bodies():
            for other in bodies[1:]:
                self.body(other, held.copy())
            self.body(bodies[0], held)
        if not (isinstance(statement, Allocate) and statement.on_stack):
            held.update(_counted([*statement.bindings()]))

    def _failure(self, statement: Fallible, held: Counter[Buffer]) -> None:
        if (path := statement.error_path) is None:
            statement.releases = self._beyond(None, held)
            return
        taken = Counter(buffer for buffer in path.takes if buffer in held)
        statement.releases = self._beyond(path.within, held - taken)
        if path not in self.visited:
            self.visited.add(path)
            self.body(path.body, left := taken + (self.outside[path.within] if path.within else Counter()))
            path.releases = self._beyond(path.target, left)

    def _beyond(self, region: TryCatch | None, held: Counter[Buffer]) -> list[Buffer]:
        """The references that are not held outside a region, or outside the procedure. The newest comes first."""
        if region is None and not self.may_be_caught:
            return []
        return sorted((held - self.outside[region] if region else held).elements(), key=lambda buffer: -buffer.number)


def _counted(bindings: list[Binding]) -> list[Buffer]:
    return [x.buffer for x in bindings if isinstance(x, Reference) and x.buffer.ownership is Ownership.COUNTED]


def _give_up(held: Counter[Buffer], buffers: list[Buffer]) -> None:
    for buffer in buffers:
        held[buffer] -= 1
        if held[buffer] <= 0:
            del held[buffer]
