"""The backward half of checkpointing: the backward loop runs once for each segment of the forward one, last first.

    do:
        if end > prefix:                     # the residuals of the first `prefix` iterations were never dropped
            replay from the last snapshot: to `end` if that fits a window, or else to the place of a new snapshot
            first = the snapshot's position if it went to `end`, else end
        else:
            first = 0
        reverse the iterations from `first` to `end`
        end = first
    while end > 0

So a loop that took no snapshot has one segment, and runs as it would without a budget.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir import INT, MAX_INT, Block, Descriptor, Kind, Loop, Value, loop_block, rename_in, sizes, weak
from ...ops.primitives.lists import list_attrs, list_get, list_new, list_put
from ...ops.primitives.memory import over_budget
from ...ops.staging.symbolic import Symbolic
from ..residuals.materialize import BackwardLoop
from .replay import new_staging
from .schedule import Number, as_int, larger, next_snapshot, select, smaller
from .snapshots import SnapshotLoop, Summary, any_dropped


class _Cursor(NamedTuple):
    end: Any  # The iterations from here on have been reversed.
    top: Any  # the slot after the last snapshot before `end`
    floor: Any  # The snapshots from this slot on were taken backwards.


def reverse_in_segments(site: BackwardLoop, forward: SnapshotLoop, nest: Sequence[SnapshotLoop]) -> None:
    """`nest` has the forward loop, and those around it that take snapshots."""
    _Segments(site, forward).build(nest)


class _Segments:
    def __init__(self, site: BackwardLoop, forward: SnapshotLoop) -> None:
        self.site, self.forward, self.backward = site, forward, Loop(site.node)
        self.builder = new_staging(site.node)
        self.builder.reassoc = True

    def build(self, nest: Sequence[SnapshotLoop]) -> None:
        builder, backward, forward = self.builder, self.backward, self.forward
        with builder.active():
            self.may_have_dropped = over_budget(any_dropped(nest))
            self.prefix, self.summary = self._read_summary()
            cursor = _Cursor(self.summary.end, self.summary.top, self.summary.top)
            own = [*map(builder.lift, cursor), forward.positions, *forward.state.values()]
            carries = backward.carries
            types = [*(x.type.but() for x in own), *(_like_carry(x.arg.type, x.start.type) for x in carries)]
            with builder.inside(loop_block(types)) as body:
                _, *args = body.args
                body.yields = self._segment(
                    _Cursor._make(map(Symbolic, args[:3])), args[3 : len(own)], args[len(own) :]
                )
            starts = [*own, *(carry.start for carry in carries)]
            builder.make_while(builder.const(MAX_INT), builder.const(True), starts, body)
        outer = Loop(builder.block.nodes[-1])
        for carry, old in zip(outer.carries[len(own) :], carries, strict=True):
            outer.set_carry(carry, result=old.result)
            old.result.producer = outer.node
        at = self.site.parent.nodes.index(backward.node)
        self.site.parent.nodes[at : at + 1] = builder.block.nodes

    def _if_dropped(self, condition: Symbolic) -> Value:
        """The condition, in a form that is plainly false in a program that takes no snapshots."""
        return self.builder.choose(self.may_have_dropped, lambda: condition, lambda: False).value

    def _read_summary(self) -> tuple[Number, Summary]:
        builder, first, count = self.builder, Symbolic(self.site.first_snapshot), as_int(self.backward.limit)

        def read() -> list[Value]:
            return [list_get(stack, first - 1).value for stack in (self.forward.positions, *self.forward.summaries)]

        def without_snapshots() -> list[Value]:
            return [*map(builder.lift, (count, *Summary(top=0, end=count, window=0, spare=0)))]

        prefix, *summary = map(Symbolic, builder.branch(self._if_dropped(first > 0), read, without_snapshots))
        return prefix, Summary._make(summary)

    def _segment(self, cursor: _Cursor, snapshots: Sequence[Value], gradients: Sequence[Value]) -> list[Value]:
        builder, stacks = self.builder, list(self.forward.stacks.values())

        def from_prefix() -> list[Value]:
            return [builder.const(0), self.site.first_slot, cursor.top.value, *snapshots, *stacks]

        is_dropped = self._if_dropped(cursor.end > self.prefix)
        first, shift, top, *lists = builder.branch(is_dropped, lambda: self._replay(cursor, snapshots), from_prefix)
        windows = dict(zip(stacks, lists[len(snapshots) :], strict=True))
        gradients = self._reverse(Symbolic(first), cursor.end, Symbolic(shift), windows, gradients)
        after = _Cursor(first, top, smaller(cursor.floor, top))
        return [*map(builder.lift, [Symbolic(first) > 0, *after]), *lists[: len(snapshots)], *gradients]

    def _replay(self, cursor: _Cursor, snapshots: Sequence[Value]) -> list[Value]:
        """Gives the first iteration to reverse, what to add to an index for its slot, the snapshots and the stacks."""
        builder, summary, (positions, *stacks) = self.builder, self.summary, snapshots
        start = list_get(positions, slot := cursor.top - 1)
        length, usable = cursor.end - start, larger(summary.spare - (cursor.top - cursor.floor), 0) + 1
        fits = length <= summary.window
        count = select(fits, length, next_snapshot(builder, length, summary.window, usable))
        state = {x: self._fetched(x, stack, slot) for x, stack in zip(self.forward.state, stacks, strict=True)}
        finals = self._run(start, count, state, fits)
        taken = [list_put(stack, cursor.top, finals[x]) for x, stack in zip(state, stacks, strict=True)]
        numbers = select(fits, start, cursor.end), -start, select(fits, slot, cursor.top + 1)
        lists = list_put(positions, cursor.top, start + count), *taken, *(finals[x] for x in self.forward.stacks)
        return [*map(builder.lift, [*numbers, *lists])]

    def _fetched(self, value: Value, stack: Value, slot: Symbolic) -> Value:
        replay, type = Loop(self.forward.replay), value.type
        if value in replay.args:
            type = _like_carry(type, replay.carry_of(value).start.type)
        return self.builder.append(list_get, [stack, slot.value], {}).add_output(type, value.name)

    def _run(self, start: Number, count: Number, state: dict[Value, Value], keeps: Any) -> dict[Value, Value]:
        """Replay `count` iterations, and drop their residuals unless it `keeps` them. Gives each argument's result."""
        builder, forward, template = self.builder, self.forward, Loop(self.forward.replay)
        starts = state | dict.fromkeys(forward.counters, builder.const(0))
        starts |= {arg: list_new(**list_attrs(arg.type)).value for arg in forward.stacks}
        slot = Symbolic(self.site.first_snapshot) - 1
        renamed = state | {x: self._fetched(x, stack, slot) for x, stack in forward.invariants.items()}
        body = template.body.clone(renamed)
        builder.make_while(builder.lift(count), builder.const(True), [starts[arg] for arg in template.args], body)
        loop = Loop(builder.block.nodes[-1])
        index, loop.index = loop.index, Value(weak(INT, sizes.fresh()), name="i")
        with builder.inside(Block()) as head:
            rename_in(body, {index: _known_as(start + Symbolic(loop.index), index)})
        body.nodes[:0] = head.nodes
        with builder.inside(body):
            for carry in [loop.carry_of(renamed[arg]) for arg in forward.counters]:
                loop.set_carry(carry, next=select(keeps, Symbolic(carry.next), 0).value)
        return dict(zip(template.args, loop.results, strict=True))

    def _reverse(
        self, first: Symbolic, end: Symbolic, shift: Symbolic, stacks: dict[Value, Value], gradients: Sequence[Value]
    ) -> list[Value]:
        """The backward loop, for the iterations from `first` to `end`."""
        builder, site, body = self.builder, self.site, self.backward.body
        with builder.inside(Block()) as head:
            index = _known_as(end - 1 - Symbolic(self.backward.index), site.forward.index)
            positions = {site.iteration: index, site.slot: builder.lift(Symbolic(index) + shift)}
        rename_in(body, stacks | {old: new for old, new in positions.items() if old})
        body.nodes[:0] = head.nodes
        return builder.make_while(builder.lift(end - first), builder.const(True), gradients, body)


def _known_as(position: Symbolic, index: Value) -> Value:
    """It takes the index's symbol, so that the sizes that depend on it are as they were forwards."""
    position.value.type = position.value.type.but(known=index.type.known)
    return position.value


def _like_carry(carry: Descriptor, start: Descriptor) -> Descriptor:
    """The descriptor of a carry as it is between two runs of its loop. A size that the loop changes is unknown."""
    if carry.kind is Kind.LIST:
        return carry.but()
    return carry.but(shape=tuple(m if m == n else sizes.fresh() for m, n in zip(carry.shape, start.shape, strict=True)))
