"""Cotangents: the gradients found so far, each with its live bit and its mask.

A gradient that no path reached is not the same as a zero one: the ops behind it must be skipped, or an unused
`sqrt(0)` would give NaN. Where only the running program knows, the gradient carries booleans, and is live if any
holds. A dead one still holds real zeros, so it can be added to. A tensor array's gradient is always live, and
has empty slots instead.

A mask says the same element by element (see `ops.backward.masks`). That of a dead gradient is all False. That of a
tensor array is a tensor array with the same slots filled.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir import BOOL, Kind, Value
from ...ops.backward.gradients import add_gradient, zeros_like
from ...ops.primitives.conversion import cast
from ...ops.primitives.shapes import filled
from ...ops.staging.symbolic import Symbolic
from . import lists
from .builder import BackwardBuilder
from .coverage import UsedPart, is_whole

Live = tuple[Value, ...]
ALWAYS: Live = ()
_MOST_PARTS = 16  # of one gradient that are remembered, or an unrolled loop would take quadratic time


@dataclass(frozen=True)
class Cotangent:
    value: Value
    live: Live = ALWAYS
    used: Value | None = None  # None if every element is, whenever it is live
    parts: tuple[UsedPart, ...] = ()  # those that are known to be used whenever it is live


class CotangentForm(NamedTuple):
    """What a gradient needs beside its value, to pass through the edge of a block."""

    bit: bool = False
    mask: bool = False


def either(*lives: Live) -> Live:
    return ALWAYS if ALWAYS in lives else tuple(dict.fromkeys(bit for live in lives for bit in live))


def is_masked(*cotangents: Cotangent | None) -> bool:
    return any(cotangent and cotangent.used for cotangent in cotangents)


def widen_forms(forms: dict[Value, CotangentForm], found: dict[Value, Cotangent | None]) -> bool:
    """Widen `forms` to hold what was found, and say whether they had to be."""
    before = dict(forms)
    for primal, cotangent in found.items():
        uncertain = primal.type.kind is not Kind.LIST and (cotangent is None or cotangent.live != ALWAYS)
        form = forms.get(primal, CotangentForm())
        forms[primal] = CotangentForm(form.bit or uncertain, form.mask or is_masked(cotangent))
    return forms != before


class Cotangents:
    """Maps forward values to their gradients, and builds the ops that combine them."""

    def __init__(self, builder: BackwardBuilder, known: dict[Value, Cotangent] | None = None) -> None:
        self.builder, self.known = builder, dict(known or {})
        self.stacked: set[Value] = set()  # the tensor arrays whose gradients are sure to have no empty slot

    def __iter__(self) -> Iterator[Value]:
        return iter(self.known)

    def get(self, primal: Value) -> Cotangent | None:
        return self.known.get(primal)

    def add(
        self, primal: Value, contribution: Any, live: Live = ALWAYS, used: Any = None, part: UsedPart | None = None
    ) -> None:
        """`used` is the mask of the contribution, and `part` what that is known to hold."""
        contribution, used = (Symbolic(x) if isinstance(x, Value) else x for x in (contribution, used))
        old = self.known.get(primal)
        if primal.type.kind is Kind.LIST:
            self.known[primal] = self._added_to_list(primal, old, contribution, used)
            return
        value = self.normalized(add_gradient(Symbolic(old.value) if old else None, contribution))
        joined = either(old.live, live) if old else live
        terms = [(live, used, (part,) if part else ()), *([(old.live, old.used, old.parts)] if old else [])]
        whole = [bits for bits, mask, _ in terms if mask is None]
        parts = tuple(each for bits, _, known in terms if set(bits) == set(joined) for each in known)[:_MOST_PARTS]
        if (whole and set(either(*whole)) == set(joined)) or is_whole(parts, primal.type.shape):
            self.known[primal] = Cotangent(value, joined)
            return
        used = Symbolic(self.mask(primal, Cotangent(value, live))) if used is None else used
        mask = add_gradient(Symbolic(self.mask(primal, old)) if old else None, used)
        self.known[primal] = Cotangent(value, joined, self.normalized(mask), parts)

    def _added_to_list(self, primal: Value, old: Cotangent | None, contribution: Any, used: Any) -> Cotangent:
        value = lists.add(self.builder, Symbolic(self.data(primal, old)) if old else None, contribution, primal.type)
        if used is None and not is_masked(old):
            return Cotangent(value.value)
        used = lists.all_used(self.builder, contribution) if used is None else used
        total = Symbolic(self.mask(primal, old)) if old else None
        return Cotangent(value.value, used=lists.add(self.builder, total, used, primal.type.but(dtype=BOOL)).value)

    def normalized(self, gradient: Any) -> Value:
        """A gradient without axes is a NumPy scalar, so that any two paths agree in kind."""
        value = self.builder.lift(gradient)
        if value.type.shape or value.type.kind is Kind.SCALAR:
            return value
        return self.builder.lift(cast(value, dtype=value.type.dtype, kind=Kind.SCALAR))

    def data(self, primal: Value, cotangent: Cotangent | None) -> Value:
        """The gradient's value, or the zero that stands for none."""
        if cotangent:
            return cotangent.value
        if primal.type.kind is Kind.LIST:
            return lists.empty(primal.type).value
        return self.normalized(zeros_like(Symbolic(primal)))

    def bit(self, cotangent: Cotangent | None) -> Value:
        """The gradient's live bit as one value."""
        if cotangent is None or cotangent.live == ALWAYS:
            return self.builder.const(cotangent is not None)
        return self.builder.lift(functools.reduce(lambda a, b: a | b, map(Symbolic, cotangent.live)))

    def mask(self, primal: Value, cotangent: Cotangent | None) -> Value:
        """The gradient's mask, made now if it has none."""
        if cotangent and cotangent.used:
            return cotangent.used
        like = Symbolic(cotangent.value if cotangent else primal)
        if primal.type.kind is not Kind.LIST:
            return self.normalized(filled(Symbolic(self.bit(cotangent)), BOOL, like.shape))
        return (lists.all_used(self.builder, like) if cotangent else lists.empty(like.type.but(dtype=BOOL))).value

    def pack(self, primal: Value, cotangent: Cotangent | None, form: CotangentForm) -> list[Value]:
        """The values that stand for a gradient among the yields or the carries of a block."""
        bit = [self.bit(cotangent)] if form.bit else []
        return [self.data(primal, cotangent), *bit, *([self.mask(primal, cotangent)] if form.mask else [])]


def unpack(values: Sequence[Value], forms: dict[Value, CotangentForm]) -> dict[Value, Cotangent]:
    """The inverse of `pack`, for several gradients in a row."""
    row = iter(values)
    return {
        primal: Cotangent(next(row), (next(row),) if form.bit else ALWAYS, next(row) if form.mask else None)
        for primal, form in forms.items()
    }
