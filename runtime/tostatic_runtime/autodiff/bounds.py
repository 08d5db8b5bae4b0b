"""Proves inequalities between the integers that a nest of counted loops computes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from ..ir import INT, WHILE, Block, Dim, Kind, Node, Size, Value, sizes
from ..ir.sizes import Atom, terms_of
from ..ops.primitives.shapes import size

Owners = dict[Block, tuple[Node, Block]]  # for each inner block, its node and the block round that

# On Python ints, which raise rather than wrap.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "cast": lambda x: x,
}
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "max": max,
    "min": min,
    "slice": lambda n, start, stop, step: len(range(n)[start : stop : step or 1]),
}


class Moment:
    """One run of some nested blocks, which gives each of their integers as a polynomial in loop indices."""

    def __init__(self, home: dict[Value, Block], owners: Owners) -> None:
        self._home, self._owners = home, owners
        self._ranges: list[tuple[Size, Dim, Dim]] = []  # an index and its bounds, which name only those before it
        self._values: dict[Value, Dim] = {}
        self._shared: tuple[Moment, Block] | None = None  # what `within` was asked of

    def within(self, block: Block) -> Moment:
        """Any moment in the same run of `block`."""
        other = Moment(self._home, self._owners)
        other._ranges, other._shared = self._ranges, (self, block)
        return other

    def later_trip(self, body: Block) -> Moment:
        """Any later trip of the same run of a loop."""
        return self._trip(body, self.number(body.args[0]) + 1, self.limit(body) - 1)

    def earlier_trip(self, body: Block) -> Moment:
        return self._trip(body, 0, self.number(body.args[0]) - 1)

    def limit(self, body: Block) -> Dim:
        """The most trips that a loop makes, if it makes any."""
        limit = self._owners[body][0].inputs[0]
        while (node := limit.producer) and node.op.name in ("maximum", "subtract") and node.inputs[1].constant == 0:
            limit = node.inputs[0]
        return self.number(limit)

    def number(self, value: Value) -> Dim:
        if value not in self._values:
            self._values[value] = self._compute(value)
        return self._values[value]

    def proves(self, nonnegative: Dim) -> bool:
        """Puts each index at its worst bound, from the innermost outwards."""
        for index, low, high in reversed(self._ranges):
            slope, rest = _linear_in(index, nonnegative)
            if slope != 0 and (sizes.is_nonnegative(slope) or sizes.is_nonnegative(-slope)):
                nonnegative = rest + slope * (low if sizes.is_nonnegative(slope) else high)
        return sizes.is_nonnegative(nonnegative)

    def _compute(self, value: Value) -> Dim:
        block, node, known = self._home.get(value), value.producer, value.type.known
        assert known is not None
        if value.constant is not None:
            return known
        if self._shared and self._encloses(block, self._shared[1]):
            return self._shared[0].number(value)
        if node and node.op.name in _EXACT and all(map(_is_python_int, [value, *node.inputs])):
            return _EXACT[node.op.name](*map(self.number, node.inputs))  # type: ignore[no-any-return]
        if block is None or block not in self._owners or outer_size(value, self._home, self._owners):
            return known
        if node is None and self._owners[block][0].op is WHILE:
            return self._index(0, self.limit(block) - 1) if value is block.args[0] else self._carry(block, value)
        return sizes.fresh(nonnegative=bool(node and node.op is size))

    def _trip(self, body: Block, low: Dim, high: Dim) -> Moment:
        other = self.within(self._owners[body][1])
        other._values[body.args[0]] = self._index(low, high)
        return other

    def _index(self, low: Dim, high: Dim) -> Size:
        self._ranges.append((index := sizes.fresh(), low, high))
        return index

    def _carry(self, body: Block, arg: Value) -> Dim:
        """One that moves by a constant on each trip, as the counter of a `while` does, follows the index."""
        position = body.args.index(arg)
        step = body.yields[position].producer
        if step and step.op.name in ("add", "subtract") and step.inputs[0] is arg and _is_python_int(arg):
            amount = step.inputs[1].constant
            if type(amount) is int:
                start = self.number(self._owners[body][0].inputs[position + 1])
                return _EXACT[step.op.name](start, amount * self.number(body.args[0]))  # type: ignore[no-any-return]
        return sizes.fresh(nonnegative=False)

    def _encloses(self, outer: Block | None, block: Block) -> bool:
        while block is not outer and block in self._owners:
            block = self._owners[block][1]
        return block is outer


def is_counted(node: Node) -> bool:
    """Whether it is a loop that always runs to its limit."""
    if node.op is not WHILE:
        return False
    limit, go = node.inputs[:2]
    return bool(go.constant and node.blocks[0].yields[0].constant) and limit.type.kind is Kind.WEAK


def keeps_up_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is at least `other`, when any one of the unknown sizes in that is far larger than the rest."""
    unknowns = _unknowns(other)
    samples = [dict.fromkeys(unknowns, 2**6) | {large: 2**20} for large in unknowns] or [{}]
    return _unknowns(dim) <= unknowns and all(_sampled(dim - other, sample) >= 0 for sample in samples)


def _unknowns(dim: Dim) -> set[Atom]:
    atoms = {atom for atoms, _ in terms_of(dim) for atom in atoms}
    inner = (_unknowns(operand or 0) for atom in atoms if atom.name in _FUNCTIONS for operand in atom.operands)
    return {atom for atom in atoms if atom.name not in _FUNCTIONS}.union(*inner)


def _sampled(dim: Dim, sample: dict[Atom, int]) -> int:
    def number(atom: Atom) -> int:
        if atom in sample:
            return sample[atom]
        return _FUNCTIONS[atom.name](*(operand and _sampled(operand, sample) for operand in atom.operands))

    return sum(n * math.prod(map(number, atoms)) for atoms, n in terms_of(dim))


def sized_like(value: Value, axis: int, home: dict[Value, Block], owners: Owners) -> tuple[Value, int]:
    """The earliest array and axis that are proved to have the same size as these."""
    dim = value.type.shape[axis]
    while True:
        node = value.producer or (owners[home[value]][0] if home.get(value) in owners else None)
        alike = [x for x in (node.inputs if node else ()) if x.type.kind is Kind.ARRAY and dim in x.type.shape]
        if not alike:
            return value, axis
        value, axis = alike[0], alike[0].type.shape.index(dim)


def outer_size(value: Value, home: dict[Value, Block], owners: Owners) -> tuple[Value, int] | None:
    """The top-level array and axis that `value` is the size of, if it is one."""
    if not (value.producer and value.producer.op is size):
        return None
    array, axis = sized_like(value.producer.inputs[0], value.producer.attrs["axis"], home, owners)
    return None if home.get(array) in owners else (array, axis)


def _is_python_int(value: Value) -> bool:
    return value.type.kind is Kind.WEAK and value.type.dtype == INT


def _linear_in(index: Size, dim: Dim) -> tuple[Dim, Dim]:
    """`slope` and `rest`, where `dim` is `slope * index + rest`. Higher powers stay in the rest."""
    (((atom,), _),) = index.terms
    slope: Dim = 0
    for atoms, n in terms_of(dim):
        if atoms.count(atom) == 1:
            others = tuple(other for other in atoms if other != atom)
            slope = slope + (Size(frozenset([(others, n)])) if others else n)
    return slope, dim - slope * index
