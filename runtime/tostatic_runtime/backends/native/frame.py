"""What the values of one block are while its code is written, and who holds which memory.

References are counted here, at compile time: a frame *owns* one run-time reference to each of its buffers, however
many views and formulas use it, and drops that when the last of them has died and the last stage has read it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ... import ir
from ...ir import DType, Node, Shape
from . import heap as memory
from .arrays import Array, Buffer, Read, Term, Uniform, reads, rewritten
from .elements import SCALAR, Element, part_type, typed
from .emit import Function
from .extents import Extents
from .kernel import KernelWriter
from .matmul import Matrix
from .nest import Place, evaluate, step
from .schedule import Call, Kernel, Stage, can_take_over, fuse
from .values import Index, Value

# An array with axes is an Array and a list is its Buffer. A scalar is an Element, or an Array until it is computed.
Held: TypeAlias = Array | Buffer | Element

_LONGEST_QUEUE = 192
_STACK_BUFFER_BYTES, _STACK_BYTES = 1024, 2**15


@dataclass
class Unit:
    """What all the blocks of a program share."""

    fn: Function
    heap: Value
    constants_tuple: Value
    extents: Extents
    scratch: Value  # words on the stack, for passing numbers to the runtime
    references: dict[ir.Value, ir.Value]  # with the donated input that each is a view of
    donated: dict[ir.Value, Buffer] = field(default_factory=dict)  # the memory of those inputs
    constants: list[object] = field(default_factory=list)
    shapes: dict[ir.Value, Shape] = field(default_factory=dict)
    packed: dict[tuple[Shape, Read], Matrix] = field(default_factory=dict)  # for the loops that are open
    notes: list[str] = field(default_factory=list)
    left_to_numpy: list[str] = field(default_factory=list)
    stack_bytes: int = 0
    is_in_loop: bool = False

    SCRATCH_WORDS = 32


class Frame:
    def __init__(self, unit: Unit, parent: Frame | None = None) -> None:
        self.unit, self.parent = unit, parent
        self.fn, self.heap, self.extents = unit.fn, unit.heap, unit.extents
        self.values: dict[ir.Value, Held] = {}
        self.holders: dict[Buffer, dict[ir.Value, None]] = {}
        self.owned: dict[Buffer, None] = {}
        self.exclusive: set[Buffer] = set()  # Owned, and known to have no other reference.
        self.node: Node | None = None
        self.dying: dict[ir.Value, None] = {}  # The values that nothing reads after the current node.
        self._queue: list[Stage | Call] = []
        self._queued: set[Buffer] = set()
        self._recent: dict[Buffer, None] = {}  # Made for the current node, and perhaps not yet bound.
        self._unheld: list[Buffer] = []

    # Values

    def bind(self, value: ir.Value, held: Held) -> None:
        if value in self.values:
            self.unbind(value)
        self.values[value] = held
        for buffer in _buffers(held):
            self.holders.setdefault(buffer, {})[value] = None

    def unbind(self, value: ir.Value) -> None:
        for buffer in _buffers(self.values.pop(value)):
            del self.holders[buffer][value]
            if not self.holders[buffer]:
                del self.holders[buffer]
                self._unheld.append(buffer)

    def define(self, value: ir.Value, held: Held) -> None:
        """Bind a new value, and learn what the sizes in its descriptor are."""
        type = value.type
        if isinstance(held, Array):
            shape = tuple(map(self.extents.define, type.shape, held.shape))
            self.unit.shapes[value] = shape
            held = held if shape == held.shape else held.picked(shape, range(len(shape)))
        elif isinstance(held, Value) and type.known is not None and type.dtype != "uint64":
            self.extents.define(type.known, self.extents.name(held))
        self.bind(value, held)

    def array(self, value: ir.Value) -> Array:
        held = self.values[value]
        assert not isinstance(held, Buffer)
        return held if isinstance(held, Array) else Array((), Uniform(held, value.type.dtype))

    def element(self, value: ir.Value) -> Element:
        """A value without axes, in registers."""
        held = self.values[value]
        assert not isinstance(held, Buffer)
        if isinstance(held, Array):
            self.define(value, held := self.element_at(held))
        return held

    def register(self, value: ir.Value) -> Value:
        found = self.element(value)
        assert isinstance(found, Value)
        return found

    def dim(self, value: ir.Value) -> ir.Dim:
        register, known = self.register(value), value.type.known
        found = None if known is None else self.extents.resolve(known)
        return self.extents.name(register) if found is None else found

    def element_at(self, array: Array, *index: Index) -> Element:
        self.wait_for(array.buffers)
        places = {read: Place(self.address(read, *index)) for read in reads(array.term)}
        return evaluate(array.term, places, SCALAR, {})

    def register_at(self, array: Array, *index: Index) -> Value:
        found = self.element_at(array, *index)
        assert isinstance(found, Value)
        return found

    def address(self, read: Read, *index: Index) -> Value:
        position = self.extents.index(read.offset)
        for k, stride in zip(index, read.strides, strict=False):
            position = position + k * self.extents.index(stride)
        if read.buffer is None:
            return self.fn.value(position)
        assert read.buffer.data is not None
        return step(read.buffer.data, read, position)

    def byte_count(self, array: Array | Buffer) -> Index:
        return self.extents.byte_count(array.shape, array.dtype.itemsize)

    # Storing

    def new_buffer(self, dtype: DType, shape: Shape) -> Buffer:
        """Memory is found for it when the first stage that writes it is emitted, or by `allocate`."""
        buffer = Buffer(dtype, shape)
        self.owned[buffer] = self._recent[buffer] = None
        self.exclusive.add(buffer)
        return buffer

    def adopt(self, dtype: DType, shape: Shape, block: Value, data: Value | None = None, *, exclusive: bool) -> Buffer:
        """Take over a reference to a block."""
        buffer = self.new_buffer(dtype, shape)
        buffer.block, buffer.data = block, typed(memory.data_of(block) if data is None else data, dtype)
        if not exclusive:
            self.exclusive.remove(buffer)
        return buffer

    def allocate(self, buffer: Buffer, *, is_brief: bool = False) -> Buffer:
        """One that is brief is known to die before anything could take a reference to it."""
        size = self.byte_count(buffer)
        fits = isinstance(size, int) and size <= min(_STACK_BUFFER_BYTES, _STACK_BYTES - self.unit.stack_bytes)
        if isinstance(size, int) and is_brief and fits:
            type = part_type(buffer.dtype)
            buffer.data = self.fn.stack(type, size // type.size)
            self.unit.stack_bytes += size
        else:
            buffer.block = memory.allocate(self.heap, size)
            buffer.data = typed(memory.data_of(buffer.block), buffer.dtype)
        return buffer

    def write(self, target: Array, source: Array, why: str, combine: str = "", family: object = None) -> None:
        if source.size == 0:
            self.enqueue(Call([], target.buffer))
            return
        stage = Stage(target, source, self.node, why, combine)
        stage.family = family or stage
        self.enqueue(stage)

    def enqueue(self, work: Stage | Call) -> None:
        self._queue.append(work)
        self._queued.update(work.inputs, [work.output])

    def copy(self, array: Array, why: str) -> Array:
        result = self.new_buffer(array.dtype, array.shape).whole()
        self.write(result, array, why)
        return result

    def stored(self, value: ir.Value, why: str, *, dense: bool = False) -> Array:
        """The value as a view of memory, which later uses of it will share."""
        array = self.array(value)
        if not (array.is_dense if dense else array.is_stored):
            self.bind(value, array := self.copy(array, why))
        return array

    def evict(self, value: ir.Value) -> bool:
        """Give every other value that reads this one's buffer a copy, unless copying this one would cost no more."""
        buffer = self.array(value).buffer
        others = [other for other in self.holders[buffer] if other is not value and other not in self.dying]
        if any(self.array(other).fills_buffer for other in others):
            return False
        self._give_copies(buffer, others)
        return True

    def preserve_readers(self, buffer: Buffer) -> None:
        """Before a store to a donated buffer, give a copy to each value that reads it and is needed afterwards."""
        values = (value for value in self.holders.get(buffer, ()) if value not in self.unit.references)
        self._give_copies(buffer, [value for value in values if value not in self.dying])

    def _give_copies(self, buffer: Buffer, others: list[ir.Value]) -> None:
        why, arrays = "it outlives a write to the array that it reads", [self.array(other) for other in others]
        views = dict.fromkeys((x.shape, read) for x in arrays for read in reads(x.term) if read.buffer is buffer)
        if len(views) < len(others) and all(read.shift is None for _, read in views):
            # Formulas that share what they read are less to copy that way, and can still fuse.
            copies = {view: self.copy(Array(*view), why).term for view in views}
            arrays = [_reading_copies(array, copies) for array in arrays]
        else:
            arrays = [self.copy(array, why) for array in arrays]
        for other, array in zip(others, arrays, strict=True):
            self.bind(other, array)

    def can_overwrite(self, value: ir.Value) -> bool:
        array = self.array(value)
        return value in self.dying and array.fills_buffer and array.buffer in self.owned

    def is_spare(self, value: ir.Value) -> bool:
        """Whether the current node may overwrite this dense array as it is, with no other value the worse."""
        array = self.array(value)
        is_free = array.is_dense and self.can_overwrite(value) and array.buffer in self.exclusive
        return is_free and len(self.holders[array.buffer]) == 1

    def writable(self, value: ir.Value) -> Array:
        """The value in memory that the current node may overwrite. Only its other operands may still read that."""
        if not self.array(value).is_stored:
            return self.copy(self.array(value), "it is written to")
        if not (self.can_overwrite(value) and self.evict(value)):
            return self.copy(self.array(value), "it is written to, and its old contents are still needed")
        buffer = self.array(value).buffer
        if buffer not in self.exclusive:
            for other in [other for other in self.holders[buffer] if other is not value]:
                self.bind(other, self.copy(self.array(other), "it reads an array that may have to move"))
            self.flush()
            array, (block, data) = self.array(value), self.take(buffer)
            block = memory.own(self.heap, block, data, self.byte_count(buffer))
            moved = self.adopt(buffer.dtype, buffer.shape, block, exclusive=True)
            self.bind(value, Array(array.shape, array.view._replace(buffer=moved)))
        return self.array(value)

    # References

    def take(self, buffer: Buffer) -> tuple[Value, Value]:
        """A reference to a buffer's block, and its data. It is the frame's own if only dying values hold that."""
        assert buffer.data is not None and buffer not in self._queued
        if buffer.block is None:
            return memory.foreign_block(self.fn), buffer.data
        if buffer in self.owned and self.dying.keys() >= self.holders.get(buffer, {}).keys():
            self.disown(buffer)
        else:
            memory.retain(buffer.block)
            self.share(buffer)
        return buffer.block, buffer.data

    def disown(self, buffer: Buffer) -> None:
        del self.owned[buffer]
        self.exclusive.discard(buffer)

    def give_up_dying(self) -> dict[Buffer, bool]:
        """Disown the buffers that only dying values hold, and tell of each whether it is exclusive."""
        held = [buffer for value in self.dying for buffer in _buffers(self.values[value]) if buffer in self.owned]
        given = {b: b in self.exclusive for b in held if self.dying.keys() >= self.holders[b].keys()}
        for buffer in given:
            self.disown(buffer)
        return given

    def inherit(self, given: dict[Buffer, bool]) -> None:
        self.owned.update(dict.fromkeys(given))
        self.exclusive.update(buffer for buffer in given if given[buffer])
        self._unheld += given

    def share(self, buffer: Buffer) -> None:
        """Note that something else now has a reference to it too."""
        self.exclusive.discard(buffer)
        if self.parent and buffer not in self.owned:
            self.parent.share(buffer)

    def end_node(self) -> None:
        for value in self.dying:
            self.unbind(value)
        unheld, self._unheld, self._recent, self.dying = [*self._unheld, *self._recent], [], {}, {}
        for buffer in unheld:
            if buffer not in self._queued:
                self._release_if_dead(buffer)
        self.flush_if_long()

    def _is_dead(self, buffer: Buffer) -> bool:
        return buffer in self.owned and buffer not in self.holders and buffer not in self._recent

    def _release_if_dead(self, buffer: Buffer) -> None:
        if self._is_dead(buffer):
            self.disown(buffer)
            if buffer.block is not None:
                memory.release(self.heap, buffer.block)

    # Running the queue

    def is_waiting(self, array: Array) -> bool:
        return not self._queued.isdisjoint(array.buffers)

    def movable_writer(self, buffer: Buffer) -> Stage | Call | None:
        """The waiting work that makes a buffer, if nothing else touches that and it could as well run last."""
        touching = [work for work in self._queue if work.output is buffer or buffer in work.inputs]
        if len(touching) != 1 or buffer in touching[0].inputs:
            return None
        later = self._queue[self._queue.index(touching[0]) :]
        return None if any(work.output in touching[0].inputs for work in later) else touching[0]

    def withdraw(self, work: Stage | Call) -> None:
        self._queue.remove(work)
        self._queued.remove(work.output)

    def wait_for(self, buffers: Iterable[Buffer]) -> None:
        if not self._queued.isdisjoint(buffers):
            self.flush()

    def flush_if_long(self) -> None:
        if len(self._queue) > _LONGEST_QUEUE:
            self.flush()

    def flush(self) -> None:
        kernels = fuse(self._queue)
        self._queue, self._queued = [], set()
        touched = [dict.fromkeys(b for work in kernel.work for b in (*work.inputs, work.output)) for kernel in kernels]
        last = {buffer: position for position, buffers in enumerate(touched) for buffer in buffers}
        for position, (kernel, buffers) in enumerate(zip(kernels, touched, strict=True)):
            ending = [buffer for buffer in buffers if last[buffer] == position and self._is_dead(buffer)]
            self._emit(kernel, [buffer for buffer in buffers if buffer.data is None], ending)
            for buffer in ending:
                self._release_if_dead(buffer)

    def _emit(self, kernel: Kernel, new: list[Buffer], ending: list[Buffer]) -> None:
        writer = None if kernel.call else KernelWriter(kernel, [b for b in new if b in ending], self.extents)
        for buffer in new:
            if writer and (buffer in writer.unstored or buffer in writer.tiled):
                continue
            spare = (old for old in ending if old in self.exclusive and old.block is not None and old not in new)
            if donor := next((old for old in spare if can_take_over(kernel, buffer, old)), None):
                buffer.block, buffer.data = donor.block, donor.data
                self.disown(donor)
            else:
                self.allocate(buffer, is_brief=self._is_dead(buffer) or not buffer.shape)
        if writer:
            self._emit_loops(writer)
        elif kernel.call:
            kernel.call.emit()

    def _emit_loops(self, writer: KernelWriter) -> None:
        temporaries: list[Buffer] = []

        def temporary(dtype: DType, shape: Shape) -> Buffer:
            temporaries.append(self.allocate(Buffer(dtype, shape), is_brief=True))
            return temporaries[-1]

        writer.emit(self.heap, temporary)
        for buffer in temporaries:
            if buffer.block is not None:
                memory.release(self.heap, buffer.block)
        self.unit.notes += _describe(writer)


def where(node: Node | None) -> str:
    if node is None:
        return "the end of a block"
    return f"`{node.op.name}`" + (f" at {os.path.basename(str(node.source))}" if node.source else "")


def _describe(writer: KernelWriter) -> list[str]:
    threads = "one thread" if writer.is_one_task else "threads"
    lines = [f"kernel: {len(writer.stages)} stages in {len(writer.loops)} loops, on {threads}"]
    for stage in writer.stages:
        if stage.output not in writer.unstored and stage.output not in writer.tiled:
            lines.append(f"  stores for {where(stage.node)}: {stage.why}")
    return lines


def _reading_copies(array: Array, copies: dict[tuple[Shape, Read], Term]) -> Array:
    return Array(array.shape, rewritten(array.term, lambda read: copies.get((array.shape, read), read)))


def _buffers(held: Held) -> Iterable[Buffer]:
    return held.buffers if isinstance(held, Array) else [held] if isinstance(held, Buffer) else ()
