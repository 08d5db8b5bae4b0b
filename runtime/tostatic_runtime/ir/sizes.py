"""Sizes known only at run time, as polynomials in normal form.

Two equal `Size`s are equal when the program runs. Two unequal ones may or may not be: a size is a
proof that saves a check, and never changes what an op means.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

SMALL = 2**52  # Memory keeps a length below this, and time a loop index.
_serials = itertools.count()


@dataclass(frozen=True, slots=True)
class Atom:
    """An unknown integer: a fresh symbol, or a function of other sizes such as `max(n - 1, 0)`."""

    name: str
    operands: tuple[Dim | None, ...] = ()
    nonnegative: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.operands))})" if self.operands else self.name


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, slots=True)
class Size:
    """A sum of products of atoms, with integer coefficients."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms, terms_of(other))
        return _collect((tuple(sorted(a + b, key=rank)) if a and b else a + b, m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return Size(frozenset([(monomial, -n) for monomial, n in self.terms]))

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        products = ([*([] if n == 1 and atoms else [n]), *atoms] for atoms, n in self.terms)
        return "+".join(sorted(("*".join(map(str, factors)) for factors in products), reverse=True)).replace("+-", "-")


Dim = int | Size
Shape = tuple[Dim, ...]
D = TypeVar("D", bound=Dim)


@functools.lru_cache(maxsize=4096)
def rank(atom: Atom) -> tuple[str, int]:
    """An order that is the same in every process. The text would do, but it doubles with each level of nesting."""
    parts = [sorted((list(map(rank, atoms)), n) for atoms, n in terms_of(dim or 0)) for dim in atom.operands]
    return atom.name, zlib.crc32(repr(parts).encode())


def terms_of(dim: Dim) -> Iterable[tuple[Monomial, int]]:
    return dim.terms if isinstance(dim, Size) else [((), dim)]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    return Size(frozenset(kept)) if len(kept) > 1 or (kept and kept[0][0]) else totals.get((), 0)


def function_of(name: str, *operands: Dim | None, nonnegative: bool = True) -> Size:
    """The size that a named function gives. The same name and operands always mean the same number."""
    return Size(frozenset([((Atom(name, operands, nonnegative),), 1)]))


def fresh(*, nonnegative: bool = True) -> Size:
    """A size that is not known to equal any other."""
    return function_of(f"s{next(_serials)}", nonnegative=nonnegative)


# In the item shape of a tensor array: items differ in this size, or no item has set it yet.
RAGGED, UNSET = function_of("ragged"), function_of("unset")


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is proved."""
    return all(n >= 0 and all(atom.nonnegative for atom in atoms) for atoms, n in terms_of(dim))


def atom_of(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    if isinstance(dim, Size) and len(dim.terms) == 1:
        ((atoms, n),) = dim.terms
        return atoms[0] if n == 1 and len(atoms) == 1 else None
    return None


def atoms_of(*dims: Dim) -> set[Atom]:
    """The atoms in the terms of these polynomials, but not those inside an atom's operands."""
    return {atom for dim in dims for atoms, _ in terms_of(dim) for atom in atoms}


def nested_atoms_of(*dims: Dim | None) -> set[Atom]:
    """The atoms of these polynomials, with those inside an atom's operands at any depth."""
    found = atoms_of(*filter(None, dims))
    return found.union(*(nested_atoms_of(*atom.operands) for atom in found))


def is_fixed(dim: Dim) -> bool:
    """Whether it means the same in every scope: it is a number, or `UNSET`."""
    return isinstance(dim, int) or dim == UNSET


def is_symbol(dim: Dim) -> bool:
    """Whether it is one fresh symbol, rather than a number or a formula."""
    return (atom := atom_of(dim)) is not None and not atom.operands


def is_short(dim: Dim) -> bool:
    """Whether it fits in int64, or is a polynomial that is cheap to keep: `n *= n` doubles its degree each time."""
    if isinstance(dim, int):
        return dim.bit_length() <= 63
    return len(dim.terms) <= 256 and all(len(atoms) <= 8 for atoms, _ in dim.terms)


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    def times(self, other: Interval) -> Interval:
        corners = [a * b for a in self for b in other]
        return Interval(min(corners), max(corners))

    @property
    def fits_int64(self) -> bool:
        return self.low >= -(2**63) and self.high < 2**63


def _in_any_context(atom: Atom) -> Interval:
    """In a descriptor, a symbol that is never negative is a length or a loop index."""
    return Interval(0, SMALL) if atom.nonnegative and not atom.operands else Interval(-(2**63), 2**63 - 1)


def interval(dim: Dim, of_atom: Callable[[Atom], Interval] = _in_any_context) -> Interval:
    """Constant bounds on the exact value of `dim`, from bounds on its atoms."""
    low = high = 0
    for atoms, n in terms_of(dim):
        term = Interval(n, n)
        for atom in atoms:
            term = term.times(of_atom(atom))
        low, high = low + term.low, high + term.high
    return Interval(low, high)


def evaluate(dim: Dim, of_atom: Callable[[Atom], D]) -> D | int:
    """The value of `dim`, given a number or a polynomial for each atom."""
    terms: list[Any] = [n * math.prod(map(of_atom, atoms)) for atoms, n in terms_of(dim)]
    total: D | int = sum(terms)
    return total


def substitute(dim: Dim, symbol: Dim, replacement: Dim) -> Dim:
    """`dim` with a polynomial in the place of a symbol. It stays as it is inside the operands of other atoms."""

    def factor(atom: Atom) -> Dim:
        alone = Size(frozenset([((atom,), 1)]))
        return replacement if alone == symbol else alone

    return evaluate(dim, factor)


def at_least_zero(dim: Dim) -> Dim:
    if is_nonnegative(dim):
        return dim
    return 0 if is_nonnegative(-dim) else function_of("max", dim, 0)


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """`dividend // divisor`, cancelled where a positive integer divides every term."""
    if isinstance(divisor, int) and divisor > 0:
        if isinstance(dividend, int):
            return dividend // divisor
        if all(n % divisor == 0 for _, n in dividend.terms):
            return _collect((monomial, n // divisor) for monomial, n in dividend.terms)
    return function_of("div", dividend, divisor, nonnegative=is_nonnegative(dividend) and is_nonnegative(divisor))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def same(a: Dim, b: Dim) -> bool | None:
    """Whether two sizes are equal; None if only the running program can tell."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return True if a == b else None


def is_static(shape: Shape) -> bool:
    return all(isinstance(dim, int) for dim in shape)
