"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir import Dim, Node, Shape
from .....ops.primitives import reductions
from ...ir.arrays import LazyArray
from ...ir.expressions import Expr, Scalar, Uniform, apply, identity
from ...ir.statements import Body, Conditional, StoreElement
from ...machine import Machine
from ..checks import check
from ..scope import BlockScope
from .registry import has_binary, rule


def _combiner(node: Node) -> str:
    assert node.op.combiner is not None
    return node.op.combiner.name


def _can_combine(node: Node, machine: Machine) -> bool:
    return has_binary(machine, _combiner(node), node)


def reduced(scope: BlockScope, array: LazyArray, axes: Sequence[int], combiner: str) -> LazyArray:
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape = tuple(array.shape[axis] for axis in kept)
    start = LazyArray(shape, identity(combiner, array.dtype))
    if array.size == 0:
        return start
    if all(array.shape[axis] == 1 for axis in axes):
        return scope.mapped(combiner, start, array.picked(shape, kept))
    result = scope.new_array(array.dtype, shape)
    scope.write(_repeated_along(result, array.shape, kept), array, "it is a reduction", combiner=combiner)
    return result


def _repeated_along(result: LazyArray, shape: Shape, kept: list[int]) -> LazyArray:
    """A reduction's result, at each index of its operand."""
    return result.picked(shape, [kept.index(k) if k in kept else None for k in range(len(shape))])


def reduce_all(scope: BlockScope, array: LazyArray, combiner: str) -> Uniform:
    """The reduction of all its elements."""
    return scope.builder.let(reduced(scope, array, range(len(array.shape)), combiner).expr)


@rule(reductions.sum_, reductions.prod, reductions.max_, reductions.min_, when=_can_combine)
def _reduce(scope: BlockScope, node: Node) -> LazyArray:
    array, axes = scope.array(node.inputs[0]), node.attrs["axes"]
    if node.errors:
        check(scope, *(scope.builder.at_least(array.shape[k], 1) for k in axes))
    if node.op is reductions.prod and array.dtype.kind in "fc" and any(array.shape[k] != 1 for k in axes):
        return _product_in_order(scope, array, axes)
    return reduced(scope, array, axes, _combiner(node))


def _product_in_order(scope: BlockScope, array: LazyArray, axes: Sequence[int]) -> LazyArray:
    """In another order a partial product could overflow, and a later zero would then give NaN."""
    builder, (*leading, length) = scope.builder, array.shape
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    ones = LazyArray(tuple(array.shape[axis] for axis in kept), identity("multiply", array.dtype))
    result = scope.copy(ones, "it is a reduction")
    with builder.each_index(tuple(leading), length) as index:
        totals, row = _repeated_along(result, array.shape, kept).at(index), array.at(index)
        if len(leading) in kept:
            scope.write(totals, scope.mapped("multiply", totals, row), "it is a reduction")
        else:
            total = totals.at([0])
            with builder.array_loop(length, [builder.let(total.expr)]) as (column, loop):
                carried = loop.body.arguments[-1]
                assert isinstance(carried, Scalar)
                loop.body.yields = [builder.let(scope.compute("multiply", carried, row.at([column]).expr))]
            (product,) = loop.results
            assert isinstance(product, Scalar)
            builder.append(StoreElement(total, product))
    return result


@rule(*reductions.SCANS.values(), when=_can_combine)
def _scan(scope: BlockScope, node: Node) -> LazyArray:
    """Along the last axis the loop carries the running total. Along another it is read back from the result."""
    builder, array, axis = scope.builder, scope.array(node.inputs[0]), node.attrs["axis"]
    result, (*leading, length) = scope.new_array(array.dtype, array.shape), array.shape
    starts = [identity(_combiner(node), array.dtype)] if axis == len(leading) else []
    with builder.each_index(tuple(leading), length) as row, builder.array_loop(length, starts) as (column, loop):
        index, carried = [*row, column], loop.body.arguments[-1]
        assert isinstance(carried, Scalar)
        before = carried if starts else result.sliced(axis, -1, array.shape[axis]).at(index).expr
        total = _running_total(scope, _combiner(node), index[axis], before, builder.let(array.at(index).expr))
        builder.append(StoreElement(result.at(index), total))
        loop.body.yields = [total] if starts else []
    return result


def _running_total(scope: BlockScope, combiner: str, position: Dim, before: Expr, item: Uniform) -> Uniform:
    """The first item is taken as it is: adding it to 0 would lose the sign of -0.0."""
    builder, total = scope.builder, scope.builder.scalar(item.dtype)
    with builder.inside(Body()) as later:
        later.yields = [builder.let(scope.compute(combiner, before, item))]
    builder.append(Conditional(apply("equal", position, 0), Body(yields=[item]), later, [total]))
    return total
