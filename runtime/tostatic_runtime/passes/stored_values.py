"""After donation: a landing pad need not hand on an array that is already in the caller's memory."""

from __future__ import annotations

import itertools

from ..ir import CALLER, ON_ERROR, TRY, Block, LandingPad, Node, Try, Value, view_of
from ..ir.exits import has_pads
from ..ops.primitives.indexing import ALL
from ..ops.primitives.stores import load, references, store, stored_by

Contents = dict[Value, Value]  # for each donated input, the value that its memory is known to hold


def forget_stored_values(body: Block) -> None:
    if has_pads(body):
        _StoredValues(body).visit(body, {})


def _stores_whole(node: Node) -> bool:
    return node.op is store and node.attrs == {"key": (ALL,) * node.inputs[0].type.ndim}


class _StoredValues:
    def __init__(self, body: Block) -> None:
        self.inputs, self.references = body.args, references(body)
        self.at_pads: dict[Node, Contents] = {}

    def visit(self, block: Block, contents: Contents) -> None:
        for node in block.nodes[:]:
            if _stores_whole(node) and contents.get(node.inputs[0]) is node.inputs[1]:
                block.nodes.remove(node)
                continue
            stored = {memory for each in node.walk() for memory in stored_by(each, self.references)}
            untouched = {memory: value for memory, value in contents.items() if memory not in stored}
            if node.op is load:
                untouched[node.inputs[0]] = node.output
            elif node.op is TRY:
                self._visit_try(Try(node), contents, untouched)
            elif node.blocks:
                for inner in node.blocks:
                    self.visit(inner, untouched if view_of(node).repeats else contents)
            if node.op is ON_ERROR:
                self._visit_pad(LandingPad(node), contents)
            contents = untouched

    def _visit_pad(self, pad: LandingPad, contents: Contents) -> None:
        self.at_pads[pad.node] = contents
        if pad.label == CALLER and pad.written:
            pairs = zip(pad.written, pad.body.yields, strict=False)
            pad.drop_written([contents.get(self.inputs[k]) is not new for k, new in pairs])

    def _visit_try(self, region: Try, contents: Contents, untouched: Contents) -> None:
        """A handler starts by storing each array that it is given, which is idle if every pad gave what was there."""
        self.visit(region.body, contents)
        handler, pads = region.handler, region.pads

        def stores_an_argument(node: Node) -> bool:
            return _stores_whole(node) and node.inputs[1] in handler.args

        for node in list(itertools.takewhile(lambda x: x.op is load or stores_an_argument(x), handler.nodes)):
            memory, k = node.inputs[0], handler.args.index(node.inputs[1]) if node.op is store else None
            if k is not None and all(self.at_pads[pad.node].get(memory) is pad.body.yields[k] for pad in pads):
                handler.nodes.remove(node)
        self.visit(handler, untouched)
