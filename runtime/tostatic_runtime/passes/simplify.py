"""Simplification: one sweep of constant folding, local rewrites, common subexpressions and trivial control flow."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..ir import (
    BOOL,
    CONST,
    IF,
    SAFEPOINT,
    WHILE,
    Block,
    Forwarded,
    If,
    Kind,
    Loop,
    Node,
    Replacement,
    Rewriter,
    Value,
    sizes,
)
from ..ops.primitives.effects import check, hook
from ..ops.primitives.shapes import broadcast
from ..ops.staging.replacing import staged_for
from .evaluation import evaluate
from .exits import spliced
from .rewrites import REWRITES

_LARGEST_FOLDED = 64  # elements; a bigger constant is better left as a formula that fuses


def simplify(block: Block) -> None:
    _Simplifier().block(block)


class _Simplifier(Rewriter):
    revisits = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: ChainMap[Hashable, list[Value]] = ChainMap()  # the results of each pure node in scope

    def block(self, block: Block) -> None:
        self.seen = self.seen.new_child()
        super().block(block)
        self.seen = self.seen.parents

    def rewrite(self, node: Node) -> Replacement | None:
        if node.op is IF:
            return self._branch(If(node))
        if node.op is WHILE:
            return self._loop(Loop(node))
        if node.op is hook or (node.op is check and node.inputs[0].constant):
            return []
        if node.blocks or node.op.effect or node.op is SAFEPOINT:
            return super().rewrite(node)
        is_repeated_on_purpose = node.recomputed and any(value.type.shape for value in node.outputs)
        if (key := _identity(node)) in self.seen and not is_repeated_on_purpose:
            return Forwarded(self.seen[key])
        if (found := _rewritten(node)) is None:
            self.seen[key] = node.outputs
        return found

    def _branch(self, branch: If) -> Replacement | None:
        condition = branch.condition
        taken = branch.then if condition.constant else branch.otherwise
        if condition.constant is not None and (forwarded := spliced(taken)):
            return forwarded
        self.block(branch.then)
        self.block(branch.otherwise)
        firsts: dict[tuple[Value, Value], Value] = {}
        for result, a, b in zip(branch.results, branch.then.yields, branch.otherwise.yields, strict=True):
            is_condition = a.type.dtype == BOOL and a.constant is True and b.constant is False
            if a is b or (is_condition and condition.type.kind is Kind.WEAK):
                self.forwarded[result] = a if a is b else condition
            elif firsts.setdefault((a, b), result) is not result:
                self.forwarded[result] = firsts[a, b]
        branch.keep_results([result not in self.forwarded for result in branch.results])
        return None

    def _loop(self, loop: Loop) -> Replacement | None:
        self._drop_constant_carries(loop)
        self.block(loop.body)
        while self._drop_constant_carries(loop):
            self.block(loop.body)
        return None

    def _drop_constant_carries(self, loop: Loop) -> bool:
        """Returns whether there were any."""
        kept = []
        for start, arg, end, result in loop.carries:
            kept.append(end is not arg and self.forwarded.get(end, end) is not start)
            if not kept[-1]:
                self.forwarded[arg] = self.forwarded[result] = start
        loop.keep_carries(kept)
        return not all(kept)


def _rewritten(node: Node) -> Forwarded | None:
    if node.op is CONST or node.op.many:
        return None
    with staged_for(node) as staging:
        for rule in [_fold, *REWRITES.get(node.op, [])]:
            if (result := rule(node)) is not None:
                return Forwarded([staging.lift(result)], staging.block.nodes)
    return None


def _fold(node: Node) -> Any:
    type = node.output.type
    if not node.inputs or any(value.constant is None for value in node.inputs) or node.op is broadcast:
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
