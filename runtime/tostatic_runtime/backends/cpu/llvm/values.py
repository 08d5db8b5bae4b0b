"""LLVM types, and values whose Python operators emit instructions."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from .builder import LLFunction


@dataclass(frozen=True, eq=False)
class LLType:
    """A scalar, vector or pointer type. Equal types are the same object.

    `kind` is NumPy's letter (b, i, u or f) or p for a pointer. LLVM knows neither signedness nor
    what a pointer points to; they are kept here, to pick instructions and to scale offsets.
    """

    kind: str
    bits: int
    lanes: int
    pointee: LLType | None
    text: str

    @property
    def size(self) -> int:
        """Bytes in memory, where a boolean takes one."""
        return max(self.bits // 8, 1) * self.lanes

    @property
    def scalar(self) -> LLType:
        return self.vector(1)

    @property
    def pointer(self) -> LLType:
        return _type("p", 64, 1, self.scalar)

    @property
    def mangled(self) -> str:
        """How the name of an overloaded intrinsic spells this type."""
        scalar = "p0" if self.kind == "p" else f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def vector(self, lanes: int) -> LLType:
        """The same element in `lanes` lanes; one lane is a scalar."""
        return _type(self.kind, self.bits, lanes, self.pointee)

    def with_kind(self, kind: str) -> LLType:
        """As many lanes of the same width, holding another kind of number."""
        return _type(kind, self.bits, self.lanes, None)

    def literal(self, number: float) -> str:
        if self.lanes > 1:
            return f"splat ({self.scalar.text} {self.scalar.literal(number)})"
        if self.kind == "f":
            return _float_literal(number, self.bits)
        if number != int(number) or (self.kind == "p" and number):
            raise TypeError(f"{number!r} is not a constant of type {self.text}")
        return "null" if self.kind == "p" else str(int(number))

    def __repr__(self) -> str:
        return self.text


@functools.cache
def _type(kind: str, bits: int, lanes: int, pointee: LLType | None) -> LLType:
    text = {16: "half", 32: "float", 64: "double"}[bits] if kind == "f" else "ptr" if kind == "p" else f"i{bits}"
    return LLType(kind, bits, lanes, pointee, text if lanes == 1 else f"<{lanes} x {text}>")


def scalar_type(kind: str, size: int) -> LLType:
    """The type of a NumPy dtype's `kind` and `itemsize`."""
    return _type(kind, 1 if kind == "b" else 8 * size, 1, None)


def _float_literal(number: float, bits: int) -> str:
    """LLVM spells every float as the bits of a double, which the narrower type must hold exactly."""
    code = {16: ">e", 32: ">f", 64: ">d"}[bits]
    try:
        (rounded,) = struct.unpack(code, struct.pack(code, number))
    except OverflowError:
        rounded = number * float("inf")
    return "0x" + struct.pack(">d", rounded).hex()


BOOL = scalar_type("b", 1)
I32, I64 = scalar_type("i", 4), scalar_type("i", 8)
U8, U16, U64 = (scalar_type("u", size) for size in (1, 2, 8))
F32, F64 = scalar_type("f", 4), scalar_type("f", 8)
PTR = U8.pointer

Operand: TypeAlias = "LLValue | float"
Index: TypeAlias = "LLValue | int"

# Each operator's instruction for floats, for signed integers, and for every other kind.
_ARITHMETIC = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2, "p": 2}
_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "/": 1, "<<": 0, ">>": 0}


