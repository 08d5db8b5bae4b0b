"""Finds the donated inputs that loops are sure to write many times over. Those are worth a dense copy."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable

from .....analysis.cost import Guess, likely_selected, likely_size
from .....ir import MAX_INT, WHILE, Block, Dim, Loop, Node, Op, Program, Value
from .....ops.primitives.elementwise import add, maximum, subtract
from .....ops.primitives.indexing import fill
from .....ops.primitives.stores import references, store, store_where

_FEWEST_SWEEPS = 4
_GUESS = Guess(size=2**10, slice=2**10)
_ARITHMETIC: dict[Op, Callable[..., int]] = {add: operator.add, subtract: operator.sub, maximum: max}


def swept_inputs(program: Program) -> set[int]:
    tally = _Tally(program)
    return {k for k, x in enumerate(program.inputs) if tally.stored[x] > _FEWEST_SWEEPS * math.prod(tally.shape(x))}


class _Tally:
    """Counts the elements that are stored whatever the data. An integer that comes from data counts as 0."""

    def __init__(self, program: Program) -> None:
        self.inputs = references(program.body)
        self.axes = {dim for value in program.inputs for dim in value.type.shape}
        self.numbers: dict[Value, int] = {}
        self.stored: Counter[Value] = Counter()
        self._visit(program.body, 1)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self._size, value.type.shape))

    def _size(self, dim: Dim | None) -> int:
        return likely_size(dim, _GUESS) if dim and (isinstance(dim, int) or dim in self.axes) else 0

    def _number(self, value: Value) -> int:
        return self._size(value.type.known) or self.numbers.get(value, 0)

    def _visit(self, block: Block, iterations: int) -> None:
        for node in block.nodes:
            if node.op is WHILE and (loop := Loop(node)).next_condition.constant:
                limit = self._number(loop.limit)
                self._visit(loop.body, iterations * limit if 0 < limit < MAX_INT else 0)
            elif node.op in _ARITHMETIC and node.output.type.is_integer:
                self.numbers[node.output] = _ARITHMETIC[node.op](*map(self._number, node.inputs))
            elif node.op in (store, store_where):
                self.stored[self.inputs[node.inputs[0]]] += iterations * self._elements(node)

    def _elements(self, write: Node) -> int:
        shape = self.shape(write.inputs[0])
        if write.op is store_where:
            return math.prod(shape)
        return likely_selected(fill(write.attrs["key"], map(self._number, write.inputs[2:])), shape)
