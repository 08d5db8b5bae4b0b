"""Replays: copies of forward code that compute the same values again, and do nothing else.

A replay cannot fail, since the original did not. What may not run twice, such as a draw, is *kept*: the original
pushes its results on stacks that are never dropped, and the replay reads them from there. For a large draw
it is enough to keep the generator's state (`draws.py`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ...analysis.effects import has_effect
from ...ir import CALLER, IF, ON_ERROR, WHILE, Block, Kind, LandingPad, Node, Value, clone_node, flows, rename
from ...ir.exits import empty_pad
from ...ops.primitives.barriers import reread
from ...ops.primitives.lists import list_get, list_put
from ...ops.staging.symbolic import Staging, Symbolic
from ...passes import remove_dead_code
from ..handlers.pads import main_blocks
from ..residuals.storage import KeptResult, ResidualStorage
from .draws import draw_again, gives_state

KeptNodes = Mapping[Node, Mapping[Value, KeptResult]]


def can_be_stacked(value: Value) -> bool:
    return value.type.kind not in (Kind.LIST, Kind.OBJECT)


def new_staging(like: Node) -> Staging:
    builder = Staging()
    builder.source, builder.checked, builder.finite = like.source, False, True
    return builder


def keep_results(storage: ResidualStorage, node: Node) -> dict[Value, KeptResult]:
    put = _put_unless_unchanged if node.op is reread else None
    return {value: storage.lasting(value, put) for value in node.outputs if can_be_stacked(value)}


def _put_unless_unchanged(builder: Staging, stack: Symbolic, slot: Symbolic, array: Symbolic) -> Any:
    """A host call seldom changes the arrays that are read again after it, and then the slots share one copy."""

    def last_if_equal() -> Symbolic:
        last = list_get(stack, slot - 1)
        is_equal = ((last == array) | ((last != last) & (array != array))).all()  # noqa: PLR0124  (NaN)
        return builder.choose(is_equal, lambda: last, lambda: array)

    return list_put(stack, slot, builder.choose(slot > 0, last_if_equal, lambda: array))


def nodes_to_keep(region: Node, entering: Sequence[Value] = ()) -> list[Node]:
    """The nodes in a region that have an effect, or that read what no snapshot can hold.

    That is any object, and the tensor arrays among `entering`, which the replay would have to take from a snapshot.
    """
    blocks = [block for inner in region.blocks for block in main_blocks(inner)]
    nodes = [node for block in blocks for node in block.nodes if node.op is not ON_ERROR]
    regions = [node for node in nodes if node.op in (IF, WHILE)]
    steps = {node: node.reads() for node in nodes if node.op not in (IF, WHILE)}
    opaque = {value for value in entering if not can_be_stacked(value)}
    kept = {
        node for node, reads in steps.items() if has_effect([node]) or any(x.type.kind is Kind.OBJECT for x in reads)
    }
    count = -1
    while count != (count := len(opaque) + len(kept)):
        kept.update(node for node, reads in steps.items() if not opaque.isdisjoint(reads))
        opaque.update(value for node in kept for value in node.outputs if not can_be_stacked(value))
        opaque.update(target for node in regions for source, target in flows(node) if source in opaque)
    return [node for node in steps if node in kept]


def replay_of(nodes: Collection[Node], kept: KeptNodes, renamed: dict[Value, Value]) -> list[Node]:
    """`renamed` gains the copy of each value. Then call `trim`, since dead code may read what has been left out."""
    return [copy for node in nodes for copy in _replayed(node, kept, renamed)]


def trim(replay: Block) -> None:
    """Remove its dead code. Its reads of lists are then checked, in case rounding should lead it another way."""
    remove_dead_code(replay)
    for node in replay.walk():
        node.checked = node.checked or node.op is list_get


def _replayed(node: Node, kept: KeptNodes, renamed: dict[Value, Value]) -> Iterator[Node]:
    if node in kept and gives_state(node):
        builder, stacks = new_staging(node), (KeptResult(stack, renamed[slot]) for stack, slot in kept[node].values())
        results = draw_again(builder, node, rename(node.inputs[1:-1], renamed), *stacks)
        renamed.update(zip(node.outputs, results, strict=True))
        yield from builder.block.nodes
    elif node in kept:
        for value, (stack, slot) in kept[node].items():
            yield (read := Node(list_get, [stack, renamed[slot]], source=node.source, checked=False))
            renamed[value] = read.add_output(value.type, value.name)
    elif node.op in (IF, WHILE):
        yield (copy := clone_node(Node(node.op, node.inputs, node.attrs, [], node.source), renamed))
        copy.blocks, copy.finite = [_replayed_block(block, kept, renamed) for block in node.blocks], True
        copy.reassoc = node.reassoc
        renamed.update({value: copy.add_output(value.type, value.name) for value in node.outputs})
    elif node.op is not ON_ERROR:
        yield (copy := clone_node(node, renamed))
        copy.checked = False  # The nodes inside a `try` stay checked, since its handler may have run.
        for block in (inner for each in copy.blocks for inner in each.walk_blocks()):
            block.nodes = [empty_pad(each.source) if _leads_to_caller(each) else each for each in block.nodes]


def _replayed_block(block: Block, kept: KeptNodes, renamed: dict[Value, Value]) -> Block:
    copy = Block(block.args).clone(renamed)
    copy.nodes = replay_of(block.nodes, kept, renamed)
    copy.yields = [renamed.get(value, value) for value in block.yields]
    return copy


def _leads_to_caller(node: Node) -> bool:
    return node.op is ON_ERROR and LandingPad(node).label == CALLER
