"""Dependence analysis: whether one iteration of a loop may touch an element that another one writes.

In SSA a loop writes to an array by carrying it through a chain of `update` nodes. So the test follows that chain, and
puts each write and each access through the overlap test, in two iteration contexts. For example:

    for i in range(1, n):
        for j in range(m):
            y[i, j] = y[i - 1, j] * x[i, j]

For the inner loop, one context has the indices `(i, j)`, and a later one has `(i, j2)` with `j2 >= j + 1`. Any two
accesses are proved to differ on the second axis, so that loop carries no dependence. For the outer loop the later
context has `(i2, j2)`, with `i2 >= i + 1` and any `j2`. The write to row `i` misses the write to row `i2`, but is not
proved to miss the read of row `i2 - 1`, which is a flow dependence.

The test is sound and incomplete: a dependence that it reports may never occur, but it misses none.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir import IF, WHILE, Block, If, Loop, LoopCarry, Node, Value, view_of
from ..ops.primitives.indexing import index, update
from .accesses import are_disjoint
from .integers import induction_step
from .iterations import IterationContext
from .nesting import Nesting
from .ranges import Ranges


class DependenceKind(enum.Enum):
    FLOW = "a later iteration may read what this one writes"
    ANTI = "a later iteration may overwrite what this one reads"
    OUTPUT = "a later iteration may overwrite what this one writes"
    RECURRENCE = "a carry is computed anew, as a running total is"
    CONTROL = "an iteration may end the loop"
    EFFECT = "an effect must keep its order"


class Dependence(NamedTuple):
    """A reason why `source`, in one iteration, must run before `sink` in a later one. Either may be unknown."""

    kind: DependenceKind
    carry: LoopCarry | None = None
    source: Node | None = None
    sink: Node | None = None


class WriteChain(NamedTuple):
    """How an array comes from an earlier one, `origin`, by nothing but writes to parts of it."""

    origin: Value
    writes: list[Node]  # the `update` nodes that may run on the way, at any depth
    states: list[Value]  # the values that the array takes after `origin`, at any depth


class DependenceTest:
    """Answers for the blocks of one nesting. The accesses that it is asked about run in the context `now`."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting, self.now = nesting, IterationContext(nesting, Ranges())

    def carried_by(self, loop: Loop) -> Iterator[Dependence]:
        """The loop-carried dependences. If there are none, the iterations may run in any order, or all at once.

        Each carry is then invariant, or an induction variable, or an array that the iterations can write to in place.
        To keep the order of errors is left to the caller.
        """
        if not loop.is_counted:
            yield Dependence(DependenceKind.CONTROL)
        yield from (Dependence(DependenceKind.EFFECT, None, node, node) for node in loop.body.walk() if node.op.effect)
        for carry in loop.carries:
            if induction_step(carry) is None:
                yield from self._through(loop, carry)

    def misses(self, access: Node, others: Iterable[Node], when: IterationContext) -> bool:
        """Whether an access is proved to share no element with any of the others, which run in the context `when`."""
        return all(are_disjoint(self.now.spans(access), when.spans(other), when.ranges) for other in others)

    def write_chain(self, array: Value, block: Block, stop: Value | None = None) -> WriteChain:
        """Goes back through a block's writes to an array as far as it can, or to `stop`."""
        writes: list[Node] = []
        states: list[Value] = []
        while array is not stop and self._is_in(block, array) and (step := self._last_step(array)):
            writes += step.writes
            states += [array, *step.states]
            array = step.origin
        return WriteChain(array, writes, states)

    def chain_between(self, start: Value, end: Value) -> WriteChain | None:
        """The chain from `start` to `end` in the block of `start`. None if `end` is made in any other way."""
        chain = self.write_chain(end, self.nesting.block_of(start), start)
        return chain if chain.origin is start else None

    def _is_in(self, block: Block, value: Value) -> bool:
        return value in self.nesting and self.nesting.block_of(value) is block

    def _last_step(self, array: Value) -> WriteChain | None:
        """The part of a chain that the producer of `array` makes."""
        node = array.producer
        if node and node.op is update:
            return WriteChain(node.inputs[0], [node], [])
        if node and node.op is WHILE:
            carry = Loop(node).carry_of(array)
            inner = self.chain_between(carry.arg, carry.next)
            return WriteChain(carry.start, inner.writes, [carry.arg, *inner.states]) if inner else None
        if node and node.op is IF:
            a, b = map(self.write_chain, If(node).choices(array), node.blocks)
            return WriteChain(a.origin, a.writes + b.writes, a.states + b.states) if a.origin is b.origin else None
        return None

    def _through(self, loop: Loop, carry: LoopCarry) -> Iterator[Dependence]:
        chain = self.chain_between(carry.arg, carry.next)
        if chain is None:
            yield Dependence(DependenceKind.RECURRENCE, carry, carry.next.producer)
        if chain is None or not chain.writes:
            return
        reads, states, later = [], {carry.arg, *chain.states}, self.now.later_iteration(loop)
        for node in loop.body.walk():
            if not states.isdisjoint(_read_whole(node, states)):
                yield Dependence(DependenceKind.FLOW, carry, None, node)
            elif node.op is index and node.inputs[0] in states:
                reads.append(node)
        for kind, sources, sinks in (
            (DependenceKind.OUTPUT, chain.writes, chain.writes),
            (DependenceKind.FLOW, chain.writes, reads),
            (DependenceKind.ANTI, reads, chain.writes),
        ):
            pairs = itertools.product(sources, sinks)
            yield from (Dependence(kind, carry, a, b) for a, b in pairs if not self.misses(a, [b], later))


def _read_whole(node: Node, states: set[Value]) -> list[Value]:
    """The values of which a node may read any element. To hand one of the `states` on to the next is no read."""
    if node.blocks:
        view = view_of(node)
        return [*view.controls(), *(source for source, target in view.flows() if target not in states)]
    if node.op is index or (node.op is update and node.output in states):
        _, *others = node.inputs
        return others
    return node.inputs if node.op.reads_elements else []
