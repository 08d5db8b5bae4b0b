"""Ops that make, measure and rearrange arrays. Sizes are integer operands, so any may be a run-time value."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ...ir import INT, ComplexRule, Cost, Descriptor, DType, Errors, Kind, Node, Op, Schema, Shape, array, sizes, weak
from ...ir.axes import broadcasting
from ...ir.schema import AXES, AXIS, integers_after
from ...ir.sizes import Dim
from .conversion import cast


def shape_from(dims: Sequence[Descriptor]) -> Shape:
    """The shape that integer operands spell."""
    shape = []
    for dim in dims:
        if dim.known is None:
            raise TypeError(f"a size must be an integer, not {dim}")
        if isinstance(dim.known, int) and dim.known < 0:
            raise ValueError("negative dimensions are not allowed")
        shape.append(dim.known)
    return tuple(shape)


def integer_sizes(x: Descriptor, *dims: Descriptor) -> list[DType | None]:
    shape_from(dims)
    return [None, *[INT] * len(dims)]


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for axis in range(-rank, 0):
        dims = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed = [dim for dim in dims if isinstance(dim, int)]
        if len(fixed) > 1:
            raise ValueError(f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}")
        if len(dims) > 1 and not fixed:
            result.append(sizes.function_of("broadcast", *sorted(dims, key=str)))
        else:
            result.append(fixed[0] if fixed else next(iter(dims), 1))
    return tuple(result)


def broadcasts_statically(shape: Shape, target: Shape) -> bool:
    """Whether each axis of `shape` is proved to be 1 or to match `target`. If not, the running program decides."""
    return all(dim in (1, wanted) for dim, wanted in zip(reversed(shape), reversed(target), strict=False))


def check_broadcast(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(dim != 1 and sizes.same(dim, wanted) is False for dim, wanted in pairs):
        raise ValueError(f"could not broadcast input array from shape {shape} into shape {target}")


def value_error_unless(proved: bool) -> Errors:
    return () if proved else (ValueError,)


def broadcast_errors(node: Node) -> Errors:
    shape = node.outputs[0].type.shape
    return value_error_unless(all(broadcasts_statically(x.type.shape, shape) for x in node.inputs))


def _valid_sizes(dims: tuple[int, ...]) -> tuple[int, ...]:
    if dims and min(dims) < 0:
        raise ValueError("negative dimensions are not allowed")
    return dims


def _has_valid_sizes(node: Node) -> bool:
    return all(map(sizes.is_nonnegative, node.output.type.shape))


size = Op(
    "size",
    lambda x, axis: x.shape[axis],
    lambda x, axis: weak(INT, x.shape[axis]),
    cost=Cost.FREE,
    reads_elements=False,
    schema=Schema("N", AXIS),
)

# The int64 array 0, 1, ..., n - 1; empty if n is negative.
iota = Op(
    "iota",
    lambda n: np.arange(n, dtype=INT),
    lambda n: array(INT, (sizes.at_least_zero(n.known),)),
    operand_dtypes=lambda n: [INT],
    cost=Cost.FREE,
    schema=Schema("[is]", holds=integers_after(0)),
)


def _infer_broadcast(x: Descriptor, *dims: Descriptor) -> Descriptor:
    check_broadcast(x.shape, shape_from(dims))
    return array(x.dtype, shape_from(dims))


def refuse_write(*operands: Any, **attrs: Any) -> NoReturn:
    raise ValueError("assignment destination is read-only")


broadcast = Op(
    "broadcast",
    lambda x, *dims: np.broadcast_to(x, _valid_sizes(dims)),
    _infer_broadcast,
    lambda wanted, g, out, x, *dims: [g, *[None] * len(dims)],
    raises=lambda node: value_error_unless(
        _has_valid_sizes(node) and broadcasts_statically(node.inputs[0].type.shape, node.output.type.shape)
    ),
    operand_dtypes=integer_sizes,
    write_back=refuse_write,
    cost=Cost.FREE,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    axes=broadcasting,
    schema=Schema("N[is]*"),
)


def filled(value: Any, dtype: DType, shape: Sequence[Any]) -> Any:
    """A new array with `value` broadcast into it."""
    value = cast(value, dtype=dtype, kind=Kind.ARRAY)
    return cast(broadcast(value, *shape), dtype=dtype, kind=Kind.ARRAY) if shape or value.ndim else value


def _sum_to(x: Any, *dims: int) -> Any:
    return np.sum(x, axis=tuple(k for k, dim in enumerate(dims) if dim != x.shape[k]), keepdims=True, dtype=x.dtype)


def _own_size_or_one(x: Any, *dims: Any) -> list[Any]:
    pairs = zip(dims, x.shape, strict=True)
    return [(dim == n) is True or (dim == 1) is True or (dim == n) | (dim == 1) for dim, n in pairs]


# Undoes a broadcast that was decided at run time: each size is the operand's own, or 1. The rank stays.
sum_to = Op(
    "sum_to",
    _sum_to,
    lambda x, *dims: array(x.dtype, shape_from(dims)),
    lambda wanted, g, out, x, *dims: [broadcast(g, *x.shape), *[None] * len(dims)],
    operand_dtypes=integer_sizes,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("Ni*", holds=lambda x, *dims: len(dims) == x.ndim, preconditions=_own_size_or_one),
)


def _reshape(x: Any, *dims: int) -> Any:
    return np.asarray(x).reshape(_valid_sizes(dims))


def _infer_reshape(x: Descriptor, *dims: Descriptor) -> Descriptor:
    shape = shape_from(dims)
    if sizes.same(sizes.product(x.shape), sizes.product(shape)) is False:
        raise ValueError(f"cannot reshape array of size {sizes.product(x.shape)} into shape {shape}")
    return array(x.dtype, shape)


# In C order. No size is -1.
reshape: Op = Op(
    "reshape",
    _reshape,
    _infer_reshape,
    lambda wanted, g, out, x, *dims: [reshape(g, *np.shape(x)), *[None] * len(dims)],
    raises=lambda node: value_error_unless(
        _has_valid_sizes(node) and sizes.product(node.inputs[0].type.shape) == sizes.product(node.output.type.shape)
    ),
    operand_dtypes=integer_sizes,
    write_back=lambda base, new, *dims: reshape(new, *base.shape),
    rearranges=True,
    cost=Cost.FREE,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("N[is]*"),
)


# Its operand if that lies in C order, else a copy. A program has no layouts, and so no need of it.
contiguous = Op(
    "contiguous",
    lambda x: np.asarray(x, order="C"),
    lambda x: x,
    lambda wanted, g, out, x: [g],
    write_back=lambda base, new: new,
    rearranges=True,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    axes=broadcasting,
    schema=Schema("N"),
)


def _infer_transpose(x: Descriptor, *, axes: tuple[int, ...]) -> Descriptor:
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError("axes don't match array")
    return array(x.dtype, tuple(x.shape[axis] for axis in axes))


def inverse_order(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


transpose: Op = Op(
    "transpose",
    lambda x, axes: np.asarray(x).transpose(axes),
    _infer_transpose,
    lambda wanted, g, out, x, axes: [transpose(g, axes=inverse_order(axes))],
    write_back=lambda base, new, axes: transpose(new, axes=inverse_order(axes)),
    restrides=True,
    rearranges=True,
    cost=Cost.FREE,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    axes=lambda shapes, result, axes: [range(len(axes)), axes],
    schema=Schema("N", AXES),
)


def _infer_concatenate(*parts: Descriptor, axis: int) -> Descriptor:
    if len({part.ndim for part in parts}) != 1 or not 0 <= axis < parts[0].ndim:
        raise ValueError("all the input arrays must have same number of dimensions, and at least one")
    shape = []
    for k, dims in enumerate(zip(*(part.shape for part in parts), strict=True)):
        fixed = {dim for dim in dims if isinstance(dim, int)}
        if k != axis and len(fixed) > 1:
            raise ValueError("all the input array dimensions except for the concatenation axis must match exactly")
        shape.append(sum(dims) if k == axis else fixed.pop() if fixed else dims[0])
    return array(parts[0].dtype, tuple(shape))


def _concatenate_errors(node: Node) -> Errors:
    axis = node.attrs["axis"]
    return value_error_unless(len({v.type.shape[:axis] + v.type.shape[axis + 1 :] for v in node.inputs}) == 1)


def _concatenate_gradient(wanted: Sequence[bool], g: Any, out: Any, *parts: Any, axis: int) -> list[Any]:
    ends = itertools.pairwise([0, *itertools.accumulate(part.shape[axis] for part in parts)])
    return [g[(*[slice(None)] * axis, slice(*span))] if on else None for span, on in zip(ends, wanted, strict=True)]


concatenate = Op(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    _infer_concatenate,
    _concatenate_gradient,
    raises=_concatenate_errors,
    operand_dtypes=lambda *parts, axis: [np.result_type(*(part.dtype for part in parts))] * len(parts),
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("[vm]+", AXIS),
)
