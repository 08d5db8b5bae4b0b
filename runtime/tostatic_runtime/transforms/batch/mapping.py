"""The entry to batching: takes a row function, and gives the nodes that stack its results for all the rows.

Batched code meets errors op by op, where the loop meets them row by row. So a landing pad covers it, and runs the loop,
which raises the error of the first row that has one. Nothing of the pad is paid for until then.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import CALLER, IF, ON_ERROR, SAFEPOINT, TRY, WHILE, Block, LandingPad, Node, Value, clone_node, rewrite_nodes
from ...ir.exits import empty_pad
from ...ops.primitives.exceptions import error_matches
from ...ops.primitives.lists import list_put
from ...ops.primitives.memory import gradient_budget
from ...ops.staging.symbolic import Staging
from ...passes import remove_dead_code
from .batcher import Batcher
from .builder import Unbatchable
from .row_loop import collect
from .strips import in_strips, rows_per_strip


def batch_rows(body: Block, count: Value, cover: Node | None) -> Block | None:
    """A block that yields what `stack_rows` would, for at least one row. None if the rows must run in turn.

    `cover` is the landing pad that covers the loop. If there is a result, `body` has become a part of it.
    """
    if not all(map(_may_run_out_of_turn, body.walk())):
        return None
    cover, work, batcher = cover or empty_pad(), body.clone({}), Batcher()
    has_own_exits = _drop_pads(work, cover)
    remove_dead_code(work)
    try:
        with batcher.active():
            _take_out_uniform_nodes(work, batcher)
            batcher.block.yields = _batched(batcher, work, count)
    except Unbatchable:
        return None
    remove_dead_code(result := batcher.block)
    fallible = [node for node in result.walk() if node.errors]
    is_in_order = batcher.run_once.issuperset(fallible)
    if has_own_exits:
        return None if fallible else result
    if not is_in_order and any(node.op is TRY for node in result.walk()):
        return None  # a handler's errors pass by any pad round the `try`
    # With no need of the loop, its pad covers nothing, and is dead code. Until that goes, analyses still find `body`.
    replay, restore = _replaying_pad(body, count, cover, fallible), clone_node(cover, {})
    result.nodes = [replay, restore, *result.nodes] if is_in_order else [replay, *result.nodes, restore]
    return result


def _may_run_out_of_turn(node: Node) -> bool:
    """A region op with no results, such as a hook, is there for an effect on something else."""
    return not node.op.effect and (not node.blocks or bool(node.outputs) or node.op in (IF, WHILE, TRY, ON_ERROR))


def _drop_pads(body: Block, cover: Node) -> bool:
    """Drop the pads outside any `try`. Says whether an error goes to a handler, or elsewhere than to `cover`."""
    pads = [cover]

    def drop(node: Node) -> list[Node] | None:
        pads.extend([node] * (node.op is ON_ERROR))
        return [] if node.op is ON_ERROR else None

    rewrite_nodes(body, drop, enters=lambda node: node.op not in (TRY, ON_ERROR))
    return any(LandingPad(pad).label != CALLER or pad.attrs != cover.attrs for pad in pads)


def _take_out_uniform_nodes(body: Block, batcher: Batcher) -> None:
    """Move the nodes that do not depend on the row ahead of all the others, so that no strip repeats them."""
    varying, kept, passes_a_check = set(body.args), list[Node](), False
    for node in body.nodes:
        if varying.isdisjoint(node.reads()) and node.op is not gradient_budget:
            node.checked |= passes_a_check
            batcher.block.nodes += [] if node.op is SAFEPOINT else [node]
            batcher.run_once.update(node.walk())
        else:
            kept.append(node)
            varying.update(node.outputs)
            passes_a_check = passes_a_check or any(each.errors for each in node.walk())
    body.nodes = kept


def _batched(batcher: Batcher, body: Block, count: Value) -> list[Value]:
    """All the rows as one batch. That is built again if it shows that memory must be rationed."""
    length = len(batcher.block.nodes)
    whole = batcher.rows(body, 0, count)
    has_stacks = any(node.op is list_put and batcher.is_batched(node.output) for node in body.walk())
    batcher.shares_budget = has_stacks and any(node.op is gradient_budget for node in body.walk())
    batcher.checked, end = False, len(batcher.block.nodes)
    strip = rows_per_strip(body, count, batcher.is_batched)
    if strip is None and not batcher.shares_budget:
        return whole
    del batcher.block.nodes[length:end]
    return batcher.rows(body, 0, count) if strip is None else in_strips(batcher, body, count, strip)


def _replaying_pad(body: Block, count: Value, cover: Node, fallible: Sequence[Node]) -> Node:
    """A pad like `cover` that first runs the loop, unless the error is no node's own, as with Ctrl-C."""
    pad, staging = clone_node(cover, {}), Staging()
    error, classes = LandingPad(pad).error, tuple(dict.fromkeys(cls for node in fallible for cls in node.errors))

    def replay() -> None:
        staging.block.nodes.append(clone_node(cover, {}))
        body.yields = []
        collect(staging, body, count)

    with staging.active():
        is_refusal = error_matches(error, classes=(BaseException,)) == 0  # which no handler takes
        staging.only_if(error_matches(error, classes=classes) | is_refusal, replay)
    LandingPad(pad).body.nodes[:0] = staging.block.nodes
    return pad
