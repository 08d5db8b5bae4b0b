"""Values that cross between the host and the program: arguments, results, and those of a kernel that the host runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ....ir import Descriptor, Dim, Kind, Node, Shape, Value
from ....ops.primitives.stores import STORES
from ..ir.arrays import LazyArray, strided, whole
from ..ir.expressions import UNKNOWN_SPAN, Buffer, Expr, Ownership, Scalar, all_of, apply, equal
from ..ir.statements import Binding, Body, CallHost, Conditional, FixedError, Passed, Reference
from .carries import PassingMode, as_passed, receive
from .scope import BlockScope


class ContiguousOver(NamedTuple):
    """The stride that steps over the whole of another axis, as in dense memory."""

    axis: int


# For each axis, its stride in elements: 0, 1, -1, a `ContiguousOver`, or None for one that is read at run time.
StridePattern: TypeAlias = tuple[int | ContiguousOver | None, ...]


def receive_argument(scope: BlockScope, value: Value, pattern: StridePattern | None) -> Binding:
    """Its memory stays the caller's. With no pattern, an array is dense."""
    type, is_donated = value.type, value in scope.usage.references
    binding: Binding
    if type.kind is Kind.LIST:
        binding = Reference(scope.builder.buffer(type.dtype, (), Ownership.BORROWED, type.ndim))
        scope.define(value, binding.buffer)
    elif type.kind is Kind.OBJECT:
        binding = Reference(scope.builder.buffer(type.dtype, (), Ownership.BORROWED))
        scope.define(value, whole(binding.buffer))
    elif not (type.shape or is_donated):
        scope.define(value, binding := scope.builder.scalar(type.dtype))
    else:
        lengths = [scope.builder.scalar() for _ in type.shape]
        ownership = Ownership.DONATED if is_donated else Ownership.BORROWED
        binding, array = _argument_array(scope, type, lengths, ownership, pattern)
        scope.define(value, array)
        if is_donated:
            scope.lowering.donated[value] = array.buffer
    return binding


def _argument_array(
    scope: BlockScope, type: Descriptor, lengths: Sequence[Scalar], ownership: Ownership, pattern: StridePattern | None
) -> tuple[Reference, LazyArray]:
    builder, shape = scope.builder, _checked_shape(scope, type, lengths)
    buffer = builder.buffer(type.dtype, shape if pattern is None else UNKNOWN_SPAN, ownership)
    strides = {axis: builder.scalar() for axis, entry in enumerate(pattern or ()) if entry is None}

    def stride(axis: int) -> Dim:
        assert pattern is not None
        if isinstance(entry := pattern[axis], ContiguousOver):
            return stride(entry.axis) * shape[entry.axis]
        return builder.dim(strides[axis]) if entry is None else entry

    array = whole(buffer) if pattern is None else strided(buffer, shape, [*map(stride, range(type.ndim))])
    return Reference(buffer, type.ndim, dict(enumerate(lengths)), strides), array


def _checked_shape(scope: BlockScope, type: Descriptor, lengths: Sequence[Scalar]) -> Shape:
    """The shape of an array from the host, which is checked to have the sizes that its descriptor fixes."""
    found = [scope.builder.dim(length, is_length=True) for length in lengths]
    shape = tuple(map(scope.sizes.define, type.shape, found))
    listed = ", ".join(["{}"] * type.ndim) + "," * (type.ndim == 1)
    fault = FixedError(ValueError, f"the program expects {type}, but got an array of shape ({listed})")
    scope.builder.check(all_of(*map(equal, found, shape)), fault, lengths)
    return shape


def for_host(scope: BlockScope, values: Sequence[Value], why: str) -> list[Passed]:
    """The values with each array in dense memory, unless it is a view of a donated input."""
    for value in values:
        if value.type.kind is not Kind.LIST and value.type.shape and value not in scope.usage.references:
            scope.materialize(value, why, dense=True)
    return [as_passed(scope, value) for value in values]


def give_results(scope: BlockScope, values: Sequence[Value]) -> list[Passed]:
    """The host takes their memory. It has each donated input already, so those are left out."""
    results = for_host(scope, [value for value in values if value not in scope.usage.references], "it is a result")
    for position, result in enumerate(results):
        if isinstance(result, LazyArray) and result.buffer.ownership is Ownership.DONATED:
            results[position] = result = scope.copy(result, "it is a result")
        if isinstance(result, LazyArray | Buffer):
            scope.take(result if isinstance(result, Buffer) else result.buffer)
    return results


def call_host(scope: BlockScope, node: Node, *, is_fallback: bool = False) -> list[Passed]:
    """Have the host run a node's NumPy kernel. Arrays are copied each way, but a store is given the caller's memory."""
    builder, arguments = scope.builder, for_host(scope, node.inputs, "NumPy needs it")
    if node.op in STORES:
        scope.preserve_readers(scope.array(node.inputs[0]).buffer)
    exposed = [*scope.lowering.donated.values()] if node.op.effect and not is_fallback else []
    builder.append(call := CallHost(node, arguments, (), exposed, is_fallback, node in scope.usage.calling_host))
    received = [_result_of_host(scope, value.type) for value in node.outputs]
    call.results = [binding for binding, _ in received]
    return [held for _, held in received]


def fall_back_on_host(scope: BlockScope, node: Node, result: LazyArray, *, unless: Expr) -> None:
    """Have the host's kernel fill `result`, in the rare case that an intrinsic has not."""
    with scope.inside(Body()) as body:
        inner = BlockScope(scope.lowering, scope)
        inner.node = node
        for value in node.inputs:
            inner.bind(value, scope.values[value])
        (found,) = call_host(inner, node, is_fallback=True)
        inner.write(result, found if isinstance(found, LazyArray) else LazyArray((), found), "NumPy has computed it")  # type: ignore[arg-type]
        inner.dying = dict.fromkeys(node.inputs)
        inner.end_node()
    scope.builder.append(Conditional(apply("logical_not", unless), body, is_unlikely=True))


def _result_of_host(scope: BlockScope, type: Descriptor) -> tuple[Binding, Passed]:
    if type.kind is Kind.LIST:
        raise TypeError("only the ops of tensor arrays may give one")
    if not type.shape:
        return receive(scope, type, PassingMode())
    lengths = [scope.builder.scalar() for _ in type.shape]
    buffer = scope.adopt(scope.builder.buffer(type.dtype, _checked_shape(scope, type, lengths)), is_exclusive=True)
    return Reference(buffer, type.ndim, dict(enumerate(lengths))), whole(buffer)
