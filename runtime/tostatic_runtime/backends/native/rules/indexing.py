"""Reading and writing parts of arrays. A write is in place whenever nothing else needs what it overwrites."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from .... import ir
from ....ir import INT, Dim, Node, Shape, sizes
from .. import arithmetic
from ..arithmetic import Operation
from ..arrays import Array, Read, Term, Uniform, applied, lie_apart, reads, rewritten
from ..boundary import require
from ..elements import store
from ..extents import guess
from ..frame import Frame, Held
from ..patches import is_most
from ..values import Value
from .broadcasting import broadcast, common_shape, operand
from .keys import Selection, select
from .reductions import binary, each_index, extreme
from .registry import rule

_SHORTEST_VECTOR_ROW = 8
_FROM_FRONT = Operation("wrap", lambda index, length: index.fn.select(index < 0, index + length, index), 3)


@rule("index")
def _index(frame: Frame, node: Node) -> Held:
    x, *operands = node.inputs
    return select(frame, x, node.attrs["key"], operands).of(frame.array(x))


def can_write(node: Node) -> bool:
    return not node.attrs.get("add") or arithmetic.operation("add", [node.inputs[0].type.dtype] * 2) is not None


@rule("update", when=can_write)
def _update(frame: Frame, node: Node) -> Held:
    x = node.inputs[0]
    old, part = frame.array(x), selected_for_write(frame, node)
    source = _new_part(frame, node, old, part)
    is_box = part.steps == tuple((axis, 1) for axis in range(len(old.shape)))
    if is_box and part.shape == old.shape:
        return source
    if is_most(node.attrs["key"], old.shape) and old.is_stored and _overlapping(source, part.of(old)):
        return _assembled(frame, old, part, source)
    result = frame.writable(x)
    write_part(frame, node, result, part)
    return result


def selected_for_write(frame: Frame, node: Node) -> Selection:
    """The part that an `update` or a `store` writes, once its new value is checked to fit."""
    x, new, *operands = node.inputs
    part = select(frame, x, node.attrs["key"], operands)
    if part.shape:
        operand(frame, new, part.shape)
    else:
        frame.element(new)
    return part


def write_part(frame: Frame, node: Node, array: Array, part: Selection) -> None:
    target, source = part.of(array), _new_part(frame, node, array, part)
    if part.shape:
        frame.write(target, without_overlap(frame, source, target), "it is written in place")
    else:
        frame.wait_for(array.buffers)
        store(frame.address(target.view), array.dtype, frame.element_at(source))


def _new_part(frame: Frame, node: Node, base: Array, part: Selection) -> Array:
    found = broadcast(frame, frame.array(node.inputs[1]), part.shape)
    return applied(binary("add", base.dtype), base.dtype, part.of(base), found) if node.attrs.get("add") else found


def _assembled(frame: Frame, old: Array, part: Selection, source: Array) -> Array:
    """Write a stencil's result straight into new memory, and copy only the margins round it."""
    result = frame.new_buffer(old.dtype, old.shape).whole()
    frame.write(part.of(result), source, "it replaces most of an array that it reads", family=frame.node)
    inside, kept = result, old
    for axis, (start, length) in enumerate(zip(part.starts, part.shape, strict=True)):
        for margin in ((0, start), (start + length, old.shape[axis] - start - length)):
            frame.write(inside.sliced(axis, *margin), kept.sliced(axis, *margin), "it is a margin", family=frame.node)
        inside, kept = inside.sliced(axis, start, length), kept.sliced(axis, start, length)
    return result


def _overlapping(source: Array, target: Array) -> list[Read]:
    """The reads that could see elements which the same loop has already written."""
    others = [read for read in reads(source.term) if read.buffer is target.buffer and read != target.view]
    return [read for read in others if not lie_apart(read, source.shape, target.view, target.shape)]


def without_overlap(frame: Frame, source: Array, target: Array) -> Array:
    """`source`, reading copies where it must. A row or column that it repeats is less to copy than all of it."""
    why, copies = "the write would change what it reads", dict[Read, Term]()
    parts = {
        read: tuple(1 if stride == 0 else dim for dim, stride in zip(source.shape, read.strides, strict=True))
        for read in _overlapping(source, target)
    }
    if any(shape == source.shape or read.shift is not None for read, shape in parts.items()):
        return frame.copy(source, why)
    for read, shape in parts.items():
        copies[read] = frame.copy(Array(shape, read), why).term
    return Array(source.shape, rewritten(source.term, lambda read: copies.get(read, read)))


