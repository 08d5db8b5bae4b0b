"""Accumulators: the running totals of reductions, kept in vector registers."""

from __future__ import annotations

from ....ir import DType
from ...loops.ir import expressions
from ..llvm.builder import LLFunction
from ..llvm.indices import maximum, minimum
from ..llvm.values import LLValue
from ..math import arithmetic
from ..math.elements import (
    Cell,
    Element,
    Lanes,
    advance,
    fold_lanes,
    literal,
    load,
    part_type,
    partwise,
    store,
    width_of,
)


def identity(fn: LLFunction, name: str, dtype: DType, width: int = 1) -> Element:
    return literal(fn, dtype, expressions.identity(name, dtype).value, width)


def combine(name: str, dtype: DType, total: Element, item: Element) -> Element:
    width = max(width_of(total), width_of(item))
    total, item = (partwise(lambda part: part.splat(width), element) for element in (total, item))
    if name in ("maximum", "minimum") and dtype.kind == "f":
        assert isinstance(total, LLValue) and isinstance(item, LLValue)
        # A NaN total stays; a NaN item sets every bit. That keeps a blend out of the chain of dependences.
        better, bits = (maximum if name == "maximum" else minimum)(item, total), total.type.with_kind("i")
        return (better.bitcast(bits) | -item.ne(item).cast(bits.scalar)).bitcast(total.type)
    instruction = arithmetic.instruction(name, [dtype, dtype])
    assert instruction is not None
    return instruction.emit(total, item)


class VectorTotal:
    """A total of `width` lanes. If `pairwise`, the blocks that `end_block` marks are added as a balanced tree."""

    def __init__(self, fn: LLFunction, name: str, dtype: DType, width: int, pairwise: bool = False) -> None:
        width = 1 if dtype.kind == "b" else width  # LLVM carries a vector of bits round a loop lane by lane.
        self.fn, self.name, self.dtype, self.width, self.pairwise = fn, name, dtype, width, pairwise
        self._cell = Cell(fn, dtype, identity(fn, name, dtype, width), width)
        if pairwise:
            # As in a binary counter, level k holds the sum of 2**k blocks whenever bit k of their number is set.
            self._levels, self._blocks = (
                fn.stack(part_type(dtype), 48 * width * (1 + (dtype.kind == "c"))),
                fn.variable(0),
            )

    def add(self, item: Element, mask: LLValue | None = None) -> None:
        if mask is not None:
            unchanged = identity(self.fn, self.name, self.dtype)
            item = partwise(lambda a, b: self.fn.select(mask, a, b), item, unchanged)
        if isinstance(item, LLValue) and self.dtype.kind == "b":
            item = item.any() if self.name in ("add", "maximum") else ~(~item).any()
        self._cell.value = combine(self.name, self.dtype, self._cell.value, item)

    def end_block(self) -> None:
        if not self.pairwise:
            return
        level, blocks = self.fn.variable(0), self._blocks.value
        with self.fn.loop() as leave_if:
            leave_if((blocks >> level.value & 1).eq(0))
            self.add(load(self._level(level.value), self.dtype, 1, Lanes(self.width)))
            level.value += 1
        store(self._level(level.value), self.dtype, self._cell.value, 1, Lanes(self.width))
        self._cell.value, self._blocks.value = identity(self.fn, self.name, self.dtype, self.width), blocks + 1

    def result(self, width: int = 1) -> Element:
        """The total, folded into fewer lanes."""
        if self.pairwise:
            level, blocks = self.fn.variable(0), self._blocks.value
            with self.fn.loop() as leave_if:
                rest = blocks >> level.value
                leave_if(rest.eq(0))
                with self.fn.when((rest & 1).ne(0)):
                    self.add(load(self._level(level.value), self.dtype, 1, Lanes(self.width)))
                level.value += 1
        return fold_lanes(self._cell.value, lambda a, b: combine(self.name, self.dtype, a, b), width)

    def _level(self, level: LLValue) -> LLValue:
        return advance(self._levels, self.dtype, level * self.width)
