"""Sample arguments for a draw: real values that a distribution is likely to accept in the place of traced ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import Kind, conform

from ..state.arrays import Traced

_USUAL_SIZE = 40
_MOST_ELEMENTS = 10_000_000
_MOST_GUESSES = 64


def sample_arguments(leaves: Sequence[Any]) -> Iterator[list[list[Any]]]:
    """Attempts, in the order to try them. Each is one or two copies of `leaves` with samples for the traced ones.

    Two copies differ in every unknown size and integer. Where only one value will do, as for the length of `p` in
    `choice(3, p=p)`, it is guessed from the other arguments, and the attempt is a single copy.
    """
    fixed = sorted({1, *(n for leaf in leaves for n in _fixed_numbers(leaf) if n > 0)})
    counts = [int(leaf) for leaf in leaves if isinstance(leaf, int | np.integer) and leaf > 0]
    ample = [n + 1 for n in (fixed[-1], math.prod(counts)) if n >= _USUAL_SIZE]  # to draw from without replacement
    for size, style in itertools.product(dict.fromkeys([_USUAL_SIZE, *ample]), range(4)):
        yield from _sampled(leaves, [_varied(leaves, style, size, round) for round in range(2)], style > 0)
    unknowns = list(_varied(leaves, 0, _USUAL_SIZE, 0))
    for guess in itertools.islice(itertools.product(fixed, repeat=len(unknowns)), _MOST_GUESSES):
        for are_probabilities in (False, True):
            yield from _sampled(leaves, [dict(zip(unknowns, guess, strict=True))], are_probabilities)


def _fixed_numbers(leaf: Any) -> list[int]:
    shape = leaf.type.shape if isinstance(leaf, Traced) else leaf.shape if isinstance(leaf, np.ndarray) else ()
    return [int(n) for n in (leaf, *shape) if isinstance(n, int | np.integer)]


def _varied(leaves: Sequence[Any], style: int, size: int, round: int) -> dict[Any, int]:
    """A number for each unknown size and integer. By style: rising (0 and 1), large and falling, or all equal."""
    traced = [(position, leaf) for position, leaf in enumerate(leaves) if isinstance(leaf, Traced)]
    numbers: dict[Any, int] = {}
    for n in (n for _, leaf in traced for n in leaf.type.shape if not isinstance(n, int)):
        numbers.setdefault(n, size + round + 2 * len(numbers) * (style < 3))
    by_size = dict(numbers)
    for position, leaf in traced:
        if leaf.dtype.kind in "iu":
            count = 2 + 2 * position if style < 2 else 1000 * (len(leaves) - position) if style == 2 else size
            numbers[position] = by_size.get(leaf.type.known, count + round)
    return numbers


def _sampled(leaves: Sequence[Any], rounds: list[dict[Any, int]], are_probabilities: bool) -> Iterator[list[list[Any]]]:
    """The attempt for these numbers, which are by size or by position. Nothing if it would make up a huge array."""
    shapes = [leaf.type.shape for leaf in leaves if isinstance(leaf, Traced)]
    made_up = (math.prod(rounds[-1][n] for n in shape if not isinstance(n, int)) for shape in shapes)
    if max(made_up, default=0) <= _MOST_ELEMENTS:
        yield [[_sample(leaf, k, numbers, are_probabilities) for k, leaf in enumerate(leaves)] for numbers in rounds]


def _sample(leaf: Any, position: int, numbers: dict[Any, int], are_probabilities: bool) -> Any:
    if not isinstance(leaf, Traced):
        return leaf
    shape = [n if isinstance(n, int) else numbers[n] for n in leaf.type.shape]
    if leaf.dtype.kind in "iu":
        data = np.full(shape, min(numbers[position], np.iinfo(leaf.dtype).max))
    elif not are_probabilities:
        data = np.full(shape, 1.5 + position)
    elif len(shape) == 2 == shape.count(shape[0]):
        data = np.eye(shape[0])
    else:
        data = np.full(shape, 1 / max((shape or [2])[-1], 1))
    return conform(data.astype(leaf.dtype), leaf.kind if leaf.kind is not Kind.LIST else Kind.ARRAY)
