"""Tensor arrays. An op that changes one consumes a reference to it, so the change is in place if that is the last."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir import BOOL, INT, Dim, Node, Value
from .....ops.primitives import lists
from ...ir.arrays import LazyArray
from ...ir.expressions import Buffer, Uniform
from ...ir.statements import Intrinsic, Passed, buffers_passed
from ..carries import PassingMode, receive
from ..checks import require
from ..host import for_host
from ..scope import BlockScope
from .registry import rule


def _result(scope: BlockScope, node: Node, *arguments: Passed, **fields: Sequence[Buffer]) -> Passed:
    """The result of the intrinsic that has the op's name."""
    binding, held = receive(scope, node.output.type, PassingMode(is_shared=True))
    scope.builder.append(Intrinsic(node.op.name, arguments, [binding], **fields))  # type: ignore[arg-type]
    return held


@rule(lists.list_new)
def _new(scope: BlockScope, node: Node) -> Passed:
    return _result(scope, node)


def _length(scope: BlockScope, items: Value, described: Dim | None) -> tuple[Uniform, Dim]:
    length = scope.intrinsic("list_length", INT, scope.tensor_array(items))
    assert described is not None
    return length, scope.sizes.define(described, scope.builder.dim(length, is_length=True))


@rule(lists.list_length)
def _list_length(scope: BlockScope, node: Node) -> Uniform:
    return _length(scope, node.inputs[0], node.output.type.known)[0]


@rule(lists.list_has)
def _has(scope: BlockScope, node: Node) -> Uniform:
    return scope.intrinsic("list_has", BOOL, scope.tensor_array(node.inputs[0]), scope.scalar(node.inputs[1]))


@rule(lists.list_get)
def _get(scope: BlockScope, node: Node) -> Passed:
    if node.errors:
        require(scope, _has(scope, node))
    return _result(scope, node, scope.tensor_array(node.inputs[0]), scope.scalar(node.inputs[1]))


@rule(lists.list_put)
def _put(scope: BlockScope, node: Node) -> Passed:
    items, position, value = node.inputs
    if node.checked:
        require(scope, scope.builder.at_least(scope.dim(position), 0))
    (item,) = for_host(scope, [value], "it goes into a list")
    for buffer in (kept := buffers_passed([item])):
        scope.share(buffer)
    taken = scope.take(scope.tensor_array(items))
    return _result(scope, node, taken, scope.scalar(position), item, consumes=[taken], keeps=kept)


@rule(lists.list_drop)
def _drop(scope: BlockScope, node: Node) -> Passed:
    taken = scope.take(scope.tensor_array(node.inputs[0]))
    return _result(scope, node, taken, scope.scalar(node.inputs[1]), consumes=[taken])


@rule(lists.list_sizes)
def _sizes(scope: BlockScope, node: Node) -> LazyArray:
    result = scope.new_array(INT, (_length(scope, node.inputs[0], node.output.type.shape[0])[1],))
    scope.builder.append(Intrinsic("list_sizes", [scope.tensor_array(node.inputs[0]), result], writes=[result.buffer]))
    return result


@rule(lists.list_stack, lists.list_concatenate)
def _join(scope: BlockScope, node: Node) -> LazyArray:
    builder, type, items = scope.builder, node.output.type, scope.tensor_array(node.inputs[0])
    fits, lengths = builder.scalar(BOOL), [builder.scalar() for _ in type.shape]
    options = {"concatenates": node.op is lists.list_concatenate}
    builder.append(Intrinsic("list_joined_shape", [items], [fits, *lengths], options))
    require(scope, fits)
    shape = tuple(map(scope.sizes.define, type.shape, [builder.dim(x, is_length=True) for x in lengths]))
    result = scope.new_array(type.dtype, shape)
    builder.append(Intrinsic("list_join", [items, result], (), options, writes=[result.buffer]))
    return result
