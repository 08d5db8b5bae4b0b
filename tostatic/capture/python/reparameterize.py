"""Draws whose parameters need a gradient: the same numbers, as a standard draw that is shifted and scaled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.eager import grad_enabled

from ..control.branches import require
from ..state.arrays import Traced

# The parameters of each, with the values that make it standard. None marks one that is left to the draw.
_SHIFTED: dict[str, float | None] = {"loc": 0.0, "scale": 1.0}
_FAMILIES: dict[str, dict[str, float | None]] = {
    **dict.fromkeys(["normal", "laplace", "logistic", "gumbel"], _SHIFTED),
    "uniform": {"low": 0.0, "high": 1.0},
    "exponential": {"scale": 1.0},
    "rayleigh": {"scale": 1.0},
    "gamma": {"shape": None, "scale": 1.0},
}


def reparameterized(draw: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if this draw needs no such treatment, or has none."""
    standard = _FAMILIES.get(name, {})
    given = {**standard, **dict(zip([*standard, "size"], args, strict=False)), **kwargs}
    moved = {key: given[key] for key, default in standard.items() if default is not None}
    if not grad_enabled() or all(not isinstance(x, Traced) or x.stop_gradient for x in moved.values()):
        return None
    size = given.get("size")
    if size is None:
        size = ops.call_numpy(np.broadcast_arrays, [given[key] for key in standard], {})[0].shape or None
    unit = draw(*(given[key] if default is None else default for key, default in standard.items()), size)
    low = moved.get("loc", moved.get("low", 0.0))
    scale = moved["high"] - low if "high" in moved else moved["scale"]
    if "scale" in moved:
        require(~ops.call_numpy(np.any, (ops.call_numpy(np.less, (scale, 0), {}),), {}), ValueError, "scale < 0")
    result = (
        ops.call_numpy(np.asarray, (low, np.float64), {}) + ops.call_numpy(np.asarray, (scale, np.float64), {}) * unit
    )
    return ops.call_numpy(float, (result,), {}) if size is None else result
