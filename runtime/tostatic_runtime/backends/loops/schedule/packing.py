"""Loop-invariant code motion for products: a transposed matrix that a loop multiplies by is packed once, before it."""

from __future__ import annotations

from collections.abc import Iterator

from ....analysis.cost import likely_size
from ....ir import sizes
from ..ir.arrays import LazyArray
from ..ir.builder import StatementBuilder
from ..ir.expressions import Buffer
from ..ir.statements import Allocate, Body, For, Free, Intrinsic, MatMul, Name, names_in
from ..machine import Machine

_LARGEST_PACKED = 2**20  # in elements


def pack_invariant_matrices(body: Body, numbers: Iterator[int], machine: Machine) -> None:
    """Outer loops go first, so a matrix is packed as far out as it can be."""
    statements, body.statements = body.statements, []
    builder = StatementBuilder(numbers, body.statements)
    for statement in statements:
        packed = _pack_for(statement, builder, machine) if isinstance(statement, For) else []
        body.statements += [statement, *map(Free, packed)]
        for inner in statement.bodies():
            pack_invariant_matrices(inner, numbers, machine)


def _pack_for(loop: For, builder: StatementBuilder, machine: Machine) -> list[Buffer]:
    products = [x for x in loop.body.walk() if isinstance(x, MatMul) and not x.packed and _is_transposed_matrix(x)]
    invariant = _invariant_names(loop) if products else set()
    packed: dict[object, Buffer] = {}
    for product in (x for x in products if names_in(x.b) <= invariant):
        b, (k, n) = product.b, map(likely_size, product.b.shape)
        if size := machine.packed_size(b.dtype, likely_size(product.a.shape[0]), n, k):
            if (b.shape, b.view) not in packed:
                packed[b.shape, b.view] = _packed(b, size, builder)
            product.packed = packed[b.shape, b.view]
    return [*packed.values()]


def _is_transposed_matrix(product: MatMul) -> bool:
    b = product.b
    is_fixed = len(b.shape) == 2 and isinstance(b.size, int) and b.shape[0] != 1 and 0 < b.size <= _LARGEST_PACKED
    # Any other view may be in bounds only after a check in the loop.
    is_in_bounds = b.fills_buffer or sizes.is_static((b.buffer.size, b.view.offset, *b.view.strides))
    return is_fixed and is_in_bounds and b.dtype.kind == "f" and b.view.strides[1] != 1


def _invariant_names(loop: For) -> set[Name]:
    return loop.body.free_names().difference(*(statement.written() for statement in loop.body.walk()))


def _packed(b: LazyArray, size: int, builder: StatementBuilder) -> Buffer:
    builder.append(Allocate(buffer := builder.buffer(b.dtype, (size,))))
    builder.append(Intrinsic("pack", [b, buffer], writes=[buffer]))
    return buffer
