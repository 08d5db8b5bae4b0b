"""What is learnt about a program's values by looking ahead at their uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ...ir import IF, WHILE, Block, Kind, Node, Value
from ...ops.primitives.stores import STORES, references
from .borrowing import strided_joins

_WRITES = ("update", "scatter")
_WHOLE_VIEWS = ("reshape", "transpose", "contiguous", "cast")


class Analysis:
    """`free`: what each block reads from outside. Asking for a size does not read an array.

    `written`: the arrays that something would like to overwrite.
    `in_memory`: those that will have to be stored, and why. Storing one as soon as it is made lets that fuse.
    `patches`: those that go into the parts of a `patched`, which can read a formula at several places in one pass.
    `unordered`: the sums that a gradient's loop keeps in scalars, whose terms may be added in any order.
    `stored_to`: the donated inputs that each block stores to.
    `strided`: the views of arguments that may not be dense.
    """

    def __init__(self, body: Block, strided_inputs: Collection[Value] = ()) -> None:
        self.free: dict[Block, list[Value]] = {}
        self.written: set[Value] = set()
        self.in_memory: dict[Value, str] = {}
        self.patches: set[Value] = set()
        self.unordered: set[Node] = set()
        self.references = references(body)
        self.stored_to: dict[Block, dict[Value, None]] = {}
        self._uses: Counter[Value] = Counter()
        self._visit(body, "it is a result")
        self.strided = strided_joins(body, strided_inputs, self.written | self.references.keys())

    def reads(self, node: Node) -> list[Value]:
        if node.op.name == "size":
            return []
        return [*node.inputs, *(value for block in node.blocks for value in self.free[block])]

    def stores_of(self, node: Node) -> list[Value]:
        if node.op in STORES:
            return [self.references[node.inputs[0]]]
        return [value for block in node.blocks for value in self.stored_to[block]]

    def _visit(self, block: Block, why_yields_are_stored: str = "it leaves its block") -> None:
        self.in_memory.update(dict.fromkeys(block.yields, why_yields_are_stored))
        self._uses.update(block.yields)
        for node in reversed(block.nodes):
            self._uses.update(node.inputs)
            if node.op is IF:
                self._visit_branch(node)
            elif node.op is WHILE:
                self._visit_loop(node)
            else:
                self._visit_op(node)
            if node.blocks:
                self.in_memory.update(dict.fromkeys(self.reads(node), "a branch or a loop reads it"))
        own = set(block.own_values())
        read = [*(value for node in block.nodes for value in self.reads(node)), *block.yields]
        self.free[block] = [value for value in dict.fromkeys(read) if value not in own]
        self.stored_to[block] = dict.fromkeys(value for node in block.nodes for value in self.stores_of(node))

    def _visit_branch(self, node: Node) -> None:
        for block in node.blocks:
            self.written.update(v for v, out in zip(block.yields, node.outputs, strict=True) if out in self.written)
            self._visit(block)

    def _visit_loop(self, node: Node) -> None:
        (body,) = node.blocks
        self._visit(body)
        for start, carry, end in zip(node.inputs[2:], body.args[1:], body.yields[1:], strict=True):
            if carry in self.written or (carry.type.kind is Kind.ARRAY and self._adds_to(carry, end)):
                self.written.update((start, carry))
            if node.reassoc and (last := end.producer) and last.op.name == "add" and carry in last.inputs:
                is_float = not end.type.shape and end.type.dtype.char in "fd"
                self.unordered.update([last] if is_float and self._uses[carry] == self._uses[end] == 1 else [])

    def _adds_to(self, carry: Value, end: Value) -> bool:
        """Whether `end` is a new sum that nothing else keeps, so that a loop could hold it in one place for free."""
        node = end.producer
        if node is None or self._uses[end] > 1:
            return end is carry
        if node.op is IF:
            return all(self._adds_to(carry, block.yields[node.outputs.index(end)]) for block in node.blocks)
        return node.op.name in ("add", "subtract") and any(self._adds_to(carry, value) for value in node.inputs)

    def _visit_op(self, node: Node) -> None:
        name = node.op.name
        if name == "patched" or (node.op.elementwise and node.output in self.patches):
            self.patches.update(node.inputs)
        if name in _WRITES:
            self.written.add(node.inputs[0])
        elif name == "list_put":
            self.in_memory[node.inputs[2]] = "it goes into a list"
            self.written.discard(node.inputs[2])  # A later write must copy it anyway, so a loop need not own it.
        elif name == "matmul" and 1 not in node.output.type.shape[-2:]:
            self.in_memory.update(dict.fromkeys(node.inputs, "matmul reads each element many times"))
        elif name in _WHOLE_VIEWS and node.inputs[0].type.dtype == node.output.type.dtype:
            if node.output in self.written:
                self.written.add(node.inputs[0])
            if node.output in self.in_memory and name != "transpose":
                self.in_memory[node.inputs[0]] = self.in_memory[node.output]
