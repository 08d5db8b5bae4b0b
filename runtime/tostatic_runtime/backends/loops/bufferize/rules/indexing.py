"""Reading and writing parts of arrays. A write is in place whenever nothing else needs what it overwrites."""

from __future__ import annotations

from collections.abc import Sequence

from .....analysis.cost import likely_elements
from .....ir import Node, Shape, Value
from .....ops.primitives.indexing import gather, index, scatter, update
from ...fused_ops import is_most
from ...ir.arrays import LazyArray, lie_apart
from ...ir.expressions import Access, Condition, Expr, Uniform, accesses, all_of, apply, as_expr, integer, rewritten
from ...ir.statements import Body, Conditional
from ...machine import Machine
from ..checks import require
from ..scope import BlockScope
from .broadcasting import broadcast, common_shape, operand
from .keys import Selection, select
from .reductions import reduce_all
from .registry import has_binary, rule

_SHORTEST_VECTOR_ROW = 8


@rule(index)
def _index(scope: BlockScope, node: Node) -> LazyArray:
    x, *operands = node.inputs
    return select(scope, x, node.attrs["key"], operands).of(scope.array(x))


def can_write(node: Node, machine: Machine) -> bool:
    return not node.attrs.get("add") or has_binary(machine, "add", node)


@rule(update, when=can_write)
def _update(scope: BlockScope, node: Node) -> LazyArray:
    x = node.inputs[0]
    old, part = scope.array(x), selected_for_write(scope, node)
    source = _new_part(scope, node, old, part)
    is_box = part.steps == tuple((axis, 1) for axis in range(len(old.shape)))
    if is_box and part.shape == old.shape:
        return source
    if is_most(node.attrs["key"], old.shape) and old.is_stored and _overlapping(source, part.of(old)):
        return _assembled(scope, old, part, source)
    result = scope.writable(x)
    write_part(scope, node, result, part)
    return result


def selected_for_write(scope: BlockScope, node: Node) -> Selection:
    """The part that an `update` or a `store` writes, once its new value is checked to fit."""
    x, new, *operands = node.inputs
    part = select(scope, x, node.attrs["key"], operands)
    operand(scope, new, part.shape)
    return part


def write_part(scope: BlockScope, node: Node, array: LazyArray, part: Selection) -> None:
    target, source = part.of(array), _new_part(scope, node, array, part)
    scope.write(target, without_overlap(scope, source, target) if part.shape else source, "it is written in place")


def _new_part(scope: BlockScope, node: Node, base: LazyArray, part: Selection) -> LazyArray:
    found = broadcast(scope, scope.array(node.inputs[1]), part.shape)
    return scope.mapped("add", part.of(base), found) if node.attrs.get("add") else found


def _assembled(scope: BlockScope, old: LazyArray, part: Selection, source: LazyArray) -> LazyArray:
    """Write a stencil's result straight into new memory, and copy only the margins round it."""
    result = scope.new_array(old.dtype, old.shape)
    scope.write(part.of(result), source, "it replaces most of an array that it reads", disjoint_group=scope.node)
    inside, kept = result, old
    for axis, (start, length) in enumerate(zip(part.starts, part.shape, strict=True)):
        for margin in ((0, start), (start + length, old.shape[axis] - start - length)):
            scope.write(
                inside.sliced(axis, *margin), kept.sliced(axis, *margin), "it is a margin", disjoint_group=scope.node
            )
        inside, kept = inside.sliced(axis, start, length), kept.sliced(axis, start, length)
    return result


def _overlapping(source: LazyArray, target: LazyArray) -> list[Access]:
    """The loads that could see elements which the same loop has already written."""
    others = [load for load in accesses(source.expr) if load.buffer is target.buffer and load != target.view]
    return [load for load in others if not lie_apart(load, source.shape, target.view, target.shape)]


def without_overlap(scope: BlockScope, source: LazyArray, target: LazyArray) -> LazyArray:
    """`source`, reading copies where it must. A row or column that it repeats is less to copy than all of it."""
    why, copies = "the write would change what it reads", dict[Access, Expr]()
    parts = {
        load: tuple(1 if stride == 0 else dim for dim, stride in zip(source.shape, load.strides, strict=True))
        for load in _overlapping(source, target)
    }
    if any(shape == source.shape or load.shift is not None for load, shape in parts.items()):
        return scope.copy(source, why)
    for load, shape in parts.items():
        copies[load] = scope.copy(LazyArray(shape, load), why).expr
    return LazyArray(source.shape, rewritten(source.expr, lambda load: copies.get(load, load)))


