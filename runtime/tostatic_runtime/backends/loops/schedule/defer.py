"""List scheduling: puts off pure work for as long as nothing needs it, so that there is more to fuse.

Stages and products wait in a queue, and so do the scalars that depend on them. Any other statement keeps its place, so
errors and effects keep their order. The queue is fused and runs when such a statement depends on it, or could raise
while a store to the caller's memory is waiting. Each buffer is allocated just before its first use, and freed just
after its last.
"""

from __future__ import annotations

from ..ir.expressions import Buffer, Ownership
from ..ir.statements import (
    Allocate,
    Body,
    Free,
    Let,
    MatMul,
    Name,
    Stage,
    Statement,
    buffers_passed,
)
from .fuse import fuse

_LONGEST_QUEUE = 192  # Fusing takes time that grows with the square of this.


def fuse_stages(body: Body) -> None:
    queue = _WorkQueue()
    for statement in body.statements:
        queue.add(statement)
    queue.flush()
    queue.allocate(body.names_at_end())
    body.statements = queue.scheduled


class _WorkQueue:
    def __init__(self) -> None:
        self.scheduled: list[Statement] = []
        self.unplaced: dict[Buffer, Allocate] = {}
        self.waiting: dict[Stage | MatMul | Let, set[Name]] = {}  # with the names that each needs
        self.needed: set[Name] = set()
        self.produced: set[Name] = set()
        self.frees: dict[Buffer, Free] = {}
        self.array_work, self.stores_to_caller = 0, False

    def add(self, statement: Statement) -> None:
        if isinstance(statement, Allocate):
            self.unplaced[statement.buffer] = statement
        elif isinstance(statement, Free):
            self._free(statement)
        elif isinstance(statement, Stage | MatMul):
            self._add_work(statement)
        elif not (self.waiting or self.unplaced):
            self.scheduled.append(statement)
        else:
            names = self._names(statement)
            is_dependent = not self.produced.isdisjoint(names)
            if is_dependent and isinstance(statement, Let):
                return self._wait(statement, names, statement.result.atom)
            if is_dependent or any(map(self._conflicts, statement.walk())):
                self.flush()
            self.allocate(names)
            self.scheduled.append(statement)

    def flush(self) -> None:
        statements = fuse(self.waiting)
        needs = [self.waiting.get(x) or x.free_names() for x in statements]  # type: ignore[call-overload]
        last = {name: position for position, names in enumerate(needs) for name in names}
        for position, (statement, names) in enumerate(zip(statements, needs, strict=True)):
            self.allocate(names)
            ending = _in_order({name for name in names if last[name] == position and name in self.frees})
            self.scheduled += [statement, *map(self.frees.pop, ending)]
        self.waiting, self.needed, self.produced = {}, set(), set()
        self.array_work, self.stores_to_caller = 0, False

    def allocate(self, names: set[Name]) -> None:
        self.scheduled += map(self.unplaced.pop, _in_order(names.intersection(self.unplaced)))

    def _free(self, free: Free) -> None:
        if free.buffer in self.needed:
            self.frees[free.buffer] = free
        elif not self.unplaced.pop(free.buffer, None):
            self.scheduled.append(free)

    def _add_work(self, work: Stage | MatMul) -> None:
        is_isolated = isinstance(work, Stage) and work.is_isolated
        if is_isolated:
            self.flush()
        self._wait(work, self._names(work), *work.written())
        self.array_work += 1
        self.stores_to_caller |= any(buffer.ownership is Ownership.DONATED for buffer in work.written())
        if is_isolated or self.array_work > _LONGEST_QUEUE:
            self.flush()

    def _wait(self, statement: Stage | MatMul | Let, names: set[Name], *produced: Name) -> None:
        self.waiting[statement] = names
        self.needed |= names
        self.produced.update(produced)

    def _names(self, statement: Statement) -> set[Name]:
        """Those that it needs, or that the allocation of its buffers does."""
        names = statement.free_names()
        return names.union(*(self.unplaced[x].free_names() for x in names if x in self.unplaced))

    def _conflicts(self, statement: Statement) -> bool:
        yielded = buffers_passed(item for body in statement.bodies() for item in body.yields)
        changed = [*statement.written(), *statement.consumed(), *yielded]
        shows_stores = statement.may_raise and self.stores_to_caller
        return statement.is_barrier or shows_stores or not self.needed.isdisjoint(changed)


def _in_order(names: set[Name]) -> list[Buffer]:
    """A set's own order would differ between processes, and so would the key of the cached code."""
    return sorted((name for name in names if isinstance(name, Buffer)), key=lambda buffer: buffer.number)
