"""Rewrites that come before differentiation. They work in place and keep every value, since capture may hold any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..ir import CALL, Block, Node, Program, callee_of, clone_node, inline_calls, rename, rewrite_nodes
from ..ir.functions import calls_in
from ..ops.primitives.conversion import track
from ..ops.primitives.effects import hook
from ..passes.chains import join_reads, join_writes


def inline_in_place(top: Sequence[Block]) -> dict[Node, list[Node]]:
    """Inline the calls of functions that are not recursive. Gives the nodes that took the place of each."""
    inlined: dict[Node, list[Node]] = {}

    def inline(node: Node) -> list[Node] | None:
        if node.op is CALL and not callee_of(node).is_recursive:
            inlined[node] = _inlined(node)
        return inlined.get(node)

    for block in top:
        if any(calls_in(block)):
            rewrite_nodes(block, inline)
    return inlined


def _inlined(call: Node) -> list[Node]:
    operands = list(dict.fromkeys(call.inputs))
    body = inline_calls(Program("call", Block(operands, [call], call.outputs))).body
    values = dict(zip(body.args, operands, strict=True))
    nodes = [clone_node(node, values) for node in body.nodes]
    for result, value in zip(call.outputs, rename(body.yields, values), strict=True):
        result.producer = Node(track, [value], {"tracking": result.type.tracking}, [], call.source, outputs=[result])
        nodes.append(result.producer)
    return nodes


def join_subscripts(top: Sequence[Block]) -> None:
    """In inner blocks `a[i][j]` becomes `a[i, j]`, so that its gradient costs an element and not a row."""
    for block in list(_inner_blocks(top)):
        join_writes(block)
        join_reads(block)


def has_inner_hooks(top: Sequence[Block]) -> bool:
    return any(node.op is hook for block in _inner_blocks(top) for node in block.nodes)


def _inner_blocks(top: Sequence[Block]) -> Iterator[Block]:
    return (inner for block in top for node in block.nodes for child in node.blocks for inner in child.walk_blocks())
