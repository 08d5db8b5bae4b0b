"""A kernel's rows: the leading axes that all its stages share, taken as one axis."""

from __future__ import annotations

from ....analysis.cost import likely_size
from ....ir import Dim, Shape, sizes
from ..ir.arrays import merged_axes
from ..ir.expressions import Access
from ..ir.statements import FusedKernel, Stage


def row_counts(stage: Stage) -> list[Dim]:
    """The numbers of rows that a stage can be cut into: the products of leading axes that step as one."""
    layouts = {access.strides for access in (stage.store, *stage.loads)}
    counts: list[Dim] = []
    for rank in range(1, len(stage.shape) + 1):
        if len(merged_axes(stage.shape[:rank], layouts)) > 1:
            break
        counts.append(sizes.product(stage.shape[:rank]))
    return counts


def row_shape(stage: Stage, rows: Dim) -> Shape:
    """The axes of one row."""
    return stage.shape[_row_axis(stage, rows) + 1 :]


def row_strides(access: Access, stage: Stage, rows: Dim) -> Shape:
    """The stride from row to row, then those of a row's axes."""
    return access.strides[_row_axis(stage, rows) :]


def stays_in_row(access: Access, stage: Stage, rows: Dim) -> bool:
    """Whether row r touches only the r-th part of its buffer, as it does if the rows' stride spans the buffer."""
    assert access.buffer is not None
    return access.shift is None and row_strides(access, stage, rows)[0] * rows == access.buffer.size


def sums_across_rows(kernel: FusedKernel) -> list[Stage]:
    return [stage for stage in kernel.stages if stage.combiner and row_strides(stage.store, stage, kernel.rows)[0] == 0]


def row_sizes(kernel: FusedKernel) -> list[Dim]:
    """The elements of a row in each nest."""
    return [sizes.product(row_shape(nest[0], kernel.rows)) for nest in kernel.nests]


def likely_row_bytes(kernel: FusedKernel) -> int:
    return max(map(likely_size, row_sizes(kernel))) * max(stage.source.dtype.itemsize for stage in kernel.stages)


def work(kernel: FusedKernel) -> Dim:
    """In instructions on one 32-bit lane."""
    return kernel.rows * sum(size * _work(nest) for size, nest in zip(row_sizes(kernel), kernel.nests, strict=True))


def _work(nest: list[Stage]) -> int:
    """A copy counts for more than its instructions: on one thread it would draw its data out of the others' caches."""
    instructions = sum((stage.cost + len(stage.loads)) * max(stage.source.dtype.itemsize // 4, 1) for stage in nest)
    return max(instructions, *(2 * stage.source.dtype.itemsize for stage in nest))


def _row_axis(stage: Stage, rows: Dim) -> int:
    """The last of the leading axes that make up the rows."""
    return next(axis for axis in range(len(stage.shape)) if sizes.product(stage.shape[: axis + 1]) == rows)
