"""LAPACK's factorisations and solvers, on stacks of matrices that are already float32, float64 or complex.

The rules of holomorphic ops transpose with `.mT`. The others are written for complex gradients, with `adjoint`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import GradientError
from ...ir import ComplexRule, Descriptor, DType, Errors, Node, Op, Schema, array, computed, real_dtype, sizes
from ...ir.schema import AttributeTest, is_count, is_flag
from ..operands.queries import dims_of, is_complex
from . import phases
from .indexing import positions, shorter_side
from .parts import adjoint, conjugated, from_parts
from .shapes import broadcast_shapes, value_error_unless

_HOLOMORPHIC, _ADJOINT = ComplexRule.HOLOMORPHIC, ComplexRule.ADJOINT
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
    *,
    on_complex: ComplexRule,
    **attrs: AttributeTest,
) -> Op:
    schema = Schema(operands, attrs, holds=_suits_lapack)
    return Op(name, kernel, infer, gradient, raises=raises, schema=schema, on_complex=on_complex, many=many)


def _shared_with_scipy(
    name: str, infer: Callable[..., Any], gradient: Any, on_complex: ComplexRule, operands: str = "m", **options: Any
) -> Op:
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
    return Op(
        name, kernel, without_flag(infer), without_flag(gradient), raises=_errors, schema=schema, on_complex=on_complex
    )


def _each(x: Any) -> Any:
    """One number for each matrix, to broadcast against the stack."""
    return x[..., None, None]


def _folded(g: Any, lower: bool = True) -> Any:
    """The gradient of the one triangle that LAPACK reads, given that of the Hermitian matrix which it stands for."""
    folded = _real_on_diagonal(np.tril(g) + np.tril(adjoint(g), -1))
    return folded if lower else adjoint(folded)


def _real_on_diagonal(x: Any) -> Any:
    if not is_complex(x):
        return x
    k = positions(x.shape[-1], 0, 1)
    return from_parts(x.real, np.where(k[:, None] == k, 0, x.imag))


def used_columns(mask: Any) -> Any:
    """From the mask of a stack of matrices, a row that says which of their columns are used. None stands for all."""
    return None if mask is None else np.any(mask, axis=-2, keepdims=True)


def _either(mask: Any, other: Any) -> Any:
    return None if mask is None or other is None else mask | other


def _as_row(mask: Any) -> Any:
    return None if mask is None else mask[..., None, :]


def only(mask: Any, x: Any) -> Any:
    """`x` with zeros outside a mask, if there is one."""
    return x if mask is None or x is None else np.where(mask, x, 0)


def _nan_where(condition: Any, dtype: DType) -> Any:
    """A factor that spoils what it multiplies where `condition` holds, to any order."""
    return np.where(condition, dtype.type(np.nan), dtype.type(1))


def _or_zeros(g: Any, x: Any) -> Any:
    return np.zeros_like(x) if g is None else g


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
solve = _shared_with_scipy("solve", _infer_solve, _solve_gradient, _HOLOMORPHIC, operands="mm")
inv = _shared_with_scipy("inv", _square, lambda wanted, g, out, a: [-(out.mT @ g @ out.mT)], _HOLOMORPHIC)


def _cholesky_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    inner, inverse = adjoint(out) @ g, inv(out)
    return [_folded(adjoint(inverse) @ ((np.tril(inner) + np.tril(inner, -1)) * 0.5) @ inverse)]


cholesky = _shared_with_scipy("cholesky", _square, _cholesky_gradient, _ADJOINT, lower=True)


def _cofactors(a: Any) -> Any:
    try:
        return _each(np.linalg.det(a)) * np.linalg.inv(a).mT
    except np.linalg.LinAlgError:
        u, s, vh = np.linalg.svd(a)
        others = np.prod(np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]), axis=-1)
        return _each(np.linalg.det(u @ vh)) * conjugated((u * others[..., None, :]) @ vh)


def _cofactors_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    inverse = inv(a).mT
    condition = np.max(np.sum(np.abs(a * inverse), axis=-1), axis=-1, initial=0)  # scaling a row leaves it alone
    is_noise = condition * (_ROUNDING * float(np.finfo(a.dtype).eps)) >= 1  # then the two terms cancel to nothing
    inverse = inverse * _each(_nan_where(is_noise, a.dtype))
    return [_each(np.sum(g * out, axis=(-2, -1))) * inverse - out @ g.mT @ inverse]


# The gradient of `det`, which a singular matrix has too.
cofactors = _lapack("cofactors", _cofactors, _square, _cofactors_gradient, on_complex=_HOLOMORPHIC)

det = _lapack(
    "det",
    np.linalg.det,
    lambda a: computed(a.dtype, _square(a).shape[:-2]),
    lambda wanted, g, out, a: [_each(g) * cofactors(a)],
    on_complex=_HOLOMORPHIC,
    raises=_determinant_errors,
)


def _slogdet_gradient(wanted: Any, g: Any, out: Any, a: Any, *, used: Any = (None, None)) -> list[Any]:
    for_log, mask = g[1], used[1]
    if g[0] is not None and is_complex(a):  # the angle of the sign is the logarithm's imaginary part
        for_log = from_parts(0 if g[1] is None else g[1], np.imag(g[0] * np.conjugate(out[0])))
        mask = used[0] if g[1] is None else _either(*used)
    if for_log is None:
        return [None]
    if mask is not None:  # an unused matrix may be singular
        k = positions(a.shape[-1], 0, 1)
        a = np.where(_each(mask), a, k[:, None] == k)
    return [_each(for_log) * adjoint(inv(a))]


slogdet = _lapack(
    "slogdet",
    lambda a: tuple(np.linalg.slogdet(a)),
    lambda a: (computed(a.dtype, _square(a).shape[:-2]), computed(real_dtype(a.dtype), a.shape[:-2])),
    _slogdet_gradient,
    on_complex=_ADJOINT,
    many=True,
    raises=_determinant_errors,
)


def _noise_in(values: Any) -> Any:
    return _each(np.max(np.abs(values), axis=-1, initial=0)) * (_ROUNDING * float(np.finfo(values.dtype).eps))


def _unless_noise(divisors: Any, values: Any) -> Any:
    """NaN where a divisor is only the rounding error in `values`: its quotient would be finite, and mean nothing."""
    return divisors * _nan_where(np.abs(divisors) <= _noise_in(values), values.dtype)


def _over_gaps(x: Any, values: Any, used: Any) -> Any:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal and outside the mask `used`."""
    rank = np.cumsum(np.ones_like(values, int), -1)
    counts = rank[..., None, :] != rank[..., :, None]
    counts = counts if used is None else counts & used
    gaps = _unless_noise(values[..., None, :] - values[..., :, None], values)
    return np.where(counts, x / np.where(counts, gaps, 1), 0)


