"""`ts.checkpoint` inside a converted function. It only marks nodes, which reverse mode then recomputes."""

from __future__ import annotations

from typing import Any

import optree

from tostatic_runtime.ir import BOOL, Block, Value
from tostatic_runtime.ops.primitives.draws import draw
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..semantics import calls
from ..semantics.replacements import replaces
from ..state.arrays import Traced
from ..state.trace import current
from ..static_callable import Transform


@replaces(Transform.CHECKPOINT)
def _call_checkpointed(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    block = current().block
    start = len(block.nodes)
    result = calls.invoke(fn, *args, **kwargs)
    traced = Block(nodes=block.nodes[start:])
    for node in traced.walk():
        node.recomputed = True
    leaves = [leaf for leaf in optree.tree_leaves(result) if isinstance(leaf, Traced)]
    states = [leaf.buffer.state for leaf in leaves]  # Not `leaf.value`, which would count as a read.
    results = [*(leaf.first_value for leaf in leaves), *(x.value for x in states if isinstance(x, Symbolic))]
    for value in [*traced.free_values(), *results]:  # They are kept, even if another such call made them.
        if value.producer and not value.producer.blocks:
            value.producer.recomputed = False
    _keep_random_masks(traced)
    return result


def _keep_random_masks(traced: Block) -> None:
    """A mask, as of dropout, is smaller than the draw that would have to be kept to make it again."""
    drawn: set[Value] = set()
    for node in traced.walk():
        arrays = [value for value in node.inputs if value.type.shape]
        if node.op is draw or (arrays and not node.blocks and drawn.issuperset(arrays)):
            drawn.update(node.outputs)
            node.recomputed &= all(value.type.dtype != BOOL for value in node.outputs)
