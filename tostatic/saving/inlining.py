"""Inlines a loaded program in the capture of a converted function that calls it.

Its own handlers come along under new labels. A pad for its caller becomes one that makes the pad's stores to the
traced arguments, and then leads wherever an error of the converted function would from there:

    on_error(to=CALLER, written=(0,)) { yield %new }        loaded: `x[0] = 1` came before `x[i]`
    on_error(to=1) { yield %new, %n }                       inlined in a `try` whose handler reads `x` and `n`
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tostatic_runtime.archive.rebuilding import rebuild
from tostatic_runtime.devices.programs import with_new_tensors_on
from tostatic_runtime.ir import (
    CALL,
    CALLER,
    OBJECT,
    ON_ERROR,
    Attrs,
    Block,
    Builder,
    Errors,
    LandingPad,
    Node,
    Op,
    Program,
    Value,
    callee_of,
    rename,
    rename_in,
    tracing,
    view_of,
)
from tostatic_runtime.ir.exits import each_with_cover, errors_at, has_pads, needs_cover
from tostatic_runtime.ops.primitives.exceptions import reraise

from ..capture.boundary.tracer import covering_of
from ..capture.control.raising import is_users_error
from ..capture.state.trace import Trace

MakeStores = Callable[[LandingPad, Sequence[Value]], None]  # from a loaded pad, and what it yields here


def inline(trace: Trace, program: Program, inputs: Sequence[Value], make_stores: MakeStores) -> list[Value]:
    """The outputs of `program`, whose nodes are added to the trace."""
    if program.functions:  # They are declared for the trackings of the inputs, and the trace may change its own.
        pairs = zip(program.inputs, inputs, strict=True)
        program = rebuild(program, [own.type.but(tracking=given.type.tracking) for own, given in pairs])
    if device := next((value.type.device for value in inputs if value.type.device), None):
        program = with_new_tensors_on(program, device)
    source = trace.source
    try:
        with trace.on_values():
            return _LoadedInliner(trace, program.body, make_stores).replay(program.body, inputs)
    finally:
        trace.source = source


class _LoadedInliner(Builder):
    def __init__(self, trace: Trace, body: Block, make_stores: MakeStores) -> None:
        super().__init__()
        self.trace, self.open, self.make_stores = trace, trace.open, make_stores
        self.covering = covering_of(trace)
        self.first_label = len(trace.staged_catchers)
        self.covers = dict(each_with_cover(body))
        self.handlers = {x for node in body.walk() for x in node.blocks if not view_of(node).inherits_cover(x)}
        self.staged: dict[Node, tuple[Node, Errors]] = {}  # for each new pad, the loaded one and the errors it is for

    def append(self, op: Op, inputs: Sequence[Value], attrs: Attrs, blocks: Sequence[Block] = ()) -> Node:
        self.trace.source = self.source
        return self.trace.append(op, inputs, attrs, blocks)

    def replay(self, block: Block, args: Sequence[Value], outer: dict[Value, Value] | None = None) -> list[Value]:
        if block in self.handlers:
            self.covering.handler_blocks.add(self.block)
        return super().replay(block, args, outer)

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        if node.op is ON_ERROR and LandingPad(node).label == CALLER:
            return []  # `_cover` stages it, once it knows the errors
        if node.blocks:
            return super().replay_node(self._relabelled(node), values)
        self.trace.source = self.source
        with self.trace.uncovered():
            results = self._plain(node, rename(node.inputs, values))
        if needs_cover(copy := self.block.nodes[-1]):
            self._cover(copy, self.covers[node], values)
        return results

    def _relabelled(self, node: Node) -> Node:
        """Only the label differs, so the copy shares the node's blocks and results."""
        attrs = {name: self.first_label + x if name in ("to", "label") else x for name, x in node.attrs.items()}
        return Node(node.op, node.inputs, attrs, node.blocks, node.source, outputs=node.outputs)

    def _plain(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        if node.op is CALL:
            return self.trace.make_exact_call(callee_of(node), operands)
        try:
            return self.trace.emit(node.op, operands, node.attrs)
        except node.op.raises(node) as error:  # It must fail on the caller's sizes, but it may never be reached.
            if not is_users_error(error):
                raise
            results = [self.trace.placeholder(value.type) for value in node.outputs]
            self.trace.raise_when_reached(error)
            return results

    def _cover(self, node: Node, loaded: Node | None, values: dict[Value, Value]) -> None:
        """`node` is the last of the open block, and `loaded` is the pad that covered it in the loaded program."""
        pad = LandingPad(loaded) if loaded else None
        if pad is None or pad.is_idle:
            return self.trace.cover(node)
        key = pad.node, node.errors if self.trace.catchers else ()
        if pad.label == CALLER and self.staged.get(self.covering.present_pad()) != key:  # type: ignore[arg-type]
            staged = self._staged_pad(pad, node, values)
            self.block.nodes.insert(-1, staged)
            self.staged[staged] = key

    def _staged_pad(self, pad: LandingPad, failing: Node, values: dict[Value, Value]) -> Node:
        trace, block, source = self.trace, Block([Value(OBJECT, name="error")]), self.source
        with trace.transaction(staged=True, block=block):
            yields = self.replay(pad.body, block.args, values)
            with trace.uncovered(), tracing(trace):
                self.make_stores(pad, yields)
            has_cleanup, count = has_pads(block), len(block.nodes)
            block.nodes.append(failing)  # so that the new pad is for its errors, in the state after the stores
            trace.cover(failing)
            block.nodes.pop()
        self.source = source
        if has_cleanup or len(block.nodes) == count:
            block.nodes.append(Node(reraise, block.args[:], {"classes": errors_at(failing)}))
            return Node(ON_ERROR, [], {"to": CALLER}, [block], failing.source)
        return _merged(block)


def _merged(block: Block) -> Node:
    """The pad at the end of a pad's block, with the nodes before it moved into its own."""
    *nodes, pad = block.nodes
    body = LandingPad(pad).body
    rename_in(body, {body.args[0]: block.args[0]})  # a refusal shows the error
    body.args, body.nodes = block.args, [*nodes, *body.nodes]
    return pad
