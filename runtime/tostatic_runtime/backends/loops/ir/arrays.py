"""Lazy arrays: a shape, and an expression for the element at each index.

Views and elementwise ops only build expressions. Nothing is computed until a stage stores one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from ....analysis.accesses import are_disjoint, view_spans
from ....analysis.ranges import Ranges
from ....ir import Dim, DType, Shape, sizes
from .expressions import Access, Buffer, Expr, accesses, rewritten

Restriding: TypeAlias = Callable[[Shape], tuple[Dim, Shape]]  # from an array's strides to a view's offset and strides


class LazyArray:
    """Every `Access` in `expr` has a stride for each axis of `shape`, and a unit axis has stride 0."""

    __slots__ = ("buffers", "expr", "shape")

    def __init__(self, shape: Shape, expr: Expr) -> None:
        self.shape, self.expr = shape, expr
        self.buffers = dict.fromkeys(access.buffer for access in accesses(expr) if access.buffer is not None)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def is_stored(self) -> bool:
        """Whether it is a strided view of memory."""
        return isinstance(self.expr, Access) and self.expr.buffer is not None and self.expr.shift is None

    @property
    def view(self) -> Access:
        assert isinstance(self.expr, Access)
        return self.expr

    @property
    def buffer(self) -> Buffer:
        (only,) = self.buffers
        return only

    @property
    def is_dense(self) -> bool:
        return self.is_stored and [stride for _, stride in runs(self.shape, self.view.strides)] in ([], [1])

    @property
    def fills_buffer(self) -> bool:
        """Whether it shows each element of its buffer once, in whatever order of axes."""
        if not self.is_stored or self.view.offset != 0:
            return False
        lengths = {stride: dim for dim, stride in zip(self.shape, self.view.strides, strict=True) if dim != 1}
        covered: Dim = 1
        while covered in lengths:
            covered = covered * lengths.pop(covered)
        return covered == self.buffer.size == self.size

    def viewed(self, shape: Shape, restride: Restriding) -> LazyArray:
        def change(access: Access) -> Access:
            offset, strides = restride(access.strides)
            strides = tuple(0 if dim == 1 else stride for dim, stride in zip(shape, strides, strict=True))
            return Access(access.buffer, access.offset + offset, strides, access.shift)

        return LazyArray(shape, rewritten(self.expr, change))

    def picked(self, shape: Shape, axes: Sequence[int | None]) -> LazyArray:
        """A view whose axes are the given ones of this array, with None for one along which it repeats."""
        return self.viewed(shape, lambda strides: (0, tuple(0 if k is None else strides[k] for k in axes)))

    def transposed(self, axes: Sequence[int]) -> LazyArray:
        return self.picked(tuple(self.shape[axis] for axis in axes), axes)

    def sliced(self, axis: int, start: Dim, length: Dim) -> LazyArray:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.viewed(shape, lambda strides: (strides[axis] * start, strides))

    def at(self, index: Sequence[Dim]) -> LazyArray:
        """What lies at an index into the leading axes."""
        rank = len(index)
        return self.viewed(self.shape[rank:], lambda strides: (dot(index, strides[:rank]), strides[rank:]))

    def reshaped(self, shape: Shape) -> LazyArray | None:
        """None if no strides give the new shape."""
        found = {x.strides: _reshaped_strides(self.shape, x.strides, shape) for x in accesses(self.expr)}
        return None if None in found.values() else self.viewed(shape, lambda strides: (0, found[strides] or ()))


def whole(buffer: Buffer) -> LazyArray:
    return LazyArray(buffer.shape, Access(buffer, 0, dense_strides(buffer.shape)))


def strided(buffer: Buffer | None, shape: Shape, strides: Sequence[Dim]) -> LazyArray:
    """A view of a buffer from its start. With no buffer, the integers `strides . index`."""
    return LazyArray(shape, Access(buffer, 0, tuple(strides))).transposed(range(len(shape)))


def dot(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


def dense_strides(shape: Shape) -> Shape:
    strides: list[Dim] = []
    step: Dim = 1
    for dim in reversed(shape):
        strides.append(0 if dim == 1 else step)
        step = step * dim
    return tuple(reversed(strides))


def merged_axes(shape: Shape, layouts: Collection[Shape]) -> list[tuple[Dim, int]]:
    """Drop unit axes, and merge neighbours that all these strides step through as one. Gives lengths and last axes."""
    merged: list[tuple[Dim, int]] = []
    for axis, dim in enumerate(shape):
        if dim != 1:
            follows = merged and all(strides[merged[-1][1]] == strides[axis] * dim for strides in layouts)
            merged.append((merged.pop()[0] * dim if follows else dim, axis))
    return merged


def runs(shape: Shape, strides: Shape) -> list[tuple[Dim, Dim]]:
    """The length and stride of each merged axis of one view."""
    return [(length, strides[axis]) for length, axis in merged_axes(shape, [strides])]


def lie_apart(a: Access, a_shape: Shape, b: Access, b_shape: Shape) -> bool:
    """Whether two views of one buffer are proved to share no element."""
    if a.shift is not None or b.shift is not None:
        return False
    ranges = Ranges()
    spans = view_spans(a.offset, a_shape, a.strides, ranges), view_spans(b.offset, b_shape, b.strides, ranges)
    return are_disjoint(*spans, ranges)


def _reshaped_strides(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that visit the same elements in C order under another shape, if there are any."""
    old, result = runs(shape, strides) or [(1, 0)], []
    covered: Dim = 1
    for dim in reversed(new):
        if covered == old[-1][0] and len(old) > 1:
            old.pop()
            covered = 1
        result.append(0 if dim == 1 else old[-1][1] * covered)
        covered = covered * dim
    return tuple(reversed(result)) if len(old) == 1 else None
