"""Choosing a product's routines, blocks and tasks: in Python if its sizes are known, or else by emitted code.

The order in which an element's terms are summed depends on the kernel and `k_block`, and neither depends on threads.
"""

from typing import NamedTuple

from ..llvm.builder import LLModule
from ..llvm.indices import (
    Flag,
    ceil_div,
    equal,
    every,
    magnitude,
    maximum,
    minimum,
    negate,
    round_up,
    some,
    where,
)
from ..llvm.values import Index
from ..runtime.threads import thread_count
from . import kernels, layout, packing
from .layout import PACKED, TILE_ROWS, Matrix, Product, Routine

DEEPEST_BLOCK = 384
WIDEST_BLOCK = 512
TERM_PARTS = 8
B_BLOCK_BYTES = 256 * 1024  # Stays in the second-level cache while rows of A pass by.
_FIRST_LEVEL_BYTES = 32 * 1024
_STREAMED_DEPTH = 16  # Rows of B that the CPU can prefetch side by side.
_FEW_ROWS = 12
_LEAST_WORK_PER_THREAD = 2**20  # Work is counted in multiplications times the element's bytes.
_WORK_PER_SPARE_TASK = 2**27
_VECTOR_KERNEL_COST = 8  # They load an element for every multiplication.
_TINY_WORK = 512

KERNELS = kernels.tiles, kernels.scaled_rows, kernels.dots
B_PACKERS = packing.pack_rows, packing.pack_columns, packing.pack_elements
ROUTINES = (*KERNELS, *B_PACKERS, packing.pack_a, packing.store_c, packing.add_to_c)


class Plan(NamedTuple):
    """How a product is cut up. A routine is given by its position in `ROUTINES`, and -1 is none."""

    kernel: Index
    b_packer: Index
    packs_a: Index
    stages_c: Index
    m_block: Index
    k_block: Index
    row_blocks: Index
    column_blocks: Index
    blocks: Index
    blocks_per_task: Index

    @property
    def tasks(self) -> Index:
        return ceil_div(self.blocks, self.blocks_per_task)


def needs(module: LLModule, p: Product) -> dict[Routine, Flag]:
    """Whether the product uses each routine."""
    is_narrow, is_row = p.n < module.lanes(p.a.element), equal(p.m, 1)
    is_plain = negate(equal(p.b.row_stride, PACKED))
    stages_c = some(is_narrow, negate(equal(p.c.column_stride, 1)))
    scaled_rows = every(is_plain, is_row, equal(p.b.column_stride, 1), negate(stages_c))
    dots = every(is_plain, negate(scaled_rows), some(is_row, every(is_narrow, p.m * p.n * p.k <= _TINY_WORK)))
    tiles = negate(some(scaled_rows, dots))
    packs_b = every(tiles, is_plain, some(is_narrow, _should_pack_b(p)))
    return {
        kernels.tiles: tiles,
        kernels.scaled_rows: scaled_rows,
        kernels.dots: dots,
        **{packer: every(packs_b, fits) for packer, fits in packers(module, p.b, p.n).items()},
        packing.pack_a: every(tiles, _should_pack_a(module, p)),
        packing.store_c: every(tiles, stages_c),
        packing.add_to_c: every(tiles, stages_c),
    }


def packers(module: LLModule, b: Matrix, n: Index) -> dict[Routine, Flag]:
    """The one routine that is best for packing this B."""
    is_wide = n >= module.lanes(b.element)
    rows = every(is_wide, equal(b.column_stride, 1))
    columns = every(is_wide, negate(rows), equal(b.row_stride, 1))
    return dict(zip(B_PACKERS, [rows, columns, negate(some(rows, columns))], strict=True))


def position(needed: dict[Routine, Flag], candidates: tuple[Routine, ...]) -> Index:
    found: Index = -1
    for routine in candidates:
        found = where(needed[routine], ROUTINES.index(routine), found)
    return found


def is_one_block(module: LLModule, p: Product, items: Index, needed: dict[Routine, Flag]) -> Flag:
    """Whether the product is too small for threads or blocks, and nothing but B needs copying."""
    size = p.a.element.size
    tiles_fit = every(p.k <= DEEPEST_BLOCK, p.k * maximum(p.n, module.lanes(p.a.element)) * size <= B_BLOCK_BYTES)
    vectors_fit = every(negate(needed[kernels.tiles]), p.k <= kernels.LONGEST_VECTOR, p.n <= kernels.LONGEST_VECTOR)
    is_small = every(equal(items, 1), p.m > 0, p.n > 0, _work(p, needed) < 2 * _LEAST_WORK_PER_THREAD)
    return every(is_small, some(tiles_fit, vectors_fit), negate(some(needed[packing.pack_a], needed[packing.store_c])))


