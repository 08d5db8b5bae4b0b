"""Batches branches and loops.

One whose test is uniform keeps its form, with batched values passing through it. One whose test is *divergent* runs its
blocks for all the rows under a mask, and each row then takes what it would have had:

    while x > 1:            active = X > 1
        x = x / 2           while any(active):
                                X = where(active, X / 2, X)
                                active = active & (X > 1)

`where` also keeps an inactive row's values, NaN or not, out of any gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ir import INT, Block, If, Kind, Loop, Node, Value, sources_of
from ...ops.primitives.conversion import cast, track
from ...ops.primitives.shapes import broadcast
from ...ops.staging.symbolic import Symbolic
from .builder import Batched, Unbatchable, chosen
from .profit import elements, is_light, is_worth_copying
from .row_loop import dim_of, length_of, stacked_type

if TYPE_CHECKING:
    from .batcher import Batcher


class _MoreBatched(Exception):
    """A loop's body has made a carry or the test batched, which was taken to be uniform."""


def _require_selectable(node: Node) -> None:
    """Rows that take different paths must agree in all that a descriptor says."""
    for target, sources in sources_of(node).items():
        if target.type.kind in (Kind.LIST, Kind.OBJECT) or any(source.type != target.type for source in sources):
            raise Unbatchable


def _among_active(batcher: Batcher, rows: Any) -> Any:
    return rows if batcher.mask is None else batcher.mask & rows


def _give(batcher: Batcher, old: Sequence[Value], new: Sequence[Value], are_batched: Sequence[bool]) -> None:
    """Let the results of a new region stand for those of the old one."""
    for was, value, is_batched in zip(old, new, are_batched, strict=True):
        value.type = stacked_type(was.type, dim_of(batcher.count.value)) if is_batched else was.type
        batcher.note(was, value, is_batched=is_batched)


def batch_branch(batcher: Batcher, branch: If) -> None:
    if batcher.is_batched(branch.condition):
        return _select(batcher, branch)
    arms, yields = [Block(), Block()], []
    for old, arm in zip(branch.node.blocks, arms, strict=True):
        with batcher.within(arm, batcher.mask):
            yields.append(batcher.run(old))
    are_batched = [any(isinstance(x, Batched) for x in pair) for pair in zip(*yields, strict=True)]
    for arm, found in zip(arms, yields, strict=True):
        with batcher.inside(arm):
            arm.yields = [(batcher.stacked(x) if on else x).value for x, on in zip(found, are_batched, strict=True)]
    batcher.imitate(branch.node)
    _give(batcher, branch.results, batcher.make_if(batcher.read(branch.condition).value, *arms), are_batched)


def _select(batcher: Batcher, branch: If) -> None:
    _require_selectable(branch.node)
    test: Any = batcher.read(branch.condition)
    then = _masked_arm(batcher, branch, branch.then, _among_active(batcher, test))
    otherwise = _masked_arm(batcher, branch, branch.otherwise, _among_active(batcher, ~test))
    for result, a, b in zip(branch.results, then, otherwise, strict=True):
        batcher.bind(result, chosen(test, a, b, result.type.ndim), is_batched=True)
        batcher.copied += elements(result)


def _masked_arm(batcher: Batcher, branch: If, arm: Block, mask: Any) -> list[Symbolic]:
    """What an arm yields in the rows of `mask`. Unless it is light and cannot fail, it runs only if there are any."""
    with batcher.within(Block(), mask) as taken:
        found = batcher.run(arm)
        if not (is_unguarded := is_light(arm)):
            taken.yields = [batcher.stacked(x).value for x in found]
    batcher.imitate(branch.node)
    if is_unguarded:
        batcher.block.nodes += taken.nodes
        return found
    outer = [batcher.read(value).value for value in branch.node.reads()]
    with batcher.inside(Block()) as skipped:
        skipped.yields = [_unused(batcher, value, outer) for value in arm.yields]
    return list(map(Symbolic, batcher.make_if(batcher.any_of(mask), taken, skipped)))


def _unused(batcher: Batcher, like: Value, outer: Sequence[Value]) -> Value:
    lengths = [length_of(dim, outer) for dim in like.type.shape]
    if any(length is None for length in lengths):
        raise Unbatchable
    zeros = broadcast(like.type.dtype.type(0), batcher.count, *lengths)
    return batcher.lift(track(zeros, tracking=like.type.tracking) if like.type.tracking else zeros)


