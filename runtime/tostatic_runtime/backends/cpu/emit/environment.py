"""The LLVM values of the loop IR's names, in the function that is being emitted."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ....analysis.ranges import is_multiple
from ....ir import Dim, Node, Shape, Size, sizes
from ....ir.sizes import Atom
from ...loops.ir.expressions import Buffer, wrapped
from ...loops.ir.statements import CallHost, FixedError, Name, Passed, Procedure
from ..llvm.builder import Closure, LLFunction
from ..llvm.indices import minimum
from ..llvm.values import I32, I64, Index, LLType, LLValue
from ..runtime import heap
from ..runtime.context import BUDGET, INTERRUPT_HOOK, MAY_BE_INTERRUPTED, STATUS, WORDS, Status, call_hook

_SCRATCH_WORDS = 32


class FailureSite(NamedTuple):
    """A check. The error record has the value of each name in its arguments, from the given word on."""

    cause: Node | FixedError
    arguments: Sequence[Passed]
    words: dict[Name, int]


@dataclass
class Linkage:
    """What the code refers to by number, for an adapter to supply; and the symbol of each procedure."""

    symbols: dict[Procedure, str]
    stops_anywhere: bool  # whether the host may interrupt the call whenever it is polled, and not only at a safepoint
    constants: list[np.ndarray[Any, Any]] = field(default_factory=list)
    failures: list[FailureSite] = field(default_factory=list)
    host_calls: list[CallHost] = field(default_factory=list)


class _Bound(NamedTuple):
    parts: Sequence[LLValue]  # a number's one or two; an array's data, then its block if it has one; a list's block
    serial: int
    owner: EmitEnv
    place: int  # the length of its function when they were bound


@dataclass
class SharedFrame:
    """Memory through which the pieces of a long procedure pass values."""

    size: int = 0
    offsets: dict[int, int] = field(default_factory=dict)  # of the values that are spilled, by their serial numbers

    def reserve(self, size: int, alignment: int = 8) -> int:
        offset = self.size + -self.size % alignment
        self.size = offset + size
        return offset


class EmitEnv:
    """A function that can fail returns a status, and has the context as its first argument."""

    def __init__(self, fn: LLFunction, linkage: Linkage) -> None:
        self.fn, self.linkage = fn, linkage
        self.frame: tuple[SharedFrame, LLValue] | None = None
        self.loop_depth = 0
        self._bound: dict[Name, _Bound] = {}
        self._serials = itertools.count()
        self._exit = ""
        self._scratch: LLValue | None = None
        self._call_results: dict[int, LLValue] = {}
        self._placed: set[str] = set()

    # Names

    def bind(self, name: Name, *parts: LLValue) -> None:
        self._bound[name] = _Bound(parts, next(self._serials), self, self.fn.length)

    def parts(self, name: Name) -> Sequence[LLValue]:
        bound = self._bound[name]
        return bound.parts if bound.owner is self else self._reloaded(bound)

    def in_order(self, names: Iterable[Name]) -> list[Name]:
        """The oldest first, so that the code is the same in every process."""
        return sorted(names, key=lambda name: self._bound[name].serial)

    def versions(self, names: Iterable[Name]) -> frozenset[int]:
        """Equal wherever these names have the same LLVM values."""
        return frozenset(self._bound[name].serial for name in names)

    def data(self, buffer: Buffer) -> LLValue:
        return self.parts(buffer)[0]

    def block(self, buffer: Buffer) -> LLValue:
        parts = self.parts(buffer)
        return parts[-1] if len(parts) == 2 or buffer.item_rank is not None else heap.foreign_block(self.fn)

    # Sizes

    def index(self, dim: Dim) -> Index:
        if isinstance(dim, int):
            return wrapped(dim)
        total: Index = 0
        for atoms, n in sorted(dim.terms, key=self._age):
            factors = (self.parts(atom)[0].cast(I64) for atom in self.in_order(atoms))
            total = total + math.prod(factors, start=self.index(n))
        return total

    def _age(self, term: tuple[tuple[Atom, ...], int]) -> list[int]:
        """Older terms first, so that the sums of outer loops are shared."""
        return sorted(self._bound[atom].serial for atom in term[0]) or [2**62]

    def value(self, dim: Dim) -> LLValue:
        return self.fn.value(self.index(dim))

    def chunk_length(self, total: Dim, start: Index, size: Dim) -> Dim:
        """How many of `total` items there are from `start`, up to `size`, spelt so that common factors show."""
        if isinstance(size, int) and is_multiple(total, size):
            return size
        count = minimum(self.value(total) - start, self.value(size))
        shift = next(k for k in range(5, -1, -1) if is_multiple(total, 1 << k) and is_multiple(size, 1 << k))
        self.bind(atom := Atom(f"chunk{next(self._serials)}"), count >> shift)
        return Size(frozenset([((atom,), 1 << shift)]))

    def byte_count(self, shape: Shape, itemsize: int) -> Index:
        """The bytes of a dense array, or more than any machine has if counting them would overflow."""
        total: Index = min(sizes.product(dim for dim in shape if isinstance(dim, int)) * itemsize, 2**60)  # type: ignore[assignment, type-var]
        for dim in shape:
            if not isinstance(dim, int):
                total = self.fn.call("llvm.umul.fix.sat.i64", I64, total, self.index(dim), self.fn.constant(I32, 0))
        return total

    # Memory

    def stack(self, element: LLType, count: int) -> LLValue:
        """Memory that lasts until the procedure returns."""
        if self.frame is None:
            return self.fn.stack(element, count)
        frame, start = self.frame
        return (start + frame.reserve(element.size * count, 16)).cast(element.pointer)

    def scratch(self, count: int) -> LLValue:
        """Words that last until the next statement."""
        if count > _SCRATCH_WORDS:
            return self.fn.stack(I64, count)
        if self._scratch is None:
            self._scratch = self.fn.stack(I64, _SCRATCH_WORDS)
        return self._scratch

    def call_results(self, count: int) -> LLValue:
        """Like `scratch`, but no larger than it has to be: it is in each frame of a recursion."""
        if count not in self._call_results:
            self._call_results[count] = self.fn.stack(I64, count)
        return self._call_results[count]

    def shared_words(self, count: int) -> Callable[[EmitEnv], LLValue]:
        """Words that last until the procedure returns. Gives their address for any of its pieces."""
        if self.frame is None:
            found = self.fn.stack(I64, count)
            return lambda env: found
        offset = self.frame[0].reserve(8 * count)
        return lambda env: (env.frame[1] + offset).cast(WORDS)  # type: ignore[index]

    # Failure

    def place_or_jump(self, label: str) -> bool:
        """Go on at a label. True the first time, when the code that follows it is still to be emitted."""
        is_new = label not in self._placed
        self._placed.add(label)
        (self.fn.place if is_new else self.fn.jump)(label)
        return is_new

    @property
    def context(self) -> LLValue:
        return self.fn.arguments[0]

    @property
    def exit(self) -> str:
        """The label that returns the status in the context."""
        self._exit = self._exit or self.fn.label()
        return self._exit

    def require_ok(self, status: LLValue) -> None:
        self.fn.jump_if(status.ne(Status.OK), self.exit)

    def require_block(self, block: LLValue) -> LLValue:
        self.fn.jump_if(block.eq(0), self.exit)
        return block

    def fail_if(self, condition: LLValue, status: Status) -> None:
        with self.fn.when(condition, unlikely=True):
            self.context[STATUS] = status
            self.fn.jump(self.exit)

    def count_work(self, work: Index) -> None:
        self.context[BUDGET] = left = self.context[BUDGET] - work
        with self.fn.when(left < 0, unlikely=True):
            self.require_ok(self.fn.call("tostatic.poll", I64, self.context))
            if self.linkage.stops_anywhere:
                with self.fn.when(self.context[MAY_BE_INTERRUPTED].ne(0)):
                    self.require_ok(call_hook(self.context, INTERRUPT_HOOK))

    def finish(self, block: LLValue | None = None) -> None:
        """`block` is freed on the way out."""
        if block is not None:
            heap.release(self.context, block)
        self.fn.ret(Status.OK)
        if self._exit:
            self.fn.place(self._exit)
            if block is not None:
                heap.release(self.context, block)
            self.fn.ret(self.context[STATUS])

    # Other functions

    @contextlib.contextmanager
    def closure(self, names: Iterable[Name], *parameters: LLType) -> Iterator[tuple[EmitEnv, Closure]]:
        """A function that cannot fail, and sees these scalars and the data of these buffers."""
        groups = {name: self.parts(name)[: 1 if isinstance(name, Buffer) else 2] for name in self.in_order(names)}
        with self.fn.closure([part for parts in groups.values() for part in parts], *parameters) as closure:
            inner, captured = EmitEnv(closure.fn, self.linkage), iter(closure.captured)
            for name, parts in groups.items():
                inner.bind(name, *itertools.islice(captured, len(parts)))
            yield inner, closure

    def new_piece(self) -> EmitEnv:
        """For a function `status f(context, frame)` that sees every name, and whose own names are seen."""
        assert self.frame is not None
        piece = EmitEnv(LLFunction(self.fn.module, I64, [WORDS, self.frame[1].type]), self.linkage)
        piece.frame, piece.loop_depth = (self.frame[0], piece.fn.arguments[1]), self.loop_depth
        piece._bound, piece._serials = self._bound, self._serials
        return piece

    def _reloaded(self, bound: _Bound) -> Sequence[LLValue]:
        """The first use of another piece's value makes that piece spill it, where it was bound."""
        assert self.frame is not None
        frame = self.frame[0]
        if bound.serial not in frame.offsets:
            frame.offsets[bound.serial] = frame.reserve(8 * len(bound.parts))
            with bound.owner.fn.inserting_at(bound.place):
                for slot, part in zip(bound.owner._slots(bound), bound.parts, strict=True):
                    slot.store(part)
        return [slot.load() for slot in self._slots(bound)]

    def _slots(self, bound: _Bound) -> list[LLValue]:
        assert self.frame is not None
        frame, start = self.frame
        offset = frame.offsets[bound.serial]
        return [(start + (offset + 8 * k)).cast(part.type.pointer) for k, part in enumerate(bound.parts)]
