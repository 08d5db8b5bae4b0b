"""Tiling and array contraction: a kernel runs on a few rows at a time, and keeps only those of its own temporaries."""

from __future__ import annotations

from ....analysis.cost import likely_size
from ....ir import Dim
from ..ir.expressions import Access, Buffer
from ..ir.statements import FusedKernel, Intrinsic, Stage, TileMemory
from .rows import likely_row_bytes, row_strides, stays_in_row
from .sites import KernelSite

_TILE_BYTES = 2**13
_PADDING = 64  # in elements, between the tiles of two threads


def tile(site: KernelSite) -> None:
    kernel = site.kernel
    kernel.tile, threads = _tile_rows(kernel), None
    for buffer in [buffer for buffer in site.allocations if buffer in site.frees]:
        uses = [(x, access) for x in kernel.stages for access in (x.store, *x.loads) if access.buffer is buffer]
        if not uses:
            continue
        if _stays_in_registers(kernel, buffer, {stage for stage, _ in uses}):
            kernel.registers.append(buffer)
        elif row_size := _row_size(kernel, uses):
            threads = threads or _thread_count(site)
            scratch = site.temporary(buffer.dtype, (threads, row_size * kernel.tile + _PADDING))
            kernel.tiles[buffer] = TileMemory(scratch, row_size)
        else:
            continue
        del site.allocations[buffer], site.frees[buffer]


def _tile_rows(kernel: FusedKernel) -> int:
    """0 if there is nothing to gain from tiles."""
    if len(kernel.nests) == 1:
        return 0
    rows = 1 << max(_TILE_BYTES // max(likely_row_bytes(kernel), 1), 1).bit_length() - 1
    return 0 if kernel.tasks == 1 and likely_size(kernel.rows) <= 2 * rows else rows


def _stays_in_registers(kernel: FusedKernel, buffer: Buffer, users: set[Stage]) -> bool:
    writers = [stage for stage in users if stage.output is buffer]  # An empty array has none.
    return (
        bool(writers)
        and not any(stage.combiner for stage in writers)
        and any(users.issubset(nest) for nest in kernel.nests)
    )


def _row_size(kernel: FusedKernel, uses: list[tuple[Stage, Access]]) -> Dim:
    """The size of a row of a buffer that is used row by row, else 0."""
    if kernel.tile and all(stays_in_row(access, stage, kernel.rows) for stage, access in uses):
        stage, access = uses[0]
        return row_strides(access, stage, kernel.rows)[0]
    return 0


def _thread_count(site: KernelSite) -> Dim:
    """Asked for at run time, since the code may run on another machine than the one that compiled it."""
    if site.kernel.tasks == 1:
        return 1
    site.builder.append(Intrinsic("thread_count", (), [count := site.builder.scalar()]))
    return site.builder.dim(count, is_length=True)
