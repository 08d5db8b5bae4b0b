"""One step of SGD with momentum, for many parameters at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import Descriptor, Kind, Op, Schema, array
from ...ir.schema import each, is_flag, same_shapes
from .conversion import cast

# Each parameter's operands: its weights (the master's, if it has one), gradient, velocity, rate and decay coefficient.
_GROUP = 5


def _groups(operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (operands[start : start + _GROUP] for start in range(0, len(operands), _GROUP))


def _step(mu: Any, rescale: Any, *operands: Any, nesterov: bool, decayed: tuple[bool, ...]) -> tuple[Any, ...]:
    results = []
    for group, decays in zip(_groups(operands), decayed, strict=True):
        old_weights, _, old_velocity = group[:3]
        dtype = np.result_type(old_weights.dtype, old_velocity.dtype, np.float32)
        weights, g, velocity, rate, coefficient, factor, scale = (_in(dtype, x) for x in (*group, mu, rescale))
        g = g * scale + coefficient * weights if decays else g * scale
        velocity = factor * velocity + g
        weights = weights - rate * (g + factor * velocity if nesterov else velocity)
        results += [_in(old_weights.dtype, weights), _in(old_velocity.dtype, velocity)]
    return tuple(results)


def _in(dtype: Any, x: Any) -> Any:
    return x if getattr(x, "ndim", 0) and x.dtype == dtype else cast(x, dtype=dtype, kind=Kind.ARRAY)


def _infer(mu: Descriptor, rescale: Descriptor, *operands: Descriptor, **_: Any) -> list[Descriptor]:
    return [array(x.dtype, x.shape) for weights, _, velocity, *_ in _groups(operands) for x in (weights, velocity)]


_SCHEMA = Schema(
    "[bis]{2}(NNN[bis]{2})*",
    {"nesterov": is_flag, "decayed": each(is_flag)},
    holds=lambda mu, rescale, *operands, decayed, **_: len(operands) == _GROUP * len(decayed),
    preconditions=lambda mu, rescale, *xs, **_: [same for group in _groups(xs) for same in same_shapes(*group[:3])],
)

# `merged_momentum(mu, rescale, *groups)` gives each parameter's new weights and new velocity.
merged_momentum = Op("merged_momentum", _step, _infer, decomposition=_step, many=True, schema=_SCHEMA)
