"""LAPACK's factorisations and solvers, on stacks of matrices that are already float32, float64 or complex."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import GradientError
from ...ir import Descriptor, DType, Errors, Node, Op, Schema, array, computed, real_dtype, sizes
from ...ir.schema import AttributeTest, is_count, is_flag
from ..operands.queries import dims_of
from .indexing import positions, shorter_side
from .shapes import broadcast_shapes, value_error_unless

_ROUNDING = 16  # LAPACK's equal eigenvalues lie within this many epsilons of each other, relative to the greatest


def _square(a: Descriptor) -> Descriptor:
    if a.ndim < 2 or sizes.same(*a.shape[-2:]) is False:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    return array(a.dtype, a.shape)


def _errors(node: Node) -> Errors:
    """Two operands may not fit. SciPy also raises ValueError where LAPACK rejects an argument."""
    return np.linalg.LinAlgError, *value_error_unless(len(node.inputs) == 1 and node.op not in (expm, eigh_pencil))


def _determinant_errors(node: Node) -> Errors:
    rows, columns = node.inputs[0].type.shape[-2:]
    return () if rows == columns else (np.linalg.LinAlgError,)


def _suits_lapack(*operands: Descriptor, **_: Any) -> bool:
    return operands[0].dtype.char in "fdFD" and operands[0].dtype == operands[-1].dtype


def _lapack(
    name: str,
    kernel: Callable[..., Any],
    infer: Callable[..., Any],
    gradient: Any,
    many: bool = False,
    operands: str = "m",
    raises: Callable[[Node], Errors] = _errors,
    **attrs: AttributeTest,
) -> Op:
    schema = Schema(operands, attrs, holds=_suits_lapack)
    return Op(name, kernel, infer, gradient, raises=raises, schema=schema, many=many)


def _shared_with_scipy(name: str, infer: Callable[..., Any], gradient: Any, operands: str = "m", **options: Any) -> Op:
    """A function of `numpy.linalg`. With `scipy=True` its error is in the words of SciPy's, given these `options`."""
    in_numpy = getattr(np.linalg, name)

    def kernel(*matrices: Any, scipy: bool = False) -> Any:
        try:
            return in_numpy(*matrices)
        except np.linalg.LinAlgError as error:
            if not scipy:
                raise
            failure = error
        getattr(_scipy(), name)(*matrices, check_finite=False, **options)
        raise failure

    def without_flag(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, scipy=False: rule(*args)

    schema = Schema(operands, optional={"scipy": is_flag}, holds=_suits_lapack)
    return Op(name, kernel, without_flag(infer), without_flag(gradient), raises=_errors, schema=schema)


def _each(x: Any) -> Any:
    """One number for each matrix, to broadcast against the stack."""
    return x[..., None, None]


def _folded(g: Any, lower: bool = True) -> Any:
    """The gradient of the one triangle that LAPACK reads, given that of the symmetric matrix which it stands for."""
    folded = np.tril(g) + np.tril(g.mT, -1)
    return folded if lower else folded.mT


def used_columns(mask: Any) -> Any:
    """From the mask of a stack of matrices, a row that says which of their columns are used. None stands for all."""
    return None if mask is None else np.any(mask, axis=-2, keepdims=True)


def _as_row(mask: Any) -> Any:
    return None if mask is None else mask[..., None, :]


def only(mask: Any, x: Any) -> Any:
    """`x` with zeros outside a mask, if there is one."""
    return x if mask is None or x is None else np.where(mask, x, 0)


def _nan_where(condition: Any, dtype: DType) -> Any:
    """A factor that spoils what it multiplies where `condition` holds, to any order."""
    return np.where(condition, dtype.type(np.nan), dtype.type(1))


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0])


