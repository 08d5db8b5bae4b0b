"""The forward half of checkpointing: once a loop has spent its share, it takes snapshots and drops its residuals.

It gains a cold branch at the end of its body. There its counters go back to what they were before the iteration, so
the next one overwrites the same slots. Snapshots are `stride` iterations apart. When there are too many, every other
one goes and the stride doubles, so the number of iterations need not be known.

What the loop only reads is kept once, after it. So is a history, as in `u[t + 1] = step(u[t])`: the replay reads
`u[t]` from the array that the loop leaves, and no snapshot holds `u`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir import INT, Block, Loop, LoopCarry, Node, Value, clone_node, rename_in, weak
from ...ops.primitives.lists import list_get, list_put
from ...ops.primitives.memory import over_budget
from ...ops.staging.symbolic import Symbolic
from ..residuals.storage import AddedCarry, ResidualStorage
from . import schedule
from .replay import KeptNodes, new_staging, replay_of, trim
from .schedule import Number, Pace, larger, select


class Summary(NamedTuple):
    """What an execution that took snapshots leaves for the backward pass. Each field has a stack."""

    top: Any  # the slot after its last snapshot
    end: Any  # its number of iterations
    window: Any  # the most iterations to replay and reverse at once
    spare: Any  # the most snapshots to add


@dataclass(frozen=True)
class SnapshotLoop:
    """A forward loop that takes snapshots. The stacks are top-level values."""

    replay: Node  # a loop that fills the residual stacks, and carries only what that needs
    stacks: dict[Value, Value]  # for arguments of `replay`: the forward stack that each stands for
    counters: list[Value]  # the arguments of `replay` that start at 0
    state: dict[Value, Value]  # for its other arguments: the stack of snapshots
    invariants: dict[Value, Value]  # for the inner values and the histories that it reads: a stack, like a summary's
    positions: Value  # how many iterations came before each snapshot
    summaries: Summary  # by the slot of an execution's first snapshot
    count: Value  # of the slots that are in use


class _Progress(NamedTuple):
    """The schedule's own carries."""

    first: Any  # one more than the slot of this execution's first snapshot; 0 until it has taken one
    top: Any
    stride: Any
    due: Any  # the position of the next snapshot
    room: Any  # in bytes
    largest: Any  # the most bytes that an iteration has stored
    size: Any  # of the last snapshot
    end: Any


def any_dropped(loops: Iterable[SnapshotLoop]) -> Any:
    """Whether the forward run of any of these loops has dropped residuals."""
    return sum(Symbolic(loop.count) for loop in loops) > 0


def add_snapshots(
    storage: ResidualStorage, loop: Loop, kept: KeptNodes, history_reads: Mapping[Value, Value], allowance: Value
) -> SnapshotLoop:
    """The loops inside it must have had their turn."""
    return _SnapshotAdder(storage, loop, kept, history_reads).add(Symbolic(allowance))


