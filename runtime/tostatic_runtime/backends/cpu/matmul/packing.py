"""Copies that put operands in the order in which tiles use them. Each takes `(matrix, rows, columns, buffer)`.

A packed B is panel after panel, each as wide as a tile and stored row by row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import maximum, minimum
from ..llvm.values import I64, LLType, LLValue
from . import layout
from .layout import TILE_ROWS, Matrix

_SHUFFLE_BYTES = 16  # Shuffles are cheap only within groups of this size.
_ROWS_AT_ONCE = 8


@contextmanager
def _copy(
    module: LLModule, name: str, element: LLType
) -> Iterator[tuple[LLFunction, Matrix, LLValue, LLValue, LLValue]]:
    with layout.exported(module, name, element, [element.pointer, I64, I64, I64, I64, element.pointer]) as fn:
        pointer, row_stride, column_stride, rows, columns, buffer = fn.arguments
        yield fn, Matrix(pointer, row_stride, column_stride), rows, columns, buffer


def pack_rows(module: LLModule, element: LLType) -> None:
    """For a B with contiguous rows: a few at a time, so that both B and the panels are walked in runs."""
    lanes = module.lanes(element)
    with (
        _copy(module, "pack_rows", element) as (fn, b, k, n, out),
        fn.range(0, k, _ROWS_AT_ONCE) as first,
        layout.panels(fn, element, n) as (column, width),
    ):
        offsets = layout.vector_offsets(width, lanes, layout.tile_vectors(module))
        source, panel = b.pointer + column, out + column * k
        with fn.range(first, minimum(first + _ROWS_AT_ONCE, k)) as row:
            for offset in offsets:
                (panel + row * width + offset).store((source + row * b.row_stride + offset).load(lanes))


def pack_columns(module: LLModule, element: LLType) -> None:
    """For a B with contiguous columns. The rows beyond the last whole group are copied one by one."""
    lanes, group = module.lanes(element), _SHUFFLE_BYTES // element.size
    with (
        _copy(module, "pack_columns", element) as (fn, b, k, n, out),
        layout.panels(fn, element, n) as (column, width),
        fn.range(0, width, lanes) as next_offset,
    ):
        offset = minimum(next_offset, width - lanes)
        panel = Matrix(out + column * k + offset, width, 1)
        b_columns = [b.at(0, column + offset + i) for i in range(lanes)]
        with fn.range(0, k & -group, group) as row:
            for i, vector in enumerate(_transpose([(start + row).load(group) for start in b_columns])):
                panel.at(row + i, 0).store(vector)
        with fn.range(k & -group, k) as row:
            panel.at(row, 0).store(
                (b.at(0, column + offset) + row + fn.vector(I64, range(lanes)) * b.column_stride).load()
            )


def pack_elements(module: LLModule, element: LLType) -> None:
    """For any B. Fewer columns than a vector are padded with zeros to one."""
    lanes = module.lanes(element)
    with (
        _copy(module, "pack_elements", element) as (fn, b, k, n, out),
        layout.panels(fn, element, maximum(n, lanes)) as (column, width),
        fn.range(0, k) as row,
    ):
        packed_row = out + column * k + row * width
        packed_row.store(fn.constant(element.vector(lanes), 0.0))
        with fn.range(0, minimum(width, n)) as offset:
            packed_row[offset] = b.at(row, column + offset).load()


def pack_a(module: LLModule, element: LLType) -> None:
    """For whole tiles of an A with contiguous columns: tile after tile, each column by column."""
    with _copy(module, "pack_a", element) as (fn, a, m, k, out), fn.range(0, k) as term:
        source, packed = a.at(0, term), out + term * TILE_ROWS
        with fn.range(0, m, TILE_ROWS) as row:
            (packed + row * k).store((source + row).load(TILE_ROWS))


def store_c(module: LLModule, element: LLType) -> None:
    _unstage(module, element, accumulate=False)


def add_to_c(module: LLModule, element: LLType) -> None:
    _unstage(module, element, accumulate=True)


def _unstage(module: LLModule, element: LLType, accumulate: bool) -> None:
    """From the buffer, whose rows are at least a vector long, into any C."""
    with _copy(module, "add_to_c" if accumulate else "store_c", element) as (fn, c, m, n, buffer):
        stage = Matrix(buffer, maximum(n, module.lanes(element)), 1)
        with fn.range(0, n) as column, fn.range(0, m) as row:
            total, place = stage.at(row, column).load(), c.at(row, column)
            place.store(total + place.load() if accumulate else total)


def _transpose(pieces: list[LLValue]) -> list[LLValue]:
    """From a short vector for each lane, one long vector for each position in them."""
    group, lanes = pieces[0].type.lanes, len(pieces)
    vectors = [_concatenate(pieces[i::group]) for i in range(group)]
    low = [start + i // 2 + i % 2 * lanes for start in range(0, lanes, group) for i in range(group)]
    high = [lane + group // 2 for lane in low]
    for _ in range(group.bit_length() - 1):
        pairs = zip(vectors[: group // 2], vectors[group // 2 :], strict=True)
        vectors = [first.shuffle(order, second) for first, second in pairs for order in (low, high)]
    return vectors


def _concatenate(pieces: list[LLValue]) -> LLValue:
    if len(pieces) == 1:
        return pieces[0]
    first, second = _concatenate(pieces[: len(pieces) // 2]), _concatenate(pieces[len(pieces) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)