class LLValue:
    """A register or constant of one function.

    A Python number takes the type of the other operand, and a scalar is splatted to meet a vector.
    Integers wrap; `//` and `%` truncate, as in C. A pointer counts in elements.
    """

    __slots__ = ("fn", "known", "text", "type")

    def __init__(self, fn: LLFunction, type: LLType, text: str, known: int | None = None) -> None:
        self.fn, self.type, self.text = fn, type, text
        self.known = known  # the number that an integer constant has in every lane

    def __repr__(self) -> str:
        return f"{self.type.text} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value while code is generated; use LLFunction.when")

    @property
    def is_constant(self) -> bool:
        """Whether it means the same in every function, as a number or the address of a global does."""
        return not self.text.startswith("%")

    def _arithmetic(self, symbol: str, left: Operand, right: Operand) -> LLValue:
        if self.type.kind != "f":
            if isinstance(right, int) and right == _RIGHT_IDENTITY.get(symbol):
                return self
            if symbol == "*" and isinstance(right, int) and right == 0:
                return self.fn.constant(self.type, 0)
        a, b = self.fn.unify(left, right)
        return self.fn.pure(a.type, f"{_ARITHMETIC[symbol][_COLUMN[a.type.kind]]} {a}, {b.text}")

    def _compare(self, symbol: str, other: Operand) -> LLValue:
        a, b = self.fn.unify(self, other)
        return self.fn.pure(BOOL.vector(a.type.lanes), f"{_COMPARISONS[symbol][_COLUMN[a.type.kind]]} {a}, {b.text}")

    def __add__(self, other: Operand) -> LLValue:
        if self.type.pointee is None:
            return self._arithmetic("+", self, other)
        offset = self.fn.value(other)
        if offset.known == 0 and offset.type.lanes == 1:
            return self
        result = self.type.vector(max(self.type.lanes, offset.type.lanes))
        return self.fn.pure(result, f"getelementptr {_stored(self.type.pointee).text}, {self}, {offset}")

    def __sub__(self, other: Operand) -> LLValue:
        return self._arithmetic("-", self, other) if self.type.pointee is None else self + -other

    def __rsub__(self, other: float) -> LLValue:
        return self._arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> LLValue:
        return self._arithmetic("*", self, other)

    def __truediv__(self, other: Operand) -> LLValue:
        return self._arithmetic("/", self, other)

    def __rtruediv__(self, other: float) -> LLValue:
        return self._arithmetic("/", other, self)

    def __mod__(self, other: Operand) -> LLValue:
        return self._arithmetic("%", self, other)

    def __rmod__(self, other: float) -> LLValue:
        return self._arithmetic("%", other, self)

    def __and__(self, other: Operand) -> LLValue:
        return self._arithmetic("&", self, other)

    def __or__(self, other: Operand) -> LLValue:
        return self._arithmetic("|", self, other)

    def __xor__(self, other: Operand) -> LLValue:
        return self._arithmetic("^", self, other)

    def __lshift__(self, other: Operand) -> LLValue:
        return self._arithmetic("<<", self, other)

    def __rlshift__(self, other: int) -> LLValue:
        return self._arithmetic("<<", other, self)

    def __rshift__(self, other: Operand) -> LLValue:
        return self._arithmetic(">>", self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__

    def __neg__(self) -> LLValue:
        return self.fn.pure(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> LLValue:
        return self ^ (1 if self.type.kind == "b" else -1)

    def __abs__(self) -> LLValue:
        if self.type.kind == "f":
            return self.fn.intrinsic("fabs", self)
        return self.fn.select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> LLValue:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> LLValue:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> LLValue:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> LLValue:
        return self._compare(">=", other)

    def eq(self, other: Operand) -> LLValue:
        return self._compare("==", other)

    def ne(self, other: Operand) -> LLValue:
        """True for NaN, as in NumPy."""
        return self._compare("!=", other)

    def cast(self, to: LLType) -> LLValue:
        """Convert each lane as C does, except that a float outside an integer's range gives an arbitrary integer."""
        source, to = self.type, to.vector(self.type.lanes)
        if source.text == to.text:
            return LLValue(self.fn, to, self.text, self.known)
        if to.kind == "b":
            return self.ne(0)
        converted = self.fn.pure(to, f"{_conversion(source, to)} {self} to {to.text}")
        return self.fn.pure(to, f"freeze {converted}") if source.kind == "f" != to.kind else converted

    def bitcast(self, to: LLType) -> LLValue:
        if self.type.text == to.text:
            return LLValue(self.fn, to, self.text)
        return self.fn.pure(to, f"bitcast {self} to {to.text}")

    def splat(self, lanes: int) -> LLValue:
        if self.type.lanes == lanes:
            return self
        vector = self.type.vector(lanes)
        if not self.text.startswith(("%", "@")):
            return LLValue(self.fn, vector, f"splat ({self})", self.known)
        return LLValue(self.fn, vector, "poison").with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Index) -> LLValue:
        if self.type.lanes == 1:
            return self
        return self.fn.pure(self.type.scalar, f"extractelement {self}, {self.fn.value(index)}")

    def with_lane(self, index: Index, item: LLValue) -> LLValue:
        if self.type.lanes == 1:
            return item
        return self.fn.pure(self.type, f"insertelement {self}, {item}, {self.fn.value(index)}")

    def shuffle(self, order: Sequence[int], other: LLValue | None = None) -> LLValue:
        """Pick lanes; those of `other` are numbered after this value's."""
        if len(order) == 1 and other is None:
            return self.lane(order[0])
        second = f"{self.type.text} poison" if other is None else other
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {index}' for index in order)}>"
        return self.fn.pure(self.type.vector(len(order)), f"shufflevector {self}, {second}, {mask}")

    def any(self) -> LLValue:
        return self.bitcast(_type("u", self.type.lanes, 1, None)).ne(0) if self.type.lanes > 1 else self

    def load(self, lanes: int = 1, mask: LLValue | None = None) -> LLValue:
        """Read consecutive elements, or gather through a vector of pointers. Masked-off lanes are zero, and unread."""
        assert self.type.pointee is not None
        lanes = max(lanes, self.type.lanes)
        stored = _stored(self.type.pointee).vector(lanes)
        if mask is None and self.type.lanes == 1:
            loaded = self.fn.instruction(stored, f"load {stored.text}, {self}, align 1")
        else:
            name = "gather" if self.type.lanes > 1 else "load"
            arguments = [self, self.fn.constant(I32, 1), self._mask(mask, lanes), self.fn.constant(stored, 0)]
            loaded = self.fn.call(f"llvm.masked.{name}.{stored.mangled}.{self.type.mangled}", stored, *arguments)
        return loaded.cast(self.type.pointee)

    def store(self, item: Operand, mask: LLValue | None = None, *, volatile: bool = False) -> None:
        """Write consecutive elements, or scatter through a vector of pointers."""
        assert self.type.pointee is not None
        lanes = max(item.type.lanes if isinstance(item, LLValue) else 1, self.type.lanes)
        item = self.fn.coerce(item, self.type.pointee.vector(lanes)).cast(_stored(self.type.pointee))
        if mask is None and self.type.lanes == 1:
            self.fn.line(f"store {'volatile ' * volatile}{item}, {self}, align 1")
        else:
            name = "scatter" if self.type.lanes > 1 else "store"
            arguments = [item, self, self.fn.constant(I32, 1), self._mask(mask, lanes)]
            self.fn.call(f"llvm.masked.{name}.{item.type.mangled}.{self.type.mangled}", None, *arguments)

    def stream(self, vector: LLValue) -> None:
        """Write past the caches if the address allows, which saves reading the memory first.

        On x86 such stores are ordered only by a locked instruction, as the thread pool and the GIL both have.
        """
        alignment = min(vector.type.size, self.fn.module.target.vector_bytes)
        with self.fn.if_else((self.cast(I64) & alignment - 1).eq(0)) as otherwise:
            self.fn.line(f"store {vector}, {self}, align {alignment}, !nontemporal !{{i32 1}}")
            otherwise()
            self.store(vector)

    def _mask(self, mask: LLValue | None, lanes: int) -> LLValue:
        return self.fn.coerce(1 if mask is None else mask, BOOL.vector(lanes))

    def __getitem__(self, index: Index) -> LLValue:
        return (self + index).load()

    def __setitem__(self, index: Index, item: Operand) -> None:
        (self + index).store(item)

    __iter__ = None  # Python would otherwise iterate through __getitem__ for ever.


def _stored(element: LLType) -> LLType:
    return U8 if element.kind == "b" else element


def _conversion(source: LLType, to: LLType) -> str:
    if "p" in (source.kind, to.kind):
        return "ptrtoint" if source.kind == "p" else "inttoptr"
    if source.kind == "f" and to.kind == "f":
        return "fpext" if to.bits > source.bits else "fptrunc"
    if source.kind == "f":
        return "fptosi" if to.kind == "i" else "fptoui"
    if to.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    return "trunc" if to.bits < source.bits else "sext" if source.kind == "i" else "zext"