def _spectral(left: Any, g: Any, right: Any, used: Any) -> Any:
    """`left @ diag(g) @ adjoint(right)`, in which a higher derivative will find no trace of the unused columns."""
    row = _as_row(used)
    return (only(row, left) * g[..., None, :]) @ adjoint(only(row, right))


def _eigh_gradient(wanted: Any, g: Any, out: Any, a: Any, *, lower: bool, used: Any = (None, None)) -> list[Any]:
    values, vectors = out
    if g[1] is None:
        return [_folded(_spectral(vectors, g[0], vectors, used[0]), lower)]
    for_vectors = phases.for_eigenvectors(g[1], vectors, lower=lower) if is_complex(a) else g[1]
    turned = vectors @ _over_gaps(adjoint(vectors) @ for_vectors, values, used_columns(used[1]))
    return [_folded((turned if g[0] is None else turned + vectors * g[0][..., None, :]) @ adjoint(vectors), lower)]


def _eigvalsh_gradient(wanted: Any, g: Any, out: Any, a: Any, *, lower: bool, used: Any = None) -> list[Any]:
    return _eigh_gradient(wanted, (g, None), eigh(a, lower=lower), a, lower=lower, used=(used, None))


eigh = _lapack(
    "eigh",
    lambda a, lower: tuple(np.linalg.eigh(a, "L" if lower else "U")),
    lambda a, lower: (array(real_dtype(a.dtype), a.shape[:-1]), _square(a)),
    _eigh_gradient,
    on_complex=_ADJOINT,
    many=True,
    lower=is_flag,
)


# The values alone cost a fraction of the whole, so the vectors wait until a gradient needs them.
eigvalsh = _lapack(
    "eigvalsh",
    lambda a, lower: np.linalg.eigvalsh(a, "L" if lower else "U"),
    lambda a, lower: eigh.infer(a, lower)[0],
    _eigvalsh_gradient,
    on_complex=_ADJOINT,
    lower=is_flag,
)


