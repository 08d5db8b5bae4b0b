"""Batches a loop. One whose test is uniform keeps its form. One whose test is divergent goes on while any row does:

    while x > 1:            active = X > 1
        x = x / 2           while any(active):
                                X = where(active, X / 2, X)
                                active = active & (X > 1)

That would make every row pay for the slowest. So it runs in *rounds*: once the inactive rows have wasted about what it
costs to drop them, they are dropped, and the rest go on as a smaller batch (stream compaction).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ir import INT, MAX_INT, Block, Descriptor, Kind, Loop, Value, loop_block, sizes
from ...ops.primitives.conversion import cast
from ...ops.primitives.indexing import gather, nonzero, scatter
from ...ops.primitives.shapes import iota
from ...ops.staging.symbolic import Symbolic
from .branches import require_selectable
from .builder import Batched, Unbatchable, any_of, chosen
from .profit import elements, is_worth_copying, waste_per_round

if TYPE_CHECKING:
    from .batcher import Batcher


class _MoreBatched(Exception):
    """A loop's body has made a carry or the test batched, which was taken to be uniform."""


def batch_loop(batcher: Batcher, loop: Loop) -> None:
    """Finds by a fixed point which carries are batched, and whether the test is."""
    batched = batcher.batched_carries.setdefault(loop.node, set())
    batched.update(carry.arg for carry in loop.carries if batcher.is_batched(carry.start))
    if batcher.is_batched(loop.limit) or batcher.is_batched(loop.condition):
        batched.add(loop.index)
    length, copied = len(batcher.block.nodes), batcher.copied
    while True:
        try:
            batcher.imitate(loop.node)
            (_MaskedLoop if loop.index in batched else _UniformLoop)(batcher, loop, batched).build()
            break
        except _MoreBatched:
            batcher.block.nodes[length:], batcher.copied = [], copied
    if not is_worth_copying(batcher.copied - copied, loop.body):
        raise Unbatchable
    batcher.copied = copied


class _UniformLoop:
    """A loop that all the rows leave together."""

    def __init__(self, batcher: Batcher, loop: Loop, batched: set[Value]) -> None:
        self.batcher, self.loop, self.batched = batcher, loop, batched
        self.are_batched = [arg in batched for arg in loop.args]

    def build(self) -> None:
        batcher, loop = self.batcher, self.loop
        limit, first, *given = map(batcher.read, loop.node.inputs)
        starts = batcher.as_passed(given, self.are_batched)
        with batcher.within(Block([Value(arg.type, name=arg.name) for arg in loop.body.args]), batcher.mask) as body:
            condition, *nexts = self._iteration(body.args)
            body.yields = [condition.value, *batcher.as_passed(nexts, self.are_batched)]
        batcher.take(loop.results, batcher.make_while(limit.value, first.value, starts, body), self.are_batched)

    def _iteration(self, args: Sequence[Value]) -> list[Symbolic]:
        """Add the batched body, for this index and these carries. Gives the next condition and the next carries."""
        batcher, loop = self.batcher, self.loop
        batcher.take(loop.body.args, args, [False, *self.are_batched])
        found = batcher.run(loop.body)
        if more := {arg for arg, x in zip(loop.body.args, found, strict=True) if isinstance(x, Batched)} - self.batched:
            self.batched |= more
            raise _MoreBatched
        batcher.imitate(loop.node)
        return found


