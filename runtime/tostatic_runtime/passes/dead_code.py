"""Drops what nothing needs: nodes, results of an `if`, and carries of a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ..ir import IF, MAX_INT, WHILE, Block, Node, Value
from ..ops.primitives.effects import hook

Item = Value | Node


def remove_dead_code(block: Block) -> None:
    needs: dict[Item, list[Item]] = defaultdict(list)
    pending: list[Item] = list(block.yields)
    _link(block, None, needs, pending)
    live: set[Item] = set()
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += needs[item]
    _sweep(block, live)


def _link(block: Block, owner: Node | None, needs: dict[Item, list[Item]], roots: list[Item]) -> None:
    """Record what each node and value needs in order to exist."""
    for node in block.nodes:
        if node.op.effect or node.errors or node.op is hook or _may_never_end(node):
            roots.append(node)
        needs[node] += [owner] if owner else []
        for value in node.outputs:
            needs[value].append(node)
        if node.op is IF:
            needs[node] += node.inputs
            for k, value in enumerate(node.outputs):
                needs[value] += [inner.yields[k] for inner in node.blocks]
        elif node.op is WHILE:
            (body,) = node.blocks
            needs[node] += [*node.inputs[:2], body.yields[0]]
            for k, value in enumerate(node.outputs, start=1):
                needs[value].append(body.args[k])
                needs[body.args[k]] += [node.inputs[k + 1], body.yields[k]]
        else:
            needs[node] += node.reads()
            continue
        for inner in node.blocks:
            _link(inner, node, needs, roots)


def _may_never_end(node: Node) -> bool:
    """To drop such a loop would return where Python does not."""
    return node.op is WHILE and not node.finite and node.inputs[0].constant == MAX_INT


def _sweep(block: Block, live: set[Item]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if node.op is IF:
            keep_results(node, [value in live for value in node.outputs])
        elif node.op is WHILE:
            keep_results(node, [arg in live for arg in node.blocks[0].args[1:]])
        for inner in node.blocks if node.op is not hook else ():
            _sweep(inner, live)


def keep_results(node: Node, kept: list[bool]) -> None:
    """Remove the other results of an `if` or a `while`, with the yields and carries behind them."""

    def only(values: Iterable[Value], leading: int = 0) -> list[Value]:
        return [value for value, keep in zip(values, [True] * leading + kept, strict=True) if keep]

    node.outputs = only(node.outputs)
    for block in node.blocks:
        block.yields = only(block.yields, node.op is WHILE)
    if node.op is WHILE:
        node.inputs, node.blocks[0].args = only(node.inputs, 2), only(node.blocks[0].args, 1)
