"""Prepares the landing pads of a `try` for its lowering, which copies the block of a pad to each failure."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from ...ir import (
    CALLER,
    IF,
    ON_ERROR,
    TRY,
    WHILE,
    Attrs,
    Block,
    Builder,
    LandingPad,
    Try,
    Value,
    rename_in,
    view_of,
)
from ...ir.exits import covers, needs_cover, pads_to
from ...ops.primitives.exceptions import reraise
from .attempts import needs_lowering
from .outcomes import OutcomeBuilder

_MOST_COPIED_NODES = 256
_OUTLINED = -1  # the label of a `try` that stands for a pad, and is lowered at once


def main_blocks(block: Block) -> Iterator[Block]:
    """A block, and those that branches and loops lead to from it."""
    yield block
    for node in block.nodes:
        for inner in node.blocks if node.op in (IF, WHILE) else ():
            yield from main_blocks(inner)


def cover_start(block: Block, attrs: Attrs, state: Callable[[Value], Sequence[Value]]) -> None:
    """Give a block that starts with no cover a first pad, if any of its nodes would come to it."""
    if any(cover is None for _, cover in covers(block)):
        block.nodes.insert(0, Builder().landing_pad(attrs, state))


def catch_everything(body: Block, label: int) -> None:
    """Send to `label` the errors that leave a function from its pads and handlers."""
    for node in body.nodes:
        if node.op is ON_ERROR and LandingPad(node).label == CALLER:
            node.attrs, LandingPad(node).body.yields = {"to": label}, [LandingPad(node).error]
        for block in node.blocks if node.op is not TRY or needs_lowering(node) else ():
            catch_everything(block, label)
            if not view_of(node).inherits_cover(block):
                cover_start(block, {"to": label}, lambda error: [error])


def outline_pads(region: Try) -> bool:
    """Make an inner `try` of each pad that bears on this one but cannot be copied. Says whether there was any."""
    found = [
        (block, node)
        for block in main_blocks(region.body)
        for node in block.nodes
        if node.op is ON_ERROR and any(pads_to(region.label, Block(nodes=[node]))) and not _is_simple(LandingPad(node))
    ]
    for block, node in found:
        _outline(block, LandingPad(node))
    return bool(found)


def _is_simple(pad: LandingPad) -> bool:
    nodes = list(pad.body.walk())
    is_plain = all(node.op in (IF, WHILE) if node.blocks else not needs_cover(node) for node in nodes)
    return is_plain and len(nodes) <= _MOST_COPIED_NODES


def _outline(block: Block, pad: LandingPad) -> None:
    """Put the nodes that a pad covers in a `try`, whose handler does the pad's work and raises the error again.

    on_error(to=1) { work; yield %s }           try(label=_OUTLINED)
    covered                               ->      body { on_error(to=_OUTLINED) { yield %error, ... };  covered }
                                                  handler { work;  on_error(to=1) { yield %s };  reraise(%error) }
    """
    start = block.nodes.index(pad.node)
    covered = list(itertools.takewhile(lambda node: node.op is not ON_ERROR, block.nodes[start + 1 :]))
    rest = Block([], block.nodes[start + 1 + len(covered) :], block.yields)
    own, state = set(Block(nodes=covered).own_values()), pad.body.free_values()
    passed = [value for value in rest.free_values() if value in own]
    builder = OutcomeBuilder(Block([], [pad.node, *covered]).free_values())
    builder.source = pad.node.source
    with builder.inside(Block()) as body:
        builder.landing_pad({"to": _OUTLINED}, lambda error: [error, *state])
    body.nodes, body.yields = [*body.nodes, *covered], passed
    with builder.inside(Block([Value(value.type) for value in [pad.error, *state]])) as handler:
        handler.nodes, pad.body.nodes = [*pad.body.nodes, pad.node], []
        rename_in(handler, dict(zip([pad.error, *state], handler.args, strict=True)))
        builder.emit(reraise, handler.args[:1], {"classes": (BaseException,)})
        handler.nodes[-1].checked = True
        handler.yields = [builder.placeholder(value.type) for value in passed]
    rename_in(rest, dict(zip(passed, builder.make_try(_OUTLINED, body, handler), strict=True)))
    block.nodes, block.yields = [*block.nodes[:start], *builder.block.nodes, *rest.nodes], rest.yields
