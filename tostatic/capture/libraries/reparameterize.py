"""Reparameterisation: chooses the draws that are staged as arithmetic on a standard draw, to have gradients."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.eager import grad_enabled

from ..joining.patterns import ListSegment
from ..prelude import draws
from ..semantics import sequences
from ..state.arrays import Traced
from ..state.trace import current
from ..state.values import TaggedUnion

Function = Callable[..., Any]

_NUMPY: dict[str, Function] = {
    name: getattr(draws, name)
    for names in (
        ("normal", "laplace", "logistic", "gumbel", "lognormal", "uniform", "triangular", "multivariate_normal"),
        ("exponential", "rayleigh", "gamma", "permutation", "permuted", "choice", "shuffle"),
    )
    for name in names
}
_PYTHON: dict[str, Function] = {
    **{name: getattr(draws, name) for name in ("gauss", "normalvariate", "lognormvariate", "choices", "sample")},
    **{name: getattr(draws, name) for name in ("expovariate", "gammavariate", "weibullvariate")},
    **{name: getattr(draws, f"python_{name}") for name in ("uniform", "triangular", "choice", "shuffle")},
}
# These write to an argument, or give the very objects that they are handed, which one op cannot.
_ALWAYS = (draws.shuffle, draws.permuted, draws.python_shuffle, draws.python_choice, draws.choices, draws.sample)


def reparameterized(cls: type, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function | None:
    """The plain Python form of this method of a generator of this class. None if it needs none, or has none."""
    base = next(base for base in (random.Random, np.random.Generator, np.random.RandomState) if issubclass(cls, base))
    function = (_PYTHON if base is random.Random else _NUMPY).get(name)
    if getattr(cls, name, None) is not getattr(base, name, None):  # a subclass has its own
        return None
    is_needed = function in _ALWAYS or (grad_enabled() and _may_need_gradient([*args, *kwargs.values()]))
    return function if is_needed else None


def _may_need_gradient(value: Any) -> bool:
    if isinstance(value, ListSegment):
        return any(map(current().may_need_gradient, value.columns))
    if isinstance(value, TaggedUnion) or sequences.is_sequence(value):
        return any(map(_may_need_gradient, value.options if isinstance(value, TaggedUnion) else value))
    return isinstance(value, Traced) and current().may_need_gradient(value.value)
