"""The check that the operands of a ufunc fit its `out`.

The ops that follow it would fail on the same sizes, but none of them sees all the shapes that NumPy's message names.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ...ir import Op, Schema
from ...ir.schema import each, is_count

T = TypeVar("T")
_NO_BYTES = np.dtype([])


def shapes_in(sizes: Sequence[T], ranks: Sequence[int]) -> list[Sequence[T]]:
    return [sizes[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(ranks)])]


def size_pairs(shapes: Sequence[Sequence[T]], out: int) -> list[tuple[T, T]]:
    """Each size of each shape, with the one of `shapes[out]` that it must broadcast to."""
    return [pair for shape in shapes for pair in zip(shape[::-1], shapes[out][::-1], strict=False)]


def _output_check(*sizes: int, ranks: tuple[int, ...], out: int) -> tuple[()]:
    shapes = shapes_in(sizes, ranks)
    if max(ranks) > ranks[out] or any(n != m and n != 1 for n, m in size_pairs(shapes, out)):
        flags: Any = [["writeonly", "no_broadcast"] if k == out else ["readonly"] for k in range(len(ranks))]
        np.nditer([np.empty(shape, _NO_BYTES) for shape in shapes], ["zerosize_ok"], flags)
    return ()


# Takes the sizes of several shapes in a row, and raises as a ufunc does unless they all broadcast to the one at `out`.
output_check = Op(
    "output_check",
    _output_check,
    lambda *sizes, ranks, out: (),
    raises=lambda node: (ValueError,),
    many=True,
    schema=Schema(
        "i*",
        {"ranks": each(is_count), "out": is_count},
        holds=lambda *sizes, ranks, out: sum(ranks) == len(sizes) and out < len(ranks),
    ),
)
