"""Functions that give views: other shapes, other orders of axes, and parts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...ir import Kind
from ..operands.dispatch import NotComposed, composes
from ..operands.operand import kind_of, unknown_layout
from ..operands.queries import dims_of, dtype_of, known_of, ndim_of, shape_of
from ..primitives import shapes
from ..primitives.indexing import ALL, index, keep_axes
from ..primitives.parts import part_of
from ..staging.symbolic import Staged, Symbolic
from .basics import (
    as_shape,
    as_size,
    asarray,
    copied,
    is_sequence,
    items_of,
    operand,
    product,
    require,
    shape_text,
    unwrapped,
)
from .creation import reversed_axes, zeros_like
from .operators import weak
from .subscripts import along, getitem, permuted


def _like(result: Any, x: Any) -> Any:
    """Rearranging a NumPy scalar into no axes gives a scalar again."""
    return unwrapped(result) if kind_of(x) is Kind.SCALAR else result


def _resolved(x: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """`shape` with its -1 worked out."""
    negative = [n < 0 for n in shape]
    if all(sign is False for sign in negative):
        return shape
    require(sum(negative) < 2, ValueError, "can only specify one unknown dimension")
    unknown = [k for k, sign in enumerate(negative) if sign is True]
    if not unknown:
        return _resolved_at_run_time(x, shape)
    before, after = shape[: unknown[0]], shape[unknown[0] + 1 :]
    # Sizes that both shapes have cancel, which keeps what is known of the rest.
    have, others = list(zip(dims_of(x), shape_of(x), strict=True)), []
    for n in (*before, *after):
        _require_reshape(n != 0, x, before, after)
        match = next((k for k, (dim, _) in enumerate(have) if dim == known_of(n)), None)
        others.append(n) if match is None else have.pop(match)
    total = product(n for _, n in have)
    if others:
        _require_reshape(weak(np.remainder, total, product(others)) == 0, x, before, after)
    return (*before, weak(np.floor_divide, total, product(others)) if others else total, *after)


def _require_reshape(holds: Any, x: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> None:
    """NumPy's message leaves out a -1 in front, and calls a later one `newaxis`."""
    if holds is not True:
        shape = shape_text([*before, "newaxis", *after]) if before else [*shape_text(after)[:-1], ")"]
        require(holds, ValueError, "cannot reshape array of size ", product(shape_of(x)), " into shape ", *shape)


def _resolved_at_run_time(x: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """`shape`, any one of whose sizes may turn out to be -1."""
    rest = product(n if (n < 0) is False else as_size(np.where(n < 0, 1, n)) for n in shape)
    missing = np.where(rest == 0, -1, np.floor_divide(product(shape_of(x)), rest))
    return tuple(n if (n < 0) is False else as_size(np.where(n < 0, missing, n)) for n in shape)


def axes_in_memory(x: Any) -> tuple[tuple[int, ...], bool | None]:
    if isinstance(x, Staged):
        return x._axes_in_memory()
    data = getattr(x, "_data", x)  # a Tensor's own, since `numpy()` gives a copy in C order
    data = data.numpy() if hasattr(data, "numpy") else data
    axes = tuple(sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis])))
    return axes, data.transpose(axes).flags.c_contiguous


@composes(np.isfortran)
def _isfortran(a: Any) -> bool:
    axes, is_dense = axes_in_memory(a) if ndim_of(a) > 1 else ((), True)
    long = [axis for axis in axes if dims_of(a)[axis] != 1]
    if len(long) < 2 or long != sorted(long, reverse=True):
        return False
    if is_dense is None:
        raise unknown_layout()
    return is_dense


def _spelled_out(x: Any, order: Any) -> str:
    """An order as "C", "F" or "K"."""
    require(order in (None, *"CFKAcfka"), ValueError, "order must be one of 'C', 'F', 'A', or 'K'")
    return "CF"[_isfortran(x)] if order in ("A", "a") else (order or "C").upper()


