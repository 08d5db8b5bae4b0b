"""`numpy.linalg`."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg._linalg import EighResult, QRResult, SlogdetResult, SVDResult

from ..operands.dispatch import NotComposed, composes
from ..operands.queries import dims_of
from ..primitives import linalg
from ..primitives.indexing import keep_axes
from ..primitives.parts import adjoint, squared_magnitude
from ..primitives.shapes import filled
from .basics import asarray, astype, composed_unless_empty, inexact, named_axes, require, unwrapped
from .creation import eye
from .products import matmul, require_core_match
from .reducing import length, max_, min_, sum_
from .shaping import moveaxis


def _supported(a: Any) -> Any:
    x = inexact(a)
    require(x.dtype.char in "fdFD", TypeError, f"array type {x.dtype} is unsupported in linalg")
    return x


def matrices(a: Any) -> Any:
    x = _supported(a)
    message = f"{x.ndim}-dimensional array given. Array must be at least two-dimensional"
    require(x.ndim >= 2, np.linalg.LinAlgError, message)
    return x


@composes(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    return solve(a, b)


def solve(a: Any, b: Any, **wording: Any) -> Any:
    a, b = matrices(a), _supported(b)
    require(b.ndim, ValueError, "solve: Input operand 1 does not have enough dimensions")
    a, b = (astype(x, np.result_type(a.dtype, b.dtype)) for x in (a, b))
    if b.ndim > 1:
        return linalg.solve(a, b, **wording)
    require(a.shape[-2] == a.shape[-1], np.linalg.LinAlgError, "Last 2 dimensions of the array must be square")
    require_core_match(a.shape[-1], b.shape[0], "solve1", "(m,m),(m)->(m)")
    return linalg.solve(a, keep_axes(b, (1,)), **wording)[..., 0]


inv = composes(np.linalg.inv)(lambda a: linalg.inv(matrices(a)))
det = composes(np.linalg.det)(lambda a: linalg.det(matrices(a)))
composes(np.linalg.slogdet)(lambda a: SlogdetResult(*linalg.slogdet(matrices(a))))


@composes(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    return linalg.cholesky(matrices(a).mT).mT if upper else linalg.cholesky(matrices(a))


def _is_lower(triangle: str) -> bool:
    require(triangle.upper() in ("L", "U"), ValueError, "UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "L"


composes(np.linalg.eigh)(lambda a, UPLO="L": EighResult(*linalg.eigh(matrices(a), lower=_is_lower(UPLO))))
composes(np.linalg.eigvalsh)(lambda a, UPLO="L": linalg.eigvalsh(matrices(a), lower=_is_lower(UPLO)))


@composes(np.linalg.svd)
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    x = matrices(a)
    if compute_uv and full_matrices and dims_of(x)[-1] != dims_of(x)[-2]:
        return SVDResult(*linalg.svd(x, full=True))
    return SVDResult(*linalg.svd(x)) if compute_uv else linalg.svdvals(x)


singular_values = composes(np.linalg.svdvals)(lambda x, /: svd(x, compute_uv=False))


@composes(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r"):
        raise NotComposed
    factors = QRResult(*linalg.qr(matrices(a)))
    return factors.R if mode == "r" else factors


def pseudoinverse(x: Any, cutoff: Any, *, may_truncate: bool = False) -> tuple[Any, Any, Any]:
    """Also the singular values, and which of them count. `may_truncate` if it may cut more than rounding errors."""
    u, s, vh = linalg.svd(x)
    greatest = max_(s, -1, keepdims=True, initial=0)
    large = s > cutoff * greatest
    kept = large[..., None]  # the other vectors are unused, so their singular values may repeat
    scaled = np.where(kept, (1 / np.where(large, s, 1))[..., None] * adjoint(u), 0)
    by_vectors = matmul(adjoint(np.where(kept, vh, 0)), scaled)
    inverse = linalg.as_pseudoinverse(x, by_vectors)
    if may_truncate:  # then it inverts another matrix than `x`, which only the vectors describe
        noise = greatest * (x.shape[-2] + x.shape[-1]) * float(np.finfo(x.dtype).eps)
        inverse = np.where(np.all(large | (s <= noise), -1)[..., None, None], inverse, by_vectors)
    return inverse, s, large


@composes(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None) -> Any:
    x = matrices(a)
    if x.dtype != asarray(a).dtype:
        composed_unless_empty(x.shape[-2] * x.shape[-1], "pinv")
    return pseudoinverse(x, 1e-15 if rcond is None else rcond, may_truncate=rcond is not None)[0]


@composes(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = matrices(a), _supported(b)
    require(a.ndim == 2 and b.ndim in (1, 2), np.linalg.LinAlgError, "Array must be two-dimensional")
    require(a.shape[0] == b.shape[0], np.linalg.LinAlgError, "Incompatible dimensions")
    a, b = (astype(x, np.result_type(a.dtype, b.dtype)) for x in (a, b))
    (m, n), epsilon = a.shape, float(np.finfo(a.dtype).eps)
    cutoff = epsilon * np.maximum(m, n) if rcond is None else np.where(rcond < 0, epsilon, rcond)
    inverse, s, large = pseudoinverse(a, cutoff, may_truncate=rcond is not None)
    solution, rank = matmul(inverse, b), sum_(large)
    squares = np.atleast_1d(sum_(squared_magnitude(b - matmul(a, solution)), 0))
    # NumPy gives no residuals unless the system is overdetermined and of full rank.
    return solution, squares[: ((rank == n) & (m > n)) * squares.shape[0]], astype(rank, np.int32), s


@composes(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    x, n = asarray(a), operator.index(n)
    require(x.ndim >= 2, np.linalg.LinAlgError, "Array must be at least two-dimensional")
    require(x.shape[-1] == x.shape[-2], np.linalg.LinAlgError, "Last 2 dimensions of the array must be square")
    if n <= 1:
        return x if n == 1 else _matrix_power(inv(x), -n) if n else filled(eye(x.shape[-1]), x.dtype, x.shape)
    half = _matrix_power(matmul(x, x), n // 2)
    return matmul(half, x) if n % 2 else half


def _vector_norm(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    if order is None or order == 2:
        return length(x, axes)
    size = np.abs(x)
    if order in (math.inf, -math.inf):
        return max_(size, axes, initial=0) if order > 0 else min_(size, axes)
    if order in (0, 1):
        return sum_(size if order else astype(size != 0, size.dtype), axes)
    total = sum_(size ** float(order), axes)
    powered = np.where(total == 0, 1, total) ** (1 / float(order))
    # A zero with the slope 0, through which the elements are still used.
    return unwrapped(np.where(total == 0, sum_(size, axes) * 0 if order > 0 else math.inf, powered))


def _matrix_norm(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes)
    x = moveaxis(x, axes, (-2, -1))
    if order in (2, -2, "nuc"):
        lengths = singular_values(x)
    elif order in (1, -1, math.inf, -math.inf):
        lengths = sum_(np.abs(x), -2 if abs(order) == 1 else -1)
    else:
        raise ValueError("Invalid norm order for matrices.")
    return sum_(lengths, -1) if order == "nuc" else max_(lengths, -1, initial=0) if order > 0 else min_(lengths, -1)


@composes(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = inexact(x)
    axes = named_axes(axis, x.ndim)
    require(len(axes) in (1, 2) or (axis is None and ord is None), ValueError, "Improper number of dimensions to norm.")
    return keep_axes((_matrix_norm if len(axes) == 2 else _vector_norm)(x, ord, axes), axes if keepdims else ())


@composes(np.linalg.vector_norm)
def _vector_norm_of(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x = inexact(x)
    axes = named_axes(axis, x.ndim)
    return keep_axes(_vector_norm(x, ord, axes), axes if keepdims else ())


composes(np.linalg.matrix_norm)(lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
