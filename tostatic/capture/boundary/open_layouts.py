"""Open layouts: the layout of an argument as a run-time value, so that one saved program serves them all.

Such an argument starts with every layout as an option, and an integer input says which one a call has. From there
capture follows the options as it does where paths meet. If no result depends on them, the input is dead code.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tostatic_runtime.ir import Shape
from tostatic_runtime.signature.layouts import LayoutTable, StrideOrder

from ..state.layouts import ArrayLayout

_Entry = tuple[bool, tuple[int, ...]]  # a `StrideOrder`, less the axes of size 1


def layout_table(shape: Shape, most: int) -> LayoutTable | None:
    """The fullest table for this shape with at most `most` entries, if there is one. It starts with C order."""
    axes = [axis for axis, n in enumerate(shape) if n != 1]
    for entries in (_every_order, _permutations, _c_and_fortran, _dense_c_and_fortran):
        found = list(dict.fromkeys(itertools.islice(entries(len(axes)), most + 1)))
        if len(found) <= most:
            by_axis = ((is_dense, dict(zip(axes, ranks, strict=True))) for is_dense, ranks in found)
            return LayoutTable(tuple(StrideOrder(d, tuple(map(ranks.get, range(len(shape))))) for d, ranks in by_axis))
    return None


def _every_order(ndim: int) -> Iterator[_Entry]:
    """The permutations, and then those with broadcast axes or equal strides."""
    yield from _permutations(ndim)
    for ranks in itertools.product(range(ndim), repeat=ndim):
        if {0, *ranks} == set(range(max(ranks, default=0) + 1)) and ndim:
            yield False, ranks


def _permutations(ndim: int) -> Iterator[_Entry]:
    return ((is_dense, ranks) for is_dense in (True, False) for ranks in itertools.permutations(range(ndim, 0, -1)))


def _c_and_fortran(ndim: int) -> Iterator[_Entry]:
    return ((is_dense, ranks) for is_dense in (True, False) for _, ranks in _dense_c_and_fortran(ndim))


def _dense_c_and_fortran(ndim: int) -> Iterator[_Entry]:
    return iter([(True, tuple(range(ndim, 0, -1))), (True, tuple(range(1, ndim + 1)))])


def as_layout(order: StrideOrder) -> ArrayLayout:
    """The layout that capture follows for `order`, read from a small array with such strides."""
    shape = [1 if rank is None else 2 for rank in order.ranks]
    strides = [(2 ** (rank - 1) if order.is_dense else 3**rank) if rank else 0 for rank in order.ranks]
    return ArrayLayout.of(np.lib.stride_tricks.as_strided(np.empty(1, bool), shape, strides))  # which is never read


def as_stride_order(layout: ArrayLayout, shape: Shape) -> StrideOrder:
    special, strides = layout.special_strides, list[int | None]()
    for axis, n in enumerate(shape):
        place = layout.order.index(axis if special[axis] is None else special.index(special[axis]))
        strides.append(None if n == 1 else 0 if special[axis] == 0 else len(shape) - place)
    return StrideOrder.from_strides(layout.strides is None, strides)
