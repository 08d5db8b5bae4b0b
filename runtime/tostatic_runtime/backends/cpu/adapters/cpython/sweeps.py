"""Finds the donated inputs that loops are sure to write many times over. Those are worth a dense copy."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable

from .....ir import MAX_INT, WHILE, Block, Dim, Loop, Node, Op, Program, Value
from .....ops.primitives.elementwise import add, maximum, subtract
from .....ops.primitives.indexing import fill
from .....ops.primitives.stores import references, store, store_where

_FEWEST_SWEEPS = 4
_LONG_AXIS = 2**10  # stands for one whose length is known only at run time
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

    def shape(self, value: Value) -> list[int]:
        return [self._size(dim) for dim in value.type.shape]

    def _size(self, dim: Dim | None) -> int:
        return dim if isinstance(dim, int) else _LONG_AXIS * (dim in self.axes)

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
        entries = (e for e in fill(write.attrs["key"], map(self._number, write.inputs[2:])) if e is not None)
        slices = ((n, entry) for n, entry in zip(shape, entries, strict=True) if type(entry) is tuple)
        return math.prod(len(range(n)[start : stop : step or 1]) for n, (start, stop, step) in slices)