def _infer_svd(a: Descriptor, full: bool = False) -> tuple[Descriptor, ...]:
    (*stack, m, n), k = a.shape, shorter_side(a)
    u, vh = ((m, m), (n, n)) if full else ((m, k), (k, n))
    return array(a.dtype, (*stack, *u)), array(real_dtype(a.dtype), (*stack, k)), array(a.dtype, (*stack, *vh))


def _rotation_gradient(g: Any, u: Any, s: Any, used: Any) -> Any:
    """What the gradient of one side's singular vectors gives, still to be multiplied by the other side's."""
    inner, row = adjoint(u) @ g, s[..., None, :]
    sums = row + row.mT
    turned = _over_gaps(inner - adjoint(inner), s, None if used is None else used | used.mT)
    within = u @ (turned * row / np.where(sums == 0, 1, sums))  # a sum is 0 only where the gap is
    if is_complex(u):  # a vector may also turn against its partner
        within = within + u * phases.slopes_over(phases.phase_slopes(u, g), row + row, row > _noise_in(s), g)
    if dims_of(u)[-2] == dims_of(u)[-1]:
        return within
    beyond = u.shape[-2] > u.shape[-1]
    counts = beyond if used is None else used & beyond
    return within + np.where(counts, (g - u @ inner) / np.where(counts, _unless_noise(row, s), 1), 0)


def _null_gradient(g: Any, u: Any, s: Any, used: Any) -> Any:
    """The same for the columns of a square `u` that have no singular value, and only stay normal to the others.

    That fixes a single real one. Any others may also turn among themselves, so using them spoils the gradient.
    """
    k = s.shape[-1]
    is_extra = positions(u.shape[-1], 0, 1) >= k
    counts = is_extra if used is None else is_extra & used
    loose = _nan_where(np.logical_or(is_complex(u), u.shape[-1] > k + 1), s.dtype)
    divisors = np.where(np.any(counts, axis=-1, keepdims=True), _unless_noise(s[..., None, :], s), 1)
    inner = adjoint(only(counts, g * loose)) @ only(np.any(counts, axis=-1, keepdims=True), u[..., :k])
    return -(only(counts, u) @ (inner / divisors))


def _full_svd_gradient(g: Any, out: Any, a: Any, used: Any) -> Any:
    k = out[1].shape[-1]

    def reduced(u: Any, s: Any, vh: Any) -> tuple[Any, ...]:
        return None if u is None else u[..., :k], s, None if vh is None else vh[..., :k, :]

    u, s, vh = thin = reduced(*out)
    terms = _svd_gradient([True], reduced(*g), thin, a, used=reduced(*used))
    if g[0] is not None and (a.shape[-2] > a.shape[-1]) is not False:
        terms.append(_null_gradient(g[0], out[0], s, used_columns(used[0])) @ vh)
    if g[2] is not None and (a.shape[-2] < a.shape[-1]) is not False:
        in_v = None if used[2] is None else used_columns(used[2].mT)
        terms.append(u @ adjoint(_null_gradient(adjoint(g[2]), adjoint(out[2]), s, in_v)))
    return _total(terms)


def _svd_gradient(wanted: Any, g: Any, out: Any, a: Any, *, used: Any = (None,) * 3, full: bool = False) -> list[Any]:
    if full:
        return [_full_svd_gradient(g, out, a, used)]
    u, s, v = out[0], out[1], adjoint(out[2])
    for_u, for_v = g[0], None if g[2] is None else adjoint(g[2])
    in_u, in_v = used_columns(used[0]), None if used[2] is None else used_columns(used[2].mT)
    if is_complex(a) and not (for_u is None and for_v is None):
        in_u = in_v = in_v if for_u is None else in_u if for_v is None else _either(in_u, in_v)
        for_u, for_v = phases.for_singular_vectors(_or_zeros(for_u, u), _or_zeros(for_v, v), u, v)
    terms = [] if g[1] is None else [_spectral(u, g[1], v, used[1])]
    if for_u is not None:
        terms.append(_rotation_gradient(for_u, u, s, in_u) @ out[2])
    if for_v is not None:
        terms.append(u @ adjoint(_rotation_gradient(for_v, v, s, in_v)))
    return [_total(terms)]


svd = Op(
    "svd",
    lambda a, full=False: tuple(np.linalg.svd(a, full_matrices=full)),
    _infer_svd,
    _svd_gradient,
    raises=_errors,
    schema=Schema("m", optional={"full": is_flag}, holds=_suits_lapack),
    on_complex=_ADJOINT,
    many=True,
)


