"""Appends statements to a body. It shares equal scalars, and keeps what is known of the ranges of integers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ....analysis.ranges import Ranges
from ....ir import INT, Dim, DType, Node, Shape, Size, sizes
from ....ir.sizes import Atom, atom_of
from .expressions import (
    Buffer,
    Condition,
    Expr,
    Immediate,
    Ownership,
    Polynomial,
    Scalar,
    Uniform,
    accesses,
    apply,
    as_expr,
)
from .statements import Binding, Body, Check, CountWork, ErrorPath, Fallible, FixedError, For, Let, Passed, Statement


class StatementBuilder:
    def __init__(self, numbers: Iterator[int], statements: list[Statement]) -> None:
        self.numbers, self.statements, self.ranges = numbers, statements, Ranges()
        self.error_path: ErrorPath | None = None  # for the statements that are appended now
        self._available: dict[Expr, Scalar] = {}  # the pure expressions that are computed on every path to here
        self._checked: dict[Expr, None] = {}

    def append(self, statement: Statement) -> None:
        if isinstance(statement, Fallible):
            statement.error_path = self.error_path
        self.statements.append(statement)

    @contextlib.contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        """Append to an inner body, and afterwards forget what only holds there."""
        outer, self.statements = self.statements, body.statements
        available, checked = len(self._available), len(self._checked)
        with self.ranges.scope():
            yield body
        self.statements = outer
        while len(self._available) > available:
            self._available.popitem()
        while len(self._checked) > checked:
            self._checked.popitem()

    # Names

    def scalar(self, dtype: DType = INT) -> Scalar:
        """A new name, for some statement to define."""
        return Scalar(Atom(f"v{next(self.numbers)}", nonnegative=False), dtype)

    def buffer(
        self, dtype: DType, shape: Shape, ownership: Ownership = Ownership.COUNTED, item_rank: int | None = None
    ) -> Buffer:
        """A new name, for some statement to define."""
        return Buffer(next(self.numbers), dtype, shape, ownership, item_rank)

    def let(self, expr: Expr) -> Uniform:
        """The value that an expression without axes has here."""
        if isinstance(expr, Uniform):
            return expr
        if found := self._available.get(expr):
            return found
        self.append(Let(result := self.scalar(expr.dtype), expr))
        if not any(access.buffer for access in accesses(expr)):
            self._available[expr] = result
        return result

    # Integers

    def dim(self, expr: Expr, *, is_length: bool = False) -> Dim:
        """An integer as a polynomial. A length is neither negative nor near overflowing."""
        value = self.let(expr)
        if isinstance(value, Immediate):
            return int(value.value)
        if isinstance(value, Polynomial):
            return value.size
        dim = sizes.function_of(value.atom.name, *value.atom.operands, nonnegative=is_length or value.atom.nonnegative)
        if is_length:
            self.ranges.assume(dim, small=True)
        return dim

    def select(self, condition: Condition, a: Dim, b: Dim, *, is_length: bool = False) -> Dim:
        if isinstance(condition, bool):
            return a if condition else b
        return self.dim(apply("where", condition, a, b), is_length=is_length)

    def at_least(self, dim: Dim, bound: Dim) -> Condition:
        return self.ranges.holds(dim - bound) or apply("greater_equal", dim, bound)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return self._extreme("maximum", self.ranges.maximum(a, b), a, b)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return self._extreme("minimum", self.ranges.minimum(a, b), a, b)

    def _extreme(self, instruction: str, found: Dim, a: Dim, b: Dim) -> Dim:
        """The scalar is named by the atom `max(a, b)` or `min(a, b)`, whose meaning the prover knows."""
        if found not in (a, b) and (atom := atom_of(found)) and (result := Scalar(atom, INT)) not in self._available:
            self.append(Let(result, apply(instruction, a, b)))
            self._available[result] = result
        return found

    def clamp(self, dim: Dim, low: Dim, high: Dim) -> Dim:
        """Neither bound is near overflowing, and `low <= high`."""
        if self.ranges.cannot_overflow(dim):
            return self.minimum(self.maximum(dim, low), high)
        inside = apply("minimum", apply("maximum", dim, low), high)
        distance = self.dim(apply("subtract", inside, low), is_length=True)
        self.ranges.assume(distance, upper=[high - low])
        return distance + low

    # Control

    def check(self, condition: Condition, cause: Node | FixedError, arguments: Sequence[Passed] = ()) -> None:
        if condition is not True and (expr := as_expr(condition)) not in self._checked:
            self._checked[expr] = None
            self.append(Check(expr, cause, arguments))

    def index(self, scalar: Scalar, limit: Dim) -> Size:
        """The dim of the index of a loop that runs at most `limit` times."""
        index = sizes.function_of(scalar.atom.name)
        self.ranges.assume_index(index, limit)
        return index

    @contextlib.contextmanager
    def array_loop(self, count: Dim, starts: Sequence[Uniform] = ()) -> Iterator[tuple[Size, For]]:
        """A loop along one axis of an array, which carries scalars. Gives its index, and itself."""
        index = self.scalar()
        carries: list[Binding] = [self.scalar(start.dtype) for start in starts]
        results = [self.scalar(start.dtype) for start in starts]
        self.append(loop := For(count, starts, Body([index, *carries]), results, counts_work=False))
        with self.inside(loop.body):
            yield self.index(index, count), loop

    @contextlib.contextmanager
    def each_index(self, shape: Shape, work: Dim = 1) -> Iterator[list[Dim]]:
        """Plain loops in C order, for work that cannot be done in any other. `work` is the elements at each index."""
        self.append(CountWork(sizes.product(shape) * work))
        with contextlib.ExitStack() as loops:
            yield [loops.enter_context(self.array_loop(dim))[0] for dim in shape]