class _MaskedLoop(_UniformLoop):
    """A loop that rows leave one by one.

    Its *state* is the mask, each carry's latest value in each row, and then the index and the carries that are the same
    in all the active rows. Those, such as a counter, stay uniform in the body.
    """

    most_waste: int | None  # the idle iterations for each row after which a round ends; None if there is one round

    def build(self) -> None:
        batcher, loop = self.batcher, self.loop
        require_selectable(loop.node)
        given = list(map(batcher.read, loop.starts))
        active = batcher.among_active(self._below_limit(0, batcher.stacked(batcher.read(loop.condition))))
        per_row = [active.value, *(batcher.stacked(x).value for x in given)]
        shared = [batcher.const(0), *(x.value for x in self._uniform(given))]
        read = list(filter(batcher.is_batched, dict.fromkeys([loop.limit, *loop.body.free_values()])))
        self.most_waste = waste_per_round(loop, batcher.count.value, read)
        if self.most_waste is None:
            (_, *finals), _ = self._round(per_row, shared)
        else:
            finals = self._in_rounds(per_row, shared, read)
        for result, final in zip(loop.results, finals, strict=True):
            batcher.bind(result, final, is_batched=True)

    def _uniform(self, carries: Sequence[Any]) -> list[Any]:
        return [x for x, is_batched in zip(carries, self.are_batched, strict=True) if not is_batched]

    def _below_limit(self, index: Any, goes_on: Any) -> Any:
        limit = self.loop.limit
        return goes_on if limit.constant == MAX_INT else goes_on & (self.batcher.read(limit) > index)

    def _make(self, goes_on: Value, starts: Sequence[Value], body: Block) -> list[Value]:
        self.batcher.finite = not self.loop.must_run
        return self.batcher.make_while(self.batcher.const(MAX_INT), goes_on, starts, body)

    def _round(self, per_row: list[Value], shared: list[Value]) -> tuple[list[Value], list[Value]]:
        """The state when no row is active, or the inactive ones have wasted enough."""
        batcher, starts = self.batcher, [*per_row, *shared, self.batcher.const(0)]
        body = loop_block([value.type.but() for value in starts])
        _, active, *others, wasted = map(Symbolic, body.args)
        with batcher.within(body, active):
            following, *nexts = self._masked_iteration(others[: len(per_row) - 1], others[len(per_row) - 1 :])
            goes_on, batcher.checked = Symbolic(any_of(following)), False
            if self.most_waste is not None:
                left = cast(np.sum(following), dtype=INT, kind=Kind.WEAK)
                wasted = wasted + (batcher.count - left)
                goes_on = (left > 0) & (wasted <= self.most_waste * batcher.count)
            body.yields = [x.value for x in (goes_on, following, *nexts, wasted)]
        results = self._make(any_of(Symbolic(per_row[0])), starts, body)
        return results[: len(per_row)], results[len(per_row) : -1]

    def _masked_iteration(self, latest: Sequence[Symbolic], shared: Sequence[Symbolic]) -> list[Any]:
        """The next state."""
        batcher, active, (index, *uniform) = self.batcher, self.batcher.mask, shared
        carries = [own if on else uniform.pop(0) for own, on in zip(latest, self.are_batched, strict=True)]
        condition, *nexts = self._iteration([x.value for x in (index, *carries)])
        updated = [chosen(active, new, old, old.ndim - 1) for new, old in zip(nexts, latest, strict=True)]
        batcher.copied += sum(map(elements, self.loop.args))
        batcher.checked = False
        return [self._below_limit(index + 1, active & condition), *updated, index + 1, *self._uniform(nexts)]

    def _in_rounds(self, per_row: list[Value], shared: list[Value], read: Sequence[Value]) -> list[Value]:
        """Each row's last carries. A round has its own rows' positions and state, and their parts of what is `read`."""
        batcher = self.batcher
        narrowed = [iota(batcher.count).value, *per_row, *(batcher.read(value).value for value in read)]
        body = loop_block([*_with_other_rows(narrowed), *(value.type.but() for value in [*shared, *per_row[1:]])])
        number, *args = body.args
        (rows, *own), given, finals = _split(args, len(narrowed), len(shared))
        parts = own[len(per_row) :]
        with batcher.within(body, None), batcher.on_other_rows(rows, dict(zip(read, parts, strict=True))):
            state, passed = self._round(own[: len(per_row)], given)
            batcher.checked = False
            finals = batcher.branch(  # The first round has all the rows, and is often the only one.
                (Symbolic(number) == 0).value,
                lambda: state[1:],
                lambda: [scatter(old, new, rows).value for old, new in zip(finals, state[1:], strict=True)],
            )
            (left,) = nonzero(state[0])
            kept = [gather(value, left).value for value in (rows, *state, *parts)]
            body.yields = [(left.shape[0] > 0).value, *kept, *passed, *finals]
        results = self._make(batcher.const(True), [*narrowed, *shared, *per_row[1:]], body)
        return results[len(narrowed) + len(shared) :]


def _with_other_rows(batched: Sequence[Value]) -> list[Descriptor]:
    count = sizes.fresh()
    return [value.type.but(shape=(count, *value.type.shape[1:])) for value in batched]


def _split(values: list[Value], first: int, second: int) -> tuple[list[Value], list[Value], list[Value]]:
    return values[:first], values[first : first + second], values[first + second :]
