"""Classifies the memory layout of an argument, for the guards and the layout inputs of a saved program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .overlap import data_of


class StrideOrder(NamedTuple):
    """All that NumPy looks at in an operand when it chooses the layout of a result.

    `ranks` has one entry for each axis: 1 for the shortest stride, 2 for the next, and so on. Equal strides have one
    rank, a broadcast axis has 0, and an axis of size 1 has None. So a matrix in C order is (2, 1).
    """

    is_dense: bool
    ranks: tuple[int | None, ...]

    @classmethod
    def from_strides(cls, is_dense: bool, strides: Sequence[int | None]) -> StrideOrder:
        lengths = sorted({0, *(abs(stride) for stride in strides if stride)})
        return cls(is_dense, tuple(None if stride is None else lengths.index(abs(stride)) for stride in strides))

    @classmethod
    def of(cls, array: Any) -> StrideOrder:
        data = data_of(array)
        if not data.size:
            return cls(True, (None,) * data.ndim)
        is_dense, strides = data.flags.c_contiguous, getattr(data, "strides", None)
        if strides is None:  # on a device
            strides = range(data.ndim, 0, -1)
        elif not is_dense:
            is_dense = data.transpose(sorted(range(data.ndim), key=lambda axis: -strides[axis])).flags.c_contiguous
        return cls.from_strides(is_dense, [s if n > 1 else None for n, s in zip(data.shape, strides, strict=True)])

    @property
    def is_row_major(self) -> bool:
        """Whether the strides fall from the first axis to the last, with or without gaps."""
        ranks = [rank for rank in self.ranks if rank is not None]
        return all(a > b for a, b in itertools.pairwise([*ranks, 0]))

    def covers(self, found: StrideOrder) -> bool:
        """Whether they agree on the axes of `found` that are longer than 1."""
        ranks = [None if other is None else rank for rank, other in zip(self.ranks, found.ranks, strict=True)]
        return self.from_strides(self.is_dense, ranks) == found


@dataclass(frozen=True)
class LayoutTable:
    """The layouts of one argument that a program can tell apart. The program takes a position in it as an input."""

    orders: tuple[StrideOrder, ...]
    _positions: dict[StrideOrder, int] = field(default_factory=dict, compare=False, repr=False)

    def position(self, found: StrideOrder) -> int:
        """The position of the first entry that covers `found`, or -1."""
        if found not in self._positions:
            self._positions[found] = next((k for k, order in enumerate(self.orders) if order.covers(found)), -1)
        return self._positions[found]

    def __call__(self, array: Any) -> int:
        return self.position(StrideOrder.of(array))


def is_row_major(array: Any) -> bool:
    return StrideOrder.of(array).is_row_major
