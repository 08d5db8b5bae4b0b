"""What the graph's values are while a block is lowered, and which buffers hold them.

References are counted here, at compile time. A scope *owns* one run-time reference to each of its buffers, however many
lazy arrays read it, and frees that when the last of them has died.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ....ir import Dim, DType, Function, Kind, Node, Shape, Value
from ..ir.arrays import LazyArray, whole
from ..ir.builder import StatementBuilder
from ..ir.expressions import Access, Apply, Buffer, Expr, Ownership, Uniform, accesses, rewritten
from ..ir.statements import (
    Allocate,
    Body,
    ErrorPath,
    Free,
    Intrinsic,
    Passed,
    Procedure,
    Retain,
    Stage,
    StoreElement,
    TryCatch,
    Unshare,
)
from ..machine import Machine
from .size_table import SizeTable
from .usage import Usage

Held: TypeAlias = LazyArray | Buffer  # A scalar is an array without axes, and a tensor array is its buffer.


class OpenTry(NamedTuple):
    """A `try` whose body is being lowered, and the scope that it stands in."""

    label: int
    statement: TryCatch
    outside: BlockScope


@dataclass
class Lowering:
    """What all the blocks of one procedure share."""

    machine: Machine
    builder: StatementBuilder
    usage: Usage
    procedures: dict[Function, Procedure]
    sizes: SizeTable = field(default_factory=SizeTable)
    donated: dict[Value, Buffer] = field(default_factory=dict)  # the memory of the donated inputs
    shapes: dict[Value, Shape] = field(default_factory=dict)  # kept after the values have died
    tries_around: dict[Node, tuple[OpenTry, ...]] = field(default_factory=dict)  # each pad's, the innermost last


class BlockScope:
    def __init__(self, lowering: Lowering, parent: BlockScope | None = None) -> None:
        self.lowering, self.parent = lowering, parent
        self.builder, self.sizes, self.usage = lowering.builder, lowering.sizes, lowering.usage
        self.values: dict[Value, Held] = {}
        self.holders: dict[Buffer, dict[Value, None]] = {}
        self.owned: dict[Buffer, None] = {}
        self.exclusive: set[Buffer] = set()  # owned, and known to have no other reference
        self.node: Node | None = None
        self.dying: dict[Value, None] = {}  # the values that nothing reads after the current node
        self.tries: tuple[OpenTry, ...] = parent.tries if parent else ()
        self.error_paths: dict[Hashable, ErrorPath] = {}  # by pad and by what its free values were
        self.has_room_to_call = False  # whether that has been checked here
        self._maybe_dead: list[Buffer] = []

    def enclosing(self) -> Iterator[BlockScope]:
        """Itself, then each scope round it."""
        scope: BlockScope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @contextlib.contextmanager
    def keeping(self, values: Iterable[Value]) -> Iterator[None]:
        """Meanwhile these do not count as dying, since the current node reads them again."""
        dying, kept = self.dying, set(values)
        self.dying = {value: None for value in dying if value not in kept}
        yield
        self.dying = dying

    @contextlib.contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        """Append to an inner body, and afterwards forget the sizes that only it knows."""
        with self.builder.inside(body), self.sizes.scope():
            yield body

    # Values

    def bind(self, value: Value, held: Held) -> None:
        if value in self.values:
            self.unbind(value)
        self.values[value] = held
        for buffer in _buffers(held):
            self.holders.setdefault(buffer, {})[value] = None

    def unbind(self, value: Value) -> None:
        for buffer in _buffers(self.values.pop(value)):
            del self.holders[buffer][value]
            if not self.holders[buffer]:
                del self.holders[buffer]
                self._maybe_dead.append(buffer)

    def define(self, value: Value, held: Passed) -> None:
        """Bind a new value, and learn what the sizes in its descriptor are. A scalar is computed at once."""
        type = value.type
        if isinstance(held, LazyArray) and not self.is_number(value, held):
            shape = self.lowering.shapes[value] = tuple(map(self.sizes.define, type.shape, held.shape))
            if shape != held.shape and not self._stays_in_place(value, held):
                held = held.picked(shape, range(len(shape)))
        elif not isinstance(held, Buffer):
            held = LazyArray((), self.builder.let(held.expr if isinstance(held, LazyArray) else held))
            if type.known is not None and type.dtype != "uint64" and self.sizes.resolve(type.known) is None:
                self.sizes.define(type.known, self.builder.dim(held.expr))
        self.bind(value, held)

    def _stays_in_place(self, value: Value, held: LazyArray) -> bool:
        """Such an array keeps its buffer's spelling of its sizes. With another it would seem a part, and be copied."""
        is_written = value in self.usage.written or bool(value.producer and value.producer.op.updates)
        return is_written and held.fills_buffer

    def is_number(self, value: Value, held: LazyArray) -> bool:
        return not (held.shape or value in self.usage.references or value.type.kind is Kind.OBJECT)

    def array(self, value: Value) -> LazyArray:
        held = self.values[value]
        assert isinstance(held, LazyArray)
        return held

    def tensor_array(self, value: Value) -> Buffer:
        held = self.values[value]
        assert isinstance(held, Buffer)
        return held

    def scalar(self, value: Value) -> Uniform:
        return self.builder.let(self.array(value).expr)

    def dim(self, value: Value) -> Dim:
        found = None if value.type.known is None else self.sizes.resolve(value.type.known)
        return self.builder.dim(self.scalar(value)) if found is None else found

    # Instructions

    def compute(self, instruction: str, *operands: Expr, dtype: DType | None = None) -> Apply:
        """An instruction that the machine has. By default the result has the dtype of the last operand."""
        cost = self.lowering.machine.cost(instruction, [operand.dtype for operand in operands])
        assert cost is not None
        return Apply(instruction, operands, operands[-1].dtype if dtype is None else dtype, cost)

    def mapped(self, instruction: str, *operands: LazyArray, dtype: DType | None = None) -> LazyArray:
        """`compute` on each element of arrays of one shape."""
        return LazyArray(operands[0].shape, self.compute(instruction, *(x.expr for x in operands), dtype=dtype))

    def intrinsic(self, name: str, dtype: DType, *arguments: Passed, **fields: Any) -> Uniform:
        """The one scalar result of an intrinsic."""
        self.builder.append(Intrinsic(name, arguments, [result := self.builder.scalar(dtype)], **fields))
        return result

    # Storing

    def adopt(self, buffer: Buffer, *, is_exclusive: bool) -> Buffer:
        """Own the reference that a buffer is defined with."""
        self.owned[buffer] = None
        self._maybe_dead.append(buffer)
        if is_exclusive:
            self.exclusive.add(buffer)
        return buffer

    def new_array(self, dtype: DType, shape: Shape) -> LazyArray:
        buffer = self.adopt(self.builder.buffer(dtype, shape), is_exclusive=True)
        self.builder.append(Allocate(buffer))
        return whole(buffer)

    def write(self, target: LazyArray, source: LazyArray, why: str, **fields: Any) -> None:
        """`why` is shown to users. `fields` are those of a `Stage`."""
        if not (source.shape or fields):
            self.builder.append(StoreElement(target, source.expr))
        elif source.size != 0:
            self.builder.append(Stage(target, source, self.node, why, **fields))

    def copy(self, array: LazyArray, why: str, **fields: Any) -> LazyArray:
        result = self.new_array(array.dtype, array.shape)
        self.write(result, array, why, **fields)
        return result

    def materialize(self, value: Value, why: str, *, dense: bool = False) -> LazyArray:
        """The value as a view of memory, which later uses of it will share."""
        array = self.array(value)
        if not (array.is_dense if dense else array.is_stored):
            self.bind(value, array := self.copy(array, why))
        return array

    def writable(self, value: Value) -> LazyArray:
        """The value in memory that the current node may overwrite. Only its other operands may still read that.

        Take `row = x[0]; x[1] = 0; use(row)`. The old `x` dies at the write, but `row` reads its buffer. So `row`, the
        smaller, gets a copy, and the write is in place. If `x` came from a branch, something else may refer to the same
        memory, and only the running program can tell: then the buffer is unshared first.
        """
        if not self.array(value).is_stored:
            return self.copy(self.array(value), "it is written to")
        if not (self.can_overwrite(value) and self.evict_others(value)):
            return self.copy(self.array(value), "it is written to, and its old contents are still needed")
        buffer = self.array(value).buffer
        if buffer not in self.exclusive:
            for other in [other for other in self.holders[buffer] if other is not value]:
                self.bind(other, self.copy(self.array(other), "it reads an array that may have to move"))
            array = self.array(value)
            moved = self.adopt(self.unshared(whole(self.take(buffer))), is_exclusive=True)
            self.bind(value, LazyArray(array.shape, array.view._replace(buffer=moved)))
        return self.array(value)

    def unshared(self, array: LazyArray) -> Buffer:
        """Trade a reference that has been taken for the only one to a buffer with the same elements."""
        self.builder.append(Unshare(result := self.builder.buffer(array.dtype, array.shape), array))
        return result

    def can_overwrite(self, value: Value) -> bool:
        array = self.array(value)
        return value in self.dying and array.fills_buffer and array.buffer in self.owned

    def is_reusable(self, value: Value) -> bool:
        """Whether it is dense, dying, exclusively owned and read by no other value, so it may be overwritten."""
        array = self.array(value)
        is_free = array.is_dense and self.can_overwrite(value) and array.buffer in self.exclusive
        return is_free and len(self.holders[array.buffer]) == 1

    def evict_others(self, value: Value) -> bool:
        """Give every other value that reads this one's buffer a copy, unless copying this one would cost no more."""
        buffer = self.array(value).buffer
        others = [other for other in self.holders[buffer] if other is not value and other not in self.dying]
        if any(self.array(other).fills_buffer for other in others):
            return False
        self._give_copies(buffer, others)
        return True

    def preserve_readers(self, buffer: Buffer) -> None:
        """Before a store to a donated buffer, give a copy to each value that reads it and is needed afterwards."""
        values = (value for value in self.holders.get(buffer, ()) if value not in self.usage.references)
        self._give_copies(buffer, [value for value in values if value not in self.dying])

    def finish_reading_arguments(self) -> None:
        """Compute each lazy array that reads the caller's memory, which is about to be open to change."""
        callers = [buffer for buffer in self.holders if buffer.ownership is not Ownership.COUNTED]
        for value in dict.fromkeys(value for buffer in callers for value in self.holders[buffer]):
            if isinstance(self.values[value], LazyArray):
                self.materialize(value, "a host call may change what it reads")

    def _give_copies(self, buffer: Buffer, others: Sequence[Value]) -> None:
        why, arrays = "it outlives a write to the array that it reads", [self.array(other) for other in others]
        views = dict.fromkeys((x.shape, load) for x in arrays for load in accesses(x.expr) if load.buffer is buffer)
        if len(views) < len(others) and all(load.shift is None for _, load in views):
            # Arrays that share what they read are less to copy that way, and can still fuse.
            copies = {view: self.copy(LazyArray(*view), why).expr for view in views}
            arrays = [_reading_copies(array, copies) for array in arrays]
        else:
            arrays = [self.copy(array, why) for array in arrays]
        for other, array in zip(others, arrays, strict=True):
            self.bind(other, array)

    # References

    def take(self, buffer: Buffer) -> Buffer:
        """Get a reference for a statement to consume. It is the scope's own if only dying values hold the buffer."""
        if buffer in self.owned and self.dying.keys() >= self.holders.get(buffer, {}).keys():
            self.disown(buffer)
        elif buffer.ownership is Ownership.COUNTED:
            self.builder.append(Retain(buffer))
            self.share(buffer)
        return buffer

    def disown(self, buffer: Buffer) -> None:
        del self.owned[buffer]
        self.exclusive.discard(buffer)

    def share(self, buffer: Buffer) -> None:
        """Note that something else now has a reference to it too."""
        self.exclusive.discard(buffer)
        if self.parent and buffer not in self.owned:
            self.parent.share(buffer)

    def give_up_dying(self) -> dict[Buffer, bool]:
        """Disown the buffers that only dying values hold, and tell of each whether it is exclusive."""
        held = [buffer for value in self.dying for buffer in _buffers(self.values[value]) if buffer in self.owned]
        given = {b: b in self.exclusive for b in held if self.dying.keys() >= self.holders[b].keys()}
        for buffer in given:
            self.disown(buffer)
        return given

    def end_node(self) -> None:
        for value in self.dying:
            self.unbind(value)
        candidates, self._maybe_dead, self.dying = self._maybe_dead, [], {}
        for buffer in candidates:
            if buffer in self.owned and buffer not in self.holders:
                self.builder.append(Free(buffer, is_last=buffer in self.exclusive))
                self.disown(buffer)


def _reading_copies(array: LazyArray, copies: dict[tuple[Shape, Access], Expr]) -> LazyArray:
    return LazyArray(array.shape, rewritten(array.expr, lambda load: copies.get((array.shape, load), load)))


def _buffers(held: Held) -> Iterable[Buffer]:
    return held.buffers if isinstance(held, LazyArray) else [held]