@composes(np.reshape)
def reshape(a: Any, /, shape: Any = None, order: Any = "C", *, copy: Any = None) -> Any:
    if copy is False or shape is None:
        raise NotComposed
    x = operand(a)
    order = _spelled_out(x, order)
    require(order != "K", ValueError, "order 'K' is not permitted for reshaping")
    shape = _resolved(x, as_shape(shape))
    if order == "F":
        result = reversed_axes(shapes.reshape(reversed_axes(asarray(x)), *shape[::-1]))
    else:
        result = shapes.reshape(x, *shape)
    return _like(copied(result) if copy else result, x)


@composes(np.ndarray.reshape)
def _reshape_method(a: Any, /, *shape: Any, order: Any = "C", copy: Any = None) -> Any:
    if not shape:
        raise TypeError("reshape() takes exactly 1 argument (0 given)")
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _in_c_order(x: Any, order: Any) -> Any:
    """A view whose C order is this order of `x`."""
    order = _spelled_out(x, order)
    if ndim_of(x) < 2 or order == "C":
        return x
    return reversed_axes(x) if order == "F" else permuted(x, axes_in_memory(x)[0])


@composes(np.ravel)
def ravel(a: Any, order: Any = "C") -> Any:
    """Unlike `reshape`, it copies a strided vector too."""
    x = _in_c_order(operand(a), order)
    return reshape(x if isinstance(x, Symbolic) or not ndim_of(x) else shapes.contiguous(x), -1)


composes(np.ndarray.flatten)(lambda a, /, order="C": copied(reshape(_in_c_order(operand(a), order), -1)))


