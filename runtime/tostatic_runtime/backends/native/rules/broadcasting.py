"""Broadcasting, where a size that is known only at run time may turn out to be 1."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from .... import ir
from ....ir import Dim, Shape
from ..arrays import Array, cost
from ..boundary import require
from ..frame import Frame
from ..values import Value


def check(frame: Frame, *conditions: Value | bool) -> None:
    """Raise the current node's error unless all hold, if it may have one."""
    unproved = [condition for condition in conditions if condition is not True]
    if unproved and frame.node and frame.node.errors:
        require(frame, functools.reduce(operator.and_, unproved))


def common_shape(frame: Frame, shapes: Sequence[Shape]) -> Shape:
    """What these broadcast to, if they do."""
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = [*dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)] or [1]
        fixed = [dim for dim in dims if isinstance(dim, int)]
        if fixed or len(dims) == 1:
            result.append((fixed or dims)[0])
        else:
            length = functools.reduce(lambda a, b: frame.fn.select(a.eq(1), b, a), map(frame.extents.value, dims))
            result.append(frame.extents.name(length, is_length=True))
    return tuple(result)


def broadcast(frame: Frame, array: Array, shape: Shape) -> Array:
    """`array` repeated to fill `shape`, which it is checked to fit."""
    if array.shape == shape:
        return array
    extents, added = frame.extents, len(shape) - len(array.shape)
    unsure = {k: dim for k, dim in enumerate(array.shape) if dim not in (1, shape[added + k])}
    check(frame, *(extents.equal(dim, shape[added + k]) | extents.equal(dim, 1) for k, dim in unsure.items()))

    def stride(axis: int, old: Dim) -> Dim:
        if isinstance(unsure.get(axis, 0), int) or old == 0:
            return old
        return extents.name(frame.fn.select(extents.equal(unsure[axis], 1), 0, extents.value(old)))

    return array.viewed(shape, lambda strides: (0, (0,) * added + tuple(map(stride, range(len(strides)), strides))))


def operand(frame: Frame, value: ir.Value, shape: Shape) -> Array:
    """A value broadcast to `shape`. It is stored first if each of its elements would be computed many times."""
    array = frame.array(value)
    padded = (1,) * (len(shape) - len(array.shape)) + array.shape
    if cost(array.term) and any(dim == 1 != wanted for dim, wanted in zip(padded, shape, strict=True)):
        array = frame.stored(value, "it is broadcast, and would be computed again for each repeat")
    return broadcast(frame, array, shape)
