"""Expressions: pure computations on scalars, and on the elements of buffers at an implicit index.

Sizes, strides and offsets are polynomials (`Dim`) whose atoms are integer scalars, so equal ones are seen to be equal.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ....ir import BOOL, INT, Dim, DType, Shape, Size, sizes
from ....ir.sizes import Atom

UNKNOWN_SPAN = (sizes.function_of("span"),)  # the shape of the buffer behind a strided argument, which no view fills
_TESTS = frozenset(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "below"])


class Ownership(enum.Enum):
    COUNTED = "counted"  # in a block of the heap, which counts its references
    BORROWED = "borrowed"  # the caller's, or a constant's; it is only read
    DONATED = "donated"  # the caller's, and stored to; so no reference to it may be kept


@dataclass(eq=False)
class Buffer:
    """A run of memory, defined by one statement: a dense array, or with `item_rank` the slots of a tensor array.

    With the dtype `object` it is one object of the host, which the host keeps alive for as long as the block is in use.
    """

    number: int
    dtype: DType
    shape: Shape
    ownership: Ownership = Ownership.COUNTED
    item_rank: int | None = None

    def __post_init__(self) -> None:
        self.size = sizes.product(self.shape)

    def __repr__(self) -> str:
        return f"b{self.number}"


class Immediate(NamedTuple):
    """A constant, held as bytes so that NaN equals itself and -0.0 differs from 0.0."""

    data: bytes
    dtype: DType

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


class Scalar(NamedTuple):
    """A number in SSA form. An integer's atom can stand in a `Dim`."""

    atom: Atom
    dtype: DType


class Polynomial(NamedTuple):
    """The int64 value of a size, which wraps."""

    size: Size

    @property
    def dtype(self) -> DType:
        return INT


class Access(NamedTuple):
    """`buffer[offset + strides . index + shift]`, to load or to store. With no buffer, that position itself."""

    buffer: Buffer | None
    offset: Dim
    strides: Shape
    shift: Expr | None = None

    @property
    def dtype(self) -> DType:
        return INT if self.buffer is None else self.buffer.dtype


class Apply(NamedTuple):
    """An instruction of the machine. Most have the name and the meaning of a ufunc."""

    instruction: str
    operands: tuple[Expr, ...]
    dtype: DType
    cost: int = 1  # in simple instructions


class Predicated(NamedTuple):
    """`inside` where the integer `test` is negative, else `outside`.

    The loads of `inside` are masked, so elsewhere their addresses may be out of bounds. If it `is_fast_path`,
    `inside` is only a quicker way to what `outside` gives.
    """

    test: Expr
    inside: Expr
    outside: Expr
    is_fast_path: bool = False

    @property
    def dtype(self) -> DType:
        return self.inside.dtype


Uniform: TypeAlias = Immediate | Scalar | Polynomial  # the same at every index
Expr: TypeAlias = Uniform | Access | Apply | Predicated
Condition: TypeAlias = Expr | bool


# Building


def immediate(number: Any, dtype: DType) -> Immediate:
    return Immediate(np.asarray(number, dtype).tobytes(), dtype)


def wrapped(number: int) -> int:
    """What int64 arithmetic gives for an exact result."""
    return (number + 2**63) % 2**64 - 2**63


def integer(dim: Dim) -> Immediate | Polynomial:
    return immediate(wrapped(dim), INT) if isinstance(dim, int) else Polynomial(dim)


def as_expr(operand: Condition | Dim) -> Expr:
    if isinstance(operand, bool):
        return immediate(operand, BOOL)
    return integer(operand) if isinstance(operand, int | Size) else operand


def apply(instruction: str, *operands: Condition | Dim) -> Apply:
    """A simple instruction that every machine has. `below` is `less` on the operands as unsigned integers."""
    exprs = tuple(map(as_expr, operands))
    return Apply(instruction, exprs, BOOL if instruction in _TESTS else exprs[-1].dtype)


def converted(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply("cast", (expr,), dtype)


def equal(a: Dim, b: Dim) -> Condition:
    verdict = sizes.same(a, b)
    return apply("equal", a, b) if verdict is None else verdict


def all_of(*conditions: Condition) -> Condition:
    return _fold("logical_and", conditions, decisive=False)


def any_of(*conditions: Condition) -> Condition:
    return _fold("logical_or", conditions, decisive=True)


def _fold(instruction: str, conditions: Sequence[Condition], decisive: bool) -> Condition:
    if any(condition is decisive for condition in conditions):
        return decisive
    unknown = [condition for condition in conditions if not isinstance(condition, bool)]
    return functools.reduce(functools.partial(apply, instruction), unknown) if unknown else not decisive


def identity(combiner: str, dtype: DType) -> Immediate:
    """What a reduction starts from."""
    if dtype.kind in "iu":
        ends: tuple[float, float] = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        ends = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return immediate({"add": 0, "multiply": 1, "maximum": ends[0], "minimum": ends[1]}[combiner], dtype)


# Reading


def operands_of(expr: Expr) -> Sequence[Expr]:
    if isinstance(expr, Apply):
        return expr.operands
    if isinstance(expr, Access):
        return () if expr.shift is None else (expr.shift,)
    return (expr.test, expr.inside, expr.outside) if isinstance(expr, Predicated) else ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    yield expr
    for operand in operands_of(expr):
        yield from subexpressions(operand)


def accesses(expr: Expr) -> list[Access]:
    return [found for found in subexpressions(expr) if isinstance(found, Access)]


def cost(expr: Expr) -> int:
    """Simple instructions for each element, apart from plain loads."""
    if isinstance(expr, Predicated):
        return 2 + cost(expr.inside)
    own = expr.cost if isinstance(expr, Apply) else 4 * isinstance(expr, Access) * bool(operands_of(expr))
    return own + sum(map(cost, operands_of(expr)))


def rewritten(expr: Expr, change: Callable[[Access], Expr]) -> Expr:
    """`expr` with each access replaced."""
    if isinstance(expr, Apply):
        operands = tuple(rewritten(operand, change) for operand in expr.operands)
        return Apply(expr.instruction, operands, expr.dtype, expr.cost)
    if isinstance(expr, Predicated):
        test, inside, outside = (rewritten(operand, change) for operand in operands_of(expr))
        return Predicated(test, inside, outside, expr.is_fast_path)
    if isinstance(expr, Access):
        return change(expr if expr.shift is None else expr._replace(shift=rewritten(expr.shift, change)))
    return expr
