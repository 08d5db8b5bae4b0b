"""Chooses between keeping all of an input for the backward pass and pushing the parts of it that are read."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...analysis.cost import Guess, likely_elements
from ...ir import IF, MAX_INT, WHILE, Block, Dim, If, Loop, Value, sizes
from ...ops.primitives.indexing import index

_FEW_ELEMENTS = 2**17  # quick to copy
_LONG_AXES = Guess(size=2**10, slice=2**10)


def small_parts(top: Sequence[Block], inputs: Collection[Value]) -> set[Value]:
    """The reads that are likely to add up to little of one of the `inputs`, or of what writes have made of it."""
    wholes, found = {value: value for value in inputs}, set()

    def visit(block: Block, limits: list[Dim | None]) -> None:
        for node in block.nodes:
            loop = Loop(node) if node.op is WHILE else None
            for carry in loop.carries if loop else ():
                if carry.start in wholes:
                    wholes[carry.arg] = wholes[carry.result] = wholes[carry.start]
            for inner in node.blocks:
                visit(inner, [*limits, loop.limit.type.known] if loop else limits)
            if node.op is IF:
                for result in node.outputs:
                    if all(choice in wholes for choice in If(node).choices(result)):
                        wholes[result] = wholes[If(node).choices(result)[0]]
            elif (node.op.is_view or node.op.updates) and node.inputs[0] in wholes:
                wholes[node.output] = whole = wholes[node.inputs[0]]
                found.update([node.output] if node.op is index and _is_little(node.output, limits, whole) else [])

    for block in top if inputs else ():
        visit(block, [])
    return found


def _is_little(part: Value, limits: Sequence[Dim | None], whole: Value) -> bool:
    """`limits` are those of the loops around the read."""
    swept = sizes.nested_atoms_of(*whole.type.shape)
    if len(limits) > 1 or swept & sizes.nested_atoms_of(*limits):
        return False
    iterations = math.prod(limit for limit in limits if isinstance(limit, int) and limit < MAX_INT)
    is_large = not sizes.is_static(whole.type.shape) or _elements(whole) > _FEW_ELEMENTS
    return is_large and 2 * iterations * _elements(part) < _elements(whole)


def _elements(value: Value) -> int:
    return likely_elements(value.type.shape, _LONG_AXES)
