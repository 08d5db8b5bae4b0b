"""The cost model: likely sizes, bytes and work. They are guesses, for choices that affect only speed and memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir import Descriptor, Dim, Shape
from ..ir.sizes import Atom, atoms_of, evaluate


def _slice_length(n: int, start: int | None, stop: int | None, step: int | None) -> int:
    return len(range(n)[start : stop : step or 1])


_FUNCTIONS: dict[str, Callable[..., int]] = {"max": max, "min": min, "slice": _slice_length}


class Guess(NamedTuple):
    """What to take for a size that only the running program knows, and for the length of such a slice."""

    size: int = 256
    slice: int = 256


_USUAL = Guess()


def likely_size(dim: Dim, guess: Guess = _USUAL) -> int:
    """The likely magnitude of a size."""
    if isinstance(dim, int):
        return dim
    terms = [n * math.prod(_likely_atom(atom, guess) for atom in atoms) for atoms, n in dim.terms]
    return max(sum(terms), max(map(abs, terms)) // 2, 1)  # Two unknown sizes seldom cancel.


@functools.lru_cache(maxsize=4096)
def _likely_atom(atom: Atom, guess: Guess) -> int:
    if atom.name in ("min", "max"):
        return _FUNCTIONS[atom.name](likely_size(operand or 0, guess) for operand in atom.operands)
    return guess.slice if atom.name == "slice" else guess.size


def likely_elements(shape: Shape, guess: Guess = _USUAL) -> int:
    return math.prod(likely_size(dim, guess) for dim in shape)


def likely_selected(key: Sequence[Any], shape: Shape, guess: Guess = _USUAL) -> int:
    """The likely number of elements that a key selects. The bounds of its slices must be numbers."""
    pairs = zip((entry for entry in key if entry is not None), shape, strict=True)
    return math.prod(_slice_length(likely_size(dim, guess), *entry) for entry, dim in pairs if type(entry) is tuple)


def selects_most(key: Sequence[Any], shape: Shape, guess: Guess = _USUAL) -> bool:
    """Whether such a key is likely to select more than half of an array."""
    return 2 * likely_selected(key, shape, guess) > likely_elements(shape, guess)


def likely_bytes(type: Descriptor, guess: Guess = _USUAL) -> int:
    """The likely memory of an array, or of one item of a tensor array."""
    return type.dtype.itemsize * likely_elements(type.shape, guess)


def grows_as_fast(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is at least `other`, when any one of the unknown sizes in `other` is far larger than the rest."""
    unknowns = _unknowns(other)
    samples = [dict.fromkeys(unknowns, 2**6) | {large: 2**20} for large in unknowns] or [{}]
    return _unknowns(dim) <= unknowns and all(_evaluate(dim - other, sample) >= 0 for sample in samples)


def _unknowns(dim: Dim) -> set[Atom]:
    atoms = atoms_of(dim)
    inner = (_unknowns(operand or 0) for atom in atoms if atom.name in _FUNCTIONS for operand in atom.operands)
    return {atom for atom in atoms if atom.name not in _FUNCTIONS}.union(*inner)


def _evaluate(dim: Dim, sample: dict[Atom, int]) -> int:
    def number(atom: Atom) -> int:
        if atom in sample:
            return sample[atom]
        return _FUNCTIONS[atom.name](*(operand and _evaluate(operand, sample) for operand in atom.operands))

    return evaluate(dim, number)
