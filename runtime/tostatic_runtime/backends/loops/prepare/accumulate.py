"""Joins a float matmul with the sum that it is a term of, so that the product can be added in place."""

from __future__ import annotations

from ....analysis.uses import UseIndex
from ....ir import ON_ERROR, Block, Edits, Node
from ....ops.primitives.elementwise import add
from ....ops.primitives.reductions import matmul
from ..fused_ops import matmul_add


def accumulate_products(block: Block, uses: UseIndex) -> None:
    movable: dict[Node, int] = {}  # the products since the last node that they may not sink past, with their places
    edits = Edits()
    for position, node in enumerate(block.nodes):
        if node.op is matmul and not node.errors and node.output.type.dtype.char in "fdFD":
            movable[node] = position
        elif (node.blocks and node.op is not ON_ERROR) or node.op.effect or node.op.updates:
            movable.clear()  # Their writes might have to copy a product's operands.
        elif node.op is add and node.inputs[0].type.shape == node.inputs[1].type.shape:
            terms = [x.producer for x in node.inputs if x.producer in movable and uses.count(x) == 1]
            if product := max(filter(None, terms), key=movable.__getitem__, default=None):
                total = node.inputs[node.inputs[0] is product.output]
                edits.replace(node, op=matmul_add, inputs=[total, *product.inputs], attrs={}, source=product.source)
                edits.erased.add(product)
    edits.apply([block])