def _infer_solve(a: Descriptor, b: Descriptor) -> Descriptor:
    if sizes.same(_square(a).shape[-1], b.shape[-2]) is False:
        raise ValueError(f"solve: Input operand 1 has a mismatch in its core dimension: {a.shape} and {b.shape}")
    return array(b.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


def _solve_gradient(wanted: Sequence[bool], g: Any, out: Any, a: Any, b: Any) -> list[Any]:
    for_b = solve(a.mT, g)
    return [-for_b @ out.mT if wanted[0] else None, for_b]


# The right-hand side is a stack of matrices too.
solve = _shared_with_scipy("solve", _infer_solve, _solve_gradient, operands="mm")
inv = _shared_with_scipy("inv", _square, lambda wanted, g, out, a: [-(out.mT @ g @ out.mT)])


def _cholesky_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    inner, inverse = out.mT @ g, inv(out)
    return [_folded(inverse.mT @ ((np.tril(inner) + np.tril(inner, -1)) * 0.5) @ inverse)]


cholesky = _shared_with_scipy("cholesky", _square, _cholesky_gradient, lower=True)


def _cofactors(a: Any) -> Any:
    try:
        return _each(np.linalg.det(a)) * np.linalg.inv(a).mT
    except np.linalg.LinAlgError:
        u, s, vh = np.linalg.svd(a)
        others = np.prod(np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]), axis=-1)
        return _each(np.linalg.det(u @ vh)) * (u * others[..., None, :]) @ vh


def _cofactors_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    inverse = inv(a).mT
    condition = np.max(np.sum(np.abs(a * inverse), axis=-1), axis=-1, initial=0)  # scaling a row leaves it alone
    is_noise = condition * (_ROUNDING * float(np.finfo(a.dtype).eps)) >= 1  # then the two terms cancel to nothing
    inverse = inverse * _each(_nan_where(is_noise, a.dtype))
    return [_each(np.sum(g * out, axis=(-2, -1))) * inverse - out @ g.mT @ inverse]


# The gradient of `det`, which a singular matrix has too.
cofactors = _lapack("cofactors", _cofactors, _square, _cofactors_gradient)

det = _lapack(
    "det",
    np.linalg.det,
    lambda a: computed(a.dtype, _square(a).shape[:-2]),
    lambda wanted, g, out, a: [_each(g) * cofactors(a)],
    raises=_determinant_errors,
)


def _slogdet_gradient(wanted: Any, g: Any, out: Any, a: Any, *, used: Any = (None, None)) -> list[Any]:
    if g[1] is None:
        return [None]
    if used[1] is not None:  # an unused matrix may be singular
        k = positions(a.shape[-1], 0, 1)
        a = np.where(_each(used[1]), a, k[:, None] == k)
    return [_each(g[1]) * inv(a).mT]


slogdet = _lapack(
    "slogdet",
    lambda a: tuple(np.linalg.slogdet(a)),
    lambda a: (computed(a.dtype, _square(a).shape[:-2]), computed(real_dtype(a.dtype), a.shape[:-2])),
    _slogdet_gradient,
    many=True,
    raises=_determinant_errors,
)


def _unless_noise(divisors: Any, values: Any) -> Any:
    """NaN where a divisor is only the rounding error in `values`: its quotient would be finite, and mean nothing."""
    noise = _each(np.max(np.abs(values), axis=-1, initial=0)) * (_ROUNDING * float(np.finfo(values.dtype).eps))
    return divisors * _nan_where(np.abs(divisors) <= noise, values.dtype)


