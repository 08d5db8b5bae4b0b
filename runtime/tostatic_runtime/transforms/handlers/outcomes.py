"""Outcomes: what a stretch of code gives once its errors are values, and how two of them meet after a branch or a loop.

A stretch gives its `values` if it finishes, and else the `state` that its handler takes. No path needs both, so an
array among the values shares a result with its other version among the state. That keeps a write in place:

    %a1 = if(%finished) { yield update(%a0, ...) } else { yield %a0 }

Whatever else a path lacks is a placeholder.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir import IF, WHILE, Block, Descriptor, Dim, If, Kind, Loop, Value, clone_node, join
from ...ops.primitives.conversion import cast, track
from ...ops.primitives.shapes import size
from ...ops.staging.symbolic import Staging, Symbolic

_Column = list[Value | None]  # what each arm of a branch gives for one result; None if any value will do


class Outcome(NamedTuple):
    values: Sequence[Value] | None = None  # None if it never finishes
    state: Sequence[Value] | None = None  # None if it never fails
    finished: Value | None = None  # None unless it may do either


class OutcomeBuilder(Staging):
    def __init__(self, outer: Sequence[Value]) -> None:
        """`outer` are values that are in scope where the new nodes will stand."""
        super().__init__()
        self.checked, self._outer = False, outer
        self._placeholders: set[Value] = set()
        self._origins: dict[Value, Value] = {}

    def placeholder(self, type: Descriptor) -> Value:
        """A value for a path that never reads it. It has the type's tracking, and each size that is in scope."""
        value = super().placeholder(type)
        if type.tracking and type.kind not in (Kind.LIST, Kind.OBJECT):
            with self.active():
                value = self.lift(track(value, tracking=type.tracking))
        self._placeholders.add(value)
        return value

    def _placeholder_length(self, dim: Dim) -> Any:
        in_scope = itertools.chain(self._outer, *(block.own_values() for block in self.open))
        array = next((x for x in in_scope if x.type.kind is Kind.ARRAY and dim in x.type.shape), None)
        return size(array, axis=array.type.shape.index(dim)) if array else 0

    def redefine(self, originals: Sequence[Value], values: Sequence[Value]) -> None:
        """Make each of `originals` the matching value. Unlike any op, a branch copies every kind and every tracking."""
        if originals:
            self.define_by_branch(originals, self.const(True), Block([], [], [*values]), Block([], [], [*values]))

    def define_by_branch(self, results: Sequence[Value], condition: Value, *arms: Block) -> None:
        node = self.append(IF, [condition], {}, arms)
        node.outputs = list(results)
        for result in results:
            result.producer = node

    def meet(self, condition: Value, arms: Sequence[Block], ends: Sequence[Outcome]) -> Outcome:
        """Add the branch between two blocks that have these outcomes."""
        values, state = (_columns(rows) for rows in ([end.values for end in ends], [end.state for end in ends]))
        is_decided = ends[0].state is None and ends[1].values is None
        flags: list[_Column] = [[*map(self._flag, arms, ends)]] if state is not None and not is_decided else []
        columns, places = self._shared([*(values or ()), *(state or ()), *flags])
        results = self._branch(condition, arms, columns)
        found = (results[place] for place in places)
        given, caught = (None if each is None else [next(found) for _ in each] for each in (values, state))
        return Outcome(given, caught, None if caught is None else next(found, condition))

    def _flag(self, arm: Block, end: Outcome) -> Value:
        with self.inside(arm):
            return end.finished or self.const(end.state is None)

    def _shared(self, columns: Sequence[_Column]) -> tuple[list[_Column], list[int]]:
        """Fewer columns, and the place of each old one among them."""
        merged: list[_Column] = []
        places, by_origin = [], defaultdict[Value, list[int]](list)
        for column in columns:
            kin = by_origin[self._origin(_any_of(column))]
            place = next((k for k in kin if _can_share(merged[k], column)), len(merged))
            if place == len(merged):
                merged.append(column)
                kin.append(place)
            merged[place] = [a or b for a, b in zip(merged[place], column, strict=True)]
            places.append(place)
        return merged, places

    def _origin(self, value: Value) -> Value:
        """The array that writes are likely to have made this one of. A wrong guess costs only time."""
        chain = []
        while value not in self._origins and (earlier := self._earlier(value)):
            chain.append(value)
            value = earlier
        origin = self._origins.get(value, value)
        self._origins.update(dict.fromkeys(chain, origin))
        return origin

    def _earlier(self, value: Value) -> Value | None:
        node = value.producer
        if node is None or not (value.type.shape or value.type.kind is Kind.LIST):
            return None
        if node.op is IF:
            return next((x for x in If(node).choices(value) if x not in self._placeholders), None)
        if node.op is WHILE:
            return Loop(node).carry_of(value).start
        return node.inputs[0] if node.op.updates or node.op.is_view or node.op in (cast, track) else None

    def _branch(self, condition: Value, arms: Sequence[Block], columns: Sequence[_Column]) -> list[Value]:
        own = {value for arm in arms for value in arm.own_values()}
        direct = [self._outside(column, own) for column in columns]
        for k, arm in enumerate(arms):
            with self.inside(arm):
                yielded = (column for column, found in zip(columns, direct, strict=True) if not found)
                arm.yields = [column[k] or self.placeholder(_any_of(column).type) for column in yielded]
        results = iter(self.make_if(condition, *arms))
        return [found or next(results) for found in direct]

    def _outside(self, column: _Column, own: set[Value]) -> Value | None:
        """The column as a value of the enclosing block, if it needs no result."""
        value = _any_of(column)
        if any(other and other is not value for other in column):
            return None
        if value in own and value.producer and value.constant is not None:
            self.block.nodes.append(clone_node(value.producer, {}))
            return self.block.nodes[-1].output
        return None if value in own else value

    def stop_at_failure(self, loop: Loop, end: Outcome) -> Outcome:
        """Add a loop whose body has this outcome for its yields. It is to end with the iteration that fails."""
        assert end.values and end.state is not None and end.finished
        with self.inside(loop.body), self.active():
            condition, *nexts = end.values
            proceeds = end.finished if condition.constant else (Symbolic(end.finished) & Symbolic(condition)).value
            nexts = [self._fitted(x, c.next, c.arg, end.finished) for x, c in zip(nexts, loop.carries, strict=True)]
        loop.body.yields, results = [proceeds, *nexts], loop.results
        own, leaving = set(loop.body.own_values()), dict(zip(nexts, results, strict=True))
        for value in [*end.state, end.finished]:
            if value is end.finished or (value in own and value not in leaving):
                start = self.const(True) if value is end.finished else self.placeholder(value.type)
                carry = loop.set_carry(loop.add_carry(start, join(start.type, value.type)), next=value)
                carry.result.type = Value(join(start.type, carry.arg.type)).type
                leaving[value] = carry.result
        self.block.nodes.append(loop.node)
        return Outcome(results, [leaving.get(value, value) for value in end.state], leaving[end.finished])

    def _fitted(self, value: Value, original: Value, arg: Value, finished: Value) -> Value:
        """The next value of a carry, with the sizes that the carry's descriptor claims even if the iteration fails."""
        if value.type.kind is Kind.LIST or value.type.shape == original.type.shape:
            return value
        return self.choose(finished, lambda: value, lambda: self.placeholder(arg.type)).value


def _columns(rows: Sequence[Sequence[Value] | None]) -> list[_Column] | None:
    lengths = [len(row) for row in rows if row is not None]
    return [[row[k] if row else None for row in rows] for k in range(lengths[0])] if lengths else None


def _any_of(column: _Column) -> Value:
    return next(filter(None, column))


def _can_share(some: _Column, others: _Column) -> bool:
    a, b = _any_of(some).type, _any_of(others).type
    is_alike = a.is_like(b) and a.tracking == b.tracking and (a.kind is Kind.LIST or a.shape == b.shape)
    return is_alike and all(x is y or None in (x, y) for x, y in zip(some, others, strict=True))