def _checked_indices(scope: BlockScope, node: Node, indices: Sequence[Value]) -> Shape:
    """Check that index arrays fit each other and the node's first operand, and give their common shape."""
    shape = _index_shape(scope, indices)
    for value in indices if node.errors else ():
        if scope.array(value).buffers:
            scope.materialize(value, "indices are checked before they are used")
    arrays = [broadcast(scope, scope.array(value), shape) for value in indices]
    ends = [[reduce_all(scope, array, end) for end in ("minimum", "maximum")] for array in arrays if node.errors]
    for value, (lowest, highest), length in zip(indices, ends, scope.array(node.inputs[0]).shape, strict=False):
        _require_in_bounds(
            scope, value, all_of(apply("less", highest, length), apply("greater_equal", lowest, -length))
        )
    return shape


def _require_in_bounds(scope: BlockScope, indices: Value, are_in_bounds: Condition) -> None:
    """The error names the first bad index, so it needs all of them. A formula is stored only if there is one."""
    array = scope.array(indices)
    if are_in_bounds is True or array.is_stored or isinstance(array.expr, Uniform):
        return require(scope, are_in_bounds, {indices: array})
    with scope.inside(Body()) as failing:
        inner = BlockScope(scope.lowering, scope)
        stored = inner.copy(array, "an error names one of them")
        require(scope, False, {indices: stored})
        inner.end_node()
    scope.builder.append(Conditional(apply("logical_not", as_expr(are_in_bounds)), failing, is_unlikely=True))


def _indexed(scope: BlockScope, array: LazyArray, indices: Sequence[Value], shape: Shape) -> LazyArray:
    """The elements of a stored array that index arrays of this shape pick."""
    rest, shift = array.shape[len(indices) :], None
    for value, length, stride in zip(indices, array.shape, array.view.strides, strict=False):
        moved = scope.compute("from_front", broadcast(scope, scope.array(value), shape).expr, integer(length))
        moved = moved if stride == 1 else apply("multiply", moved, stride)
        shift = moved if shift is None else apply("add", shift, moved)
    assert shift is not None
    shifts = LazyArray(shape, shift).picked(shape + rest, [*range(len(shape)), *[None] * len(rest)])
    strides = (0,) * len(shape) + array.view.strides[len(indices) :]
    return LazyArray(shape + rest, array.view._replace(strides=strides, shift=shifts.expr))


@rule(gather)
def _gather(scope: BlockScope, node: Node) -> LazyArray:
    x, *indices = node.inputs
    shape = _checked_indices(scope, node, indices)
    array = scope.array(x)
    is_linear = isinstance(array.expr, Access) and array.expr.shift is None  # in memory, or an `iota`
    return _indexed(scope, array if is_linear else scope.materialize(x, "it is read in any order"), indices, shape)


@rule(scatter, when=can_write)
def _scatter(scope: BlockScope, node: Node) -> LazyArray:
    x, shape = node.inputs[0], checked_scatter(scope, node)
    if node in scope.usage.scratch:
        result = scope.new_array(x.type.dtype, scope.array(x).shape)
    else:
        result = scope.copy(scope.array(x), "it is also read") if x in node.inputs[1:] else scope.writable(x)
    scatter_into(scope, node, result, shape)
    return result


def checked_scatter(scope: BlockScope, node: Node) -> Shape:
    """Check the operands of a `scatter` or a `store_at`, and give the common shape of its indices."""
    x, new, *indices = node.inputs
    # NumPy checks the shape of the values before the indices.
    broadcast(scope, scope.array(new), _index_shape(scope, indices) + scope.array(x).shape[len(indices) :])
    shape = _checked_indices(scope, node, indices)
    overwritten = scope.array(x).buffers
    for value in (new, *indices):
        if value is not x and not overwritten.keys().isdisjoint(scope.array(value).buffers):
            scope.bind(value, scope.copy(scope.array(value), "the write would change what it reads"))
    return shape


def scatter_into(scope: BlockScope, node: Node, array: LazyArray, shape: Shape) -> None:
    """In order, so that the last write to an element stays."""
    _, new, *indices = node.inputs
    target = _indexed(scope, array, indices, shape)
    source = broadcast(scope, scope.array(new), target.shape)
    is_by_rows = likely_elements(target.shape[len(shape) :]) >= _SHORTEST_VECTOR_ROW
    with scope.builder.each_index(shape if is_by_rows else target.shape) as at:
        place, items = target.at(at), source.at(at)
        assert place.view.shift is not None
        shift = scope.builder.dim(LazyArray(place.shape, place.view.shift).at([0] * len(place.shape)).expr)
        place = LazyArray(place.shape, place.view._replace(offset=place.view.offset + shift, shift=None))
        items = scope.mapped("add", place, items) if node.attrs.get("add") else items
        scope.write(place, items, "it is written in place, row by row")


def _index_shape(scope: BlockScope, indices: Sequence[Value]) -> Shape:
    return common_shape(scope, [scope.array(value).shape for value in indices])
