"""SciPy's most used functions. They are registered by name, so that nothing here imports SciPy first."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import FLOAT, Op
from ..numpy import algebra
from ..numpy.basics import (
    as_axes,
    as_floats,
    asarray,
    astype,
    copied,
    inexact,
    operand,
    require,
    result_type,
    strong,
    unwrapped,
    with_rank,
    without_gradient,
)
from ..numpy.creation import diagonal_offsets, eye, zeros_like
from ..numpy.pointwise import where
from ..numpy.reducing import all_, length, max_, sum_
from ..numpy.selecting import take
from ..numpy.shaping import broadcast_arrays, conj
from ..numpy.ufuncs import finite_top, log_sum_exp, stand_in
from ..operands.dispatch import NotComposed, composes
from ..operands.queries import dtype_of
from ..primitives import linalg, special
from ..primitives.indexing import keep_axes
from ..primitives.parts import adjoint, from_parts
from ..primitives.shapes import filled, iota
from ..primitives.warning import warn_as


def _ufunc(name: str, formula: Callable[..., Any]) -> None:
    """Register a formula, in the dtype that SciPy would choose. It is for real operands, unless an op says more."""
    codes = "fdFD" if isinstance(formula, Op) and formula.on_complex else "fd"

    def apply(*operands: Any) -> Any:
        dtype = getattr(sys.modules["scipy.special"], name)(*map(stand_in, operands)).dtype
        if dtype.char not in codes:
            raise NotComposed
        return unwrapped(formula(*(astype(x, dtype) for x in operands)))

    composes(f"scipy.special.{name}")(apply)


def _times_log(log: np.ufunc) -> Callable[..., Any]:
    """`x * log(y)`, which is 0 where `x` is."""
    return lambda x, y: x * log(where((x == 0) & (y == y) & ~np.isfinite(log(y)), 1, y))


xlogy, xlog1py = _times_log(np.log), _times_log(np.log1p)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _logit(p: Any) -> Any:
    middle = (p > 0.3) & (p < 0.7)  # where the quotient is near 1, and its logarithm would lose digits
    return where(middle, 2 * np.arctanh(where(middle, 2 * p - 1, 0)), np.log(p / (1 - p)))


def ndtr(x: Any) -> Any:
    return special.erfc(x * -math.sqrt(0.5)) * 0.5


def _relative_entropy(x: Any, y: Any) -> Any:
    positive = (x > 0) & (y > 0)
    edge = where(np.isnan(x) | np.isnan(y), math.nan, where((x == 0) & (y >= 0), 0, math.inf))
    return where(positive, x * np.log(where(positive, x, 1) / where(positive, y, 1)), astype(edge, x.dtype))


def _odds_to_share(part: Any, rest: Any, x: Any) -> Any:
    return where(x < 0, math.nan, where(np.isinf(part), 1, part / (part + rest)))


def _huber(delta: Any, r: Any) -> Any:
    return where(delta < 0, math.inf, where(np.abs(r) <= delta, 0.5 * r * r, delta * (np.abs(r) - 0.5 * delta)))


_FORMULAS: dict[str, Callable[..., Any]] = {
    **special.SCIPY_NAMES,
    "logit": _logit,
    "log_expit": lambda x: -_softplus(-x),
    "digamma": lambda x: special.polygamma(x, order=0),
    "chdtr": lambda df, x: special.gammainc(df / 2, x / 2),
    "chdtrc": lambda df, x: special.gammaincc(df / 2, x / 2),
    "fdtr": lambda m, n, x: special.betainc(m / 2, n / 2, _odds_to_share(m * x, n, x)),
    "fdtrc": lambda m, n, x: special.betainc(n / 2, m / 2, _odds_to_share(n, m * x, x)),
    "ndtr": ndtr,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "xlogy": xlogy,
    "xlog1py": xlog1py,
    "entr": lambda x: where(x < 0, -math.inf, -xlogy(x, np.abs(x))),
    "rel_entr": _relative_entropy,
    "huber": _huber,
}
for _name, _formula in _FORMULAS.items():
    _ufunc(_name, _formula)


@composes("scipy.special.fresnel")
def _fresnel(x: Any, /) -> Any:
    if dtype_of(x).char not in "fd":
        raise NotComposed
    return special.fresnel(strong(x))


@composes("scipy.special.wofz")
def _wofz(z: Any, /) -> Any:
    z = astype(z, sys.modules["scipy.special"].wofz(stand_in(z)).dtype)
    return special.erfcx(from_parts(z.imag, -z.real))


composes("scipy.special.softplus")(lambda x: _softplus(operand(x)))
composes("scipy.special.polygamma")(lambda n, x: asarray(special.polygamma(as_floats(x), order=operator.index(n))))


def _real_floats(a: Any) -> Any:
    x = inexact(a)
    if x.dtype.kind == "c":
        raise NotComposed
    return x


@composes("scipy.special.logsumexp")
def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False) -> Any:
    x = with_rank(_real_floats(a), 1)
    if b is not None:
        dtype = result_type(x, operand(b))
        x, b = broadcast_arrays(astype(x, dtype), astype(operand(b), dtype))
    axes = as_axes(axis, x.ndim)
    return keep_axes(log_sum_exp(x, axes, b), axes if keepdims else ())


@composes("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    x = asarray(x)
    terms = np.exp(x - max_(without_gradient(x), axis, keepdims=True))
    return terms / sum_(terms, axis, keepdims=True)


@composes("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = asarray(x)
    axes = as_axes(axis, x.ndim)
    shifted = x - keep_axes(finite_top(x, axes), axes)
    return shifted - np.log(sum_(np.exp(shifted), axes, keepdims=True))


@composes("scipy.spatial.distance.cdist")
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean") -> Any:
    a, b = as_floats(XA), as_floats(XB)
    if metric not in ("euclidean", "sqeuclidean", "cityblock") or (a.ndim, b.ndim) != (2, 2):
        raise NotComposed
    require(a.shape[1] == b.shape[1], ValueError, "XA and XB must have the same number of columns")
    gaps = a[:, None] - b
    if metric == "euclidean":
        return length(gaps, (2,))
    return sum_(np.abs(gaps) if metric == "cityblock" else gaps * gaps, -1)


def _checked(check_finite: Any, *arrays: Any) -> list[Any]:
    """Matrices or vectors in one dtype of LAPACK's."""
    found = [asarray(x) for x in arrays]
    if any(x.ndim not in (1, 2) or x.dtype.char not in "fdFDlq" for x in found) or found[0].ndim != 2:
        raise NotComposed
    for x in found if check_finite else ():
        require(all_(np.isfinite(x)), ValueError, "array must not contain infs or NaNs")
    return [astype(x, np.result_type(np.float32, *(x.dtype for x in found))) for x in found]