@composes(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = operand(a)
    order = tuple(range(ndim_of(x)))[::-1] if axes is None else normalize_axis_tuple(axes, ndim_of(x))
    if len(order) != ndim_of(x):
        raise ValueError("axes don't match array")
    return _like(shapes.transpose(x, axes=order), x)


composes(np.ndarray.transpose)(lambda a, /, *axes: transpose(a, axes[0] if len(axes) == 1 else axes or None))


@composes(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    x = asarray(a)
    order, i, j = list(range(x.ndim)), normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    order[i], order[j] = j, i
    return shapes.transpose(x, axes=tuple(order))


@composes(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    require(ndim_of(operand(x)) >= 2, ValueError, "matrix transpose with ndim < 2 is undefined")
    return swapaxes(x, -1, -2)


@composes(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = asarray(a)
    moves = dict(zip(normalize_axis_tuple(destination, x.ndim), normalize_axis_tuple(source, x.ndim), strict=True))
    staying = (k for k in range(x.ndim) if k not in moves.values())
    return shapes.transpose(x, axes=tuple(moves[k] if k in moves else next(staying) for k in range(x.ndim)))


@composes(np.rollaxis)
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    x = asarray(a)
    axis, start = normalize_axis_index(axis, x.ndim), start + x.ndim if start < 0 else start
    return moveaxis(x, axis, normalize_axis_index(start, x.ndim + 1) - (axis < start))


@composes(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    x, axes = asarray(a), axis if isinstance(axis, tuple | list) else (axis,)
    return keep_axes(x, normalize_axis_tuple(axes, x.ndim + len(axes))) if axes else getitem(x, ...)


@composes(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    x = operand(a)
    if not ndim_of(x) and axis in (None, 0, -1):
        return x if kind_of(x) is Kind.SCALAR else asarray(x)
    if axis is None:
        axis = [k for k, n in enumerate(x.shape) if (n != 1) is not True and operator.index(n) == 1]
    axes = normalize_axis_tuple(axis, ndim_of(x))
    if not axes:
        return x
    for k in axes:
        require(x.shape[k] == 1, ValueError, "cannot select an axis to squeeze out which has size not equal to one")
    return getitem(x, (*(0 if k in axes else slice(None) for k in range(x.ndim)), ...))


def _at_least(added: dict[int, tuple[int, ...]]) -> Callable[..., Any]:
    def widen(*arys: Any) -> Any:
        results = tuple(keep_axes(x, added.get(x.ndim, ())) for x in map(asarray, arys))
        return results[0] if len(results) == 1 else results

    return widen


atleast_1d = composes(np.atleast_1d)(_at_least({0: (0,)}))
atleast_2d = composes(np.atleast_2d)(_at_least({0: (0, 1), 1: (0,)}))
atleast_3d = composes(np.atleast_3d)(_at_least({0: (0, 1, 2), 1: (0, 2), 2: (2,)}))


@composes(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    return shapes.broadcast(asarray(array), *as_shape(shape))


@composes(np.broadcast_shapes)
def broadcast_shapes(*args: Any) -> tuple[Any, ...]:
    given = [as_shape(shape) for shape in args]
    result: list[Any] = [1] * max(map(len, given), default=0)
    for shape in given:
        for k, n in enumerate(shape, len(result) - len(shape)):
            result[k] = _broadcast_size(result[k], n)
    return tuple(result)


def _broadcast_size(m: Any, n: Any) -> Any:
    if known_of(m) == known_of(n) or known_of(n) == 1:
        return m
    if known_of(m) == 1:
        return n
    require((m == n) | (m == 1) | (n == 1), ValueError, "shape mismatch: sizes ", m, " and ", n, " do not broadcast")
    return m if isinstance(m, int) else n if isinstance(n, int) else m + (m == 1) * (n - 1)


@composes(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [asarray(x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if dims_of(x) == tuple(map(known_of, shape)) else shapes.broadcast(x, *shape) for x in arrays)


@composes(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = asarray(m)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return index(x, key=tuple((None, None, -1) if k in axes else ALL for k in range(x.ndim)))


composes(np.flipud)(lambda m: flip(m, 0))
composes(np.fliplr)(lambda m: flip(m, 1))


@composes(np.rot90)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    x = getitem(asarray(m), ...)
    first, second = normalize_axis_tuple(axes, x.ndim)
    for _ in range(operator.index(k) % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


@composes(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    x = asarray(ary)
    axis = normalize_axis_index(axis, x.ndim)
    if is_sequence(indices_or_sections):
        cuts = list(as_shape(indices_or_sections))
    else:
        count = operator.index(indices_or_sections)
        require(count > 0, ValueError, "number sections must be larger than 0.")
        each, extra = divmod(x.shape[axis], count)
        cuts = [k * each + weak(np.minimum, k, extra) for k in range(1, count)]
    return [along(x, axis, slice(start, stop)) for start, stop in zip([None, *cuts], [*cuts, None], strict=True)]


@composes(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if not is_sequence(indices_or_sections):
        even = asarray(ary).shape[axis] % as_size(indices_or_sections) == 0
        require(even, ValueError, "array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


def _split_along(axis: int, ndim: int) -> Callable[..., Any]:
    def split(ary: Any, indices_or_sections: Any) -> Any:
        x = asarray(ary)
        require(x.ndim >= ndim, ValueError, f"this split only works on arrays of {ndim} or more dimensions")
        return _split(x, indices_or_sections, min(axis, x.ndim - 1))

    return split


composes(np.vsplit)(_split_along(0, 2))
composes(np.hsplit)(_split_along(1, 1))
composes(np.dsplit)(_split_along(2, 3))
composes("numpy.unstack")(lambda x, /, *, axis=0: tuple(items_of(moveaxis(x, axis, 0))))


@composes(np.real)
def real(val: Any) -> Any:
    x = operand(val)
    if dtype_of(x).kind == "c":
        return part_of(x, imaginary=False)
    return +x if kind_of(x) is Kind.WEAK else x  # `True.real` is 1


@composes(np.imag)
def imag(val: Any) -> Any:
    x = operand(val)
    if dtype_of(x).kind == "c":
        return part_of(x, imaginary=True)
    if kind_of(x) is Kind.WEAK:
        return 0.0 if dtype_of(x).kind == "f" else 0
    return _like(broadcast_to(zeros_like(x), x.shape), x)


@composes(np.ndarray.conj, np.ndarray.conjugate)
def conj(x: Any, /) -> Any:
    if dtype_of(x).kind != "c":
        return x
    return weak(np.conjugate, x) if kind_of(x) is Kind.WEAK else np.conjugate(x)
