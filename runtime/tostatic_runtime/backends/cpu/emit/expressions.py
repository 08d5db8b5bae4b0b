"""Emits expressions, on one element or on a vector of them."""

from __future__ import annotations

from typing import NamedTuple

from ...loops.ir.arrays import LazyArray
from ...loops.ir.expressions import (
    Access,
    Apply,
    Expr,
    Immediate,
    Polynomial,
    Predicated,
    Scalar,
    accesses,
    operands_of,
)
from ..llvm.values import Index, LLValue
from ..math import arithmetic
from ..math.elements import (
    SCALAR,
    Cell,
    Element,
    Lanes,
    advance,
    from_parts,
    lane_numbers,
    literal,
    load,
    partwise,
    width_of,
)
from .environment import EmitEnv


class LanePointer(NamedTuple):
    """Where an `Access` is now: a pointer, or with no buffer an integer, and its stride along the lanes."""

    at: LLValue
    stride: Index = 0


def step(at: LLValue, access: Access, elements: Index) -> LLValue:
    return at + elements if access.buffer is None else advance(at, access.dtype, elements)


def address(env: EmitEnv, access: Access, *index: Index, data: LLValue | None = None) -> LLValue:
    """Of the element at an index into the leading axes, before any shift. `data` takes the place of its buffer's."""
    position = env.index(access.offset)
    for k, stride in zip(index, access.strides, strict=False):
        position = position + k * env.index(stride)
    if access.buffer is None:
        return env.fn.value(position)
    return step(env.data(access.buffer) if data is None else data, access, position)


def element(env: EmitEnv, expr: Expr, *index: Index) -> Element:
    cursors = {access: LanePointer(address(env, access, *index)) for access in accesses(expr)}
    return Evaluator(env, cursors, SCALAR, {}).value(expr)


def noncomplex(env: EmitEnv, expr: Expr, *index: Index) -> LLValue:
    """An element that is not complex."""
    found = element(env, expr, *index)
    assert isinstance(found, LLValue)
    return found


def byte_count(env: EmitEnv, array: LazyArray) -> Index:
    return env.byte_count(array.shape, array.dtype.itemsize)


class Evaluator(NamedTuple):
    """Gives expressions at the current index: a vector, or a scalar if it is the same in every lane."""

    env: EmitEnv
    cursors: dict[Access, LanePointer]
    lanes: Lanes
    known: dict[Expr, Element]

    def value(self, expr: Expr) -> Element:
        if isinstance(expr, Scalar):
            return from_parts(self.env.parts(expr.atom))
        if isinstance(expr, Immediate):
            return literal(self.env.fn, expr.dtype, expr.value)
        if isinstance(expr, Polynomial):
            return self.env.value(expr.size)
        if (found := self.known.get(expr)) is not None:
            return found
        if isinstance(expr, Predicated):
            return self._fast_path(expr) if expr.is_fast_path else self._masked(expr)
        operands = [*map(self.value, operands_of(expr))]
        found = _applied(expr, operands) if isinstance(expr, Apply) else self._loaded(expr, *operands)  # type: ignore[arg-type]
        self.known[expr] = found
        return found

    def note_store(self, access: Access, stored: Element) -> None:
        """Forward a stored element to later loads, and forget what was computed from the old one."""
        for expr in [expr for expr in self.known if access in accesses(expr)] if access in self.known else ():
            del self.known[expr]
        self.known[access] = stored

    def _loaded(self, access: Access, shift: LLValue | None = None) -> Element:
        (at, stride), width = self.cursors[access], self.lanes.width
        moves = width > 1 and not (isinstance(stride, int) and stride == 0)
        if access.buffer is None:
            position = at + lane_numbers(at.fn, width) * stride if moves else at
            return position if shift is None else position + shift
        if shift is not None:
            apart = lane_numbers(at.fn, width) * stride if moves and shift.type.lanes > 1 else 0
            at = step(at, access, shift + apart)
        return load(at, access.dtype, stride, self.lanes)

    def _fast_path(self, expr: Predicated) -> Element:
        if self.lanes.inside is not None:
            return self.value(expr.outside)
        # A box that holds the first lane and the last holds them all.
        scalars = {each: found for each, found in self.known.items() if width_of(found) == 1}
        first = {access: self.cursors[access] for access in accesses(expr.test)}
        last = {access: LanePointer(at + stride * (self.lanes.width - 1)) for access, (at, stride) in first.items()}
        ends = [Evaluator(self.env, cursors, SCALAR, dict(scalars))._test(expr) for cursors in (first, last)]
        result = Cell(self.env.fn, expr.dtype, width=self.lanes.width)
        with self.env.fn.if_else(ends[0] & ends[1] < 0, likely=True) as otherwise:
            result.value = self._replace(known=dict(self.known)).value(expr.inside)
            otherwise()
            result.value = self._replace(known=dict(self.known)).value(expr.outside)
        return result.value

    def _masked(self, expr: Predicated) -> Element:
        fn, holds = self.env.fn, (self._test(expr) < 0).splat(self.lanes.width)
        mask = holds if (tail := self.lanes.mask(fn)) is None else holds & tail
        inside = self._replace(lanes=self.lanes._replace(only=mask), known={}).value(expr.inside)
        return partwise(lambda a, b: fn.select(mask, a, b), inside, self.value(expr.outside))

    def _test(self, expr: Predicated) -> LLValue:
        test = self.value(expr.test)
        assert isinstance(test, LLValue)
        return test


def _applied(expr: Apply, operands: list[Element]) -> Element:
    if expr.instruction == "cast":
        return arithmetic.convert(operands[0], expr.dtype)
    instruction, width = (
        arithmetic.instruction(expr.instruction, [x.dtype for x in expr.operands]),
        max(map(width_of, operands)),
    )
    assert instruction is not None, expr
    return instruction.emit(*(partwise(lambda part: part.splat(width), x) for x in operands))
