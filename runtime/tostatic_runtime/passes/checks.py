"""Bounds checks as nodes of their own, and the elimination of the checks that range analysis proves.

    for i in range(len(x)):      for i in range(len(x)):          for i in range(len(x)):
        y[i] = x[i]                  bounds_check(i, len(x))          v = x[i]  (unchecked)
                                     v = x[i]  (unchecked)            bounds_check(i, len(y))
                                     bounds_check(i, len(y))          y[i] = v  (unchecked)
                                     y[i] = v  (unchecked)

A check that has passed is a fact for those after it. Once the loop above has ended, 0 and `len(x) - 1` are known to be
in range for `y`, provided that the loop ran. That proves the checks of a later loop over the same indices, such as its
gradient, whose file cannot be trusted to leave them out.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..analysis.integers import has_polynomial, polynomial
from ..analysis.iterations import IterationContext
from ..analysis.nesting import Nesting
from ..analysis.ranges import Ranges
from ..errors import IntegerLimitError
from ..ir import WHILE, Block, Dim, Edits, Loop, Node, Replacement, Rewriter, Value, rewrite_nodes, sizes
from ..ir.sizes import atom_of
from ..ops.primitives.indexing import bounds_check, fill, index, key_operands, update
from ..ops.primitives.shapes import size
from ..ops.primitives.stores import store
from ..ops.staging.replacing import staged_for

_MOST_FACTS = 16  # for each length; a check at run time costs less than a long search


def expand_checks(body: Block) -> None:
    """Split each subscript that can raise nothing but IndexError into `bounds_check`s and the unchecked op."""
    subscripts = {node for node in body.walk() if node.op in (index, update, store) and node.errors == (IndexError,)}
    if not subscripts:
        return
    lengths = _Lengths(body)
    rewrite_nodes(body, lambda node: _expanded(node, lengths) if node in subscripts else None)
    lengths.insert(body)


def _expanded(node: Node, lengths: _Lengths) -> list[Node]:
    array, key = node.inputs[0], fill(node.attrs["key"], key_operands(node))
    with staged_for(node) as staging:
        for axis, (entry, dim) in enumerate(zip((x for x in key if x is not None), array.type.shape, strict=True)):
            if isinstance(entry, Value) or (type(entry) is int and not isinstance(dim, int)):
                bounds_check(entry, dim if isinstance(dim, int) else lengths.of(array, axis), axis=axis)
    node.checked = False
    return [*staging.block.nodes, node]


class _Lengths:
    """Takes each size from the earliest array that has it, as soon as that is defined, so no array lives longer."""

    def __init__(self, body: Block) -> None:
        self.nesting = Nesting([body])
        self.found: dict[Value, dict[int, Node]] = defaultdict(dict)

    def of(self, array: Value, axis: int) -> Value:
        array, axis = self.nesting.size_origin(array, axis)
        if axis not in self.found[array]:
            node = self.found[array][axis] = Node(size, [array], {"axis": axis})
            node.add_output(size.infer(array.type, axis=axis))
        return self.found[array][axis].output

    def insert(self, body: Block) -> None:
        edits = Edits()
        for block in body.walk_blocks():
            for array in filter(self.found.__contains__, block.own_values()):
                place = edits.after[array.producer] if array.producer else edits.at_start[block]
                place += self.found[array].values()
        edits.apply(body.walk_blocks())


def remove_proved_checks(body: Block) -> None:
    """Drop the `bounds_check`s that cannot fail, and mark as unchecked the arithmetic that cannot overflow."""
    if any(node.op is bounds_check or _may_overflow(node) for node in body.walk()):
        _CheckProver(body).block(body)


def _may_overflow(node: Node) -> bool:
    return node.op.on_integers is not None and node.errors == (IntegerLimitError,) and has_polynomial(node)


class _InRange(NamedTuple):
    """An index that is in range for some length, if each of `conditions` is at least 0."""

    position: Dim
    conditions: tuple[Dim, ...] = ()


class _CheckProver(Rewriter):
    def __init__(self, body: Block) -> None:
        super().__init__()
        self.ranges = Ranges()
        self.context = IterationContext(Nesting([body]), self.ranges)
        self.facts: ChainMap[Dim, tuple[_InRange, ...]] = ChainMap()  # by length, the latest first
        self.running: list[Dim] = []  # `limit - 1` of each enclosing loop, which is at least 0 since the loop runs

    def rewrite(self, node: Node) -> Replacement | None:
        if node.op is bounds_check:
            return [] if self._is_redundant(*map(self.context.polynomial, node.inputs)) else None
        if node.op is WHILE:
            self._loop(Loop(node))
        elif node.blocks:
            for block in node.blocks:
                self._learnt_in(block)
        elif node.op is size or has_polynomial(node):
            self.context.polynomial(node.output)  # now, so that it rests on no assumption of an inner scope
            node.checked = node.checked and not (_may_overflow(node) and self._fits(node))
        return None

    def _fits(self, node: Node) -> bool:
        result = polynomial(node, list(map(self.context.polynomial, node.inputs)), self.ranges)
        return result is not None and self.ranges.is_exact(result)

    def _is_redundant(self, position: Dim, length: Dim) -> bool:
        """If it is not, it becomes a fact."""
        proves, facts = self.ranges.proves, self.facts.get(length, ())
        if _InRange(position) in facts:
            return True

        def is_beyond(sign: int) -> bool:
            return any(proves(sign * (x.position - position)) and all(map(self._holds, x.conditions)) for x in facts)

        if (proves(length - 1 - position) or is_beyond(1)) and (
            proves(position) or proves(position + length) or is_beyond(-1)
        ):
            return True
        self._learn(length, _InRange(position))
        return False

    def _holds(self, condition: Dim) -> bool:
        return any(self.ranges.proves(condition - least) for least in [*self.running, 0])

    def _learn(self, length: Dim, fact: _InRange) -> None:
        self.facts[length] = tuple(dict.fromkeys([fact, *self.facts.get(length, ())]))[:_MOST_FACTS]

    def _learnt_in(self, block: Block) -> list[tuple[Dim, _InRange]]:
        """Visit a block. Returns the facts that hold at its end and not before it."""
        self.facts = self.facts.new_child()
        self.block(block)
        inner, self.facts = self.facts.maps[0], self.facts.parents
        return [(n, fact) for n, facts in inner.items() for fact in facts[::-1] if fact not in self.facts.get(n, ())]

    def _loop(self, loop: Loop) -> None:
        limit, whole_limit = self.context.limit(loop), self.context.polynomial(loop.limit)
        with self.ranges.scope():
            if whole_limit != limit and atom_of(whole_limit):  # `max(n, 0)` is `n` while the loop runs
                self.ranges.assume(whole_limit, upper=[limit])
            counter = self.context.polynomial(loop.index)
            self.running.append(limit - 1)
            learnt = self._learnt_in(loop.body)
            self.running.pop()
        for length, fact in learnt if loop.is_counted else ():
            for instance in _at_both_ends(fact, counter, limit):
                self._learn(length, instance)


def _at_both_ends(fact: _InRange, counter: Dim, limit: Dim) -> Iterator[_InRange]:
    """What a fact of every iteration of a counted loop says of the first and of the last."""
    for end in (0, limit - 1):
        position, *conditions = (sizes.substitute(x, counter, end) for x in (fact.position, *fact.conditions))
        unproved = tuple(x for x in dict.fromkeys([*conditions, limit - 1]) if not sizes.is_nonnegative(x))
        if not any(isinstance(x, int) for x in unproved):
            yield _InRange(position, unproved)
