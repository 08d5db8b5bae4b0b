"""`ts.checkpoint` inside a converted function. It only marks nodes, which reverse mode then recomputes."""

from __future__ import annotations

from typing import Any

from tostatic_runtime.ir import Block

from ..semantics import calls
from ..semantics.replacements import replaces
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
    for value in traced.free_values():  # They are kept, even if another such call made them.
        if value.producer and not value.producer.blocks:
            value.producer.recomputed = False
    return result
