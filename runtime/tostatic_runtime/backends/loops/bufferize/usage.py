"""A backward analysis of how each value will be used, which decides early where it should be stored."""

from __future__ import annotations

from collections.abc import Collection

from ....analysis.liveness import Liveness
from ....analysis.uses import UseIndex, is_aside
from ....ir import IF, ON_ERROR, TRY, WHILE, Block, If, Kind, LandingPad, Loop, Node, Try, Value, flows
from ....ops.primitives.effects import host
from ....ops.primitives.elementwise import add, subtract
from ....ops.primitives.indexing import gather, scatter, update
from ....ops.primitives.lists import list_put
from ....ops.primitives.reductions import matmul
from ....ops.primitives.shapes import size
from ....ops.primitives.stores import references, stored_by
from ..fused_ops import matmul_add, patched
from .borrowing import strided_joins


class Usage:
    """`uses`: who reads what. Asking for a size does not read an array.

    `live`: what each node needs, its pad's values included. `hot`: what it needs if nothing fails.
    `references`: the views of donated inputs, each with its input.
    `stored_to`: the donated inputs that each block stores to.
    `calling_host`: the nodes that may run the user's Python, which can change any argument.
    `written`: the arrays that something would like to overwrite.
    `in_memory`: those that will have to be stored, and why. Storing one as soon as it is made lets that fuse.
    `patches`: those that go into the parts of a `patched`, which can compute one at several places in one pass.
    `strided`: the views of arguments that may not be dense.
    `unordered`: the sums that a gradient's loop keeps in scalars, whose terms may be added in any order.
    `scratch`: each `scatter` that is only read back where it wrote, and so needs only the shape of its array.
    """

    def __init__(self, body: Block, strided_inputs: Collection[Value] = ()) -> None:
        self.uses, self.live = UseIndex(body, _asks_size), Liveness(body, _asks_size)
        self.hot = Liveness(body, _asks_size, follows_errors=False) if self.live.pads else self.live
        self.references = references(body)
        self.stored_to: dict[Block, dict[Value, None]] = {}
        self.calling_host: set[Node] = set()
        self.written: set[Value] = set()
        self.in_memory: dict[Value, str] = {}
        self.patches: set[Value] = set()
        self.unordered: set[Node] = set()
        self._visit(body, "it is a result")
        caught = (arg for node in body.walk() if node.op is TRY for arg in Try(node).handler.args)
        self.strided = strided_joins(body, strided_inputs, self.written.union(self.references, caught))
        self.scratch = {read.inputs[0].producer for read in body.walk() if self._reads_back(read)}

    def stores_of(self, node: Node) -> list[Value]:
        if not node.blocks:
            return stored_by(node, self.references)
        if node.op is ON_ERROR and is_aside(node):
            return []  # Nothing that comes later sees them.
        return [value for block in node.blocks for value in self.stored_to[block]]

    def _visit(self, block: Block, why_yields_are_stored: str = "it leaves its block") -> None:
        self.in_memory.update(dict.fromkeys(block.yields if why_yields_are_stored else (), why_yields_are_stored))
        for node in reversed(block.nodes):
            if node.op in (IF, TRY):
                self._visit_choice(node)
            elif node.op is ON_ERROR:
                self._visit(LandingPad(node).body, "")
            elif node.op is WHILE:
                self._visit_loop(Loop(node))
            elif node.blocks:
                raise NotImplementedError(f"the native back end cannot lower `{node}`")
            else:
                self._visit_op(node)
            if node.op is host or any(not self.calling_host.isdisjoint(inner.nodes) for inner in node.blocks):
                self.calling_host.add(node)
            if node.blocks:
                self.in_memory.update(dict.fromkeys(self.hot.reads(node), "a branch or a loop reads it"))
        self.stored_to[block] = dict.fromkeys(value for node in block.nodes for value in self.stores_of(node))

    def _visit_choice(self, node: Node) -> None:
        """A branch or a `try`. A handler goes before the body, whose pads give it its arguments."""
        for block in node.blocks[:: -1 if node.op is TRY else 1]:
            self.written.update([source for source, target in flows(node) if target in self.written])
            self._visit(block)

    def _visit_loop(self, loop: Loop) -> None:
        self._visit(loop.body)
        for start, arg, end, _ in loop.carries:
            if arg in self.written or (arg.type.kind is Kind.ARRAY and self._adds_to(arg, end)):
                self.written.update((start, arg))
            if loop.node.reassoc and (last := end.producer) and last.op is add and arg in last.inputs:
                is_private = self.uses.count(arg) == self.uses.count(end) == 1
                self.unordered.update(
                    [last] if is_private and not end.type.shape and end.type.dtype.char in "fd" else []
                )

    def _adds_to(self, carry: Value, end: Value) -> bool:
        """Whether `end` is a new sum that nothing else keeps, so that a loop could hold it in one place for free."""
        node = end.producer
        if node is None or self.uses.count(end) > 1:
            return end is carry
        if node.op is IF:
            return all(self._adds_to(carry, choice) for choice in If(node).choices(end))
        terms = node.inputs if node.op in (add, subtract) else node.inputs[:1] if node.op is matmul_add else ()
        return any(self._adds_to(carry, term) for term in terms)

    def _visit_op(self, node: Node) -> None:
        op = node.op
        if op is patched or (op.elementwise and node.output in self.patches):
            self.patches.update(node.inputs)
        if op in (update, scatter):
            self.written.add(node.inputs[0])
        elif op is list_put:
            self.in_memory[node.inputs[2]] = "it goes into a list"
            self.written.discard(node.inputs[2])  # A later write must copy it anyway, so a loop need not own it.
        elif op in (matmul, matmul_add) and 1 not in node.output.type.shape[-2:]:
            self.in_memory.update(dict.fromkeys(node.inputs[-2:], "matmul reads each element many times"))
        elif op.rearranges and node.inputs[0].type.dtype == node.output.type.dtype:  # They can share a whole buffer.
            if node.output in self.written:
                self.written.add(node.inputs[0])
            if node.output in self.in_memory and not op.restrides:
                self.in_memory[node.inputs[0]] = self.in_memory[node.output]

    def _reads_back(self, read: Node) -> bool:
        write = read.inputs[0].producer if read.op is gather else None
        if write is None or write.op is not scatter or write.attrs.get("add") or write.errors:
            return False
        return self.uses.count(write.output) == 1 and write.inputs[2:] == read.inputs[1:]


def _asks_size(node: Node) -> bool:
    return node.op is size
