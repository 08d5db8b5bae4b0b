"""Makes explicit what errors do: how a pad leaves for the caller, and which arrays a handler is handed."""

from __future__ import annotations

import dataclasses

from ....ir import CALLER, ON_ERROR, TRY, Block, Kind, LandingPad, Node, Try
from ....ir.exits import empty_pad
from ...exits import leave
from ..bufferize.usage import Usage


def end_pads_for_caller(body: Block) -> None:
    """Each gets a last node that reports its yields and raises the error again, past any pad in its own block."""
    for pad in [LandingPad(node) for node in body.walk() if node.op is ON_ERROR]:
        if pad.label == CALLER and not pad.is_idle:
            reported = LandingPad(dataclasses.replace(pad.node, blocks=[Block(yields=pad.body.yields)]))
            pad.body.nodes += empty_pad(), Node(leave, [pad.error, *pad.body.yields], {"pad": reported})
            pad.body.yields, pad.node.attrs = [], {"to": CALLER}


def pass_state_to_handlers(body: Block) -> None:
    """An array that is written to, or a tensor array, reaches a handler through the pads and not as a free value.

    Then the body of the `try` owns it, and may change it in place once nothing that it covers can fail.
    """
    if regions := [Try(node) for node in body.walk() if node.op is TRY]:
        usage = Usage(body)
        written = {value for value in usage.written if value.type.shape and value not in usage.references}
        for region in regions:  # The outer ones go first, since their pads may stand in inner handlers.
            passed = [x for x in region.handler.free_values() if x in written or x.type.kind is Kind.LIST]
            written.update(region.add_state(passed))
