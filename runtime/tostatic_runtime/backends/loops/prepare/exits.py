"""Makes explicit what errors do: how a pad leaves for the caller, and which arrays a handler is handed."""

from __future__ import annotations

import dataclasses

from ....ir import CALLER, OBJECT, ON_ERROR, TRY, Block, Kind, LandingPad, Node, Rewriter, Try, Value
from ...exits import leave
from ..bufferize.usage import Usage


def end_pads_for_caller(body: Block) -> None:
    """Each gets a last node that reports its yields and raises the error again, past any pad in its own block."""
    for pad in [LandingPad(node) for node in body.walk() if node.op is ON_ERROR]:
        if pad.label == CALLER and (pad.body.nodes or pad.written or pad.exit is not None):
            reported = LandingPad(dataclasses.replace(pad.node, blocks=[Block(yields=pad.body.yields)]))
            uncovered = Node(ON_ERROR, [], {"to": CALLER}, [Block([Value(OBJECT)])])
            pad.body.nodes += uncovered, Node(leave, [pad.error, *pad.body.yields], {"pad": reported})
            pad.body.yields, pad.node.attrs = [], {"to": CALLER}


def pass_state_to_handlers(body: Block) -> None:
    """An array that is written to, or a tensor array, reaches a handler through the pads and not as a free value.

    Then the body of the `try` owns it, and may change it in place once nothing that it covers can fail.
    """
    if regions := [Try(node) for node in body.walk() if node.op is TRY]:
        usage = Usage(body)
        written = {value for value in usage.written if value.type.shape and value not in usage.references}
        for region in regions:  # The outer ones go first, since their pads may stand in inner handlers.
            _pass_to_handler(region, written)


def _pass_to_handler(region: Try, written: set[Value]) -> None:
    passed = [value for value in region.handler.free_values() if value in written or value.type.kind is Kind.LIST]
    for pad in region.pads:
        pad.body.yields = [*pad.body.yields, *passed]
    renamer = Rewriter()
    renamer.forwarded = {value: region.handler.add_arg(value.type, value.name) for value in passed}
    written.update(renamer.forwarded.values())
    renamer.block(region.handler)
