"""What the passes share: which ops are cheap, and a way to evaluate a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Node, conform, tracing

# Elementwise ops of an instruction or two.
CHEAP = {"add", "subtract", "multiply", "negative", "absolute", "square", "minimum", "maximum", "where"}
CHEAP |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "left_shift", "right_shift"}
CHEAP |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "logical_and", "logical_or", "logical_not"}


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """Its result on these operands, or None if it fails: it raises when, and if, the program reaches it."""
    try:
        with np.errstate(all="ignore"), tracing(None):
            return conform(node.op.kernel(*operands, **node.attrs), node.output.type.kind)
    except Exception:
        return None
