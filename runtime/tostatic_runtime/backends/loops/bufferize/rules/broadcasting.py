"""Broadcasting, where a size that is known only at run time may turn out to be 1."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .....ir import Dim, Shape, Value
from ...ir.arrays import LazyArray
from ...ir.expressions import any_of, cost, equal
from ..checks import check
from ..scope import BlockScope


def common_shape(scope: BlockScope, shapes: Sequence[Shape]) -> Shape:
    """What these broadcast to, if they do."""

    def joined(a: Dim, b: Dim) -> Dim:
        return scope.builder.select(equal(a, 1), b, a, is_length=True)

    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = [*dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)] or [1]
        fixed = [dim for dim in dims if isinstance(dim, int)]
        result.append(fixed[0] if fixed else functools.reduce(joined, dims))
    return tuple(result)


def broadcast(scope: BlockScope, array: LazyArray, shape: Shape) -> LazyArray:
    """`array` repeated to fill `shape`, which it is checked to fit."""
    if array.shape == shape:
        return array
    added = len(shape) - len(array.shape)
    unsure = {k: dim for k, dim in enumerate(array.shape) if dim not in (1, shape[added + k])}
    check(scope, *(any_of(equal(dim, shape[added + k]), equal(dim, 1)) for k, dim in unsure.items()))

    def stride(axis: int, old: Dim) -> Dim:
        return old if axis not in unsure or old == 0 else scope.builder.select(equal(unsure[axis], 1), 0, old)

    return array.viewed(shape, lambda strides: (0, (0,) * added + tuple(map(stride, range(len(strides)), strides))))


def operand(scope: BlockScope, value: Value, shape: Shape) -> LazyArray:
    """A value broadcast to `shape`. It is stored first if each of its elements would be computed many times."""
    array = scope.array(value)
    padded = (1,) * (len(shape) - len(array.shape)) + array.shape
    if cost(array.expr) and any(dim == 1 != wanted for dim, wanted in zip(padded, shape, strict=True)):
        array = scope.materialize(value, "it is broadcast, and would be computed again for each repeat")
    return broadcast(scope, array, shape)
