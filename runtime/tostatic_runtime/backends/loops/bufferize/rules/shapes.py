"""Ops that make, measure and rearrange arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .....ir import FLOAT, Dim, Node, Shape, Value, sizes
from .....ops.primitives import outputs, shapes
from ...ir.arrays import LazyArray, strided
from ...ir.expressions import Condition, Uniform, any_of, apply, converted, equal, immediate, integer
from ...ir.statements import FixedError, Passed
from ..checks import check
from ..scope import BlockScope
from .broadcasting import operand
from .registry import rule


def _given_shape(scope: BlockScope, node: Node, values: Sequence[Value]) -> Shape:
    dims = [*map(scope.dim, values)]
    check(scope, *(scope.builder.at_least(dim, 0) for dim in dims))
    return tuple(map(scope.sizes.define, node.output.type.shape, dims))


def _has_fewer_elements(shape: Shape, limit: float) -> Condition:
    """Counted in floats, since the product of the sizes may wrap round to any number."""
    lengths = [converted(integer(dim), FLOAT) for dim in shape] or [immediate(1, FLOAT)]
    return apply("less", functools.reduce(functools.partial(apply, "multiply"), lengths), immediate(limit, FLOAT))


@rule(shapes.size)
def _size(scope: BlockScope, node: Node) -> Uniform:
    return integer(scope.lowering.shapes[node.inputs[0]][node.attrs["axis"]])


@rule(outputs.output_check)
def _output_check(scope: BlockScope, node: Node) -> list[Passed]:
    ranks, out = node.attrs["ranks"], node.attrs["out"]
    pairs = outputs.size_pairs(outputs.shapes_in(list(map(scope.dim, node.inputs)), ranks), out)
    check(scope, max(ranks) == ranks[out], *(any_of(equal(n, m), equal(n, 1)) for n, m in dict.fromkeys(pairs)))
    return []


@rule(shapes.iota)
def _iota(scope: BlockScope, node: Node) -> LazyArray:
    return strided(None, (scope.builder.maximum(scope.dim(node.inputs[0]), 0),), (1,))


@rule(shapes.broadcast)
def _broadcast(scope: BlockScope, node: Node) -> LazyArray:
    shape = _given_shape(scope, node, node.inputs[1:])
    if not all(map(scope.builder.ranges.cannot_overflow, shape)):
        # Nothing may ever allocate it, but counting its elements must not overflow.
        scope.builder.check(_has_fewer_elements(shape, 2.0**60), FixedError(MemoryError))
    return operand(scope, node.inputs[0], shape)


@rule(shapes.contiguous)
def _contiguous(scope: BlockScope, node: Node) -> LazyArray:
    return scope.array(node.inputs[0])


@rule(shapes.transpose)
def _transpose(scope: BlockScope, node: Node) -> LazyArray:
    return scope.array(node.inputs[0]).transposed(node.attrs["axes"])


@rule(shapes.reshape)
def _reshape(scope: BlockScope, node: Node) -> LazyArray:
    x, *dims = node.inputs
    array, shape = scope.array(x), _given_shape(scope, node, dims)
    if array.size != sizes.product(shape):
        check(scope, equal(array.size, sizes.product(shape)), _has_fewer_elements(shape, 2.0**63))
    found = array.reshaped(shape) or scope.materialize(x, "no strides give its new shape", dense=True).reshaped(shape)
    assert found is not None
    return found


@rule(shapes.concatenate)
def _concatenate(scope: BlockScope, node: Node) -> LazyArray:
    parts, axis = [scope.array(value) for value in node.inputs], node.attrs["axis"]
    shape = [*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :]]
    others = dict.fromkeys((dim, shape[k]) for part in parts for k, dim in enumerate(part.shape) if k != axis)
    check(scope, *(equal(*pair) for pair in others))
    result = scope.new_array(parts[0].dtype, tuple(map(scope.sizes.define, node.output.type.shape, shape)))
    start: Dim = 0
    for part in parts:
        target = result.sliced(axis, start, part.shape[axis])
        source = LazyArray(target.shape, part.expr).transposed(range(len(shape)))
        scope.write(target, source, "its parts are joined", disjoint_group=node)
        start = start + part.shape[axis]
    return result