def _over_gaps(x: Any, values: Any, used: Any) -> Any:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal and outside the mask `used`."""
    rank = np.cumsum(np.ones_like(values, int), -1)
    counts = rank[..., None, :] != rank[..., :, None]
    counts = counts if used is None else counts & used
    gaps = _unless_noise(values[..., None, :] - values[..., :, None], values)
    return np.where(counts, x / np.where(counts, gaps, 1), 0)


def _spectral(left: Any, g: Any, right: Any, used: Any) -> Any:
    """`left @ diag(g) @ right.mT`, in which a higher derivative will find no trace of the unused columns."""
    row = _as_row(used)
    return (only(row, left) * g[..., None, :]) @ only(row, right).mT


def _eigh_gradient(wanted: Any, g: Any, out: Any, a: Any, *, lower: bool, used: Any = (None, None)) -> list[Any]:
    values, vectors = out
    if g[1] is None:
        return [_folded(_spectral(vectors, g[0], vectors, used[0]), lower)]
    turned = vectors @ _over_gaps(vectors.mT @ g[1], values, used_columns(used[1]))
    return [_folded((turned if g[0] is None else turned + vectors * g[0][..., None, :]) @ vectors.mT, lower)]


def _eigvalsh_gradient(wanted: Any, g: Any, out: Any, a: Any, *, lower: bool, used: Any = None) -> list[Any]:
    return _eigh_gradient(wanted, (g, None), eigh(a, lower=lower), a, lower=lower, used=(used, None))


eigh = _lapack(
    "eigh",
    lambda a, lower: tuple(np.linalg.eigh(a, "L" if lower else "U")),
    lambda a, lower: (array(real_dtype(a.dtype), a.shape[:-1]), _square(a)),
    _eigh_gradient,
    many=True,
    lower=is_flag,
)


# The values alone cost a fraction of the whole, so the vectors wait until a gradient needs them.
eigvalsh = _lapack(
    "eigvalsh",
    lambda a, lower: np.linalg.eigvalsh(a, "L" if lower else "U"),
    lambda a, lower: eigh.infer(a, lower)[0],
    _eigvalsh_gradient,
    lower=is_flag,
)


def _infer_svd(a: Descriptor) -> tuple[Descriptor, ...]:
    (*stack, m, n), k = a.shape, shorter_side(a)
    return array(a.dtype, (*stack, m, k)), array(real_dtype(a.dtype), (*stack, k)), array(a.dtype, (*stack, k, n))


def _rotation_gradient(g: Any, u: Any, s: Any, mask: Any) -> Any:
    """What the gradient of one side's singular vectors gives, still to be multiplied by the other side's."""
    inner, row, used = u.mT @ g, s[..., None, :], used_columns(mask)
    sums = row + row.mT
    turned = _over_gaps(inner - inner.mT, s, None if used is None else used | used.mT)
    within = u @ (turned * row / np.where(sums == 0, 1, sums))  # a sum is 0 only where the gap is
    if dims_of(u)[-2] == dims_of(u)[-1]:
        return within
    beyond = u.shape[-2] > u.shape[-1]
    counts = beyond if used is None else used & beyond
    return within + np.where(counts, (g - u @ inner) / np.where(counts, _unless_noise(row, s), 1), 0)


def _svd_gradient(wanted: Any, g: Any, out: Any, a: Any, *, used: Any = (None, None, None)) -> list[Any]:
    u, s, vh = out
    terms = [] if g[1] is None else [_spectral(u, g[1], vh.mT, used[1])]
    if g[0] is not None:
        terms.append(_rotation_gradient(g[0], u, s, used[0]) @ vh)
    if g[2] is not None:
        terms.append(u @ _rotation_gradient(g[2].mT, vh.mT, s, None if used[2] is None else used[2].mT).mT)
    return [_total(terms)]


# The reduced form.
svd = _lapack("svd", lambda a: tuple(np.linalg.svd(a, full_matrices=False)), _infer_svd, _svd_gradient, many=True)


svdvals = _lapack(
    "svdvals",
    np.linalg.svdvals,
    lambda a: _infer_svd(a)[1],
    lambda wanted, g, out, a, used=None: _svd_gradient(wanted, (None, g, None), svd(a), a, used=(None, used, None)),
)


def _pseudoinverse_gradient(wanted: Any, g: Any, out: Any, a: Any, given: Any) -> list[Any]:
    """Golub and Pereyra's formula, ordered so that each square factor has the shorter side."""
    if (a.shape[-2] < a.shape[-1]) is True:
        return [_pseudoinverse_gradient(wanted, g.mT, out.mT, a.mT, given)[0].mT, None]
    inner = out @ g.mT
    left, right = g.mT @ (out @ out.mT), out.mT @ inner
    return [(left - a @ (out @ left)) + (right - right @ (out @ a)) - out.mT @ inner.mT, None]


# Its second operand, which is the pseudoinverse of the first, with the derivative that it has at a constant rank.
# That exists at repeated singular values too, where the vectors that it was computed from have none.
as_pseudoinverse = Op(
    "as_pseudoinverse",
    lambda a, given: given,
    lambda a, given: array(given.dtype, given.shape),
    _pseudoinverse_gradient,
    schema=Schema("mm", holds=lambda a, given: _suits_lapack(a, given) and a.ndim == given.ndim),
)


