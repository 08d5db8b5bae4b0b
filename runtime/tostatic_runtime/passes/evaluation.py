"""Constant evaluation: computes a node while a program is being compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir import Node, conform, run_quietly


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """Its result on these operands, or None if it fails: it raises when, and if, the program reaches it."""
    try:
        return conform(run_quietly(node.op.kernel, *operands, **node.attrs), node.output.type.kind)
    except Exception:
        return None
