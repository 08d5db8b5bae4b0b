"""Sizes, strides and indices as polynomials over registers, so that equal ones are seen to be equal.

What is known of their signs and ranges lets checks be proved away.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from ...ir import Dim, Size, sizes
from ...ir.sizes import Atom, terms_of
from .emit import Function
from .values import I32, I64, Index, Value

_GUESSED_SIZE = 256
_SMALL = 2**8
_MOST_TERMS = 6  # The search for a proof branches at each term, and a check costs less than a long search.


def guess(dim: Dim) -> int:
    """A likely magnitude, for choices that affect only speed."""
    if isinstance(dim, int):
        return dim
    terms = [n * math.prod(map(_guess_atom, atoms)) for atoms, n in dim.terms]
    return max(sum(terms), max(map(abs, terms)) // 2, 1)  # Two unknown sizes seldom cancel.


@functools.lru_cache(maxsize=4096)
def _guess_atom(atom: Atom) -> int:
    if atom.name not in ("min", "max"):
        return _GUESSED_SIZE
    return (min if atom.name == "min" else max)(guess(operand or 0) for operand in atom.operands)


def is_multiple(dim: Dim, factor: int) -> bool:
    return all(n % factor == 0 for _, n in terms_of(dim))


def _atom_of(dim: Dim) -> Atom | None:
    if isinstance(dim, Size) and len(dim.terms) == 1:
        ((atoms, n),) = dim.terms
        return atoms[0] if n == 1 and len(atoms) == 1 else None
    return None


class Extents:
    """The sizes of the code being written. A descriptor's sizes count only once `define` has tied them to these."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self._registers: dict[Atom, Value] = {}
        self._defined: dict[Dim, Dim] = {}
        self._ranges: dict[Atom, tuple[tuple[Dim, ...], tuple[Dim, ...]]] = {}  # lower bounds and upper ones
        self._modest: dict[Atom, None] = {}  # lengths and loop counters, which are far from overflowing

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what only the code inside knows."""
        tables: list[dict[Any, Any]] = [self._registers, self._defined, self._ranges, self._modest]
        lengths = [len(table) for table in tables]
        yield
        for table, length in zip(tables, lengths, strict=True):
            while len(table) > length:
                table.popitem()

    def index(self, dim: Dim) -> Index:
        if isinstance(dim, int):
            return (dim + 2**63) % 2**64 - 2**63
        total: Index = 0
        for atoms, n in sorted(dim.terms, key=self._order):
            term: Index = math.prod((self._registers[atom].cast(I64) for atom in atoms), start=self.index(n))
            total = total + term
        return total

    def value(self, dim: Dim) -> Value:
        return self.fn.value(self.index(dim))

    def _order(self, term: tuple[tuple[Atom, ...], int]) -> list[int]:
        """Older registers first: the text is then the same in every process, and outer loops' sums are shared."""
        return [int(self._registers[atom].text.lstrip("%v-")) for atom in term[0]] or [2**62]

    def name(self, index: Index, *, is_length: bool = False) -> Dim:
        """A dim that stands for an integer register."""
        if isinstance(index, int):
            return index
        if index.known is not None:
            return index.known
        return self._bind(sizes.function_of(index.text.replace("%", "r"), nonnegative=is_length), index, is_length)

    def _bind(self, dim: Size, register: Value, is_modest: bool) -> Size:
        atom = _atom_of(dim)
        assert atom is not None
        self._registers.setdefault(atom, register)
        if is_modest:
            self._modest[atom] = None
        return dim

    def resolve(self, described: Dim) -> Dim | None:
        """What a size in a descriptor stands for, if that is known yet."""
        if isinstance(described, int):
            return described
        if described in self._defined:
            return self._defined[described]
        total: Dim = 0
        for atoms, n in described.terms:
            factors = [self._defined.get(Size(frozenset([((atom,), 1)]))) for atom in atoms]
            if None in factors:
                return None
            total = total + sizes.product([n, *factors])  # type: ignore[list-item]
        return total

    def define(self, described: Dim, actual: Dim) -> Dim:
        """Note that a descriptor's size is `actual`, and give the one spelling of it."""
        found = self.resolve(described)
        return self._defined.setdefault(described, actual) if found is None else found

    # Proofs

    def counter(self, register: Value, limit: Dim) -> Dim:
        """A dim for the index of a loop that runs at most `limit` times."""
        counter = self.name(register, is_length=True)
        atom = _atom_of(limit)
        if atom and atom.name == "max" and atom.operands[1] == 0:  # Inside the loop, the limit is positive.
            limit = atom.operands[0]  # type: ignore[assignment]
        self._ranges[_atom_of(counter)] = (0,), (limit - 1,)  # type: ignore[index]
        return counter

    def proves(self, nonnegative: Dim, depth: int = 4) -> bool:
        """Whether a dim is at least zero, shown by putting the bounds of its atoms in their places."""
        if sizes.is_nonnegative(nonnegative):
            return True
        if isinstance(nonnegative, int) or len(nonnegative.terms) > _MOST_TERMS:
            return False
        for atoms, n in nonnegative.terms if depth else ():
            if (
                len(atoms) == 1
                and atoms[0] in self._ranges
                and (n < 0 or not atoms[0].nonnegative or atoms[0].operands)
            ):
                rest = nonnegative - Size(frozenset([(atoms, n)]))
                if any(self.proves(rest + bound * n, depth - 1) for bound in self._ranges[atoms[0]][n < 0]):
                    return True
        return False

    def is_modest(self, dim: Dim) -> bool:
        """Whether computing it cannot overflow."""
        return all(
            abs(n) < _SMALL and len(atoms) == 1 and atoms[0] in self._modest if atoms else abs(n) < 2**56
            for atoms, n in terms_of(dim)
        )

    def holds(self, nonnegative: Dim) -> bool:
        """`proves`, for a dim that may have wrapped round."""
        return (isinstance(nonnegative, int) or self.is_modest(nonnegative)) and self.proves(nonnegative)

    # Arithmetic

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.holds(a - b) or self.holds(b - a):
            return a if self.holds(a - b) else b
        larger = sizes.function_of("max", a, b, nonnegative=self.holds(a) or self.holds(b))
        modest = self.is_modest(a) and self.is_modest(b)
        if modest:
            self._ranges.setdefault(_atom_of(larger), ((a, b), ()))  # type: ignore[arg-type]
        return self._bind(larger, self.fn.maximum(self.value(a), self.value(b)), modest)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.holds(a - b) or self.holds(b - a):
            return b if self.holds(a - b) else a
        smaller = sizes.function_of("min", a, b, nonnegative=self.holds(a) and self.holds(b))
        modest = self.is_modest(a) and self.is_modest(b)
        if modest:
            self._ranges.setdefault(_atom_of(smaller), ((), (a, b)))  # type: ignore[arg-type]
        return self._bind(smaller, self.fn.minimum(self.value(a), self.value(b)), modest)

    def clamp(self, dim: Dim, low: Dim, high: Dim) -> Dim:
        """Both bounds are modest, and `low <= high`."""
        if self.is_modest(dim) or isinstance(dim, int) and abs(dim) < 2**62:
            return self.minimum(self.maximum(dim, low), high)
        register = self.fn.minimum(self.fn.maximum(self.value(dim), self.value(low)), self.value(high))
        clamped = self.name(register - self.index(low), is_length=True)
        self._ranges.setdefault(_atom_of(clamped), ((), (high - low,)))  # type: ignore[arg-type]
        return clamped + low

    def piece(self, total: Dim, start: Index, size: Dim) -> Dim:
        """How many of `total` items there are from `start`, up to `size`, spelt so that common factors show."""
        if isinstance(size, int) and is_multiple(total, size):
            return size
        count = self.fn.minimum(self.value(total) - start, self.value(size))
        shift = next(k for k in range(5, -1, -1) if is_multiple(total, 1 << k) and is_multiple(size, 1 << k))
        return self.name(count >> shift, is_length=True) * (1 << shift)

    def equal(self, a: Dim, b: Dim) -> Value | bool:
        verdict = sizes.same(a, b)
        return self.value(a).eq(self.index(b)) if verdict is None else verdict

    def byte_count(self, shape: tuple[Dim, ...], itemsize: int) -> Index:
        """The bytes of a dense array, or more than any machine has if counting them would overflow."""
        too_many = 2**60
        fixed = min(math.prod(dim for dim in shape if isinstance(dim, int)) * itemsize, too_many)
        total: Index = fixed
        for dim in shape:
            if not isinstance(dim, int):
                total = self.fn.call("llvm.umul.fix.sat.i64", I64, total, self.index(dim), self.fn.constant(I32, 0))
        return total