def _solved(a: Any, b: Any, lower: Any) -> Any:
    found = linalg.solve_triangular(a, keep_axes(b, (1,)) if b.ndim == 1 else b, lower=bool(lower))
    return found[:, 0] if b.ndim == 1 else found


@composes("scipy.linalg.solve_triangular")
def _solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: Any = False, unit_diagonal: Any = False, *, check_finite: Any = True
) -> Any:
    a, b = _checked(check_finite, a, b)
    a = where(eye(*a.shape, dtype=bool), 1, a) if unit_diagonal else a
    if trans in (0, "N"):
        return _solved(a, b, lower)
    return _solved(adjoint(a) if trans in (2, "C") else a.T, b, not lower)


@composes("scipy.linalg.cholesky")
def _cholesky(a: Any, lower: Any = False, *, check_finite: Any = True) -> Any:
    (x,) = _checked(check_finite, a)
    return linalg.cholesky(x, scipy=True) if lower else linalg.cholesky(x.mT, scipy=True).mT


@composes("scipy.linalg.cho_factor")
def _cho_factor(a: Any, lower: Any = False, *, check_finite: Any = True) -> tuple[Any, Any]:
    (x,) = _checked(check_finite, a)
    return _cholesky(x, lower, check_finite=False) + (np.triu(x, 1) if lower else np.tril(x, -1)), lower


@composes("scipy.linalg.cho_solve")
def _cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Any:
    factor, b = _checked(check_finite, c_and_lower[0], b)
    lower = factor if c_and_lower[1] else adjoint(factor)
    return _solved(adjoint(lower), _solved(lower, b, True), False)


def _norm(x: Any) -> Any:
    return max_(sum_(np.abs(without_gradient(x)), 0), initial=0)


def _warn_if_ill_conditioned(name: str, args: Sequence[Any], kwargs: dict[str, Any], condition: Any) -> None:
    """SciPy warns if the condition number is past 1 / eps. It is asked only if a rough estimate comes near that."""
    scipy, eps = sys.modules["scipy.linalg"], float(np.finfo(args[0].dtype).eps)
    like, is_near = scipy.LinAlgWarning("An ill-conditioned matrix detected"), condition > eps**-0.75
    warn_as(getattr(scipy, name), args, {**kwargs, "check_finite": False}, like=like, when=is_near)