def splits_terms(p: Product, items: Index, needed: dict[Routine, Flag]) -> Flag:
    """Whether threads share out the rows of B, which are too short for memory to serve parts of them quickly."""
    is_large = every(_work(p, needed) >= 2 * _LEAST_WORK_PER_THREAD, p.k >= 32 * TERM_PARTS)
    return every(needed[kernels.scaled_rows], equal(items, 1), p.n <= kernels.LONGEST_VECTOR, is_large)


def make_plan(module: LLModule, p: Product, items: Index, needed: dict[Routine, Flag]) -> Plan:
    size, width = p.a.element.size, layout.tile_width(module, p.a.element)
    is_tiled = needed[kernels.tiles]
    k_block = where(is_tiled, where(_streams_b(p), _STREAMED_DEPTH, tiled_depth(p.k)), kernels.LONGEST_VECTOR)
    widest = minimum(B_BLOCK_BYTES // size // k_block, WIDEST_BLOCK)
    widest = where(every(is_tiled, negate(_streams_b(p))), widest, kernels.LONGEST_VECTOR)
    work = items * _work(p, needed)
    threads = _clamp(work // _LEAST_WORK_PER_THREAD, thread_count())
    # Big products are cut finer, so that a thread that is held up can be helped.
    pieces = ceil_div(threads * _clamp(work // threads // _WORK_PER_SPARE_TASK, 4), maximum(items, 1))
    m_block, column_blocks = _cut(p, pieces, column_tiles(module, p), widest // width)
    row_blocks = where(p.n > 0, ceil_div(p.m, m_block), 0)
    blocks = items * row_blocks * column_blocks
    return Plan(
        kernel=position(needed, KERNELS),
        b_packer=position(needed, B_PACKERS),
        packs_a=where(needed[packing.pack_a], 1, 0),
        stages_c=where(needed[packing.store_c], 1, 0),
        m_block=m_block,
        k_block=k_block,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        blocks=blocks,
        blocks_per_task=maximum(where(threads > 1, blocks // (threads * 8), blocks), 1),
    )


def column_tiles(module: LLModule, p: Product) -> Index:
    """The tile widths that blocks share out. Columns too few for a vector go with the last."""
    return ceil_div(maximum(p.n - module.lanes(p.a.element) + 1, 1), layout.tile_width(module, p.a.element))


def tiled_depth(k: Index) -> Index:
    """The terms that tiles sum at a time: nearly equal parts, as few as the caches allow."""
    return ceil_div(maximum(k, 1), ceil_div(maximum(k, 1), DEEPEST_BLOCK))


def _work(p: Product, needed: dict[Routine, Flag]) -> Index:
    return p.m * p.n * maximum(p.k, 1) * p.a.element.size * where(needed[kernels.tiles], 1, _VECTOR_KERNEL_COST)


def _cut(p: Product, pieces: Index, tiles: Index, most_tiles: Index) -> tuple[Index, Index]:
    """The rows of a block and the blocks in a row, such that there is a multiple of `pieces` if there can be."""
    # Threads that share rows of C fight over cache lines; threads that share columns each pack the same B.
    tall_blocks = _clamp(p.m // maximum(minimum(p.k, 256), 16), pieces)
    across = minimum(round_up(ceil_div(tiles, most_tiles), ceil_div(pieces, tall_blocks)), tiles)
    across = where(every(p.m > p.n, tiles <= most_tiles), 1, across)
    down = maximum(tall_blocks, ceil_div(pieces, across))
    return round_up(ceil_div(maximum(p.m, 1), down), 2), across


def _should_pack_a(module: LLModule, p: Product) -> Flag:
    """A tile of a transposed A touches a cache line for each term, and uses little of it."""
    spread = p.k * magnitude(p.a.column_stride) * p.a.element.size
    is_reused = p.n > 2 * layout.tile_width(module, p.a.element)
    return every(equal(p.a.row_stride, 1), spread > _FIRST_LEVEL_BYTES, is_reused, p.m >= TILE_ROWS)


def _should_pack_b(p: Product) -> Flag:
    is_reused = every(_spread_of_b(p) > _FIRST_LEVEL_BYTES, p.m > 8 * TILE_ROWS)
    is_large = every(_spread_of_b(p) > B_BLOCK_BYTES, negate(_streams_b(p)))
    return some(negate(equal(p.b.column_stride, 1)), is_reused, is_large)


def _streams_b(p: Product) -> Flag:
    """Too few rows would reuse a large B to repay packing it, so it is read in place, a few long rows at a time."""
    has_rows = every(equal(p.b.column_stride, 1), equal(p.c.column_stride, 1), p.n >= WIDEST_BLOCK // 4)
    return every(has_rows, p.m <= _FEW_ROWS, _spread_of_b(p) > B_BLOCK_BYTES)


def _spread_of_b(p: Product) -> Index:
    return p.k * magnitude(where(equal(p.b.row_stride, PACKED), 0, p.b.row_stride)) * p.b.element.size


def _clamp(count: Index, limit: Index) -> Index:
    return maximum(minimum(count, limit), 1)
