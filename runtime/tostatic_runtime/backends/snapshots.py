"""Keeps the interpreter's values true across stores. There a `load` and its views are views of the caller's memory."""

from __future__ import annotations

from ..analysis.liveness import Liveness
from ..ir import ON_ERROR, TRY, Block, Kind, Node, Program, Try, Value, rewrite_nodes, view_of
from ..ops.primitives.conversion import cast, transfer
from ..ops.primitives.shapes import size
from ..ops.primitives.stores import STORES, load, references, stored_by


def with_snapshots(program: Program) -> Program:
    """A program that copies each such view which is read after a store, or which goes where it cannot be followed."""
    if not references(program.body):
        return program
    program = program.clone()
    for body in program.bodies:
        _Snapshots(body)
    return program


class _Snapshots:
    def __init__(self, body: Block) -> None:
        self.inputs = references(body)
        self.liveness = Liveness(body, ignores=lambda node: node.op is size)
        self.views: dict[Value, Value] = {}  # with the input that each shows
        self.overwritten: set[Value] = set()
        for node in body.walk():
            if node.op is load:
                self.views[node.output] = node.inputs[0]
            elif (node.op.is_view or node.op is transfer) and node.inputs[0] in self.views:
                self.views |= {node.output: self.views[node.inputs[0]]} if node.output.type.kind is Kind.ARRAY else {}
        self._find_overwritten(body, set())
        self._insert_copies(body)

    def _find_overwritten(self, block: Block, live_after: set[Value]) -> set[Value]:
        """Liveness, backwards. Gives the views that are live at the block's start."""
        live = live_after | (self.views.keys() & block.yields)
        for node in reversed(block.nodes):
            live.difference_update(node.outputs)
            if node.blocks and view_of(node).repeats:
                live.update(*(self.views.keys() & self.liveness.free_values(inner) for inner in node.blocks))
            if node.op is TRY:  # An error goes on in the handler.
                live.update(self.views.keys() & self.liveness.free_values(Try(node).handler))
            inside = [self._find_overwritten(inner, live) for inner in node.blocks]
            live = live.union(*inside * (node.op is not ON_ERROR), self.views.keys() & self.liveness.reads(node))
            for memory in stored_by(node, self.inputs):
                self.overwritten.update(view for view in live if self.views[view] is memory)
        return live

    def _insert_copies(self, body: Block) -> None:
        rewrite_nodes(body, self._with_copies)
        for block in body.walk_blocks():
            block.yields = [self._passed_on(value, block.nodes) for value in block.yields]

    def _with_copies(self, node: Node) -> list[Node]:
        nodes: list[Node] = []
        if _may_keep_operands(node):
            node.inputs = [self._passed_on(value, nodes) for value in node.inputs]
        nodes.append(node)
        if not self.overwritten.isdisjoint(node.outputs):
            copy, node.outputs = node.output, [Value(node.output.type, node)]
            _copy(node.output, copy, nodes)
        return nodes

    def _passed_on(self, value: Value, nodes: list[Node]) -> Value:
        is_view = value in self.views and value not in self.overwritten
        return _copy(value, Value(value.type), nodes) if is_view else value


def _may_keep_operands(node: Node) -> bool:
    """Regions, calls and lists do, and so may a user's function."""
    return (node.op.many and node.op not in STORES) or any(value.type.kind is Kind.LIST for value in node.outputs)


def _copy(view: Value, copy: Value, nodes: list[Node]) -> Value:
    copy.producer = Node(cast, [view], {"dtype": view.type.dtype, "kind": view.type.kind}, outputs=[copy])
    nodes.append(copy.producer)
    return copy
