"""Reductions, scans and matmul. Axes are non-negative and sorted; a reduction keeps its operand's dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import (
    INT,
    ComplexRule,
    Descriptor,
    Errors,
    Kind,
    Node,
    Op,
    Schema,
    Shape,
    array,
    computed,
    real_dtype,
    sizes,
)
from ...ir.axes import Labels, Shapes, aligned, reducing
from ...ir.schema import AXES, AXIS, are_alike, same_shapes
from .conversion import cast
from .derivatives import with_cusp
from .elementwise import UFUNCS
from .indexing import ALL, REVERSED, SparseCotangent, along_axis, index, keep_axes, positions, scatter, update
from .parts import squared_magnitude
from .shapes import (
    broadcast,
    broadcast_shapes,
    broadcasts_statically,
    filled,
    inverse_order,
    reshape,
    transpose,
    value_error_unless,
)

# For each ufunc, the op that its `reduce` means, and the op that its `accumulate` means.
REDUCTIONS: dict[np.ufunc, Op] = {}
SCANS: dict[np.ufunc, Op] = {}


def _without(x: Descriptor, axes: tuple[int, ...]) -> Shape:
    if list(axes) != sorted(set(axes) & set(range(x.ndim))):
        raise ValueError(f"axes {axes} do not fit an array of dimension {x.ndim}")
    return tuple(dim for k, dim in enumerate(x.shape) if k not in axes)


def _empty_errors(node: Node, axes: tuple[int, ...]) -> Errors:
    shape = node.inputs[0].type.shape
    return value_error_unless(all(isinstance(shape[k], int) and shape[k] != 0 for k in axes))


def _reduction(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    REDUCTIONS[ufunc] = Op(
        name,
        lambda x, axes: ufunc.reduce(x, axis=axes, dtype=x.dtype),
        lambda x, axes: computed(x.dtype, _without(x, axes)),
        raises=lambda node: _empty_errors(node, node.attrs["axes"]) if ufunc.identity is None else (),
        axes=lambda shapes, result, axes: reducing(shapes, axes, is_sum=ufunc is np.add),
        schema=Schema("N", AXES),
        combiner=UFUNCS[ufunc],
        on_complex=UFUNCS[ufunc].on_complex,
        **fields,
    )
    return REDUCTIONS[ufunc]


def _sum_gradient(wanted: Any, g: Any, out: Any, x: Any, *, axes: tuple[int, ...]) -> list[Any]:
    return [broadcast(keep_axes(g, axes) if g.ndim else g, *x.shape)]


def _prod_gradient(wanted: Any, g: Any, out: Any, x: Any, *, axes: tuple[int, ...]) -> list[Any]:
    """The product of what comes before each element and of what comes after: no division, so zeros are safe."""
    order, last = (*(k for k in range(x.ndim) if k not in axes), *axes), x.ndim - len(axes)
    moved = transpose(x, axes=order)
    rows = reshape(moved, *moved.shape[:last], math.prod(moved.shape[last:]))
    before = _delayed(cumprod(rows, axis=last), last, 1)
    after = _flipped(_delayed(cumprod(_flipped(rows, last), axis=last), last, 1), last)
    return [transpose(reshape(keep_axes(g, (last,)) * before * after, *moved.shape), axes=inverse_order(order))]


def _extreme_gradient(wanted: Any, g: Any, out: Any, x: Any, *, axes: tuple[int, ...]) -> list[Any]:
    ties = x == keep_axes(out, axes)
    return [np.where(ties, keep_axes(g / sum_(ties.astype(g.dtype), axes=axes), axes), 0)]


# On booleans, `sum` is `any` and `prod` is `all`.
sum_ = _reduction("sum", np.add, gradient=_sum_gradient, linear=True)
prod = _reduction("prod", np.multiply, gradient=_prod_gradient)
max_ = _reduction("max", np.maximum, gradient=_extreme_gradient)
min_ = _reduction("min", np.minimum, gradient=_extreme_gradient)


def _norm(x: Any, divisor: Any = 1, *, axes: tuple[int, ...]) -> Any:
    mean_square = np.divide(sum_(squared_magnitude(x), axes=axes), divisor)
    if mean_square.dtype != real_dtype(x.dtype):
        mean_square = cast(mean_square, dtype=real_dtype(x.dtype), kind=Kind.ARRAY)
    return np.sqrt(mean_square)


def _norm_gradient(wanted: Any, g: Any, out: Any, x: Any, divisor: Any, *, axes: tuple[int, ...]) -> list[Any]:
    scale = g / np.where(out == 0, np.inf, out * divisor)
    for_x = with_cusp(keep_axes(scale, axes) * x, x, lambda: keep_axes(out == 0, axes))
    return [for_x, g * out / (divisor * -2) if wanted[1] else None]


def _divides_its_norms(x: Descriptor, divisor: Descriptor, *, axes: tuple[int, ...]) -> bool:
    return x.dtype.kind in "fc" and divisor.dtype.kind != "c" and divisor.ndim in (0, x.ndim - len(axes))


# `sqrt(sum(abs(x) ** 2) / divisor)` of floats. It is one op for its gradient at 0, which is 0 as in torch.
norm = Op(
    "norm",
    _norm,
    lambda x, divisor, axes: computed(real_dtype(x.dtype), _without(x, axes)),
    _norm_gradient,
    decomposition=_norm,
    on_complex=ComplexRule.ADJOINT,
    axes=lambda shapes, result, axes: reducing(shapes, axes),
    schema=Schema("NN", AXES, holds=_divides_its_norms),
)


def _position(name: str) -> Op:
    return Op(
        name,
        getattr(np, name),
        lambda x, axis: computed(INT, _without(x, (axis,))),
        raises=lambda node: _empty_errors(node, (node.attrs["axis"],)),
        axes=lambda shapes, result, axis: reducing(shapes, [axis]),
        schema=Schema("N", AXIS),
    )


argmax, argmin = _position("argmax"), _position("argmin")


def _on_axis(x: Any, axis: int, entry: Any) -> tuple[Any, ...]:
    return tuple(entry if k == axis else ALL for k in range(x.ndim))


def _flipped(x: Any, axis: int) -> Any:
    return index(x, key=_on_axis(x, axis, REVERSED))


def _delayed(x: Any, axis: int, first: int) -> Any:
    """`x` moved one place along an axis, with `first` in the gap."""
    head = index(x, key=_on_axis(x, axis, (None, -1, None)))
    return update(filled(first, x.dtype, x.shape), head, key=_on_axis(x, axis, (1, None, None)))


def _scan(name: str, ufunc: np.ufunc, gradient: Any, **fields: Any) -> Op:
    SCANS[ufunc] = Op(
        name,
        lambda x, axis: ufunc.accumulate(x, axis, x.dtype),
        lambda x, axis: array(x.dtype, x.shape),
        gradient,
        schema=Schema("N", AXIS),
        combiner=UFUNCS[ufunc],
        on_complex=UFUNCS[ufunc].on_complex,
        **fields,
    )
    return SCANS[ufunc]


def _running_extreme_gradient(wanted: Any, g: Any, out: Any, x: Any, *, axis: int) -> list[Any]:
    records = cummax(np.where(x == out, positions(x.shape[axis], axis, x.ndim), 0), axis=axis)
    return [SparseCotangent(x.shape, g, scatter, tuple(along_axis(x.shape, records, axis)), {})]


def _recurrence(factors: Any, terms: Any, *, axis: int) -> Any:
    factors, totals = (np.moveaxis(x, axis, 0).copy() for x in (factors, terms))
    for shift in (2**k for k in range(max(len(totals) - 1, 0).bit_length())):
        totals[shift:] += factors[shift:] * totals[:-shift]
        factors[shift:] *= factors[:-shift]
    return np.moveaxis(totals, 0, axis)


def _carried_back(g: Any, factors: Any, axis: int) -> Any:
    """The gradient of each total of a recurrence, with what reaches it from the later ones."""
    return _flipped(recurrence(_delayed(_flipped(factors, axis), axis, 0), _flipped(g, axis), axis=axis), axis)


def _recurrence_gradient(wanted: Sequence[bool], g: Any, out: Any, factors: Any, terms: Any, *, axis: int) -> list[Any]:
    carried = _carried_back(g, factors, axis)
    return [carried * _delayed(out, axis, 0) if wanted[0] else None, carried]


# `y[k] = factors[k] * y[k - 1] + terms[k]`, on operands of one shape: what the gradient of `cumprod` is made of.
recurrence = Op(
    "recurrence",
    _recurrence,
    lambda a, b, axis: array(b.dtype, b.shape),
    _recurrence_gradient,
    on_complex=ComplexRule.HOLOMORPHIC,
    schema=Schema("NN", AXIS, holds=are_alike, preconditions=same_shapes),
)

cumsum: Op = _scan(
    "cumsum",
    np.add,
    lambda wanted, g, out, x, axis: [_flipped(cumsum(_flipped(g, axis), axis=axis), axis)],
    linear=True,
)
cumprod = _scan(
    "cumprod", np.multiply, lambda wanted, g, out, x, axis: [_carried_back(g, x, axis) * _delayed(out, axis, 1)]
)
cummax = _scan("cummax", np.maximum, _running_extreme_gradient)
cummin = _scan("cummin", np.minimum, _running_extreme_gradient)


def _infer_matmul(a: Descriptor, b: Descriptor) -> Descriptor:
    if min(a.ndim, b.ndim) < 2 or sizes.same(a.shape[-1], b.shape[-2]) is False:
        raise ValueError(f"matmul: Input operand 1 has a mismatch in its core dimension: {a.shape} and {b.shape}")
    return array(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


def _matmul_errors(node: Node) -> Errors:
    (a, b), batch = (x.type.shape for x in node.inputs), node.output.type.shape[:-2]
    return value_error_unless(a[-1] == b[-2] and all(broadcasts_statically(x[:-2], batch) for x in (a, b)))


def _product(a: Any, b: Any) -> Any:
    """An outer product is elementwise, and so can fuse with what it is added to."""
    is_outer = isinstance(a.shape[-1], int) and a.shape[-1] == 1
    return a * b if is_outer else matmul(a, b)


def _matmul_gradient(wanted: Sequence[bool], g: Any, out: Any, a: Any, b: Any) -> list[Any]:
    if wanted[1] and b.ndim == 2 < a.ndim:  # one product over all the rows, not one for each batch and then a sum
        rows = math.prod(a.shape[:-1])
        for_b = matmul(reshape(a, rows, a.shape[-1]).mT, reshape(g, rows, b.shape[-1]))
    else:
        for_b = _product(a.mT, g) if wanted[1] else None
    return [_product(g, b.mT) if wanted[0] else None, for_b]


def _matmul_axes(shapes: Shapes, result: Sequence[Any]) -> list[Labels]:
    a, b, out = (aligned(shape[:-2], result[:-2]) for shape in (*shapes, result))
    return [[*a, "row", "inner"], [*b, "inner", "column"], [*out, "row", "column"]]


# Both operands have two axes or more; the leading ones broadcast.
matmul = Op(
    "matmul",
    np.matmul,
    _infer_matmul,
    _matmul_gradient,
    raises=_matmul_errors,
    operand_dtypes=lambda a, b: [np.result_type(a.dtype, b.dtype)] * 2,
    axes=_matmul_axes,
    on_complex=ComplexRule.HOLOMORPHIC,
    schema=Schema("NN"),
)