svdvals = _lapack(
    "svdvals",
    np.linalg.svdvals,
    lambda a: _infer_svd(a)[1],
    lambda wanted, g, out, a, used=None: _svd_gradient(wanted, (None, g, None), svd(a), a, used=(None, used, None)),
    on_complex=_ADJOINT,
)


def _pseudoinverse_gradient(wanted: Any, g: Any, out: Any, a: Any, given: Any) -> list[Any]:
    """Golub and Pereyra's formula, ordered so that each square factor has the shorter side."""
    if (a.shape[-2] < a.shape[-1]) is True:
        return [_pseudoinverse_gradient(wanted, g.mT, out.mT, a.mT, given)[0].mT, None]
    inner = out @ adjoint(g)
    left, right = adjoint(g) @ (out @ adjoint(out)), adjoint(out) @ inner
    return [(left - a @ (out @ left)) + (right - right @ (out @ a)) - adjoint(out) @ adjoint(inner), None]


# Its second operand, which is the pseudoinverse of the first, with the derivative that it has at a constant rank.
# That exists at repeated singular values too, where the vectors that it was computed from have none.
as_pseudoinverse = Op(
    "as_pseudoinverse",
    lambda a, given: given,
    lambda a, given: array(given.dtype, given.shape),
    _pseudoinverse_gradient,
    on_complex=_ADJOINT,
    schema=Schema("mm", holds=lambda a, given: _suits_lapack(a, given) and a.ndim == given.ndim),
)


def _qr_gradient(wanted: Any, g: Any, out: Any, a: Any) -> list[Any]:
    if (a.shape[-2] < a.shape[-1]) is True:
        raise GradientError("`qr` has a gradient only for a matrix with at least as many rows as columns.")
    q, r = out
    for_q, for_r = map(_or_zeros, g, out)
    inner = _real_on_diagonal(r @ adjoint(for_r) - adjoint(for_q) @ q)  # as LAPACK keeps that of `r`
    return [adjoint(solve(r, adjoint(for_q + q @ (np.tril(inner) + adjoint(np.tril(inner, -1))))))]


qr = _lapack(
    "qr", lambda a: tuple(np.linalg.qr(a)), lambda a: _infer_svd(a)[::2], _qr_gradient, many=True, on_complex=_ADJOINT
)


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
    on_complex=_HOLOMORPHIC,
    operands="mm",
    lower=is_flag,
)
expm = _lapack("expm", lambda a: _scipy().expm(a), _square, _expm_gradient, on_complex=_HOLOMORPHIC)


def _pencil_gradient(wanted: Any, g: Any, out: Any, *matrices: Any, lower: bool, used: Any = (None, None)) -> list[Any]:
    (values, vectors), identity = out, np.tril(np.triu(np.ones_like(out[1])))
    for_vectors, by_phases = g[1], None
    if g[1] is not None and is_complex(vectors):
        if lower and len(matrices) == 2:
            for_vectors, by_phases = phases.for_pencil(g[1], vectors, matrices[1])
        else:
            for_vectors = phases.for_eigenvectors(g[1], vectors, lower=lower)
    turned = np.zeros_like(vectors) if g[1] is None else adjoint(vectors) @ for_vectors
    terms = [] if g[0] is None else [identity * g[0]]
    if g[1] is not None:
        terms.append(_over_gaps(turned, values, used_columns(used[1])))
    inners = _total(terms), -(_total(terms) * values + identity * turned * 0.5)
    found = [vectors @ inner @ adjoint(vectors) for inner in inners[: len(matrices)]]
    return [_folded(x if k == 0 or by_phases is None else x + by_phases, lower) for k, x in enumerate(found)]


# `a v = w b v`, where `b` is optional. Even without it, the signs of SciPy's vectors are not NumPy's.
eigh_pencil = _lapack(
    "eigh_pencil",
    lambda *matrices, lower: _scipy().eigh(*matrices, lower=lower, check_finite=False),
    lambda a, *b, lower: eigh.infer(a, lower),
    _pencil_gradient,
    on_complex=_ADJOINT,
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
    on_complex=_HOLOMORPHIC,
    operands="mm",
    below=is_count,
    above=is_count,
)

# The ops whose gradient rules take the mask of their result, as `used`.
TAKE_MASKS = frozenset([slogdet, eigh, eigvalsh, eigh_pencil, svd, svdvals])
