"""One forward sweep that folds constants, applies rewrites, shares equal nodes and trims control flow."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..ir import BOOL, CONST, IF, WHILE, Block, Kind, Node, Value, rename, sizes
from ..ops.primitives.effects import check, hook
from ..ops.staging.replacing import staged_for
from .dead_code import keep_results
from .evaluation import evaluate
from .rewrites import REWRITES

_LARGEST_FOLDED = 64  # elements; a bigger constant is better left as a formula that fuses
Seen = ChainMap[Hashable, list[Value]]


def simplify(block: Block) -> None:
    _Simplifier().block(block, ChainMap())


class _Simplifier:
    def __init__(self) -> None:
        self.replaced: dict[Value, Value] = {}

    def block(self, block: Block, seen: Seen) -> None:
        nodes, block.nodes = block.nodes, []
        for node in nodes:
            self.node(node, block, seen)
        block.yields = rename(block.yields, self.replaced)

    def node(self, node: Node, into: Block, seen: Seen) -> None:
        node.inputs = rename(node.inputs, self.replaced)
        if node.op is IF:
            self.branch(node, into, seen)
        elif node.op is WHILE:
            self.loop(node, into, seen)
        elif node.op is hook or (node.op is check and node.inputs[0].constant):
            return
        elif node.op.effect:
            into.nodes.append(node)
        elif (key := _identity(node)) in seen:
            self.replaced.update(zip(node.outputs, seen[key], strict=True))
        elif not self.rewritten(node, into, seen):
            seen[key] = node.outputs
            into.nodes.append(node)

    def rewritten(self, node: Node, into: Block, seen: Seen) -> bool:
        if node.op is CONST or node.op.many:
            return False
        with staged_for(node) as staging:
            results = (rule(node) for rule in [_fold, *REWRITES.get(node.op.name, [])])
            if (result := next((found for found in results if found is not None), None)) is None:
                return False
            value = staging.lift(result)
        for added in staging.block.nodes:
            self.node(added, into, seen)
        self.replaced[node.output] = self.replaced.get(value, value)
        return True

    def branch(self, node: Node, into: Block, seen: Seen) -> None:
        (condition,) = node.inputs
        if condition.constant is not None:
            taken = node.blocks[0 if condition.constant else 1]
            for inner in taken.nodes:
                self.node(inner, into, seen)
            self.replaced.update(zip(node.outputs, rename(taken.yields, self.replaced), strict=True))
            return
        for block in node.blocks:
            self.block(block, seen.new_child())
        results: dict[tuple[Value, Value], Value] = {}
        for output, a, b in zip(node.outputs, *(block.yields for block in node.blocks), strict=True):
            is_condition = a.type.dtype == BOOL and a.constant is True and b.constant is False
            if a is b or (is_condition and condition.type.kind is Kind.WEAK):
                self.replaced[output] = a if a is b else condition
            elif results.setdefault((a, b), output) is not output:
                self.replaced[output] = results[a, b]
        keep_results(node, [output not in self.replaced for output in node.outputs])
        into.nodes.append(node)

    def loop(self, node: Node, into: Block, seen: Seen) -> None:
        self.drop_constant_carries(node)
        self.block(node.blocks[0], seen.new_child())
        while self.drop_constant_carries(node):
            self.block(node.blocks[0], seen.new_child())
        into.nodes.append(node)

    def drop_constant_carries(self, node: Node) -> bool:
        """Whether there were any."""
        (body,), kept = node.blocks, []
        for start, arg, end, output in zip(node.inputs[2:], body.args[1:], body.yields[1:], node.outputs, strict=True):
            kept.append(end is not arg and self.replaced.get(end, end) is not start)
            if not kept[-1]:
                self.replaced[arg] = self.replaced[output] = start
        keep_results(node, kept)
        return not all(kept)


def _fold(node: Node) -> Any:
    type = node.output.type
    if not node.inputs or any(value.constant is None for value in node.inputs) or node.op.name == "broadcast":
        return None
    count = sizes.product(type.shape)
    if type.kind is Kind.LIST or not isinstance(count, int) or count > _LARGEST_FOLDED:
        return None
    return evaluate(node, [value.constant for value in node.inputs])


def _identity(node: Node) -> Hashable:
    return node.op, *node.inputs, *((name, _hashable(value)) for name, value in node.attrs.items())


def _hashable(attribute: Any) -> Any:
    """Tells apart what `==` would not, such as 0.0 from -0.0 and 1 from True."""
    if isinstance(attribute, tuple | list):
        return tuple(map(_hashable, attribute))
    if isinstance(attribute, np.ndarray | np.generic | float | complex):
        data = np.asarray(attribute)
        return type(attribute), data.dtype, data.shape, data.tobytes()
    return type(attribute), attribute if isinstance(attribute, Hashable) else id(attribute)