@composes("scipy.linalg.solve")
def _solve(a: Any, b: Any, lower: Any = False, *, check_finite: Any = True, assume_a: Any = None) -> Any:
    a, b = _checked(check_finite, a, b)
    is_positive = assume_a in ("pos", "positive definite")
    if not is_positive and assume_a not in (None, "gen", "general"):
        raise NotComposed
    # One more column, with no pattern that `a` could share: the size of its solution estimates that of the inverse.
    probe = keep_axes(astype(np.cos(np.square(iota(b.shape[0]) + 1.0)), a.dtype), (1,))
    sides = np.concatenate([keep_axes(b, (1,)) if b.ndim == 1 else b, probe], 1)
    if is_positive:
        found = _cho_solve((algebra.cholesky(a, upper=not lower), lower), sides, check_finite=False)
    else:
        found = algebra.solve(a, sides, scipy=True)
    estimate = _norm(a) * _norm(found[:, -1:])
    _warn_if_ill_conditioned("solve", (a, b), {"lower": lower, "assume_a": assume_a} if assume_a else {}, estimate)
    return copied(found[:, 0] if b.ndim == 1 else found[:, :-1])


@composes("scipy.linalg.inv")
def _inv(a: Any, *, check_finite: Any = True) -> Any:
    (x,) = _checked(check_finite, a)
    inverse = linalg.inv(x, scipy=True)
    _warn_if_ill_conditioned("inv", (x,), {}, _norm(x) * _norm(inverse))
    return inverse


@composes("scipy.linalg.expm")
def _expm(A: Any) -> Any:
    x = asarray(A)
    return linalg.expm(x) if x.ndim > 2 and x.dtype.char in "fdFD" else linalg.expm(*_checked(False, x))


composes("scipy.linalg.svdvals")(lambda a, *, check_finite=True: linalg.svdvals(*_checked(check_finite, a)))


@composes("scipy.linalg.svd")
def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, *, check_finite: Any = True) -> Any:
    result = algebra.svd(*_checked(check_finite, a), full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@composes("scipy.linalg.pinv")
def _pinv(a: Any, *, check_finite: Any = True) -> Any:
    (x,) = _checked(check_finite, a)
    return algebra.pseudoinverse(x, np.maximum(*x.shape) * np.finfo(x.dtype).eps)[0]


@composes("scipy.linalg.eigh")
def _eigh(a: Any, b: Any = None, *, lower: Any = True, eigvals_only: Any = False, check_finite: Any = True) -> Any:
    values, vectors = linalg.eigh_pencil(*_checked(check_finite, *([a] if b is None else [a, b])), lower=bool(lower))
    return values if eigvals_only else (values, vectors)


@composes("scipy.linalg.eigvalsh")
def _eigvalsh(a: Any, b: Any = None, *, lower: Any = True, check_finite: Any = True) -> Any:
    return _eigh(a, b, lower=lower, eigvals_only=True, check_finite=check_finite)


@composes("scipy.linalg.solve_banded")
def _solve_banded(l_and_u: Any, ab: Any, b: Any, *, check_finite: Any = True) -> Any:
    (below, above), (bands, b) = map(operator.index, l_and_u), _checked(check_finite, ab, b)
    found = linalg.solve_banded(bands, keep_axes(b, (1,)) if b.ndim == 1 else b, below=below, above=above)
    return found[:, 0] if b.ndim == 1 else found


@composes("scipy.linalg.det")
def _det(a: Any, *, check_finite: Any = True) -> Any:
    found = algebra.det(*_checked(check_finite, a))
    return astype(found, np.result_type(found.dtype, FLOAT))


def _vector(x: Any) -> Any:
    if asarray(x).ndim != 1:
        raise NotComposed
    return asarray(x)


@composes("scipy.linalg.toeplitz")
def _toeplitz(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = conj(c) if r is None else _vector(r)
    return take(np.concatenate([c[::-1], r[1:]]), diagonal_offsets(c.shape[0], r.shape[0]) + (c.shape[0] - 1))


@composes("scipy.linalg.hankel")
def _hankel(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = zeros_like(c) if r is None else _vector(r)
    return take(np.concatenate([c, r[1:]]), keep_axes(iota(c.shape[0]), (1,)) + iota(r.shape[0]))


composes("scipy.linalg.circulant")(lambda c: take(_vector(c), -diagonal_offsets(_vector(c).shape[0], None)))


@composes("scipy.linalg.block_diag")
def _block_diag(*arrs: Any) -> Any:
    blocks = [with_rank(asarray(x), 2) for x in arrs]
    if not blocks or any(x.ndim > 2 for x in blocks):
        raise NotComposed
    places = list(enumerate(blocks))
    return np.block(
        [[a if i == j else filled(0, a.dtype, (a.shape[0], b.shape[1])) for j, b in places] for i, a in places]
    )
