"""Range analysis: proves inequalities between polynomials, from what is known of their atoms.

The prover eliminates one atom at a time, replacing it by the bound that is worst for the claim. With `0 <= i < n` and
`0 <= j <= i`, the claim `n - 1 - j >= 0` becomes `n - 1 - i >= 0`, and then `0 >= 0`. It is sound and incomplete: False
means "not proved".

Every atom is an int64. A polynomial means its exact value, which machine arithmetic gives only if it `is_exact`.
The atoms `max(a, b)` and `min(a, b)` are taken of the int64 values of their operands.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir import Dim, Size, sizes
from ..ir.sizes import SMALL, Atom, Interval, atom_of, atoms_of, terms_of

_INT64 = 2**63
_MOST_STEPS = 48  # A check at run time costs less than a long search.


class _Bounds(NamedTuple):
    lower: tuple[Dim, ...] = ()
    upper: tuple[Dim, ...] = ()
    is_small: bool = False


class _Summary(NamedTuple):
    """What follows about an atom from all the assumptions."""

    level: int  # higher than that of any atom in its bounds; 0 if only its sign is known
    interval: Interval
    lower: tuple[Dim, ...] = ()
    upper: tuple[Dim, ...] = ()
    cases: tuple[Dim, ...] = ()  # it equals one of these


def is_multiple(dim: Dim, factor: int) -> bool:
    return all(n % factor == 0 for _, n in terms_of(dim))


class Ranges:
    """The assumptions that hold at one place in a program, and the proofs that follow from them."""

    def __init__(self) -> None:
        self._bounds: dict[Atom, _Bounds] = {}
        self._history: list[tuple[Atom, _Bounds]] = []  # for `scope` to undo
        self._summaries: dict[Atom, _Summary] = {}
        self._steps_left = 0

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what is assumed inside."""
        mark = len(self._history)
        try:
            yield
        finally:
            while len(self._history) > mark:
                self._set_bounds(*self._history.pop())

    # Assumptions

    def assume(self, dim: Dim, *, lower: Iterable[Dim] = (), upper: Iterable[Dim] = (), small: bool = False) -> None:
        """Add inclusive bounds to a lone atom, or with `small` say that its magnitude is at most `SMALL`."""
        atom = atom_of(dim)
        if atom is None:
            raise ValueError(f"only a lone atom can have bounds, not {dim}")
        old = self._bounds.get(atom, _Bounds())
        new = _Bounds(_union(old.lower, lower), _union(old.upper, upper), old.is_small or small)
        if new != old:
            self._history.append((atom, old))
            self._set_bounds(atom, new)

    def assume_index(self, counter: Dim, limit: Dim) -> None:
        """`counter` is the index of a running loop, which makes at most `limit` iterations."""
        atom = atom_of(limit)
        if atom and atom.name == "max" and atom.operands[1] == 0 and self._cannot_wrap_up(_operands(atom)[0]):
            limit = _operands(atom)[0]  # Inside the loop, the limit is positive.
        self.assume(counter, lower=[0], upper=[limit - 1] if self._cannot_wrap_up(limit) else [], small=True)

    def _cannot_wrap_up(self, dim: Dim) -> bool:
        """Whether int64 arithmetic gives at most the exact value of `dim`."""
        return self.interval(dim).low >= -_INT64

    def _set_bounds(self, atom: Atom, bounds: _Bounds) -> None:
        self._bounds[atom] = bounds
        if atom in self._summaries:
            self._summaries.clear()

    # Questions

    def proves(self, nonnegative: Dim) -> bool:
        """Whether the exact value of a polynomial is proved to be at least 0."""
        self._steps_left = _MOST_STEPS
        return self._search(nonnegative)

    def holds(self, nonnegative: Dim) -> bool:
        """`proves`, for the value that int64 arithmetic gives, which may have wrapped."""
        return self.is_exact(nonnegative) and self.proves(nonnegative)

    def interval(self, dim: Dim) -> Interval:
        """Constant bounds on the exact value of `dim`."""
        return sizes.interval(dim, lambda atom: self._summary(atom).interval)

    def cannot_overflow(self, dim: Dim) -> bool:
        """Whether `dim` is so far from the limits of int64 that the sum or difference of two such fits too."""
        return max(map(abs, self.interval(dim))) < _INT64 // 2

    def is_exact(self, dim: Dim) -> bool:
        """Whether int64 arithmetic gives the exact value of `dim`."""
        return self.interval(dim).fits_int64

    def maximum(self, a: Dim, b: Dim) -> Dim:
        """The larger of two int64 values: one of them if that is decided, else a `max` atom."""
        if order := self._ordered(a, b):
            return order[1]
        return sizes.function_of("max", a, b, nonnegative=self.holds(a) or self.holds(b))

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """The smaller of two int64 values: one of them if that is decided, else a `min` atom."""
        if order := self._ordered(a, b):
            return order[0]
        return sizes.function_of("min", a, b, nonnegative=self.holds(a) and self.holds(b))

    def _ordered(self, a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
        if a != b and not (self.is_exact(a) and self.is_exact(b)):
            return None
        return (b, a) if self.proves(a - b) else (a, b) if self.proves(b - a) else None

    # The prover

    def _search(self, claim: Dim) -> bool:
        if sizes.is_nonnegative(claim):
            return True
        if isinstance(claim, int):
            return False
        self._steps_left -= 1
        atom = self._next_to_eliminate(claim) if self._steps_left > 0 else None
        if atom is None:
            return False
        known, (slope, rest) = self._summary(atom), _linear_in(atom, claim)

        def at(bounds: Iterable[Dim]) -> Iterator[bool]:
            return (self._search(rest + slope * bound) for bound in bounds)

        if self._search(slope):
            is_proved, covers_cases = any(at(known.lower)), atom.name == "max"
        elif self._search(-slope):
            is_proved, covers_cases = any(at(known.upper)), atom.name == "min"
        else:  # A line is least at one of its ends.
            is_proved, covers_cases = any(at(known.lower)) and any(at(known.upper)), False
        return is_proved or (bool(known.cases) and not covers_cases and all(at(known.cases)))

    def _next_to_eliminate(self, claim: Dim) -> Atom | None:
        """The atom of the highest level, since no other atom's bounds can bring it back."""
        linear = [atom for atoms, _ in terms_of(claim) for atom in atoms if atoms.count(atom) == 1]
        bounded = [atom for atom in linear if self._summary(atom).level]
        return max(bounded, key=lambda atom: (self._summary(atom).level, atom.name), default=None)

    def _summary(self, atom: Atom) -> _Summary:
        if (found := self._summaries.get(atom)) is None:
            # Bounds may go round in a circle, and then meet this first entry.
            self._summaries[atom] = _Summary(0, Interval(0 if atom.nonnegative else -_INT64, _INT64 - 1))
            found = self._summaries[atom] = self._summarise(atom)
        return found

    def _summarise(self, atom: Atom) -> _Summary:
        lower, upper, is_small = self._bounds.get(atom, _Bounds())
        low, high = (-SMALL, SMALL) if is_small else (-_INT64, _INT64 - 1)
        cases: tuple[Dim, ...] = ()
        if atom.name in ("max", "min"):
            exact = tuple(filter(self.is_exact, _operands(atom)))
            lower, upper = (_union(lower, exact), upper) if atom.name == "max" else (lower, _union(upper, exact))
            cases = exact if len(exact) == len(atom.operands) else ()
        if cases:
            ends = [end for case in cases for end in self.interval(case)]
            low, high = max(low, min(ends)), min(high, max(ends))
        level = 1 + max((self._summary(x).level for x in atoms_of(*lower, *upper)), default=0) if lower or upper else 0
        if atom.nonnegative and not any(map(sizes.is_nonnegative, lower)):
            lower = (*lower, 0)
        low = max([low, *(self.interval(bound).low for bound in lower)])
        high = min([high, *(self.interval(bound).high for bound in upper)])
        return _Summary(level, Interval(low, high), lower, upper, cases)


def _union(some: Iterable[Dim], others: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(dict.fromkeys([*some, *others]))


def _operands(atom: Atom) -> list[Dim]:
    return [operand or 0 for operand in atom.operands]


def _linear_in(atom: Atom, dim: Dim) -> tuple[Dim, Dim]:
    """`slope` and `rest`, where `dim` is `slope * atom + rest`. Higher powers stay in the rest."""
    slope = {(tuple(x for x in atoms if x != atom), n) for atoms, n in terms_of(dim) if atoms.count(atom) == 1}
    return _from_terms(slope), _from_terms({term for term in terms_of(dim) if term[0].count(atom) != 1})


def _from_terms(terms: set[tuple[sizes.Monomial, int]]) -> Dim:
    return Size(frozenset(terms)) if any(atoms for atoms, _ in terms) else sum(n for _, n in terms)
