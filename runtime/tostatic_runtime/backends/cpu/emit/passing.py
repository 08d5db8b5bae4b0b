"""Moves values across the edges of bodies, in variables, and across those of functions, in records."""

from __future__ import annotations

from collections.abc import Sequence

from ...loops.ir.arrays import LazyArray
from ...loops.ir.expressions import Buffer, Ownership, Scalar
from ...loops.ir.statements import Binding, Passed, Reference
from ..llvm.values import I64, Index, LLType, LLValue
from ..math.elements import load, part_type, part_types, parts, store, typed
from ..runtime import heap
from ..runtime.context import BLOCK, DATA, SHAPE, WORDS, item_words, words
from .environment import EmitEnv
from .expressions import address, element


def bind_block(env: EmitEnv, buffer: Buffer, block: LLValue) -> None:
    """A buffer that starts where its block's data does."""
    env.bind(buffer, *([typed(heap.data_of(block), buffer.dtype)] if buffer.item_rank is None else []), block)


class PhiVariables:
    """The variables through which values flow to some bindings. LLVM turns them into phi nodes."""

    def __init__(self, env: EmitEnv, bindings: Sequence[Binding]) -> None:
        self.env, self.bindings = env, bindings
        self.variables = [[*map(env.fn.unset_variable, part_types_of(binding))] for binding in bindings]

    def put(self, items: Sequence[Passed]) -> None:
        for variables, binding, item in zip(self.variables, self.bindings, items, strict=True):
            for variable, part in zip(variables, flattened(self.env, item, binding), strict=True):
                variable.value = part

    def bind(self, bindings: Sequence[Binding]) -> None:
        """To these bindings, which may need fewer of an array's sizes."""
        for variables, own, binding in zip(self.variables, self.bindings, bindings, strict=True):
            bind_parts(self.env, binding, own, [variable.value for variable in variables])


def bind_parts(env: EmitEnv, binding: Binding, layout: Binding, values: Sequence[LLValue]) -> None:
    """`values` have been flattened for `layout`."""
    if isinstance(binding, Scalar):
        return env.bind(binding.atom, *values)
    assert isinstance(layout, Reference)
    count = len(values) - len(layout.lengths) - len(layout.strides)
    env.bind(binding.buffer, *values[:count])
    lengths = dict(zip(layout.lengths, values[count:], strict=False))
    strides = dict(zip(layout.strides, values[count + len(layout.lengths) :], strict=True))
    for scalars, found in ((binding.lengths, lengths), (binding.strides, strides)):
        for axis, scalar in scalars.items():
            env.bind(scalar.atom, found[axis])


def part_types_of(binding: Binding) -> list[LLType]:
    if isinstance(binding, Scalar):
        return part_types(binding.dtype)
    if binding.buffer.item_rank is not None:
        return [WORDS]
    return [part_type(binding.buffer.dtype).pointer, WORDS, *[I64] * (len(binding.lengths) + len(binding.strides))]


def flattened(env: EmitEnv, item: Passed, binding: Binding) -> Sequence[Index]:
    if isinstance(item, Buffer):
        return [env.block(item)]
    if not isinstance(item, LazyArray):
        return parts(element(env, item))
    assert isinstance(binding, Reference)
    dims = [*(item.shape[axis] for axis in binding.lengths), *(item.view.strides[axis] for axis in binding.strides)]
    return [address(env, item.view), env.block(item.buffer), *map(env.index, dims)]


def record_words(items: Sequence[Passed] | Sequence[Binding]) -> int:
    return sum(item_words(_rank(item)) for item in items)


def _rank(item: Passed | Binding) -> int:
    return len(item.shape) if isinstance(item, LazyArray) else item.rank if isinstance(item, Reference) else 0


def write_record(env: EmitEnv, record: LLValue, items: Sequence[Passed], *, gives_references: bool) -> None:
    offset = 0
    for item in items:
        if isinstance(item, Buffer):
            record[offset + BLOCK] = env.block(item).cast(I64)
        elif isinstance(item, LazyArray):
            block = env.block(item.buffer) if gives_references else heap.foreign_block(env.fn)
            record[offset + DATA], record[offset + BLOCK] = address(env, item.view).cast(I64), block.cast(I64)
            strides = item.view.strides if item.buffer.ownership is Ownership.DONATED else ()  # Others are dense.
            for position, dim in enumerate([*item.shape, *(stride * item.dtype.itemsize for stride in strides)]):
                record[offset + SHAPE + position] = env.index(dim)
        else:
            store(typed(record + offset, item.dtype), item.dtype, element(env, item))
        offset += item_words(_rank(item))


def read_record(env: EmitEnv, record: LLValue, bindings: Sequence[Binding]) -> None:
    offset = 0
    for binding in bindings:
        if isinstance(binding, Scalar):
            env.bind(binding.atom, *parts(load(typed(record + offset, binding.dtype), binding.dtype)))
        else:
            _read_reference(env, record + offset, binding)
        offset += item_words(_rank(binding))


def _read_reference(env: EmitEnv, item: LLValue, reference: Reference) -> None:
    buffer = reference.buffer
    data = [item[DATA].cast(part_type(buffer.dtype).pointer)] if buffer.item_rank is None else []
    env.bind(buffer, *data, *([words(item[BLOCK])] if buffer.ownership is Ownership.COUNTED or not data else []))
    for axis, length in reference.lengths.items():
        env.bind(length.atom, item[SHAPE + axis])
    for axis, stride in reference.strides.items():
        env.bind(stride.atom, item[SHAPE + reference.rank + axis] // buffer.dtype.itemsize)
