"""Gradients through the phases of complex eigenvectors and singular vectors.

Mathematics leaves each phase free, and LAPACK chooses it so that one element of the vector, its *pivot*, is real.
The usual formulas hold the phase still instead. The functions here add what LAPACK's choice contributes, so the
gradient of `vectors[1, 0].imag` is right too. For a loss that no phase can change they add nothing.

Where a pivot is next to zero its phase is an accident of rounding, and a loss that depends on it has the gradient NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .indexing import positions
from .parts import from_parts


def _tolerance(x: Any) -> float:
    return float(np.sqrt(np.finfo(x.dtype).eps))


def phase_slopes(vectors: Any, g: Any) -> Any:
    """A row with the slope of the loss as each column turns, from the gradient `g` of the columns."""
    return np.sum(np.imag(np.conjugate(vectors) * g), axis=-2, keepdims=True)


def slopes_over(slopes: Any, divisors: Any, is_firm: Any, g: Any) -> Any:
    """`1j * slopes / divisors`. Unless a divisor `is_firm` that is NaN, or 0 if the slope is rounding error in `g`."""
    noise = np.max(np.abs(g), axis=(-2, -1), keepdims=True, initial=0) * _tolerance(g)
    otherwise = np.where(np.abs(slopes) <= noise, slopes.dtype.type(0), slopes.dtype.type(np.nan))
    return from_parts(0, np.where(is_firm, slopes / np.where(is_firm, divisors, 1), otherwise))


def _pivot_gradient(slopes: Any, pivots: Any, g: Any, length: Any = 1) -> Any:
    """What the row of pivots gains: giving one an imaginary part turns its whole vector back."""
    size = np.abs(pivots.real)
    is_firm = (size > length * _tolerance(g)) & (np.abs(pivots.imag) <= size * _tolerance(g))
    return -slopes_over(slopes, pivots.real, is_firm, g)


def _is_edge_row(x: Any, *, first: bool) -> Any:
    """A column that marks the first or the last row of each matrix."""
    return positions(x.shape[-2], 0, 2) == (0 if first else x.shape[-2] - 1)


def for_eigenvectors(g: Any, vectors: Any, *, lower: bool) -> Any:
    """`g` with the part of the phases. The pivots are the first row, or the last if the upper triangle is read."""
    pivots = vectors[..., :1, :] if lower else vectors[..., -1:, :]
    length = np.max(np.abs(vectors), axis=-2, keepdims=True, initial=0)
    return np.where(_is_edge_row(g, first=lower), g + _pivot_gradient(phase_slopes(vectors, g), pivots, g, length), g)


def for_pencil(g: Any, vectors: Any, b: Any) -> tuple[Any, Any]:
    """The same for `a v = w b v` by lower triangles, whose pivots are `(b @ vectors)[0]`. Also what `b` gains."""
    is_edge, scale = _is_edge_row(b, first=True), np.sqrt(b[:1, :1].real)
    weights = np.where(is_edge, scale, b[:, :1] / scale)
    gained = _pivot_gradient(phase_slopes(vectors, g), np.conjugate(weights).mT @ vectors, g)
    return g + weights * gained, np.where(is_edge.mT, -(vectors @ gained.mT) / scale, 0)


def for_singular_vectors(for_u: Any, for_v: Any, u: Any, v: Any) -> tuple[Any, Any]:
    """Both gradients with the part of the phases, which `u` and `v` share. The pivots are the shorter's first row."""
    is_wide = u.shape[-2] < v.shape[-2]
    slopes, pivots = phase_slopes(u, for_u) + phase_slopes(v, for_v), np.where(is_wide, u[..., :1, :], v[..., :1, :])
    gained = _pivot_gradient(slopes, pivots, np.concatenate([for_u, for_v], axis=-2))
    return (
        np.where(_is_edge_row(u, first=True) & is_wide, for_u + gained, for_u),
        np.where(_is_edge_row(v, first=True) & np.logical_not(is_wide), for_v + gained, for_v),
    )