def _qr_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    if (a.shape[-2] < a.shape[-1]) is True:
        raise GradientError("`qr` has a gradient only for a matrix with at least as many rows as columns.")
    q, r = out
    for_q, for_r = (np.zeros_like(x) if given is None else given for given, x in zip(g, out, strict=True))
    inner = r @ for_r.mT - for_q.mT @ q
    return [solve(r, (for_q + q @ (np.tril(inner) + np.tril(inner, -1).mT)).mT).mT]


qr = _lapack("qr", lambda a: tuple(np.linalg.qr(a)), lambda a: _infer_svd(a)[::2], _qr_gradient, many=True)


def _scipy() -> Any:
    """Only SciPy's own functions reach the ops from here on, so it is installed."""
    return importlib.import_module("scipy.linalg")


def _triangular_gradient(wanted: Sequence[bool], g: Any, out: Any, a: Any, b: Any, *, lower: bool) -> list[Any]:
    for_b = solve_triangular(a.mT, g, lower=not lower)
    return [(np.tril if lower else np.triu)(-for_b @ out.mT) if wanted[0] else None, for_b]


def _expm_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    """The exponential of [[A', g], [0, A']] has the derivative in its corner."""
    n = a.shape[-1]
    return [expm(np.block([[a.mT, g], [np.zeros_like(g), a.mT]]))[..., :n, n:]]


solve_triangular = _lapack(
    "solve_triangular",
    lambda a, b, lower: _scipy().solve_triangular(a, b, lower=lower, check_finite=False),
    lambda a, b, lower: _infer_solve(a, b),
    _triangular_gradient,
    operands="mm",
    lower=is_flag,
)
expm = _lapack("expm", lambda a: _scipy().expm(a), _square, _expm_gradient)


def _pencil_gradient(wanted: Any, g: Any, out: Any, *matrices: Any, lower: bool, used: Any = (None, None)) -> list[Any]:
    (values, vectors), identity = out, np.tril(np.triu(np.ones_like(out[1])))
    turned = np.zeros_like(vectors) if g[1] is None else vectors.mT @ g[1]
    terms = [] if g[0] is None else [identity * g[0]]
    if g[1] is not None:
        terms.append(_over_gaps(turned, values, used_columns(used[1])))
    inners = _total(terms), -(_total(terms) * values + identity * turned * 0.5)
    return [_folded(vectors @ inner @ vectors.mT, lower) for inner in inners[: len(matrices)]]


# `a v = w b v`, where `b` is optional. Even without it, the signs of SciPy's vectors are not NumPy's.
eigh_pencil = _lapack(
    "eigh_pencil",
    lambda *matrices, lower: _scipy().eigh(*matrices, lower=lower, check_finite=False),
    lambda a, *b, lower: eigh.infer(a, lower),
    _pencil_gradient,
    many=True,
    operands="mm?",
    lower=is_flag,
)


def _banded_gradient(wanted: Any, g: Any, out: Any, bands: Any, b: Any, *, below: int, above: int) -> list[Any]:
    offsets, n = range(-above, below + 1), b.shape[0]
    transposed = np.stack([np.roll(bands[above + d], d) for d in reversed(offsets)])
    for_b, k = solve_banded(transposed, g, below=above, above=below), positions(n, 0, 1)
    rows = [np.where((k + d >= 0) & (k + d < n), -np.sum(np.roll(for_b, -d, 0) * out, 1), 0) for d in offsets]
    return [np.stack(rows), for_b]


solve_banded: Op = _lapack(
    "solve_banded",
    lambda bands, b, below, above: _scipy().solve_banded((below, above), bands, b, check_finite=False),
    lambda bands, b, **_: array(b.dtype, b.shape),
    _banded_gradient,
    operands="mm",
    below=is_count,
    above=is_count,
)

# The ops whose gradient rules take the mask of their result, as `used`.
TAKE_MASKS = frozenset([slogdet, eigh, eigvalsh, eigh_pencil, svd, svdvals])
