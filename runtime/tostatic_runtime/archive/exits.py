"""The landing pads of a program from a file: the checks on them, and what a run adds to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.trackings import UncertainTrackings
from ..execute.exits import tensor_only_if
from ..ir import CALLER, ON_ERROR, TRY, Block, Builder, Kind, LandingPad, Tracking, Try, Value, sizes
from ..ir.exits import pads_to
from ..ir.functions import functions_held
from ..signature import Signature, Store, Tree
from ..signature.trees import rewriter
from ..transforms.tracking_flags import tracking_flag
from .model import Variant
from .signature_checks import check_exit
from .validity import at, expect


def check_pads(variant: Variant) -> None:
    """That each pad leads to a `try` around it, or gives the caller what its `written` and its `exit` take."""
    program, exits = variant.program, variant.signature.exits
    for body in [program.body, *(function.body for function in functions_held(program.body))]:
        _check_labels(body, frozenset([CALLER]), is_main=body is program.body)
    counts: dict[int, int] = {}
    for pad in pads_to(CALLER, program.body):
        _check_written(pad, program.inputs)
        types = [value.type for value in pad.exit_values]
        if pad.exit is None:
            expect(not types, "a pad yields values for no exit")
        else:
            check_exit(variant, at(exits, pad.exit), types)
            expect(counts.setdefault(pad.exit, len(types)) == len(types), "an exit's pads differ")
    expect(len(counts) == len(exits), "no pad takes one of its exits")


def _check_labels(block: Block, labels: frozenset[int], *, is_main: bool) -> None:
    for node in block.nodes:
        if node.op is ON_ERROR:
            pad = LandingPad(node)
            expect(pad.label in labels, "a pad leads to no handler")
            attributes = {"to", "exit", "written"} if is_main and pad.label == CALLER else {"to"}
            expect(node.attrs.keys() <= attributes, "a pad has an attribute that is not for it")
            expect(is_main or pad.label != CALLER or not pad.body.yields, "a pad yields values for no exit")
        for inner in node.blocks:
            is_body = node.op is TRY and inner is Try(node).body
            _check_labels(inner, labels | {Try(node).label} if is_body else labels, is_main=is_main)


def _check_written(pad: LandingPad, inputs: Sequence[Value]) -> None:
    expect(len(set(pad.written)) == len(pad.written), "a pad writes an input twice")
    for position, value in zip(pad.written, pad.body.yields, strict=False):
        old, new = at(inputs, position).type, value.type
        is_alike = {old.kind, new.kind} <= {Kind.ARRAY, Kind.SCALAR} and (old.dtype, old.ndim) == (new.dtype, new.ndim)
        fits = is_alike and all(sizes.same(m, n) is not False for m, n in zip(old.shape, new.shape, strict=True))
        expect(fits, f"a pad writes {new} to an input of {old}")


def with_tracked_exits(signature: Signature, body: Block) -> Signature:
    """Give the pads of `body` their `trackings`, and a flag for each value that is a Tensor on some paths only.

    A file has neither, since they follow from the arguments of a call. Each pad gets an exit of its own.
    """
    pads = [pad for pad in pads_to(CALLER, body) if pad.has_stores]
    uncertain = UncertainTrackings(body) if signature.exits else None
    exits: list[Sequence[Store]] = []
    for pad in pads:
        if pad.exit is not None and uncertain:
            exits.append(_flagged(pad, signature.exits[pad.exit], uncertain))
            pad.node.attrs = pad.node.attrs | {"exit": len(exits) - 1}
        pad.node.attrs = pad.node.attrs | {"trackings": tuple(value.type.tracking for value in pad.body.yields)}
    return replace(signature, exits=exits)


def _flagged(pad: LandingPad, stores: Sequence[Store], uncertain: UncertainTrackings) -> list[Store]:
    def flagged(tree: Tree) -> Tree | None:
        value = pad.exit_values[tree.detail] if tree.sort == "output" else None
        if value is None or value.type.kind is Kind.LIST or (value, Tracking.TENSOR) not in uncertain:
            return None
        pad.body.yields.extend(Builder(pad.body).emit(tracking_flag, [value], {"level": Tracking.TENSOR}))
        return tensor_only_if(tree, Tree("output", len(pad.exit_values) - 1))

    rewrite = rewriter(flagged)
    return [store.rewritten(rewrite) for store in stores]
