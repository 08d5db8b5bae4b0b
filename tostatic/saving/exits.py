"""Makes the landing pads of a captured program fit for a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import CALLER, ON_ERROR, Block, Builder, LandingPad, Node, view_of
from tostatic_runtime.ir.exits import empty_pad, needs_cover, pads_to
from tostatic_runtime.ops.primitives.exceptions import refuse_failed_call
from tostatic_runtime.signature import Store, Tree
from tostatic_runtime.signature.trees import rewriter

_CURE = "test for the error before that step, or do the step outside the function that you save."


def freeze_exits(body: Block, exits: Sequence[Sequence[Store]], freeze: Callable[[Store], Store]) -> list[list[Store]]:
    """The exits that a file can hold, with the pads of `body` changed to suit.

    `freeze` may refuse a store. The pad then makes its other stores, and raises that refusal.
    """
    frozen: list[list[Store]] = []
    for pad in list(pads_to(CALLER, body)):
        stores, refusals = [], []
        for store in () if pad.exit is None else exits[pad.exit]:
            try:
                stores.append(freeze(store))
            except UnsupportedError as refusal:
                refusals.append(refusal)
        stores, attrs = _with_own_values(pad, stores), {"written": pad.written} if pad.written else {}
        pad.node.attrs = {"to": CALLER, **attrs, **({"exit": len(frozen)} if stores else {})}
        frozen += [stores] if stores else []
        if refusals:
            refuse_when_taken(pad, refusals[0].args[0])
    return frozen


def _with_own_values(pad: LandingPad, stores: Sequence[Store]) -> list[Store]:
    """Keep only the yields that these stores mention. Gives the stores, renumbered."""
    numbers: dict[int, int] = {}
    renumber = rewriter(
        lambda tree: Tree("output", numbers.setdefault(tree.detail, len(numbers))) if tree.sort == "output" else None
    )
    stores = [store.rewritten(renumber) for store in stores]
    pad.exit_values = [pad.exit_values[k] for k in numbers]
    return stores


def refuse_when_taken(pad: LandingPad, reason: str) -> None:
    """Make a pad for the caller raise `UnsupportedError` in the place of its error, with the same stores."""
    builder, yields = Builder(pad.body), pad.body.yields
    builder.source = pad.node.source
    if pad.has_stores:
        builder.landing_pad(pad.node.attrs, lambda _: yields)
    refuse_failed_call(builder, f"a saved program cannot do all that is then due. {reason}\nCure: {_CURE}", pad.error)
    pad.node.attrs, pad.body.yields = {"to": CALLER}, []


def end_covers(block: Block, cover: Node | None = None) -> None:
    """Put an empty pad after the last node that needs a pad, where unchecked nodes follow.

    A loader checks those again. Under the old pad they would keep its arrays alive, and a write to one would copy it.
    """
    nodes: list[Node] = []
    for node, is_needed in zip(block.nodes, _cover_is_needed(block.nodes), strict=True):
        if node.op is ON_ERROR:
            cover = node if node.blocks[0].yields or node.blocks[0].nodes else None
        elif cover and not is_needed and any(not x.checked and x.op.raises(x) for x in node.walk()):
            nodes.append(empty_pad(node.source))
            cover = None
        for inner in node.blocks:
            end_covers(inner, cover if view_of(node).inherits_cover(inner) else None)
        nodes.append(node)
    block.nodes = nodes


def _cover_is_needed(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether it or one between it and the next pad may fail under the pad that is before it."""
    found = [False]
    for node in reversed(nodes):
        inner = (block.nodes for block in node.blocks if view_of(node).inherits_cover(block))
        is_needed = found[-1] or needs_cover(node) or any(any(_cover_is_needed(each)[:1]) for each in inner)
        found.append(is_needed and node.op is not ON_ERROR)
    return found[:0:-1]
