"""Removes the landing pads, handlers and safepoints that make no difference."""

from __future__ import annotations

from collections.abc import Hashable

from ..ir import (
    ON_ERROR,
    SAFEPOINT,
    TRY,
    Block,
    Forwarded,
    LandingPad,
    Node,
    Program,
    Try,
    rewrite_nodes,
    view_of,
)
from ..ir.exits import has_pads
from ..ops.primitives.stores import references


def simplify_exits(body: Block) -> None:
    """Drop each pad that does what the one before it does, and unwrap each `try` that no pad leads to."""
    if any(node.op in (ON_ERROR, TRY) for node in body.walk()):
        _drop_repeated_pads(body, None)
        rewrite_nodes(body, _unwrapped)


def stops_only_at_safepoints(program: Program) -> bool:
    """Whether it has pads or donated inputs. Elsewhere a pad may be out of date, and stores put off or reordered."""
    return any(map(has_pads, program.bodies)) or bool(references(program.body))


def drop_idle_safepoints(program: Program) -> None:
    """Drop the safepoints of a program that may stop anywhere. A back end then chooses where to look for Ctrl-C."""
    if not stops_only_at_safepoints(program):
        for block in [block for body in program.bodies for block in body.walk_blocks()]:
            block.nodes = [node for node in block.nodes if node.op is not SAFEPOINT]


def _effect_of(pad: LandingPad) -> Hashable:
    """A key that is equal for pads that do the same. It is None for one that does nothing."""
    if pad.is_idle:
        return None
    yields = tuple(None if value is pad.error else value for value in pad.body.yields)
    return pad.node if pad.body.nodes else (pad.label, pad.exit, pad.written, yields)


def _drop_repeated_pads(block: Block, cover: Hashable) -> None:
    kept = []
    for node in block.nodes:
        for inner in node.blocks:
            _drop_repeated_pads(inner, cover if view_of(node).inherits_cover(inner) else None)
        if node.op is ON_ERROR:
            before, cover = cover, _effect_of(LandingPad(node))
            if cover == before:
                continue
        kept.append(node)
    block.nodes = kept


def _unwrapped(node: Node) -> Forwarded | None:
    if node.op is not TRY or Try(node).pads:
        return None
    return spliced(Try(node).body)


def spliced(block: Block) -> Forwarded | None:
    """The replacement of a region by one of its blocks. None if a pad in it would come to cover later nodes."""
    return None if any(node.op is ON_ERROR for node in block.nodes) else Forwarded(block.yields, block.nodes)
