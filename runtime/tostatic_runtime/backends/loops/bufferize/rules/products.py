"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from .....analysis.cost import likely_size
from .....ir import Node, Value, sizes
from .....ops.primitives.reductions import matmul
from ...fused_ops import matmul_add
from ...ir.arrays import LazyArray
from ...ir.expressions import equal
from ...ir.statements import MatMul
from ..checks import check
from ..scope import BlockScope
from .broadcasting import broadcast, common_shape
from .reductions import reduced
from .registry import has_binary, rule

_SMALLEST_PRODUCT = 128  # in multiplications: below this, calling a kernel costs more than the work
_GRAM_BAND, _MOST_GRAM_BANDS, _SMALLEST_GRAM = 48, 8, 2**23


@rule(matmul, when=lambda node, machine: has_binary(machine, "multiply", node))
def _matmul(scope: BlockScope, node: Node) -> LazyArray:
    return _product(scope, node.inputs)


@rule(matmul_add)
def _matmul_add(scope: BlockScope, node: Node) -> LazyArray:
    total, *factors = node.inputs
    product = _product(scope, factors, total)
    array = scope.array(total)
    return array if product is array else scope.mapped("add", array, broadcast(scope, product, array.shape))


def _product(scope: BlockScope, factors: Sequence[Value], total: Value | None = None) -> LazyArray:
    """The product; or the array of `total`, if the product could be added to that in place."""
    (*a_batch, m, k), (*b_batch, other_k, n) = (scope.array(value).shape for value in factors)
    check(scope, equal(k, other_k))
    batch, dtype = common_shape(scope, [tuple(a_batch), tuple(b_batch)]), factors[0].type.dtype
    # A product with a vector is bound by memory, and gains more from fusion than from a kernel.
    # A stack of vectors that share one matrix is no such product.
    rows = m * (sizes.product(batch[-1:]) if m == 1 and b_batch[-1:] in ([], [1]) else 1)
    columns = n * (sizes.product(batch[-1:]) if n == 1 and a_batch[-1:] in ([], [1]) and dtype.kind == "f" else 1)
    is_loop = dtype.kind not in "fc" or 1 in (rows, columns, k) or likely_size(m * n * k) < _SMALLEST_PRODUCT
    is_complex = dtype.kind == "c" and not is_loop
    for value, repeats in zip(factors, (n, m), strict=True):
        if repeats != 1 or not is_loop:
            scope.materialize(value, "matmul reads each element many times", dense=is_complex)
    a, b = (scope.array(value) for value in factors)
    b = _with_rotated_rows(scope, b) if is_complex else b
    a, b = broadcast(scope, a, (*batch, m, k)), broadcast(scope, b, (*batch, *b.shape[-2:]))
    if is_loop:
        rank, shape = len(batch), (*batch, m, k, n)
        terms = a.picked(shape, [*range(rank + 2), None]), b.picked(shape, [*range(rank), None, rank, rank + 1])
        return reduced(scope, scope.mapped("multiply", *terms), [rank + 1], "add")
    if _is_large_gram(a, b):
        return _multiplied_by_symmetry(scope, a, b)
    if total and total not in factors and scope.is_reusable(total) and scope.array(total).shape == (*batch, m, n):
        scope.builder.append(MatMul(result := scope.array(total), a, b, scope.node, accumulates=True))
    else:
        scope.builder.append(MatMul(result := scope.new_array(dtype, (*batch, m, n)), a, b, scope.node))
    return result


def _with_rotated_rows(scope: BlockScope, b: LazyArray) -> LazyArray:
    """After each row, `1j` times that row. Read as real numbers, `a` times this is the complex product."""
    *batch, k, n = b.shape
    result = scope.new_array(b.dtype, (*batch, 2 * k, n))
    for first, rows in enumerate([b, scope.mapped("times_i", b)]):
        every_other = result.viewed(b.shape, lambda s, first=first: (first * s[-2], (*s[:-2], 2 * s[-2], s[-1])))  # type: ignore[misc]
        scope.write(every_other, rows, "a complex product is made as a real one", disjoint_group=scope.node)
    return result


def _is_large_gram(a: LazyArray, b: LazyArray) -> bool:
    """Whether `b` is the transpose of `a`, and working out half of the product pays for copying the rest."""
    *batch, m, k = a.shape
    is_large = not batch and isinstance(m, int) and min(m, likely_size(k)) >= 2 * _GRAM_BAND
    is_large = is_large and likely_size(m * m * k) >= _SMALLEST_GRAM
    return is_large and b.shape == (k, m) and b.transposed((1, 0)).view == a.view


def _multiplied_by_symmetry(scope: BlockScope, a: LazyArray, b: LazyArray) -> LazyArray:
    """Each band of columns from the diagonal down, and then its mirror image."""
    m = likely_size(a.shape[0])
    result, band = scope.new_array(a.dtype, (m, m)), _GRAM_BAND * -(-m // (_GRAM_BAND * _MOST_GRAM_BANDS))
    for start in range(0, m, band):
        width = min(band, m - start)
        below = result.sliced(0, start, m - start).sliced(1, start, width)
        scope.builder.append(MatMul(below, a.sliced(0, start, m - start), b.sliced(1, start, width), scope.node))
        mirrored = below.sliced(0, width, m - start - width).transposed((1, 0))
        beside = result.sliced(0, start, width).sliced(1, start + width, m - start - width)
        scope.write(beside, mirrored, "the product is symmetric")
    return result
