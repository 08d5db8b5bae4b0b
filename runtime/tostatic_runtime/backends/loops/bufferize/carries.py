"""Values that cross the edge of a body: a branch's results, a loop's carries, and what a procedure takes and gives.

An array crosses as one reference to dense memory. If a loop writes to it, that is the only reference, so that no write
inside has to ask. A view of an argument that may not be dense crosses with its strides instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import Descriptor, Dim, Kind, Loop, Value
from ..ir.arrays import LazyArray, strided, whole
from ..ir.expressions import UNKNOWN_SPAN, Buffer, Ownership
from ..ir.statements import Binding, Passed, Reference
from .scope import BlockScope

_WHY = "it leaves its block"


@dataclass(eq=False)
class PassingMode:
    """How one value is passed."""

    is_written: bool = False
    is_strided: bool = False
    may_be_part: bool = False  # of a buffer, since the reference is likely to be given up soon
    is_shared: bool = False  # whether something that may have other references has been passed


def receive(scope: BlockScope, type: Descriptor, mode: PassingMode) -> tuple[Binding, Passed]:
    """New names for a value that comes in, and the value in terms of them. The scope owns its reference."""
    builder = scope.builder
    if type.kind is Kind.LIST:
        items = scope.adopt(builder.buffer(type.dtype, (), item_rank=type.ndim), is_exclusive=False)
        return Reference(items), items
    if type.kind is Kind.OBJECT:
        handle = scope.adopt(builder.buffer(type.dtype, ()), is_exclusive=False)
        return Reference(handle), whole(handle)
    if not type.shape:
        scalar = builder.scalar(type.dtype)
        return scalar, scalar
    lengths, shape = {}, []
    for axis, described in enumerate(type.shape):
        if (length := scope.sizes.resolve(described)) is None:
            lengths[axis] = builder.scalar()
            length = scope.sizes.define(described, builder.dim(lengths[axis], is_length=True))
        shape.append(length)
    if not mode.is_strided:
        buffer = scope.adopt(builder.buffer(type.dtype, tuple(shape)), is_exclusive=not mode.is_shared)
        return Reference(buffer, type.ndim, lengths), whole(buffer)
    buffer = scope.adopt(builder.buffer(type.dtype, UNKNOWN_SPAN), is_exclusive=False)
    strides = {axis: builder.scalar() for axis in range(type.ndim)}
    array = strided(buffer, tuple(shape), [*map(builder.dim, strides.values())])
    return Reference(buffer, type.ndim, lengths, strides), array


def receive_all(scope: BlockScope, values: Sequence[Value], modes: Sequence[PassingMode]) -> list[Binding]:
    bindings = []
    for value, mode in zip(values, modes, strict=True):
        binding, held = receive(scope, value.type, mode)
        scope.define(value, held)
        bindings.append(binding)
    return bindings


def receive_results(scope: BlockScope, loop: Loop, modes: Sequence[PassingMode]) -> list[Binding]:
    """A size that several of a loop's arguments share is carried once, so the later results take it from the first."""
    bindings, first = list[Binding](), dict[Dim, Dim]()
    for arg, result, mode in zip(loop.args, loop.results, modes, strict=True):
        dims = zip(arg.type.shape, result.type.shape, strict=True) if arg.type.kind is Kind.ARRAY else ()
        for inside, outside in dims:
            if (known := scope.sizes.resolve(first.setdefault(inside, outside))) is not None:
                scope.sizes.define(outside, known)
        bindings += receive_all(scope, [result], [mode])
    return bindings


def pass_values(scope: BlockScope, values: Sequence[Value], modes: Sequence[PassingMode]) -> list[Passed]:
    """What to pass, with a reference taken for each. The scope gives up its own to those that are dying."""
    pairs = list(zip(modes, values, strict=True))
    ordered = sorted(pairs, key=lambda pair: not pair[0].is_written)
    arrays = {mode: _laid_out(scope, value, mode) for mode, value in ordered if _is_array(value)}
    uses = Counter(array.buffer for array in arrays.values())
    was_exclusive = scope.exclusive.intersection(uses)
    for mode, value in ordered:
        if isinstance(held := arrays[mode].buffer if mode in arrays else scope.values[value], Buffer):
            scope.take(held)
    for mode, array in arrays.items():
        if array.buffer in was_exclusive and array.buffer not in scope.owned and uses[array.buffer] == 1:
            continue
        if mode.is_written:
            arrays[mode] = whole(scope.unshared(array))
        else:
            mode.is_shared = True
    return [arrays.get(mode) or as_passed(scope, value) for mode, value in pairs]


def as_passed(scope: BlockScope, value: Value) -> Passed:
    held = scope.values[value]
    return scope.scalar(value) if isinstance(held, LazyArray) and scope.is_number(value, held) else held


def _is_array(value: Value) -> bool:
    return value.type.kind is Kind.OBJECT or (value.type.kind is not Kind.LIST and bool(value.type.shape))


def _laid_out(scope: BlockScope, value: Value, mode: PassingMode) -> LazyArray:
    """A part of a buffer is copied: holding on to the rest would make each later write to that a copy of it all."""
    if mode.is_strided or value.type.kind is Kind.OBJECT:
        return scope.materialize(value, _WHY)
    array = scope.writable(value) if mode.is_written else scope.materialize(value, _WHY, dense=True)
    ownership = array.buffer.ownership
    is_whole = mode.may_be_part or array.fills_buffer
    can_pass = is_whole if ownership is Ownership.COUNTED else ownership is Ownership.BORROWED
    return array if array.is_dense and array.buffer.shape and can_pass else scope.copy(array, _WHY)
