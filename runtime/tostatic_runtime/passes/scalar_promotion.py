"""Scalar promotion: sums in a scalar what a loop adds to one fixed element, and stores it after the loop.

`for j in range(n): g[i] += t[j]` becomes `s = -0.0`, `for j in range(n): s += t[j]`, `if n > 0: g[i] += s`. That
adds in another order, so it applies only to writes with `reassoc`.
"""

from __future__ import annotations

from ..analysis.uses import UseIndex, single_use_runs
from ..ir import WHILE, Block, Loop, Node, Value, rewrite_nodes
from ..ops.primitives.elementwise import add, greater
from ..ops.primitives.indexing import key_operands, update
from ..ops.staging.replacing import staged_for


def promote_sums(block: Block) -> None:
    rewrite_nodes(block, lambda node: _promoted(Loop(node)) if node.op is WHILE else None)


def _promoted(loop: Loop) -> list[Node]:
    nodes = [loop.node]
    for arg, write in _fixed_sums(loop) if loop.condition.constant else ():
        before, after = _promote(loop, arg, write)
        at = nodes.index(loop.node)
        nodes[at : at + 1] = [*before, loop.node, *after]
    return nodes


def _fixed_sums(loop: Loop) -> list[tuple[Value, Node]]:
    """The additions to one element of a carry that is only ever added to, each with the carry's argument."""
    body, found = loop.body, []
    own, uses = set(body.own_values()), UseIndex(body)
    runs = {run[-1].output: run for run in single_use_runs(filter(_is_reorderable_sum, body.nodes), uses)}
    for arg, end in zip(loop.args, loop.nexts, strict=True):
        if (run := runs.get(end)) and run[0].inputs[0] is arg and uses.count(arg) == uses.count(end) == 1:
            fixed = (node for node in run[::-1] if own.isdisjoint(key_operands(node)) and not node.inputs[1].type.shape)
            found += [(arg, node) for node in fixed if not node.errors]
    return found


def _is_reorderable_sum(node: Node) -> bool:
    return node.op is update and node.reassoc and bool(node.attrs.get("add")) and node.output.type.dtype.kind in "fc"


def _promote(loop: Loop, arg: Value, write: Node) -> tuple[list[Node], list[Node]]:
    """Give the loop an accumulator in the place of this write. Returns the nodes to go before the loop, and after."""
    base, term, *operands = write.inputs
    with staged_for(write) as before:
        total = loop.add_carry(before.lift(term.type.dtype.type(-0.0)))
    with staged_for(write) as inside:
        loop.set_carry(total, next=add(total.arg, term).value)
        inside.give(write.output, base)
    at = loop.body.nodes.index(write)
    loop.body.nodes[at : at + 1] = inside.block.nodes
    carry = loop.carry_of(arg)
    array = loop.set_carry(carry, result=Value(carry.result.type, loop.node)).result
    with staged_for(write) as after:
        has_run = greater(loop.limit, 0, weak=True)  # or the key may be out of range
        stored = after.choose(has_run, lambda: update(array, total.result, *operands, **write.attrs), lambda: array)
        after.give(carry.result, stored)
    return before.block.nodes, after.block.nodes
