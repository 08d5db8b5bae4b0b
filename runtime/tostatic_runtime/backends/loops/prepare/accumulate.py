"""Joins a float matmul with the sum that it is a term of, so that the product can be added in place."""

from __future__ import annotations

from ....analysis.uses import UseIndex
from ....ir import Block, Node
from ....ops.primitives.elementwise import add
from ....ops.primitives.reductions import matmul
from ..fused_ops import matmul_add


def accumulate_products(block: Block, uses: UseIndex) -> None:
    movable: dict[Node, int] = {}  # the products since the last node that they may not sink past, with their places
    absorbed = set()
    for position, node in enumerate(block.nodes):
        if node.op is matmul and not node.errors and node.output.type.dtype.char in "fdFD":
            movable[node] = position
        elif node.blocks or node.op.effect or node.op.updates:  # Their writes might have to copy a product's operands.
            movable.clear()
        elif node.op is add and node.inputs[0].type.shape == node.inputs[1].type.shape:
            terms = [x.producer for x in node.inputs if x.producer in movable and uses.count(x) == 1]
            if product := max(filter(None, terms), key=movable.__getitem__, default=None):
                total = node.inputs[node.inputs[0] is product.output]
                node.op, node.inputs, node.attrs = matmul_add, [total, *product.inputs], {}
                node.source = product.source
                absorbed.add(product)
    block.nodes = [node for node in block.nodes if node not in absorbed]
