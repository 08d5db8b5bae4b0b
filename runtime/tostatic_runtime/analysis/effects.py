"""Whether code can be run again without anyone seeing it."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import CALL, Block, Node
from ..ir.functions import functions_called
from ..ops.primitives.stores import load, snapshot

_UNSEEN = CALL, load, snapshot  # which are effects only so that they stay in their places


def has_effect(nodes: Sequence[Node]) -> bool:
    """Whether these nodes, or the functions that they call, may draw, print, warn, store or call the host."""
    blocks = [block := Block(nodes=list(nodes)), *(function.body for function in functions_called(block))]
    return any(x.op.warns or (x.op.effect and x.op not in _UNSEEN) for each in blocks for x in each.walk())
