"""Trial calls, which ask NumPy about a traced call by making it on sample data.

Each caller chooses its own samples, since they depend on the question: a result's type, its layout, or an error.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import DType, run_quietly

MOST_AXES = 8  # past which even a sample with short axes is large


def trial_call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it outside any trace that is open, and show none of its warnings."""
    with warnings.catch_warnings(action="ignore"):
        return run_quietly(fn, *args, **kwargs)


def sample_numbers(shape: tuple[int, ...], dtype: DType, style: int, rng: np.random.Generator) -> Any:
    if dtype.kind in "biu":
        numbers = rng.integers(0, 2, shape) if style == 0 and shape else np.full(shape, (2, 1, 0, 2)[style])
        return numbers.astype(dtype)
    data = rng.uniform(0.1, 0.9, shape)
    if style == 1 and len(shape) > 1 and shape[-1] == shape[-2]:
        return (data @ data.mT + np.eye(shape[-1])).astype(dtype)
    return (np.sort(data) if style and shape else data).astype(dtype)
