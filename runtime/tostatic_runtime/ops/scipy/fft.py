"""`scipy.fft`: NumPy's transforms, with SciPy's arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..numpy.basics import asarray, astype, require, store
from ..numpy.fft import FROM_HALF, Length, lengths_from, over
from ..operands.dispatch import NotComposed, composes
from ..primitives.generic import call_generic


def _transformed(name: str, x: Any, lengths: Sequence[Length], norm: Any, overwrite_x: Any, workers: Any) -> Any:
    """The program's own threads take the place of the `workers`."""
    is_plain = workers is None or (isinstance(workers, int) and workers != 0 and workers >= -(os.cpu_count() or 1))
    overwrites = bool(overwrite_x) and name in ("fft", "ifft") and x.dtype.kind == "c"
    if not is_plain or (overwrites and any(n is not None for n, _ in lengths)):
        raise NotComposed
    result = over(name, astype(x, np.float32) if x.dtype == np.float16 else x, lengths, norm)
    return store(x, result) if overwrites else result


def _distinct(axes: Any, ndim: int) -> tuple[int, ...]:
    try:
        return normalize_axis_tuple(axes, ndim)
    except np.exceptions.AxisError:
        raise ValueError("axes exceeds dimensionality of input") from None


def _on_one_axis(name: str) -> Callable[..., Any]:
    def transform(
        x: Any, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: Any = False, workers: Any = None
    ) -> Any:
        x = asarray(x)
        require(-x.ndim <= axis < x.ndim, IndexError, "tuple index out of range")
        return _transformed(name, x, [(n, axis)], norm, overwrite_x, workers)

    return transform


def _on_many_axes(name: str, default_axes: tuple[int, ...] | None) -> Callable[..., Any]:
    def transform(
        x: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, overwrite_x: Any = False, workers: Any = None
    ) -> Any:
        x = asarray(x)
        s = s if s is None else list(s) if np.iterable(s) else [s]
        axes = _distinct(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes, x.ndim)
        lengths = [(None, axis) for axis in axes] if s is None else lengths_from(x, s, axes)
        if s is None and axes and name in FROM_HALF:  # one frequency gives one point here, and is an error elsewhere
            lengths[-1] = x.shape[axes[-1]] * 2 - 2 + (x.shape[axes[-1]] == 1), axes[-1]
        return _transformed(name, x, lengths, norm, overwrite_x, workers)

    return transform


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    composes(f"scipy.fft.{_name}")(_on_one_axis(_name))
    composes(f"scipy.fft.{_name}2")(_on_many_axes(_name, (-2, -1)))
    composes(f"scipy.fft.{_name}n")(_on_many_axes(_name, None))


def _fast_length(name: str) -> Callable[..., Any]:
    """SciPy memoises it, but the cache is not the user's, and no answer depends on it."""
    return lambda *args, **kwargs: call_generic(getattr(sys.modules["scipy.fft"], name), args, kwargs)


for _name in ("next_fast_len", "prev_fast_len"):
    composes(f"scipy.fft.{_name}")(_fast_length(_name))