def _checked_indices(frame: Frame, node: Node, indices: Sequence[ir.Value]) -> Shape:
    """Check that index arrays fit each other and the node's first operand, and give their common shape."""
    shape = _index_shape(frame, indices)
    for value in indices if node.errors else ():
        if frame.array(value).shape and any(read.buffer for read in reads(frame.array(value).term)):
            frame.stored(value, "indices are checked before they are used")
    arrays = [broadcast(frame, frame.array(value), shape) for value in indices]
    ends = [[extreme(frame, array, end) for end in ("minimum", "maximum")] for array in arrays if node.errors]
    for value, pair, dim in zip(indices, ends, frame.array(node.inputs[0]).shape, strict=False):
        (lowest, highest), length = map(frame.register_at, pair), frame.extents.value(dim)
        fits = highest < length
        require(frame, fits & (lowest >= -length), {value: frame.fn.select(fits, lowest, highest)})
    return shape


def _indexed(frame: Frame, array: Array, indices: Sequence[ir.Value], shape: Shape) -> Array:
    """The elements of a stored array that index arrays of this shape pick."""
    rest = array.shape[len(indices) :]

    def uniform(dim: Dim) -> Array:
        return Array(shape, Uniform(frame.extents.value(dim), INT))

    shift = None
    for value, length, stride in zip(indices, array.shape, array.view.strides, strict=False):
        moved = applied(_FROM_FRONT, INT, broadcast(frame, frame.array(value), shape), uniform(length))
        moved = moved if stride == 1 else applied(binary("multiply", INT), INT, moved, uniform(stride))
        shift = moved if shift is None else applied(binary("add", INT), INT, shift, moved)
    assert shift is not None
    shift = shift.picked(shape + rest, [*range(len(shape)), *[None] * len(rest)])
    strides = (0,) * len(shape) + array.view.strides[len(indices) :]
    return Array(shape + rest, array.view._replace(strides=strides, shift=shift.term))


@rule("gather")
def _gather(frame: Frame, node: Node) -> Held:
    x, *indices = node.inputs
    shape = _checked_indices(frame, node, indices)
    array = frame.array(x)
    is_linear = isinstance(array.term, Read) and array.term.shift is None  # in memory, or an `iota`
    return _indexed(frame, array if is_linear else frame.stored(x, "it is read in any order"), indices, shape)


@rule("scatter", when=can_write)
def _scatter(frame: Frame, node: Node) -> Held:
    x, shape = node.inputs[0], checked_scatter(frame, node)
    if node.attrs.get("is_scratch"):
        result = frame.allocate(frame.new_buffer(x.type.dtype, frame.array(x).shape)).whole()
    else:
        result = frame.copy(frame.array(x), "it is also read") if x in node.inputs[1:] else frame.writable(x)
    scatter_into(frame, node, result, shape)
    return result


def checked_scatter(frame: Frame, node: Node) -> Shape:
    """Check the operands of a `scatter` or a `store_at`, and give the common shape of its indices."""
    x, new, *indices = node.inputs
    # NumPy checks the shape of the values before the indices.
    broadcast(frame, frame.array(new), _index_shape(frame, indices) + frame.array(x).shape[len(indices) :])
    shape = _checked_indices(frame, node, indices)
    overwritten = frame.array(x).buffers
    for value in (new, *indices):
        if value is not x and not overwritten.keys().isdisjoint(frame.array(value).buffers):
            frame.bind(value, frame.copy(frame.array(value), "the write would change what it reads"))
    return shape


def scatter_into(frame: Frame, node: Node, array: Array, shape: Shape) -> None:
    _, new, *indices = node.inputs
    target, dtype = _indexed(frame, array, indices, shape), array.dtype
    source = broadcast(frame, frame.array(new), target.shape)
    assert target.view.shift is not None
    is_by_rows = guess(sizes.product(target.shape[len(shape) :])) >= _SHORTEST_VECTOR_ROW
    with each_index(frame, shape if is_by_rows else target.shape) as index, frame.extents.scope():
        shift = frame.extents.name(frame.register_at(Array(target.shape, target.view.shift), *index))
        moved = Array(target.shape, target.view._replace(offset=target.view.offset + shift, shift=None))
        place, items = _row(frame, moved, index), _row(frame, source, index)
        items = applied(binary("add", dtype), dtype, place, items) if node.attrs.get("add") else items
        if is_by_rows:
            frame.write(place, items, "it is written in place, row by row")
            frame.flush()
        else:
            store(frame.address(place.view), dtype, frame.element_at(items))


def _row(frame: Frame, array: Array, index: Sequence[Value]) -> Array:
    """What lies at an index into the leading axes."""
    rank, positions = len(index), [frame.extents.name(position) for position in index]
    return array.viewed(
        array.shape[rank:], lambda strides: (sum(map(operator.mul, positions, strides)), strides[rank:])
    )


def _index_shape(frame: Frame, indices: Sequence[ir.Value]) -> Shape:
    return common_shape(frame, [frame.array(value).shape for value in indices])
