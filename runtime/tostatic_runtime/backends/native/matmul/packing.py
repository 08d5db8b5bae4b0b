"""Copying a block of B into the order in which tiles read it: panel after panel, each row by row."""

from tostatic_runtime.backends.native.emit import Function, Module
from tostatic_runtime.backends.native.matmul import layout
from tostatic_runtime.backends.native.matmul.layout import Matrix
from tostatic_runtime.backends.native.values import I64, Type, Value

_ROWS_AT_ONCE = 8
_SHUFFLE_BYTES = 16  # Shuffles are cheap only within groups of this size.


def pack_block(module: Module, element: Type) -> None:
    """`(B, row stride, column stride, k, n, out)`. Fewer columns than a vector are padded with zeros to one."""
    lanes = module.lanes(element)
    with layout.exported(module, "pack", element, [element.pointer, I64, I64, I64, I64, element.pointer]) as fn:
        pointer, row_stride, column_stride, k, n, out = fn.arguments
        b = Matrix(pointer, row_stride, column_stride)
        with fn.when(column_stride.eq(1) & (n >= lanes)):
            _pack_rows(fn, b, k, n, out)
            fn.ret()
        with fn.range(0, fn.select(n < lanes, k, 0)) as row:
            (out + row * lanes).store(fn.constant(element.vector(lanes), 0.0))
        group = _SHUFFLE_BYTES // element.size
        transposed_rows = fn.select(row_stride.eq(1) & (n >= lanes), k & -group, 0)
        with layout.panels(fn, element, fn.maximum(n, lanes)) as (column, width):
            source, panel = b.starting_at(0, column), Matrix(out + column * k, width, 1)
            with fn.range(0, width, lanes) as unclamped:
                offset = fn.minimum(unclamped, width - lanes)
                b_columns = [source.at(0, offset + i) for i in range(lanes)]
                with fn.range(0, transposed_rows, group) as row:
                    for i, vector in enumerate(_transpose([(start + row).load(group) for start in b_columns])):
                        panel.at(row + i, offset).store(vector)
            with fn.range(transposed_rows, k) as row, fn.range(0, fn.minimum(width, n)) as offset:
                panel.at(row, offset).store(source.at(row, offset).load())


def _pack_rows(fn: Function, b: Matrix, k: Value, n: Value, out: Value) -> None:
    """A few rows at a time, so that both B and the panels are walked in runs."""
    lanes = fn.module.lanes(b.element)
    with fn.range(0, k, _ROWS_AT_ONCE) as first, layout.panels(fn, b.element, n) as (column, width):
        offsets = layout.vector_offsets(width, lanes, layout.tile_vectors(fn.module))
        source, panel = b.pointer + column, out + column * k
        with fn.range(first, fn.minimum(first + _ROWS_AT_ONCE, k)) as row:
            for offset in offsets:
                (panel + row * width + offset).store((source + row * b.row_stride + offset).load(lanes))


def _transpose(pieces: list[Value]) -> list[Value]:
    """From a short vector for each lane, one long vector for each position in them."""
    group, lanes = pieces[0].type.lanes, len(pieces)
    vectors = [_concatenate(pieces[i::group]) for i in range(group)]
    low = [start + i // 2 + i % 2 * lanes for start in range(0, lanes, group) for i in range(group)]
    high = [lane + group // 2 for lane in low]
    for _ in range(group.bit_length() - 1):
        pairs = zip(vectors[: group // 2], vectors[group // 2 :], strict=True)
        vectors = [first.shuffle(order, second) for first, second in pairs for order in (low, high)]
    return vectors


def _concatenate(pieces: list[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    first, second = _concatenate(pieces[: len(pieces) // 2]), _concatenate(pieces[len(pieces) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)
