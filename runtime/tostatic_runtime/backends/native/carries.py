"""Values that cross the edge of a block: the results of an `if`, and the carries of a loop.

An array crosses as one reference to dense memory. If the loop writes to it, that is the only reference,
so that no write inside has to ask. A view of an argument that may not be dense crosses with its strides instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ... import ir
from ...ir import Descriptor, Kind
from . import heap as memory
from .arrays import UNKNOWN_SPAN, Array, Buffer
from .elements import Cell
from .frame import Frame, Held
from .heap import WORDS
from .values import PTR

_WHY = "it leaves its block"


class Carry:
    """The variables that hold one such value."""

    def __init__(self, frame: Frame, type: Descriptor, *, is_written: bool = False, is_strided: bool = False) -> None:
        fn = frame.fn
        self.is_list = type.kind is Kind.LIST
        self.is_array = bool(type.shape) and not self.is_list
        self.is_written = is_written and self.is_array
        self.is_exclusive = self.is_array and not is_strided  # until something that may be shared is put in
        if self.is_list or self.is_array:
            self.block, self.data = fn.variable(0, WORDS), fn.variable(0, PTR)
            self.shape = [fn.variable(0) for _ in type.shape if self.is_array]
            self.strides = [fn.variable(0) for _ in type.shape if is_strided]
        else:
            self.cell = Cell(fn, type.dtype)

    def read(self, frame: Frame, type: Descriptor, *, is_exclusive: bool) -> Held:
        if self.is_list:
            return frame.adopt(type.dtype, (), self.block.value, exclusive=False)
        if not self.is_array:
            return self.cell.value
        extents = frame.extents
        lengths = [extents.name(length.value, is_length=True) for length in self.shape]
        shape = tuple(map(extents.define, type.shape, lengths))
        if self.strides:
            buffer = frame.adopt(type.dtype, UNKNOWN_SPAN, self.block.value, self.data.value, exclusive=False)
            return buffer.strided(shape, [extents.name(stride.value) for stride in self.strides])
        return frame.adopt(type.dtype, shape, self.block.value, self.data.value, exclusive=is_exclusive).whole()


def hand_over(frame: Frame, values: Sequence[ir.Value], carries: Sequence[Carry]) -> None:
    """Put values in carries. The frame gives up its references to those that are dying."""
    pairs = sorted(zip(carries, values, strict=True), key=lambda pair: not pair[0].is_written)
    arrays = {carry: _crossing(frame, value, carry) for carry, value in pairs if carry.is_array}
    frame.flush()
    buffers = {carry: array.buffer for carry, array in arrays.items()}
    uses, was_exclusive = Counter(buffers.values()), frame.exclusive.intersection(buffers.values())
    for carry, value in pairs:
        held = frame.values[value]
        if carry.is_array:
            carry.block.value, carry.data.value = frame.take(buffers[carry])[0], frame.address(arrays[carry].view)
            dims = [*arrays[carry].shape, *arrays[carry].view.strides]
            for variable, dim in zip([*carry.shape, *carry.strides], dims, strict=False):
                variable.value = frame.extents.index(dim)
        elif isinstance(held, Buffer):
            carry.block.value = frame.take(held)[0]
        else:
            carry.cell.value = frame.element(value)
    for carry, buffer in buffers.items():
        if buffer in was_exclusive and buffer not in frame.owned and uses[buffer] == 1:
            continue
        if carry.is_written:
            block = memory.own(frame.heap, carry.block.value, carry.data.value, frame.byte_count(arrays[carry]))
            carry.block.value, carry.data.value = block, memory.data_of(block)
        else:
            carry.is_exclusive = False


def _crossing(frame: Frame, value: ir.Value, carry: Carry) -> Array:
    """A part of a buffer is copied: holding on to the rest would make each later write to that a copy of it all."""
    if carry.strides:
        return frame.stored(value, _WHY)
    array = frame.writable(value) if carry.is_written else frame.stored(value, _WHY, dense=True)
    is_argument = array.buffer.block is None and array.buffer.data is not None
    if array.is_dense and array.buffer.shape and (array.fills_buffer or is_argument) and not array.buffer.is_donated:
        return array
    return frame.copy(array, _WHY)
