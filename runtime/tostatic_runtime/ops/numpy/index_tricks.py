"""The objects of NumPy that build an array from a subscript: `r_`, `c_`, `mgrid` and `ogrid`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ..operands.dispatch import composes
from .basics import astype, operand, result_type, with_rank
from .creation import arange, linspace
from .joining import concatenate
from .selecting import meshgrid


def _range(part: slice) -> Any:
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return linspace(start, part.stop, int(abs(part.step)))
    return arange(start, part.stop, part.step)


def _items(key: Any) -> list[Any]:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise UnsupportedError("A string directive in `np.r_` or `np.c_` is not supported.", "use `np.concatenate`.")
    items = [_range(part) if isinstance(part, slice) else operand(part) for part in parts]
    return [with_rank(astype(x, result_type(*items)), 1) for x in items]


@composes(np.r_.__getitem__)
def _rows(key: Any, /) -> Any:
    return concatenate(_items(key))


@composes(np.c_.__getitem__)
def _columns(key: Any, /) -> Any:
    return concatenate([x[:, None] if x.ndim == 1 else x for x in _items(key)], -1)


def _grid_lines(key: tuple[slice, ...]) -> list[Any]:
    """They have the type that all the bounds come to, which may be narrower than that of `arange`."""
    bounds = (x for part in key for x in (part.start, part.stop, part.step) if x is not None)
    dtype = result_type(0, *(abs(x) if isinstance(x, complex) else operand(x) for x in bounds))
    return [astype(_range(part), dtype) for part in key]


@composes(np.mgrid.__getitem__)
def _dense_grid(key: Any, /) -> Any:
    return np.stack(meshgrid(*_grid_lines(key), indexing="ij")) if isinstance(key, tuple) else _range(key)


@composes(np.ogrid.__getitem__)
def _open_grid(key: Any, /) -> Any:
    return meshgrid(*_grid_lines(key), indexing="ij", sparse=True) if isinstance(key, tuple) else _range(key)