class _SnapshotAdder:
    def __init__(self, storage: ResidualStorage, loop: Loop, kept: KeptNodes, reads: Mapping[Value, Value]) -> None:
        self.storage, self.loop, self.builder = storage, loop, new_staging(loop.node)
        self.stacks = {self._carry(x).arg: x.final for x in storage.stacks if loop.node in x.after}
        self.tallies = [self._carry(x) for x in storage.tallies if loop.node in x.after]
        self.counters = [*(self._carry(x) for x in storage.counters if loop.node in x.after), *self.tallies]
        self.copies: dict[Value, Value] = {}
        histories = {value: self._history(arg) for value, arg in reads.items()}
        self.replay = self._replay(kept, histories)
        # For the values of the replay that a snapshot gives: what they are at the end of a forward iteration.
        counters, args = {carry.arg for carry in self.counters}, set(Loop(self.replay).args)
        carries = [carry for carry in loop.carries if carry.arg not in counters and carry.arg not in self.stacks]
        self.state = {self.copies[carry.arg]: carry.next for carry in carries if self.copies[carry.arg] in args}
        free = Loop(self.replay).body.free_values()
        self.invariants = [x for x in free if storage.nesting.is_inner(x) or x in histories.values()]

    def _history(self, arg: Value) -> Value:
        result = self.loop.carry_of(arg).result
        return result if self.storage.nesting.is_inner(result) else self.storage.private(result)

    def _carry(self, added: AddedCarry) -> LoopCarry:
        return self.loop.carry_of(added.after[self.loop.node])

    def _replay(self, kept: KeptNodes, histories: Mapping[Value, Value]) -> Node:
        (node,) = replay_of([self.loop.node], kept, self.copies)
        for value, history in histories.items():
            if read := self.copies[value].producer:
                read.inputs[0] = history
        body, builder = Loop(node).body, new_staging(node)
        constants = [x for x in body.free_values() if x.producer and x.constant is not None]
        renamed: dict[Value, Value] = {}
        Loop(node).next_condition = builder.const(True)
        body.nodes[:0] = [*builder.block.nodes, *(clone_node(x.producer, renamed) for x in constants if x.producer)]
        rename_in(body, renamed)
        trim(Block([], [node], [self.copies[self.loop.carry_of(arg).result] for arg in self.stacks]))
        return node

    def add(self, allowance: Symbolic) -> SnapshotLoop:
        storage, loop = self.storage, self.loop
        self.allowance, self.pace = allowance, self._pace(allowance)
        snapshots = [storage.idle_stack(loop, x.type) for x in self.state]
        invariants = {x: storage.idle_stack(loop, x.type) for x in self.invariants}
        positions, *summaries = (storage.idle_stack(loop, weak(INT)) for _ in range(1 + len(Summary._fields)))
        top, tally = storage.idle_count(loop, storage.counters), storage.idle_count(loop, storage.tallies)
        own = {name: storage.idle_local(loop, name) for name in _Progress._fields if name != "top"}
        progress = _Progress(top=self._carry(top), **own)
        self._add_branch([*map(self._carry, [positions, *snapshots])], progress, self._carry(tally))
        last = _Progress._make(Symbolic(x.result) for x in progress)
        self._summarise([*map(self._carry, [*summaries, *invariants.values()])], last)
        args = set(Loop(self.replay).args)
        return SnapshotLoop(
            self.replay,
            {self.copies[arg]: final for arg, final in self.stacks.items()},
            [self.copies[carry.arg] for carry in self.counters if self.copies[carry.arg] in args],
            {value: stack.final for value, stack in zip(self.state, snapshots, strict=True)},
            {value: stack.final for value, stack in invariants.items()},
            positions.final,
            Summary._make(stack.final for stack in summaries),
            top.final,
        )

    def _count(self) -> Number | None:
        return schedule.as_int(self.loop.limit) if self.loop.is_counted else None

    def _pace(self, allowance: Symbolic) -> Pace:
        if self.loop.node.recomputed:
            return Pace(0)
        loop, builder = self.loop, new_staging(self.loop.node)
        with builder.active():
            pace = Pace.within(allowance, self._count())
        self.storage.insert_beside(loop, builder.block, after=False)
        return pace

    def _add_branch(self, lists: Sequence[LoopCarry], progress: _Progress, tally: LoopCarry) -> None:
        builder, loop = self.builder, self.loop
        carries, old = [*self.counters, *lists, *progress, tally], _Progress._make(Symbolic(x.arg) for x in progress)
        with builder.active():
            done, was_cold = Symbolic(loop.index) + 1, old.first > 0
            spent = sum(Symbolic(x.next) - Symbolic(x.start) for x in self.tallies)
            size = schedule.stacked_bytes([loop.index, *self.state.values()])
            once = self._invariant_bytes()

            def cold() -> list[Value]:
                counts = [select(was_cold, Symbolic(x.arg), Symbolic(x.next)) for x in self.counters]
                new = self._after_iteration(old, was_cold, done, spent, size)
                stacks, new = self._snapshot_if_due([Symbolic(x.arg) for x in lists], new)
                added = (new.top - old.top) * size + select(was_cold, 0, once)
                return [*map(builder.lift, [*counts, *stacks, *new, Symbolic(tally.arg) + added])]

            least = Pace(0) if loop.node.recomputed else Pace.of_snapshots(size, once, self._count())
            gains = (spent > size) & least.is_exceeded(spent, done)
            is_cold = over_budget(was_cold | (self.pace.is_exceeded(spent, done) & gains))
            results = builder.branch(builder.lift(is_cold), cold, lambda: [carry.next for carry in carries])
        loop.body.nodes += builder.block.nodes
        self.storage.nesting.define(loop.body, *builder.block.own_values())
        for carry, result in zip(carries, results, strict=True):
            loop.set_carry(carry, next=result)

    def _invariant_bytes(self) -> Number:
        """A history at the top level is held anyway."""
        inner = filter(self.storage.nesting.is_inner, self.invariants)
        return schedule.stacked_bytes(self.loop.carry_of(x).next if x in self.loop.results else x for x in inner)

    def _after_iteration(self, old: _Progress, was_cold: Any, done: Number, spent: Number, size: Number) -> _Progress:
        room = select(was_cold, old.room, schedule.room_left(self.allowance, spent))
        least = schedule.even_stride(schedule.as_int(self.loop.limit), size, room) if self.loop.is_counted else 1
        return old._replace(
            first=select(was_cold, old.first, old.top + 1),
            stride=larger(old.stride, least),
            due=larger(old.due, done),
            room=room,
            largest=larger(old.largest, sum(Symbolic(x.next) - Symbolic(x.arg) for x in self.tallies)),
            size=size,
            end=done,
        )

    def _snapshot_if_due(self, stacks: list[Symbolic], now: _Progress) -> tuple[list[Symbolic], _Progress]:
        builder = self.builder

        def take() -> list[Value]:
            base = now.first - 1
            thins = schedule.should_thin(count := now.top - base, now.size, now.stride * now.largest, now.room)

            def move(j: Symbolic, *lists: Symbolic) -> list[Symbolic]:
                return [list_put(items, base + j, list_get(items, base + 2 * j)) for items in lists]

            thinned = builder.repeat(select(thins, count // 2, 0), stacks, move)
            slot, stride = select(thins, base + count // 2, now.top), select(thins, 2 * now.stride, now.stride)
            filled = [list_put(x, slot, item) for x, item in zip(thinned, [now.end, *self.state.values()], strict=True)]
            return [*map(builder.lift, [slot + 1, stride, now.end + stride, *filled])]

        def skip() -> list[Value]:
            return [*map(builder.lift, [now.top, now.stride, now.due, *stacks])]

        top, stride, due, *lists = map(Symbolic, builder.branch(builder.lift(now.end == now.due), take, skip))
        return lists, now._replace(top=top, stride=stride, due=due)

    def _summarise(self, stacks: Sequence[LoopCarry], last: _Progress) -> None:
        """After the loop, so that an execution without snapshots pays for one test."""
        builder, inner = new_staging(self.loop.node), [Value(x.result.type, self.loop.node) for x in stacks]

        def write() -> list[Value]:
            top = select(last.due - last.stride == last.end, last.top - 1, last.top)  # One at the end is of no use.
            window, spare = (
                schedule.window_length(last.room, last.largest),
                schedule.spare_snapshots(last.room, last.size),
            )
            fields = zip(inner, [*Summary(top, last.end, window, spare), *self.invariants], strict=True)
            return [list_put(stack, last.first - 1, field).value for stack, field in fields]

        with builder.active():
            builder.branch(builder.lift(last.first > 0), write, lambda: inner)
        branch = builder.block.nodes[-1]
        branch.outputs = [carry.result for carry in stacks]
        for carry, own in zip(stacks, inner, strict=True):
            self.loop.set_carry(carry, result=own)
            carry.result.producer = branch
        self.storage.insert_beside(self.loop, builder.block, after=True)
