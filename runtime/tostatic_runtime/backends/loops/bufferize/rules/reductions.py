"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir import Dim, Node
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
    target = result.picked(array.shape, [kept.index(k) if k in kept else None for k in range(len(array.shape))])
    scope.write(target, array, "it is a reduction", combiner=combiner)
    return result


def reduce_all(scope: BlockScope, array: LazyArray, combiner: str) -> Uniform:
    """The reduction of all its elements."""
    return scope.builder.let(reduced(scope, array, range(len(array.shape)), combiner).expr)


@rule(reductions.sum_, reductions.prod, reductions.max_, reductions.min_, when=_can_combine)
def _reduce(scope: BlockScope, node: Node) -> LazyArray:
    array, axes = scope.array(node.inputs[0]), node.attrs["axes"]
    if node.errors:
        check(scope, *(scope.builder.at_least(array.shape[k], 1) for k in axes))
    return reduced(scope, array, axes, _combiner(node))


@rule(reductions.cumsum, reductions.cumprod, reductions.cummax, reductions.cummin, when=_can_combine)
def _scan(scope: BlockScope, node: Node) -> LazyArray:
    """Along the last axis the loop carries the running total. Along another it is read back from the result."""
    builder, array, axis = scope.builder, scope.array(node.inputs[0]), node.attrs["axis"]
    result, (*leading, length) = scope.new_array(array.dtype, array.shape), array.shape
    starts = [identity(_combiner(node), array.dtype)] if axis == len(leading) else []
    with builder.each_index(tuple(leading), length) as row, builder.array_loop(length, starts) as (column, body):
        index, carried = [*row, column], body.arguments[-1]
        assert isinstance(carried, Scalar)
        before = carried if starts else result.sliced(axis, -1, array.shape[axis]).at(index).expr
        total = _running_total(scope, _combiner(node), index[axis], before, builder.let(array.at(index).expr))
        builder.append(StoreElement(result.at(index), total))
        body.yields = [total] if starts else []
    return result


def _running_total(scope: BlockScope, combiner: str, position: Dim, before: Expr, item: Uniform) -> Uniform:
    """The first item is taken as it is: adding it to 0 would lose the sign of -0.0."""
    builder, total = scope.builder, scope.builder.scalar(item.dtype)
    with builder.inside(Body()) as later:
        later.yields = [builder.let(scope.compute(combiner, before, item))]
    builder.append(Conditional(apply("equal", position, 0), Body(yields=[item]), later, [total]))
    return total
