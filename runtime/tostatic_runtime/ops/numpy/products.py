"""Products of arrays: all of them end in `matmul`, or in a multiplication and a sum."""

from __future__ import annotations

import functools
import operator
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...errors import UnsupportedError
from ..operands.dispatch import NotComposed, composes
from ..operands.queries import dims_of, ndim_of
from ..primitives import reductions
from ..primitives.indexing import diagonal_of, keep_axes
from ..primitives.shapes import broadcast
from ..primitives.warning import warn_once_as
from .basics import (
    as_shape,
    asarray,
    astype,
    flattened,
    is_sequence,
    items_of,
    operand,
    product,
    refuse_unless,
    require,
    reshaped,
    shape_text,
    store,
    strong,
    unwrapped,
    with_rank,
)
from .shaping import axes_in_memory, broadcast_shapes, conj, moveaxis
from .subscripts import getitem, permuted

_ALL = slice(None)


@composes(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, /) -> Any:
    a, b = operand(a), operand(b)
    require(ndim_of(a) and ndim_of(b), ValueError, "matmul: an input operand does not have enough dimensions")
    if a.ndim == b.ndim == 1:
        m, n = a.shape[0], b.shape[0]
        require_core_match(m, n, "matmul", "(n?,k),(k,m?)->(n?,m?)")
        return reductions.sum_(np.multiply(a, reshaped(b, m)), axes=(0,))
    result = reductions.matmul(with_rank(a, 2), keep_axes(b, (1,) if b.ndim == 1 else ()))
    if a.ndim > 1 and b.ndim > 1:
        return result
    return getitem(result, (*[_ALL] * (result.ndim - 2), _ALL if a.ndim > 1 else 0, _ALL if b.ndim > 1 else 0))


def require_core_match(m: Any, n: Any, gufunc: str, signature: str) -> None:
    start = f"{gufunc}: Input operand 1 has a mismatch in its core dimension 0, with gufunc signature {signature}"
    require(m == n, ValueError, f"{start} (size ", n, " is different from ", m, ")")


def _require_aligned(a: Any, b: Any, axis: int) -> None:
    """The last axis of `a` is to be summed with this one of `b`."""
    if dims_of(a)[-1] != dims_of(b)[axis]:
        m, n, shapes = a.shape[-1], b.shape[axis], (*shape_text(a.shape), " and ", *shape_text(b.shape))
        sizes = m, f" (dim {a.ndim - 1}) != ", n, f" (dim {axis})"
        require(m == n, ValueError, "shapes ", *shapes, " not aligned: ", *sizes)


def _core(a: Any, ndim: int = 1) -> Any:
    x = asarray(a)
    require(x.ndim >= ndim, ValueError, "an input operand does not have enough dimensions")
    return x


composes(np.vecdot)(lambda a, b, /: matmul(conj(_core(a))[..., None, :], _core(b)[..., None])[..., 0, 0][()])
composes("numpy.matvec")(lambda a, b, /: matmul(_core(a, 2), _core(b)[..., None])[..., 0])
composes("numpy.vecmat")(lambda a, b, /: matmul(conj(_core(a))[..., None, :], _core(b, 2))[..., 0, :])
composes(np.linalg.vecdot)(lambda x1, x2, /, *, axis=-1: np.vecdot(moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)))
composes(np.vdot)(lambda a, b, /: matmul(conj(flattened(asarray(a))), flattened(asarray(b))))


