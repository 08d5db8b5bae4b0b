"""The gradients found so far, each with its live bit.

A gradient that no path reached is not the same as a zero one: the ops behind it must be skipped, or an unused
`sqrt(0)` would give NaN. Where only the running program knows, the gradient carries booleans, and is live if any
holds. A dead one still holds real zeros, so it can be added to. A tensor array's gradient is always live, and
has empty slots instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import Kind, Value
from ..ops.conversion import cast
from ..ops.gradients import add_gradient, zeros_like
from ..ops.symbolic import Symbolic
from . import lists
from .residuals import Backward

Live = tuple[Value, ...]
ALWAYS: Live = ()


@dataclass(frozen=True)
class Cotangent:
    value: Value
    live: Live = ALWAYS


def either(*lives: Live) -> Live:
    return ALWAYS if ALWAYS in lives else tuple(dict.fromkeys(bit for live in lives for bit in live))


class Cotangents:
    """Maps forward values to their gradients, and builds the ops that combine them."""

    def __init__(self, builder: Backward, known: dict[Value, Cotangent] | None = None) -> None:
        self.builder, self.known = builder, dict(known or {})

    def __iter__(self) -> Iterator[Value]:
        return iter(self.known)

    def get(self, primal: Value) -> Cotangent | None:
        return self.known.get(primal)

    def add(self, primal: Value, contribution: Any, live: Live = ALWAYS) -> None:
        old = self.known.get(primal)
        total = Symbolic(old.value) if old else None
        if isinstance(contribution, Value):
            contribution = Symbolic(contribution)
        if primal.type.kind is Kind.LIST:
            self.known[primal] = Cotangent(lists.add(self.builder, primal, total, contribution).value)
        else:
            value = self.normalized(add_gradient(total, contribution))
            self.known[primal] = Cotangent(value, either(old.live, live) if old else live)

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
            return lists.empty(primal).value
        return self.normalized(zeros_like(Symbolic(primal)))

    def bit(self, cotangent: Cotangent | None) -> Value:
        """The gradient's live bit as one value."""
        if cotangent is None or cotangent.live == ALWAYS:
            return self.builder.const(cotangent is not None)
        return self.builder.lift(functools.reduce(lambda a, b: a | b, map(Symbolic, cotangent.live)))
