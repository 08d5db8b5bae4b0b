"""Stages a loop by widening: the body is traced until the patterns of its loop-carried values are a fixed point.

For `total = 0` and `for row in x: total = total + row.sum()`, with `x` of float32:

    pass 1  Nothing is carried. The body leaves a float32 in `total`, which was the int 0: widen to their union.
    pass 2  `total` is carried as that union. The body again leaves a float32, which fits: the plan is stable.

The nodes of the last pass are the loop's body, and those of the others are thrown away.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tostatic_runtime.errors import LimitError
from tostatic_runtime.ir import Block, Kind, Value, sizes

from ..joining.joins import Join
from ..joining.patterns import Pattern, Roots, Same, Side
from ..state.arrays import Traced, handle
from ..state.journal import Location
from ..state.trace import Trace, bookkeeping
from ..state.values import DEAD, Poison, next_serial
from .branches import RAISED, trace_block

_MOST_PASSES = 48


@dataclass(frozen=True)
class CarriedLocation:
    location: Location
    pattern: Pattern
    # Why its first value cannot be carried. That does no harm if the loop is sure to run and overwrite it unread.
    unusable_start: Poison | None = None


@dataclass(frozen=True)
class CarryPlan:
    carries: Sequence[CarriedLocation] = ()
    signature: Hashable = ((), ())


class _Widened(Exception):
    def __init__(self, plan: CarryPlan) -> None:
        self.plan = plan


@dataclass
class StagedLoop:
    trace: Trace
    site: Any
    iteration: Callable[[Traced], bool | Traced]  # traces one iteration, given its index; gives the next condition
    is_sure_to_run: bool
    start: int = field(default_factory=next_serial)
    plan: CarryPlan = field(default_factory=CarryPlan)

    def stage(self, limit: Any, condition: bool | Traced) -> None:
        trace = self.trace
        self.before, self.inputs = Side(trace.block), (trace.lift(limit), trace.lift(condition))
        for _ in range(_MOST_PASSES):
            starts = self._flatten(self.before, lambda c: DEAD if c.unusable_start is not None else c.location.get())
            try:
                results = trace.loop(*self.inputs, starts, self._body)
                break
            except _Widened as widened:
                self.plan = widened.plan
        else:
            raise LimitError(
                "The variables of this loop change their structure on every iteration.", "keep each to one type."
            )
        trace.loops.update(dict.fromkeys(results, (self.site,)))
        for carry, value in zip(self.plan.carries, self._build(results, self.is_sure_to_run), strict=True):
            trace.journal.write(carry.location, value)

    @bookkeeping()
    def _flatten(self, side: Side, value_of: Callable[[CarriedLocation], Any]) -> list[Value]:
        return [flat for c in self.plan.carries for flat in c.pattern.flatten(self.trace, value_of(c), side)]

    @bookkeeping()
    def _build(self, values: Sequence[Value], follow_an_iteration: bool = False) -> list[Any]:
        remaining, roots = iter(values), Roots(follow_an_iteration=follow_an_iteration)
        return [carry.pattern.build(remaining, roots) for carry in self.plan.carries]

    def _body(self, index: Value, *carried: Value) -> list[Value]:
        trace = self.trace
        trace.loops.update(dict.fromkeys([index, *carried], (self.site, *self.inputs)))
        with trace.transaction(staged=True, block=trace.block, start=self.start) as transaction:
            for carry, value in zip(self.plan.carries, self._build(carried), strict=True):
                trace.journal.write(carry.location, value if carry.unusable_start is None else carry.unusable_start)
            trace.begin_iteration()
            condition = trace_block(trace, lambda: self.iteration(handle(index)))
        if condition is RAISED:
            return [trace.const(False), *carried]
        end = Side(trace.block, transaction.finals)
        if (plan := self._widen(carried, end)).signature != self.plan.signature:
            raise _Widened(plan)
        self.plan = plan  # which flattens and builds alike, and knows how this iteration ends
        return [trace.lift(condition), *self._flatten(end, lambda carry: end.read(carry.location))]

    def _as_planned(self, carried: Sequence[Value]) -> list[Value]:
        """The carries with the plan's unknown sizes. One that starts from a placeholder has its sizes at first.

        To infer from those would narrow the plan, which might then never settle.
        """
        planned = (type for carry in self.plan.carries for type in carry.pattern.types())
        return [
            Value(value.type.but(shape=type.with_symbols().shape))
            if type.kind is Kind.ARRAY and not sizes.is_static(type.shape)
            else value
            for value, type in zip(carried, planned, strict=True)
        ]

    @bookkeeping()
    def _widen(self, carried: Sequence[Value], end: Side) -> CarryPlan:
        """The plan that fits the values before the loop, at the top of an iteration, and at its end."""
        join, top = Join(self.trace, self.start, (self.site, *self.inputs), self.before), Side(Block())
        join.first_iteration_follows, join.iteration_end = self.before if self.is_sure_to_run else None, end
        shared = len(self.trace.sharing)
        with self.trace.inside(top.block):
            at_start = self._build(self._as_planned(carried))
        known = {c.location.key: (c.location, v) for c, v in zip(self.plan.carries, at_start, strict=True)}
        carries = []
        for location, at_top in (
            known | {k: (at, DEAD) for k, (at, _) in end.finals.items() if k not in known}
        ).values():
            samples = [(location.get(), self.before), (at_top, top), (end.read(location), end)]
            carry = CarriedLocation(location, join.pattern(location.name, samples))
            if self.is_sure_to_run and isinstance(carry.pattern, Same) and isinstance(carry.pattern.value, Poison):
                carry = CarriedLocation(location, join.pattern(location.name, samples[1:]), carry.pattern.value)
            carries.append(carry)
        del self.trace.sharing[shared:]
        signatures = tuple((c.location.key, c.pattern.signature(), c.unusable_start is None) for c in carries)
        return CarryPlan(carries, (signatures, join.finish()))
