"""Choosing a product's kernel, blocks and tasks: in Python as far as sizes are known, and in emitted code beyond.

The order in which an element's terms are summed depends on the kernel and `k_block`, and neither depends on threads.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tostatic_runtime.backends.native.emit import Module
from tostatic_runtime.backends.native.matmul import kernels, layout
from tostatic_runtime.backends.native.matmul.layout import PACKED, TILE_ROWS, Product
from tostatic_runtime.backends.native.threads import thread_count
from tostatic_runtime.backends.native.values import Index, Value

Flag: TypeAlias = Value | bool

DEEPEST_BLOCK = 384
WIDEST_BLOCK = 512
B_BLOCK_BYTES = 256 * 1024  # Stays in the second-level cache while rows of A pass by.
_FIRST_LEVEL_BYTES = 32 * 1024
_LEAST_WORK_PER_THREAD = 2**19  # Work is counted in multiplications times the element's bytes.
_WORK_PER_SPARE_TASK = 2**28
_VECTOR_KERNEL_COST = 8  # They load an element for every multiplication.
_TINY_WORK = 512


class Plan(NamedTuple):
    """The numbers that drive a blocked product. Four more follow for each batch axis: its size and strides."""

    m: Index
    n: Index
    k: Index
    a_row_stride: Index
    a_column_stride: Index
    b_row_stride: Index
    b_column_stride: Index
    c_row_stride: Index
    c_column_stride: Index
    accumulate: Index
    packs_a: Index
    packs_b: Index
    stages_c: Index
    m_block: Index
    n_block: Index
    k_block: Index
    row_blocks: Index
    column_blocks: Index
    blocks: Index
    blocks_per_task: Index
    batch_axes: Index


class Choice(NamedTuple):
    """At most one is set; `tiles` does the rest."""

    scaled_rows: Flag
    dots: Flag


def choose_kernel(module: Module, p: Product) -> Choice:
    if is_exactly(p.b.row_stride, PACKED):
        return Choice(False, False)
    is_narrow, is_row = p.n < module.lanes(p.a.element), equal(p.m, 1)
    has_rows = every(equal(p.b.column_stride, 1), equal(p.c.column_stride, 1), negate(is_narrow))
    is_tiny = every(is_narrow, p.m * p.n * p.k <= _TINY_WORK)
    return Choice(every(is_row, has_rows), some(every(is_row, negate(has_rows)), is_tiny))


def make_plan(module: Module, p: Product, batch: Sequence[Index], choice: Choice) -> Plan:
    size, lanes, width = p.a.element.size, module.lanes(p.a.element), layout.tile_width(module, p.a.element)
    is_tiled = negate(some(*choice))
    k_block = where(is_tiled, tiled_depth(p.k), kernels.LONGEST_VECTOR)
    widest = least(B_BLOCK_BYTES // size // k_block // width * width, WIDEST_BLOCK)
    widest = where(is_tiled, widest, kernels.LONGEST_VECTOR)
    items = math.prod(batch)
    work = items * p.m * p.n * most(p.k, 1) * size * where(is_tiled, 1, _VECTOR_KERNEL_COST)
    threads = _clamp(work // _LEAST_WORK_PER_THREAD, thread_count())
    # Big products are cut finer, so that a thread that is held up can be helped.
    pieces = ceil_div(threads * _clamp(work // threads // _WORK_PER_SPARE_TASK, 4), most(items, 1))
    m_block, n_block = _cut(p.m, p.n, pieces, widest, width)
    row_blocks = ceil_div(p.m, m_block)
    column_blocks = where(p.n > 0, most(ceil_div(p.n - lanes + 1, n_block), 1), 0)  # The last takes a narrow rest.
    blocks = items * row_blocks * column_blocks
    return Plan(
        *(p.m, p.n, p.k),
        *(*p.a.arguments[1:], *p.b.arguments[1:], *p.c.arguments[1:]),
        accumulate=p.accumulate,
        packs_a=where(every(is_tiled, _should_pack_a(p, n_block, width)), 1, 0),
        packs_b=where(every(is_tiled, _should_pack_b(p, m_block, lanes)), 1, 0),
        stages_c=where(every(is_tiled, some(p.n < lanes, negate(equal(p.c.column_stride, 1)))), 1, 0),
        m_block=m_block,
        n_block=n_block,
        k_block=k_block,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        blocks=blocks,
        blocks_per_task=most(where(threads > 1, blocks // (threads * 8), blocks), 1),
        batch_axes=len(batch),
    )


def tiled_depth(k: Index) -> Index:
    """The terms that tiles sum at a time: equal parts, as few as the caches allow."""
    return ceil_div(most(k, 1), ceil_div(most(k, 1), DEEPEST_BLOCK))


def _cut(m: Index, n: Index, pieces: Index, widest: Index, width: int) -> tuple[Index, Index]:
    """The rows and columns of equal blocks, a multiple of `pieces` in number if they can be."""
    m, n = most(m, 1), most(n, 1)
    tall_blocks = _clamp(m // 256, pieces)  # Each packs B again, which takes many rows to repay.
    columns = _round_up(ceil_div(n, widest), ceil_div(pieces, tall_blocks))
    columns = where((m > n) & (n <= widest), 1, columns)
    n_block = _round_up(ceil_div(n, columns), width)
    rows = most(tall_blocks, ceil_div(pieces, ceil_div(n, n_block)))
    return _round_up(ceil_div(m, rows), 2), n_block


def _should_pack_a(p: Product, n_block: Index, width: int) -> Flag:
    """A tile of a transposed A touches a cache line for each term, and uses little of it."""
    spread = p.k * abs(p.a.column_stride) * p.a.element.size
    is_reused = least(p.n, n_block) > 2 * width
    return every(equal(p.a.row_stride, 1), spread > _FIRST_LEVEL_BYTES, is_reused, p.m >= TILE_ROWS)


def _should_pack_b(p: Product, m_block: Index, lanes: int) -> Flag:
    if is_exactly(p.b.row_stride, PACKED):
        return False
    spread = p.k * abs(p.b.row_stride) * p.a.element.size
    is_reused = every(spread > _FIRST_LEVEL_BYTES, m_block > 8 * TILE_ROWS)
    return some(negate(equal(p.b.column_stride, 1)), p.n < lanes, is_reused, spread > B_BLOCK_BYTES)


def is_exactly(index: Index, number: int) -> bool:
    """Whether this is known now."""
    return isinstance(index, int) and index == number


def equal(index: Index, number: int) -> Flag:
    return index == number if isinstance(index, int) else index.eq(number)


def negate(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def every(*flags: Flag) -> Flag:
    result: Flag = True
    for flag in flags:
        if flag is False:
            return False
        if flag is not True:
            result = flag if result is True else flag & result
    return result


def some(*flags: Flag) -> Flag:
    return negate(every(*map(negate, flags)))


def where(flag: Flag, if_true: Index, if_false: Index) -> Index:
    if isinstance(flag, bool):
        return if_true if flag else if_false
    return flag.fn.select(flag, if_true, if_false)


def least(a: Index, b: Index) -> Index:
    return where(a < b, a, b)


def most(a: Index, b: Index) -> Index:
    return where(a > b, a, b)


def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def _round_up(a: Index, multiple: Index) -> Index:
    return ceil_div(a, multiple) * multiple


def _clamp(count: Index, limit: Index) -> Index:
    return 1 if is_exactly(limit, 1) else most(least(count, limit), 1)
