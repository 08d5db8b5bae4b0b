"""Keeps a list that a loop appends to linear in time.

A runtime copies a loop's carry whenever it grows. So where a loop only writes to a list, and reads at most its last few
items, it carries just those. Each iteration's writes become scan outputs, and are applied to the list afterwards.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tostatic_runtime.ir import IF, Block, Dim, If, Loop, LoopCarry, Node, Value
from tostatic_runtime.ops.primitives.lists import list_get, list_put

from .arrays import iota, last_writes, length, reshape, shape, unsqueeze, zeros
from .graph import Wire, branch, constant, of_rank, op
from .lists import written

_FURTHEST_READ = 8

# The position and the item of each `list_put`, by its place in the program. The position is -1 if it did not run.
Writes = dict[int, tuple[Wire, Wire]]


class Log(NamedTuple):
    """What stands for a list inside such a loop."""

    writes: Writes
    recent: tuple[Wire, ...]  # its last items, from the end

    def put(self, key: int, position: Wire, item: Wire) -> Log:
        return Log({**self.writes, key: (position, item)}, (item, *self.recent)[: len(self.recent)])

    def record(self, ndim: int) -> Writes:
        return {key: (of_rank(position, 0), of_rank(item, ndim)) for key, (position, item) in self.writes.items()}


@dataclass
class ListUses:
    """All that a loop's body does with a list."""

    keys: dict[Node, int] = field(default_factory=dict)  # of each write in `Writes`, and of each read in `recent`
    puts: list[Node] = field(default_factory=list)
    gets: list[Node] = field(default_factory=list)
    skips: bool = False  # whether an iteration may leave a write out
    counter: int = 0  # the position of the carry that holds the list's length, if there are reads

    @property
    def needs_sizes(self) -> bool:
        return self.skips or bool(self.gets)

    def first_log(self, stack: Wire, count: Wire, sizes: Sequence[Any]) -> Log:
        """A skipped write still owes its scan output an item, and an item before the list's first is never read."""
        writes = {self.keys[put]: (constant(-1), zeros(stack.dtype, *sizes)) for put in self.puts if self.skips}
        if not self.gets:
            return Log(writes, ())
        depth = max(self.keys[get] for get in self.gets) + 1
        padded = op("Concat", zeros(stack.dtype, depth, *sizes), reshape(stack, length(stack), *sizes), axis=0)
        return Log(writes, tuple(op("Gather", padded, count + (depth - 1 - k)) for k in range(depth)))


def uses_of(loop: Loop, carry: LoopCarry) -> ListUses | None:
    """None unless a log can stand for the list that this carry holds."""
    body, uses, versions = loop.body, ListUses(), {carry.arg}
    if not _follow(body, versions, uses) or not uses.puts:
        return None
    if [each for each in loop.carries if each.next in versions] != [carry]:
        return None
    uses.keys, uses.skips = {put: k for k, put in enumerate(uses.puts)}, not set(body.nodes).issuperset(uses.puts)
    counters = (k for k, arg in enumerate(loop.args) if arg.type.known is not None)
    return uses if not uses.gets or any(_counts_items(loop, carry, k, uses) for k in counters) else None


def _joins(branch: Node) -> list[tuple[Value, ...]]:
    """Each result of an `if`, with what its blocks yield for it."""
    return [(result, *If(branch).choices(result)) for result in branch.outputs]


def _follow(block: Block, versions: set[Value], uses: ListUses) -> bool:
    for node in block.nodes:
        if node.op is list_put and node.inputs[0] in versions:
            versions.add(node.output)
            uses.puts.append(node)
        elif node.op is list_get and node.inputs[0] in versions and not node.errors:
            uses.gets.append(node)
        elif node.op is IF:
            if not all(_follow(inner, versions, uses) for inner in node.blocks):
                return False
            for output, *yielded in _joins(node):
                if versions.issuperset(yielded):
                    versions.add(output)
                elif not versions.isdisjoint(yielded):
                    return False
        elif not versions.isdisjoint(node.reads()):
            return False
    return True


def _counts_items(loop: Loop, carry: LoopCarry, counter: int, uses: ListUses) -> bool:
    """Whether it is proved that each write appends at this counter, and that each read is just before it."""
    lengths: dict[Value, Dim | None] = {carry.arg: loop.args[counter].type.known}

    def is_length(number: Value, items: Value) -> bool:
        return lengths.get(items) is not None and number.type.known == lengths[items]

    def measure(block: Block) -> None:
        for node in block.nodes:
            if node in uses.puts and is_length(node.inputs[1], node.inputs[0]):
                lengths[node.output] = node.inputs[1].type.known + 1  # type: ignore[operator]
            elif node.op is IF:
                for inner in node.blocks:
                    measure(inner)
                for (output, *lists), (count, *numbers) in itertools.product(_joins(node), repeat=2):
                    if all(map(is_length, numbers, lists)):
                        lengths[output] = count.type.known

    measure(loop.body)
    for get in uses.gets:
        end, position = lengths.get(get.inputs[0]), get.inputs[1].type.known
        distance = None if end is None or position is None else end - position
        if not isinstance(distance, int) or not 0 < distance <= _FURTHEST_READ:
            return False
        uses.keys[get] = distance - 1
    uses.counter = counter
    return is_length(loop.nexts[counter], carry.next)


def replayed(stack: Wire, writes: Writes) -> Wire:
    """`stack` after all the writes of a loop. Each wire of `writes` has a row for each iteration."""
    columns = list(zip(*(writes[key] for key in sorted(writes)), strict=True))

    def in_order(column: tuple[Wire, ...]) -> Wire:
        iterations = op("Concat", *(unsqueeze(wire, 1) for wire in column), axis=1)
        return reshape(iterations, length(iterations) * len(column), shape(iterations, 2))

    def apply() -> Wire:
        positions, rows = map(in_order, columns)
        needed = op("ReduceMax", positions, keepdims=0) + 1
        ran = op("Compress", iota(length(positions)), positions >= 0)
        positions = op("Gather", positions, ran)
        return written(stack, positions, op("Gather", rows, last_writes(positions, ran, needed)), needed)

    return branch(length(columns[0][0]) > 0, apply, lambda: stack)  # type: ignore[no-any-return]
