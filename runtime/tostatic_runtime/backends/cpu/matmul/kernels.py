"""The innermost loops: one for matrices, and two for a row vector times a matrix. Sizes and strides are arguments."""

import operator

from ..llvm.builder import LLFunction, LLModule, Variable
from ..llvm.indices import ceil_div, minimum
from ..llvm.values import LLType, LLValue
from ..math.elements import fold_lanes
from . import layout
from .layout import PACKED, TILE_ROWS, Matrix, Product

SHORT_TILE_ROWS = 4  # Fewer would be no quicker: the sums would wait on each other.
LONGEST_VECTOR = 4096  # The most columns that `scaled_rows` takes, and the most terms that `dots` does.
_STREAMS = 4  # The vector kernels read this many distant parts of B side by side, which memory serves fastest.


def tiles(module: LLModule, element: LLType) -> None:
    """For any A, a B that is packed or has contiguous rows, and a C with contiguous rows of at least a vector."""
    vectors = layout.tile_vectors(module)
    with layout.kernel(module, "tiles", element) as (fn, p):
        start = fn.variable(0)
        with fn.loop() as leave_if:
            row = start.value
            left = p.m - row
            leave_if(left <= 0)
            # Seven or eight rows make two short tiles.
            is_short = (left <= SHORT_TILE_ROWS) | (left > TILE_ROWS) & (left <= 2 * SHORT_TILE_ROWS)
            height = minimum(left, fn.select(is_short, SHORT_TILE_ROWS, TILE_ROWS))
            start.value = row + height
            # A tile with too few rows does its last one again.
            rows = [row, *(row + minimum(index, height - 1) for index in range(1, TILE_ROWS))]
            a_rows, c_rows = [p.a.at(i, 0) for i in rows], [p.c.at(i, 0) for i in rows]
            with layout.panels(fn, element, fn.value(p.n)) as (column, width):
                b_stride = fn.select(fn.value(p.b.row_stride).eq(PACKED), width, p.b.row_stride)
                panel = Matrix(p.b.at(0, column), b_stride, 1)
                with fn.if_else(width <= vectors // 2 * module.lanes(element)) as otherwise:
                    _tile(fn, p, a_rows, panel, c_rows, column, width, vectors // 2)
                    otherwise()
                    with fn.if_else(is_short) as otherwise:
                        _tile(fn, p, a_rows[:SHORT_TILE_ROWS], panel, c_rows[:SHORT_TILE_ROWS], column, width, vectors)
                        otherwise()
                        _tile(fn, p, a_rows, panel, c_rows, column, width, vectors)


def _tile(
    fn: LLFunction,
    p: Product,
    a_rows: list[LLValue],
    b: Matrix,
    c_rows: list[LLValue],
    column: LLValue,
    width: LLValue,
    vectors: int,
) -> None:
    lanes = fn.module.lanes(b.element)
    offsets = layout.vector_offsets(width, lanes, vectors)
    sums = [[fn.variable(0.0, b.element.vector(lanes)) for _ in offsets] for _ in a_rows]
    with fn.range(0, p.k) as term:
        b_vectors = [b.at(term, offset).load(lanes) for offset in offsets]
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            factor = a_row[term * p.a.column_stride]
            for total, b_vector in zip(row_sums, b_vectors, strict=True):
                total.value = fn.fma(factor, b_vector, total.value)
    places = [c_row + (column + offset) for c_row in c_rows for offset in offsets]
    _write(fn, p, places, [total for row_sums in sums for total in row_sums])


def _write(fn: LLFunction, p: Product, places: list[LLValue], sums: list[Variable]) -> None:
    """Places may overlap, so all are read before any is written."""
    with fn.when(fn.value(p.accumulate).ne(0)):
        for place, total in zip(places, sums, strict=True):
            total.value += place.load(total.type.lanes)
    for place, total in zip(places, sums, strict=True):
        place.store(total.value)


def scaled_rows(module: LLModule, element: LLType) -> None:
    """For one row of A, and a B and C with contiguous rows of at least a vector: sum the rows of B, each scaled."""
    lanes = module.lanes(element)
    with layout.kernel(module, "scaled_rows", element) as (fn, p):
        sums = fn.stack(element, LONGEST_VECTOR + 2 * lanes)
        last = p.n - lanes  # The last vector overlaps its neighbour in B and C, but not in `sums`.
        with fn.range(0, p.n, lanes) as column:
            (sums + column).store(fn.constant(element.vector(lanes), 0.0))
        part = p.k // _STREAMS
        for first, stop, streams in (0, part, _STREAMS), (part * _STREAMS, p.k, 1):
            with fn.range(first, stop) as term:
                terms = [term + i * part for i in range(streams)]
                factors = [p.a.at(0, each).load().splat(lanes) for each in terms]
                b_rows = [p.b.at(each, 0) for each in terms]
                with fn.range(0, p.n, lanes) as column:
                    total = (sums + column).load(lanes)
                    for factor, b_row in zip(factors, b_rows, strict=True):
                        total = fn.fma(factor, (b_row + minimum(column, last)).load(lanes), total)
                    (sums + column).store(total)
        with fn.when(fn.value(p.accumulate).ne(0)), fn.range(0, p.n, lanes) as column:
            (sums + column).store((sums + column).load(lanes) + (p.c.pointer + minimum(column, last)).load(lanes))
        with fn.range(0, p.n, lanes) as column:
            (p.c.pointer + minimum(column, last)).store((sums + column).load(lanes))


def dots(module: LLModule, element: LLType) -> None:
    """For any strides: each element of C as a dot product, in vectors where the columns of B are contiguous."""
    lanes = module.lanes(element)
    with layout.kernel(module, "dots", element) as (fn, p):
        gathered = fn.stack(element, LONGEST_VECTOR)
        in_vectors = fn.select(fn.value(p.b.row_stride).eq(1), p.k & -lanes, 0)
        is_strided = fn.value(p.a.column_stride).ne(1)
        part = ceil_div(p.n, _STREAMS)
        with fn.range(0, p.m) as row:
            with fn.range(0, fn.select(is_strided, in_vectors, 0)) as term:
                gathered[term] = p.a.at(row, term).load()
            contiguous_row = fn.select(is_strided, gathered, p.a.at(row, 0))
            with fn.range(0, part) as column:
                # A stream that has run out does the first one's column again.
                columns = [fn.select(column + i * part < p.n, column + i * part, column) for i in range(_STREAMS)]
                b_columns = [p.b.at(0, j) for j in columns]
                sums = [fn.variable(0.0, element) for _ in columns]
                with fn.when(in_vectors > 0):
                    starts = _vector_dots(fn, contiguous_row, b_columns, in_vectors, lanes)
                    for total, start in zip(sums, starts, strict=True):
                        total.value = start
                with fn.range(in_vectors, p.k) as term:
                    factor = p.a.at(row, term).load()
                    for total, b_column in zip(sums, b_columns, strict=True):
                        total.value = fn.fma(factor, b_column[term * p.b.row_stride], total.value)
                _write(fn, p, [p.c.at(row, j) for j in columns], sums)


def _vector_dots(fn: LLFunction, x: LLValue, others: list[LLValue], count: LLValue, lanes: int) -> list[LLValue]:
    assert x.type.pointee is not None
    sums = [fn.variable(0.0, x.type.pointee.vector(lanes)) for _ in others]
    with fn.range(0, count, lanes) as term:
        factors = (x + term).load(lanes)
        for total, other in zip(sums, others, strict=True):
            total.value = fn.fma(factors, (other + term).load(lanes), total.value)
    return [fold_lanes(total.value, operator.add) for total in sums]
