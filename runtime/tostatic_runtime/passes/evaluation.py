"""Constant evaluation: computes a node while a program is being compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Node, conform, tracing


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """Its result on these operands, or None if it fails: it raises when, and if, the program reaches it."""
    try:
        with np.errstate(all="ignore"), tracing(None):
            return conform(node.op.kernel(*operands, **node.attrs), node.output.type.kind)
    except Exception:
        return None
