"""Axis signatures: a label for each axis of an op's operands and of its result, as in `einsum`.

The op works on each index of a label separately, and sums over a label that the result lacks. An axis labelled None is
needed whole. So `matmul` is `(row, inner), (inner, column) -> (row, column)`, and `max` over the first of two axes is
`(None, 1) -> (1,)`.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import Any

Labels = Sequence[Hashable]
Shapes = Sequence[Sequence[Any]]


def aligned(shape: Sequence[Any], target: Sequence[Any]) -> Labels:
    """Labels axes by their place from the end. One that broadcasting stretches is needed whole."""
    return [k if k >= -len(target) and shape[k] == target[k] else None for k in range(-len(shape), 0)]


def broadcasting(shapes: Shapes, result: Sequence[Any], **_: Any) -> list[Labels]:
    return [aligned(shape, result) for shape in (*shapes, result)]


def reducing(shapes: Shapes, reduced: Container[int], *, is_sum: bool = False) -> list[Labels]:
    """For an op that removes axes of its first operand. Any other operand has the result's axes, or none."""
    axes = range(len(shapes[0]))
    kept = [k for k in axes if k not in reduced]
    own = [None if k in reduced and not is_sum else k for k in axes]
    return [own, *(kept if shape else [] for shape in shapes[1:]), kept]
