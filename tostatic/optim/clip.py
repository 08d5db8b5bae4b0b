"""Gradient clipping."""

from __future__ import annotations

from typing import Any

import numpy as np


class ClipGradByGlobalNorm:
    """For an optimiser's `grad_clip`: scales all gradients down together, to a joint norm of at most `clip_norm`."""

    def __init__(self, clip_norm: float) -> None:
        if not clip_norm > 0:
            raise ValueError(f"clip_norm must be positive, not {clip_norm}")
        self.clip_norm = float(clip_norm)

    def __call__(self, grads: list[Any]) -> list[Any]:
        """The scaled gradients. A parameter without one has None, here and in the result."""
        squares = np.float64(0)
        for g in grads:
            if g is not None:
                squares = squares + np.sum(np.square(at_least_float32(np.abs(g) if g.dtype.kind == "c" else g)))
        scale = self.clip_norm / np.maximum(np.sqrt(squares), self.clip_norm)
        return [None if g is None else at_least_float32(g) * scale.astype(working_dtype(g)) for g in grads]


def working_dtype(x: Any) -> Any:
    """float16 is too coarse for the arithmetic of an update."""
    return np.promote_types(x.dtype, np.float32)


def at_least_float32(x: Any) -> Any:
    return x if x.dtype == working_dtype(x) else x.astype(working_dtype(x))
