"""Arrays as formulas: an array is a shape and a term that gives the element at each index.

Views and elementwise ops only build terms. Nothing is computed until a stage stores one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...ir import INT, Dim, DType, Shape, sizes
from .arithmetic import Operation
from .elements import Element
from .values import Value

UNKNOWN_SPAN = (sizes.function_of("span"),)  # the shape of the buffer behind a strided argument, which no view fills


@dataclass(eq=False)
class Buffer:
    """A run of memory: a dense array, or the slots of a list.

    `data` is None until the first stage that writes it is emitted. `block` is what keeps the memory alive,
    and is None if it is borrowed from the caller or lies on the stack. A store may change one that `is_donated`,
    so no reference to it may be kept.
    """

    dtype: DType
    shape: Shape
    data: Value | None = None
    block: Value | None = None
    is_donated: bool = False

    def __post_init__(self) -> None:
        self.size = sizes.product(self.shape)

    def whole(self) -> Array:
        return Array(self.shape, Read(self, 0, dense_strides(self.shape)))

    def strided(self, shape: Shape, strides: Sequence[Dim]) -> Array:
        return Array(shape, Read(self, 0, tuple(strides))).transposed(range(len(shape)))


class Read(NamedTuple):
    """`buffer[offset + strides . index + shift]`; with no buffer, that position itself."""

    buffer: Buffer | None
    offset: Dim
    strides: Shape
    shift: Term | None = None

    @property
    def dtype(self) -> DType:
        return INT if self.buffer is None else self.buffer.dtype


class Uniform(NamedTuple):
    element: Element
    dtype: DType


class Apply(NamedTuple):
    operation: Operation
    operands: tuple[Term, ...]
    dtype: DType


class Within(NamedTuple):
    """`inside` where the integer `test` is negative, else `outside`.

    `inside` may stray from its buffers elsewhere, and reads nothing there. Under `is_shortcut` it is only a quicker
    way to what `outside` gives.
    """

    test: Term
    inside: Term
    outside: Term
    is_shortcut: bool = False

    @property
    def dtype(self) -> DType:
        return self.inside.dtype


Term: TypeAlias = Read | Uniform | Apply | Within
Layout: TypeAlias = Callable[[Shape], tuple[Dim, Shape]]


def operands_of(term: Term) -> Sequence[Term]:
    if isinstance(term, Read):
        return () if term.shift is None else (term.shift,)
    if isinstance(term, Within):
        return term.test, term.inside, term.outside
    return term.operands if isinstance(term, Apply) else ()


def subterms(term: Term) -> Iterator[Term]:
    yield term
    for operand in operands_of(term):
        yield from subterms(operand)


def reads(term: Term) -> list[Read]:
    return [found for found in subterms(term) if isinstance(found, Read)]


def cost(term: Term) -> int:
    """Simple instructions for each element, apart from plain loads."""
    if isinstance(term, Within):
        return 2 + cost(term.inside)
    own = term.operation.cost if isinstance(term, Apply) else 4 * isinstance(term, Read) * bool(operands_of(term))
    return own + sum(map(cost, operands_of(term)))


def rewritten(term: Term, change: Callable[[Read], Term]) -> Term:
    if isinstance(term, Apply):
        return Apply(term.operation, tuple(rewritten(operand, change) for operand in term.operands), term.dtype)
    if isinstance(term, Within):
        test, inside, outside = (rewritten(operand, change) for operand in operands_of(term))
        return Within(test, inside, outside, term.is_shortcut)
    if isinstance(term, Read):
        return change(term if term.shift is None else term._replace(shift=rewritten(term.shift, change)))
    return term


def dense_strides(shape: Shape) -> Shape:
    strides: list[Dim] = []
    step: Dim = 1
    for dim in reversed(shape):
        strides.append(0 if dim == 1 else step)
        step = step * dim
    return tuple(reversed(strides))


def runs(shape: Shape, strides: Shape) -> list[tuple[Dim, Dim]]:
    """The length and stride of each axis, once neighbours that step as one are merged and unit axes are gone."""
    merged: list[tuple[Dim, Dim]] = []
    for dim, stride in zip(shape, strides, strict=True):
        if dim != 1:
            merged.append((merged.pop()[0] * dim if merged and merged[-1][1] == stride * dim else dim, stride))
    return merged


def lie_apart(a: Read, a_shape: Shape, b: Read, b_shape: Shape) -> bool:
    """Whether two views of one buffer are proved to share no element: one ends first, or they interleave."""

    def ends_before(first: Read, shape: Shape, second: Read) -> bool:
        last = first.offset + sum((dim - 1) * stride for dim, stride in zip(shape, first.strides, strict=True))
        return sizes.is_nonnegative(second.offset - last - 1)

    if a.shift is not None or b.shift is not None:
        return False
    strides, distance = a.strides + b.strides, a.offset - b.offset
    period = math.gcd(*(n for stride in strides for _, n in sizes.terms_of(stride)))
    if isinstance(distance, int) and period and distance % period:
        return True
    return all(map(sizes.is_nonnegative, strides)) and (ends_before(a, a_shape, b) or ends_before(b, b_shape, a))


def reshaped_strides(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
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


class Array:
    """Every `Read` in `term` has a stride for each axis of `shape`, and a unit axis has stride 0."""

    __slots__ = ("buffers", "shape", "term")

    def __init__(self, shape: Shape, term: Term) -> None:
        self.shape, self.term = shape, term
        self.buffers = dict.fromkeys(read.buffer for read in reads(term) if read.buffer is not None)

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def is_stored(self) -> bool:
        """Whether it is a strided view of memory."""
        return isinstance(self.term, Read) and self.term.buffer is not None and self.term.shift is None

    @property
    def view(self) -> Read:
        assert isinstance(self.term, Read)
        return self.term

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

    def viewed(self, shape: Shape, layout: Layout) -> Array:
        """A view. `layout` maps the strides of this array to an offset and the strides of the view."""

        def change(read: Read) -> Read:
            offset, strides = layout(read.strides)
            strides = tuple(0 if dim == 1 else stride for dim, stride in zip(shape, strides, strict=True))
            return Read(read.buffer, read.offset + offset, strides, read.shift)

        return Array(shape, rewritten(self.term, change))

    def picked(self, shape: Shape, axes: Sequence[int | None]) -> Array:
        """A view whose axes are the given ones of this array, with None for one along which it repeats."""
        return self.viewed(shape, lambda strides: (0, tuple(0 if k is None else strides[k] for k in axes)))

    def transposed(self, axes: Sequence[int]) -> Array:
        return self.picked(tuple(self.shape[axis] for axis in axes), axes)

    def sliced(self, axis: int, start: Dim, length: Dim) -> Array:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.viewed(shape, lambda strides: (strides[axis] * start, strides))

    def reshaped(self, shape: Shape) -> Array | None:
        found = {read.strides: reshaped_strides(self.shape, read.strides, shape) for read in reads(self.term)}
        return None if None in found.values() else self.viewed(shape, lambda strides: (0, found[strides] or ()))


def applied(operation: Operation, dtype: DType, *operands: Array) -> Array:
    """An elementwise op on arrays of one shape."""
    return Array(operands[0].shape, Apply(operation, tuple(operand.term for operand in operands), dtype))


def positions(shape: Shape, strides: Shape) -> Array:
    """The integers `strides . index`."""
    return Array(shape, Read(None, 0, strides)).transposed(range(len(shape)))