@composes(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = strong(a), strong(b)
    if out is not None:
        result = dot(a, b)
        fits = not (a.ndim and b.ndim) or getattr(out, "dtype", result.dtype) == result.dtype
        require(fits, ValueError, "output array is not acceptable (must have the right datatype)")
        if a.ndim and b.ndim and ndim_of(out):
            _require_c_array(out)
        return store(out, result, exact_shape=True)
    if not a.ndim or not b.ndim:
        return np.multiply(a, b)
    _require_aligned(a, b, max(b.ndim - 2, 0))
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def _require_c_array(out: Any) -> None:
    axes, is_dense = axes_in_memory(out)
    if is_dense is None:
        raise UnsupportedError(
            "`np.dot` rejects an `out` that has gaps, and this one may have some.", "write `out[...] = np.dot(a, b)`."
        )
    order = [axis for axis in axes if dims_of(out)[axis] != 1]
    require(is_dense and order == sorted(order), ValueError, "output array is not acceptable (must be a C-Array)")


@composes(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    a, b = strong(a), strong(b)
    if a.ndim and b.ndim == 1:
        _require_aligned(a, b, 0)
    return unwrapped(tensordot(a, b, (-1, -1))) if a.ndim and b.ndim else np.multiply(a, b)


@composes(np.outer)
def outer(a: Any, b: Any) -> Any:
    return np.multiply(keep_axes(flattened(asarray(a)), (1,)), flattened(asarray(b)))


@composes(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    parts = [asarray(x) for x in items_of(arrays)]
    require(len(parts) > 1, ValueError, "Expecting at least two arrays.")
    if len(parts) == 2:
        return dot(*parts)
    fits = {parts[0].ndim, parts[-1].ndim} <= {1, 2} and all(x.ndim == 2 for x in parts[1:-1])
    require(fits, np.linalg.LinAlgError, "Array must be two-dimensional")
    dims = [*(dims_of(x)[0] if x.ndim == 2 else 1 for x in parts[:-1]), *(*dims_of(parts[-1]), 1)[:2]]
    if all(isinstance(n, int) for n in dims):
        return _in_cheapest_order(parts, dims)
    # The order depends on the sizes. It changes more than the rounding only for an infinity, or among dtypes.
    if len({x.dtype for x in parts}) > 1:
        raise NotComposed
    for x in parts if parts[0].dtype.kind in "fc" else ():
        cause = "With an infinity, the result of `multi_dot` depends on an order that the program does not know."
        refuse_unless(~np.any(np.isinf(x)), cause, "write the products with `@`.", UnsupportedError)
    return functools.reduce(lambda right, left: dot(left, right), reversed(parts))


def _in_cheapest_order(parts: list[Any], dims: list[Any]) -> Any:
    """The product of a chain of matrices in NumPy's order. Part k has the shape `dims[k : k + 2]`."""

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The cost of `parts[i:j]`, and the first place to split it that has that cost."""
        costs = ((cheapest(i, k)[0] + cheapest(k, j)[0] + dims[i] * dims[k] * dims[j], k) for k in range(i + 1, j))
        return min(costs, default=(0, i))

    def chain(i: int, j: int) -> Any:
        k = cheapest(i, j)[1]
        return parts[i] if j == i + 1 else dot(chain(i, k), chain(k, j))

    return chain(0, len(parts))


@composes(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = asarray(a), asarray(b)
    left, right = axes if is_sequence(axes) else (range(-operator.index(axes), 0), range(operator.index(axes)))
    left, right = normalize_axis_tuple(as_shape(left), a.ndim), normalize_axis_tuple(as_shape(right), b.ndim)
    require(len(left) == len(right), ValueError, "shape-mismatch for sum")
    for i, j in zip(left, right, strict=True):
        require(a.shape[i] == b.shape[j], ValueError, "shape-mismatch for sum")
    rows, columns = [k for k in range(a.ndim) if k not in left], [k for k in range(b.ndim) if k not in right]
    result = reductions.matmul(_grouped(a, rows, left), _grouped(b, right, columns))
    return reshaped(result, *(a.shape[k] for k in rows), *(b.shape[k] for k in columns))


def _grouped(x: Any, *groups: Sequence[int]) -> Any:
    """`x` with each group of its axes merged into one."""
    shape = x.shape
    moved = permuted(x, tuple(k for group in groups for k in group))
    return reshaped(moved, *(product(shape[k] for k in group) for group in groups))


@composes(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    ndim = max(a.ndim, b.ndim)
    a, b = with_rank(a, ndim), with_rank(b, ndim)
    blocks = np.multiply(keep_axes(a, tuple(range(1, 2 * ndim, 2))), keep_axes(b, tuple(range(0, 2 * ndim, 2))))
    return reshaped(blocks, *(m * n for m, n in zip(a.shape, b.shape, strict=True)))


_PLANAR_CROSS = DeprecationWarning("Arrays of 2-dimensional vectors are deprecated.")


@composes(np.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else [axis] * 3
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    lengths = [
        operator.index(n) if (n == 3) is not True and isinstance(n, int) else 3 for n in (a.shape[-1], b.shape[-1])
    ]
    if lengths == [2, 2]:
        warn_once_as(np.cross, ([0, 0], [0, 0]), like=_PLANAR_CROSS)
        return asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    if lengths != [3, 3]:
        raise NotComposed
    require((a.shape[-1] == 3) & (b.shape[-1] == 3), ValueError, "incompatible dimensions for cross product")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axisc)


composes(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: _cross(x1, x2, axis=axis))

Labels = list[Any]  # for each axis of a term of `einsum`: a letter, or the place of an axis from the end of the `...`


def _labels(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    spare = ndim - len(before + after)
    if set(before + after) - set(string.ascii_letters) or spare < 0 or (spare and not dots):
        raise ValueError(f"einstein sum subscripts {term!r} do not fit an operand with {ndim} dimensions")
    return [*before, *range(-spare, 0), *after]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [_labels(term, ndim) for term, ndim in zip(inputs.split(","), ranks, strict=True)]
    counts = Counter(label for term in terms for label in term)
    spare = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str)))
    result = _labels(output, len(output.replace("...", "")) + spare)
    if len(set(result)) < len(result) or set(result) - counts.keys():
        raise ValueError(f"einstein sum output subscripts {output!r} must each appear once, and in an input")
    return terms, result


def _spelled(sublist: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in sublist)


def _narrowed(x: Any, labels: Labels, needed: set[Any]) -> tuple[Any, Labels]:
    """A term with its diagonals taken, and summed over the labels that nothing else needs."""
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            i, j = [k for k, other in enumerate(labels) if other == label][:2]
            require(x.shape[i] == x.shape[j], ValueError, f"dimensions for collapsing index {label!r} don't match")
            x = diagonal_of(moveaxis(x, (i, j), (-2, -1)), writable=True)
            labels = [*(other for k, other in enumerate(labels) if k not in (i, j)), label]
    summed = tuple(k for k, label in enumerate(labels) if label not in needed)
    return reductions.sum_(x, axes=summed) if summed else x, [label for label in labels if label in needed]


def _aligned(x: Any, labels: Labels, order: Labels) -> Any:
    moved = permuted(x, tuple(labels.index(label) for label in order if label in labels))
    return keep_axes(moved, tuple(k for k, label in enumerate(order) if label not in labels))


def _contracted(a: Any, left: Labels, b: Any, right: Labels, needed: set[Any]) -> tuple[Any, Labels]:
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    order = batch + rows + columns
    if not summed or not (rows or columns):
        terms = np.multiply(_aligned(a, left, order + summed), _aligned(b, right, order + summed))
        is_zero_signed = not summed and terms.dtype.kind == "f"  # NumPy adds each product to 0, which leaves no -0.0
        return _narrowed(terms + 0 if is_zero_signed else terms, order + summed, needed)
    a, b = _aligned(a, left, batch + rows + summed), _aligned(b, right, batch + summed + columns)
    i, j, k = len(batch), len(batch + rows), len(batch + summed)
    inner = broadcast_shapes(a.shape[j:], b.shape[i:k])
    if dims_of(a)[j:] != dims_of(b)[i:k]:
        a, b = broadcast(a, *a.shape[:j], *inner), broadcast(b, *b.shape[:i], *inner, *b.shape[k:])
    result = reductions.matmul(
        reshaped(a, *a.shape[:i], product(a.shape[i:j]), product(inner)),
        reshaped(b, *b.shape[:i], product(inner), product(b.shape[k:])),
    )
    return reshaped(result, *result.shape[:i], *a.shape[i:j], *b.shape[k:]), order


@composes(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(operands[0], str):
        result_term = f"->{_spelled(operands[-1])}" if len(operands) % 2 else ""
        subscripts = ",".join(map(_spelled, operands[1::2])) + result_term
        return einsum(subscripts, *operands[: len(operands) // 2 * 2 : 2], dtype=dtype, optimize=optimize)
    arrays = [asarray(x) for x in operands[1:]]
    own = np.result_type(*(x.dtype for x in arrays))
    if dtype is not None and not np.can_cast(own, dtype):
        raise NotComposed
    labels, output = _parse(operands[0], [x.ndim for x in arrays])
    is_view = len(arrays) == 1 and set(labels[0]) <= set(output)
    dtype = own if dtype is None or is_view else np.dtype(dtype)
    terms = [(astype(x, dtype), term) for x, term in zip(arrays, labels, strict=True)]

    def needed_beside(*skipped: int) -> set[Any]:
        return set(output).union(*(term for k, (_, term) in enumerate(terms) if k not in skipped))

    terms = [_narrowed(x, term, needed_beside(k)) for k, (x, term) in enumerate(terms)]
    while len(terms) > 1:
        # The partner that leaves the fewest axes, so that no outer product is made that can be avoided.
        k = min(range(1, len(terms)), key=lambda k: len({*terms[0][1], *terms[k][1]} & needed_beside(0, k)))
        terms = [_contracted(*terms[0], *terms[k], needed_beside(0, k)), *terms[1:k], *terms[k + 1 :]]
    result = _aligned(*terms[0], output)
    return getitem(result, ()) if result is arrays[0] else unwrapped(result)