def batch_loop(batcher: Batcher, loop: Loop) -> None:
    """Finds by a fixed point which carries are batched, and whether the test is."""
    batched = batcher.batched_carries.setdefault(loop.node, set())
    batched.update(carry.arg for carry in loop.carries if batcher.is_batched(carry.start))
    if batcher.is_batched(loop.limit) or batcher.is_batched(loop.condition):
        batched.add(loop.index)
    length, copied = len(batcher.block.nodes), batcher.copied
    while True:
        try:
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
        self.body = Block([Value(loop.index.type, name=loop.index.name)])
        batcher.imitate(loop.node)

    def build(self) -> None:
        batcher, loop = self.batcher, self.loop
        starts = self._as_carried(list(map(batcher.read, loop.starts)))
        with batcher.within(self.body, batcher.mask):
            condition, nexts = self._iteration()
            self.body.yields = [condition.value, *self._as_carried(nexts)]
        batcher.imitate(loop.node)
        limit, first = (batcher.read(value).value for value in (loop.limit, loop.condition))
        _give(batcher, loop.results, batcher.make_while(limit, first, starts, self.body), self.are_batched)

    def _as_carried(self, values: Sequence[Symbolic]) -> list[Value]:
        return [(self.batcher.stacked(x) if on else x).value for x, on in zip(values, self.are_batched, strict=True)]

    def _iteration(self) -> tuple[Symbolic, list[Symbolic]]:
        """Add the carries' arguments and the batched body. Gives the next condition and the next carries."""
        batcher, loop = self.batcher, self.loop
        batcher.note(loop.index, self.body.args[0], is_batched=False)
        _give(batcher, loop.args, [self.body.add_arg(arg.type, arg.name) for arg in loop.args], self.are_batched)
        found = batcher.run(loop.body)
        more = {arg for arg, x in zip(loop.body.args, found, strict=True) if isinstance(x, Batched)} - self.batched
        if more:
            self.batched |= more
            raise _MoreBatched
        batcher.imitate(loop.node)
        return found[0], found[1:]


class _MaskedLoop(_UniformLoop):
    """A loop that goes on while any row does.

    A carry such as a counter is the same in all the active rows, and stays uniform in the body. A second carry then
    keeps the value with which each row left.
    """

    def build(self) -> None:
        batcher, loop = self.batcher, self.loop
        _require_selectable(loop.node)
        limit, condition, *given = map(batcher.read, loop.node.inputs)
        active = _among_active(batcher, self._below_limit(0, batcher.stacked(condition)))
        if isinstance(limit, Batched):
            limit = cast(np.max(np.where(active, limit, 0)), dtype=INT, kind=Kind.WEAK)
        kept = [batcher.stacked(x).value for x, on in zip(given, self.are_batched, strict=True) if not on]
        inputs = limit.value, batcher.any_of(active), [active.value, *self._as_carried(given), *kept]
        mask = Symbolic(self.body.add_arg(active.type, "active"))
        with batcher.within(self.body, mask):
            self.body.yields = self._masked_iteration(mask)
        _, *results = batcher.make_while(*inputs, self.body)
        spare = iter(results[len(given) :])
        finals = [result if on else next(spare) for result, on in zip(results, self.are_batched, strict=False)]
        _give(batcher, loop.results, finals, [True] * len(finals))

    def _below_limit(self, index: Any, goes_on: Any) -> Any:
        limit: Any = self.batcher.read(self.loop.limit)
        return goes_on & (limit > index) if isinstance(limit, Batched) else goes_on

    def _masked_iteration(self, active: Any) -> list[Value]:
        batcher, rows = self.batcher, dim_of(self.batcher.count.value)
        condition, nexts = self._iteration()
        carried, kept = [], []
        for arg, new, is_batched in zip(self.loop.args, nexts, self.are_batched, strict=True):
            old = batcher.read(arg).value if is_batched else self.body.add_arg(stacked_type(arg.type, rows), arg.name)
            updated = chosen(active, new, old, arg.type.ndim).value
            carried.append(updated if is_batched else new.value)
            kept += [] if is_batched else [updated]
            batcher.copied += elements(arg)
        batcher.checked = False
        following = self._below_limit(Symbolic(self.body.args[0]) + 1, active & condition)
        return [batcher.any_of(following), following.value, *carried, *kept]
