"""Finds the donated inputs that loops are sure to write many times over. Those are worth a dense copy."""

from __future__ import annotations

import math
from collections import Counter

from ...ir import MAX_INT, WHILE, Block, Dim, Program, Shape, Value, sizes
from ...ops.indexing import index
from ...ops.stores import references, store, store_where

_FEWEST_SWEEPS = 4
_LONG_AXIS = 2**10  # stands for one whose length is known only at run time


def swept_inputs(program: Program) -> set[int]:
    inputs, written = references(program.body), Counter[Value]()
    lengths = {dim for value in program.inputs for dim in value.type.shape}

    def elements(shape: Shape) -> int:
        return math.prod(_estimate(dim, lengths) for dim in shape)

    def visit(block: Block, trips: int) -> None:
        for node in block.nodes:
            if node.op is WHILE and node.blocks[0].yields[0].constant:
                limit = _estimate(node.inputs[0].type.known or 0, lengths)
                visit(node.blocks[0], trips * limit if limit < MAX_INT else 0)
            elif node.op in (store, store_where):
                part, _, *operands = (value.type for value in node.inputs)
                part = index.infer(part, *operands, key=node.attrs["key"]) if node.op is store else part
                written[inputs[node.inputs[0]]] += trips * elements(part.shape)

    visit(program.body, 1)
    return {k for k, x in enumerate(program.inputs) if written[x] > _FEWEST_SWEEPS * elements(x.type.shape)}


def _estimate(dim: Dim, lengths: set[Dim]) -> int:
    """Its value if loop counters, and all else that is not one of the `lengths`, were 0."""

    def of_atom(atom: sizes.Atom) -> int:
        operands = [x if x is None else _estimate(x, lengths) for x in atom.operands]
        if atom.name == "slice":
            return len(range(operands[0] or 0)[operands[1] : operands[2] : operands[3] or 1])
        if atom.name == "max":
            return max(x or 0 for x in operands)
        return _LONG_AXIS if sizes.Size(frozenset([((atom,), 1)])) in lengths else 0

    return sum(n * math.prod(map(of_atom, atoms)) for atoms, n in sizes.terms_of(dim))
