"""The builder of batched code, which is what batching rules are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import BOOL, Kind, Value
from ...ops.primitives.conversion import cast
from ...ops.primitives.effects import check
from ...ops.primitives.elementwise import where
from ...ops.primitives.indexing import keep_axes
from ...ops.primitives.shapes import broadcast, iota
from ...ops.staging.symbolic import Staging, Symbolic
from .row_loop import dim_of, stacked_type


class Unbatchable(Exception):
    """The node that is being batched has no batched form, or only a slow one."""


class Batched(Symbolic):
    """One value for each row, stacked on a first axis. Any other operand is *uniform*: the same for every row.

    A batched tensor array is one tensor array, whose items are batched.
    """

    __slots__ = ()


class RowIndex(Batched):
    """The rows' own indices, which are consecutive."""

    __slots__ = ()


def aligned(x: Any, ndim: int) -> Any:
    """An operand that broadcasts against a batch whose rows have `ndim` axes, as each of its own rows would."""
    return keep_axes(x, tuple(range(1, ndim + 2 - x.ndim))) if isinstance(x, Batched) else x


def chosen(test: Any, then: Any, otherwise: Any, ndim: int) -> Any:
    """For each row, `then if test else otherwise`, where those have `ndim` axes."""
    return where(aligned(Batched(test.value), ndim), then, otherwise)


def any_of(rows: Any) -> Value:
    """The test of a region that runs if it would for any row."""
    test: Symbolic = cast(np.any(rows), dtype=BOOL, kind=Kind.WEAK)
    return test.value


class BatchBuilder(Staging):
    """Builds code for `count` rows, at least one, of which the first has the index `first`.

    Under a test that differs from row to row, code runs on all the rows, and `mask` says which of them are *active*. At
    least one is wherever a node may fail. What the others compute is never used, and may not fail.
    """

    first: Any
    count: Symbolic
    mask: Any = None
    barely_read: set[Value]  # what is not worth copying for each row

    def stacked(self, x: Any) -> Batched:
        """An operand as a batched one."""
        if isinstance(x, Batched):
            return x
        if x.kind is Kind.LIST:
            return Batched(self.each_item(x, self.stacked, stacked_type(x.type, dim_of(self.count.value))).value)
        return Batched(broadcast(x, self.count, *x.shape).value)

    def positions(self, ndim: int) -> Any:
        """The index array that picks each row's own part of a batch, beside others that have `ndim` axes in a row."""
        return aligned(Batched(iota(self.count).value), ndim)

    def harmless(self, x: Any, stand_in: Any = None) -> Any:
        """An operand with `stand_in` in the inactive rows, or else a copy of an active row."""
        if self.mask is None or not isinstance(x, Batched):
            return x
        other = x[np.argmax(self.mask)] if stand_in is None else x.dtype.type(stand_in)
        return Batched(chosen(self.mask, x, other, x.ndim - 1).value)

    def require(self, holds: Any, error: type[BaseException], text: str = "") -> None:
        """Fail unless this holds in every active row. The loop then finds the error that is raised."""
        holds = np.all(self.harmless(Batched(holds.value), True)) if holds.ndim else holds
        check(holds, error=error, message=(text,))

    def among_active(self, rows: Any) -> Any:
        return rows if self.mask is None else self.mask & rows

    def as_passed(self, operands: Sequence[Symbolic], are_batched: Sequence[bool]) -> list[Value]:
        """What goes through the edge of a block, where a value is batched if it is on any path."""
        return [(self.stacked(x) if on else x).value for x, on in zip(operands, are_batched, strict=True)]
