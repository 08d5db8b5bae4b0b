"""What compositions are made of, besides ops.

A composition may be handed plain ndarrays and Python numbers beside operands, and any size may be a weak integer
that has no truth value. It calls `asarray` on what it will index or call methods of, and `as_size` on sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...errors import TypeChangeError, UnsupportedError
from ...ir import FLOAT, INT, DType, Kind, Op, Tracking, active, python_type
from ...ir.descriptor import WEAK_DTYPES
from ..operands.dispatch import NotComposed
from ..operands.operand import Flat, Operand, kind_of
from ..operands.queries import PLAIN, dims_of, dtype_of, known_of, ndim_of, shape_of, tracking_of
from ..primitives import lists
from ..primitives.conversion import cast, detach
from ..primitives.effects import check
from ..primitives.indexing import ALL, SLOT, index, keep_axes, update
from ..primitives.shapes import concatenate, reshape


def require(holds: Any, error: type[Exception], *message: Any) -> None:
    """Raise unless `holds`: now if that is known, else when the program runs. `message` is strings and integers."""
    if not isinstance(holds, Operand) or active.tracer is None:
        if not holds:
            raise error("".join(part if isinstance(part, str) else _shown(part) for part in message))
        return
    operands = [part for part in message if not isinstance(part, str)]
    numbers = iter(range(len(operands)))
    template = tuple(part if isinstance(part, str) else (next(numbers), "", "") for part in message)
    check(holds, *operands, error=error, message=template)


def shape_text(shape: Sequence[Any]) -> list[Any]:
    """The parts of a message that spell a shape as NumPy does: `(3,4)`, or `(3,)`."""
    return ["(", *[part for n in shape for part in (",", n)][1:], ",)" if len(shape) == 1 else ")"]


def require_one_shape(arrays: Sequence[Any], *message: Any) -> None:
    """Of arrays of one rank."""
    for x in arrays[1:]:
        for axis in range(ndim_of(x)) if dims_of(x) != dims_of(arrays[0]) else ():
            require(x.shape[axis] == arrays[0].shape[axis], ValueError, *message)


def require_one_element(x: Any) -> None:
    """For the truth of an array."""
    size, start = product(shape_of(x)), "The truth value of an "
    cure = "Use `array.size > 0` to check that an array is not empty."
    require(size != 0, ValueError, f"{start}empty array is ambiguous. {cure}")
    require(size == 1, ValueError, f"{start}array with more than one element is ambiguous. Use a.any() or a.all()")


def refuse_unless(holds: Any, cause: str, cure: str, error: type[Exception] = TypeChangeError) -> None:
    """A refusal that waits until the program runs, for data on which it could not give NumPy's answer."""
    require(holds, error, f"{cause}\nCure: {cure}")


def composed_unless_empty(count: Any, function: str) -> None:
    """For a function whose result has another dtype or shape where `count` is 0."""
    if (count > 0) is False:
        raise NotComposed
    cause = f"`{function}` gives another dtype or shape for an empty array than the program is made for."
    refuse_unless(count > 0, cause, "test for that case with `if`.")


def _shown(number: Any) -> str:
    return str(known_of(number) if active.tracer else operator.index(number))


def numeric_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found.kind not in "biufc" or not found.isnative:
        raise NotComposed
    return found


def is_tensor_array(x: Any) -> bool:
    return isinstance(x, Operand) and x.kind is Kind.LIST


def holds_operand(x: Any) -> bool:
    return any(map(holds_operand, x)) if isinstance(x, list | tuple) else isinstance(x, Operand | Flat)


def operand(x: Any, dtype: DType | None = None) -> Any:
    """Anything array-like as something that an op takes. A number keeps its kind.

    The items of a sequence go straight to `dtype`, if there is one, so that a Python int which does not fit raises.
    """
    if isinstance(x, Operand):
        return _stacked(x, dtype) if x.kind is Kind.LIST else x
    if type(x) in WEAK_DTYPES:
        return x
    if isinstance(x, Flat):
        return x.copy()
    if holds_operand(x):
        return _nested(x, dtype)
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise UnsupportedError(f"A {type(x).__name__} has its own arithmetic.", "pass `np.asarray` of it.")
    data = x if isinstance(x, PLAIN) else np.asarray(x, dtype)
    numeric_dtype(data.dtype)
    return data


def _nested(items: Sequence[Any], dtype: DType | None) -> Any:
    parts = [operand(item) if dtype is None else as_element(operand(item, dtype), dtype) for item in items]
    ragged = (
        "setting an array element with a sequence. The requested array has an inhomogeneous shape after 1 dimensions. "
        f"The detected shape was ({len(parts)},) + inhomogeneous part."
    )
    require(len(set(map(ndim_of, parts))) == 1, ValueError, ragged)
    require_one_shape(parts, ragged)
    return concatenate(*(keep_axes(part, (0,)) for part in parts), axis=0)


def _stacked(items: Any, dtype: DType | None) -> Any:
    if items.ndim:
        cause = (
            "This list of arrays is empty, so NumPy would make a vector of it, and the program is made for more axes."
        )
        refuse_unless(lists.list_length(items) > 0, cause, "test for that case with `if`.")
        return lists.list_stack(items)
    # An empty list of numbers makes an array too, but cannot be stacked: add an item, and leave it out again.
    count, extra = lists.list_length(items), cast(0, dtype=items.dtype, kind=items.type.item_kind)
    numbers = index(lists.list_stack(lists.list_put(items, count, extra)), count, key=((None, SLOT, None),))
    if dtype is not None and must_fit(items.type.item_kind, items.dtype, dtype):
        require(np.all(numbers == numbers), ValueError, "cannot convert float NaN to integer")
        require(np.all(fits(numbers, dtype)), OverflowError, f"Python integer out of bounds for {dtype}")
    return numbers


def must_fit(kind: Kind, given: DType, dtype: DType) -> bool:
    """Whether a number that is too large for an element of `dtype` raises, where an array would wrap round."""
    is_checked = dtype.kind in {Kind.WEAK: "iu", Kind.SCALAR: "i"}.get(kind, "")
    return is_checked and given.kind in "iuf" and not np.can_cast(given, dtype)


def fits(numbers: Any, dtype: DType) -> Any:
    """Whether the integer `dtype` holds the whole part of each."""
    return astype(numbers, dtype) == (np.trunc(numbers) if numbers.dtype.kind == "f" else numbers)


def as_element(x: Any, dtype: DType) -> Any:
    """`x` in this dtype, as `array[i] = x` converts it."""
    if kind_of(x) is not Kind.SCALAR or not must_fit(Kind.SCALAR, x.dtype, dtype):
        return astype(x, dtype)
    # It goes by way of a Python number. One past 64 bits raises NumPy's error, which a handler may take.
    if x.dtype == np.uint64:
        require(x <= np.iinfo(INT).max, OverflowError, "Python int too large to convert to C long")
    is_float = x.dtype.kind == "f" and np.can_cast(x.dtype, FLOAT)
    return astype(cast(x, dtype=FLOAT if is_float else INT, kind=Kind.WEAK), dtype)


def asarray(x: Any, dtype: Any = None) -> Any:
    """`x` itself if it is an array of this dtype, else a new one."""
    dtype = None if dtype is None else numeric_dtype(dtype)
    x = operand(x, dtype)
    dtype = dtype_of(x) if dtype is None else dtype
    return x if kind_of(x) is Kind.ARRAY and x.dtype == dtype else cast(x, dtype=dtype, kind=Kind.ARRAY)


def strong(x: Any) -> Any:
    """`x` as an array or a NumPy scalar."""
    x = operand(x)
    return cast(x, dtype=dtype_of(x), kind=Kind.SCALAR) if kind_of(x) is Kind.WEAK else x


def copied(x: Any, dtype: Any = None) -> Any:
    """A new array or NumPy scalar, whichever `x` is."""
    kind = Kind.ARRAY if kind_of(x) is Kind.ARRAY else Kind.SCALAR
    return cast(x, dtype=dtype_of(x) if dtype is None else numeric_dtype(dtype), kind=kind)


def astype(x: Any, dtype: Any) -> Any:
    """`x` in this dtype: itself if it already is, and is not weak."""
    return x if kind_of(x) is not Kind.WEAK and x.dtype == dtype else copied(x, dtype)


def inexact(x: Any) -> Any:
    """`x` as an array of floats or complex numbers."""
    x = asarray(x)
    return x if x.dtype.kind in "fc" else astype(x, FLOAT)


def as_floats(x: Any) -> Any:
    """`x` as an array of float64, for a function that computes in nothing else."""
    x = operand(x)
    require(dtype_of(x).kind != "c", TypeError, "complex numbers cannot be cast to float64 safely")
    return asarray(x, FLOAT)


def unwrapped(x: Any) -> Any:
    """A NumPy scalar for an array with no axes, as a ufunc would give."""
    return x if ndim_of(x) or kind_of(x) is Kind.SCALAR else cast(x, dtype=dtype_of(x), kind=Kind.SCALAR)


def without_gradient(x: Any) -> Any:
    return detach(x, tracking=min(tracking_of(x), Tracking.TENSOR))


def result_type(*operands: Any) -> DType:
    return np.result_type(*(python_type(dtype_of(x))() if kind_of(x) is Kind.WEAK else x.dtype for x in operands))


def as_size(n: Any) -> Any:
    """An int, or a weak integer if only the running program knows it."""
    if not isinstance(n, Operand) or active.tracer is None:
        return operator.index(n)
    if n.ndim or n.dtype.kind not in ("iub" if n.kind is Kind.WEAK else "iu"):
        raise TypeError(f"a value of dtype {n.dtype} and dimension {n.ndim} cannot be interpreted as an integer")
    if isinstance(known := known_of(n), int):
        return known
    return n if n.kind is Kind.WEAK and n.dtype == INT else cast(n, dtype=INT, kind=Kind.WEAK)


def items_of(x: Any) -> list[Any]:
    """The items of a sequence or the rows of an array, whose number must be known."""
    if is_tensor_array(x):
        return [lists.list_get(x, k) for k in range(operator.index(lists.list_length(x)))]
    return [x[k] for k in range(operator.index(x.shape[0]))] if isinstance(x, Operand) else list(x)


def is_sequence(x: Any) -> bool:
    return is_tensor_array(x) or x.ndim > 0 if isinstance(x, (Operand, *PLAIN)) else isinstance(x, Iterable)


def as_shape(shape: Any) -> tuple[Any, ...]:
    return tuple(map(as_size, items_of(shape) if is_sequence(shape) else [shape]))


def named_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that `axis` names, in its order. None names all."""
    return normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The sorted axes that a ufunc reduces. It takes an axis of 0 or -1 even where there is none."""
    require(not isinstance(axis, bool), TypeError, "an integer is required")
    if axis is None or (not ndim and not isinstance(axis, tuple) and operator.index(axis) in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def product(sizes: Iterable[Any]) -> Any:
    total: Any = 1
    for n in sizes:
        total = n if type(total) is int and total == 1 else total * n
    return total


def reshaped(x: Any, *shape: Any) -> Any:
    """`x` in this shape, which has no -1: itself if it is proved to have it."""
    return x if dims_of(x) == tuple(map(known_of, shape)) else reshape(x, *shape)


def flattened(x: Any) -> Any:
    return reshaped(x, product(shape_of(x)))


def with_rank(x: Any, ndim: int) -> Any:
    """`x` with unit axes in front, to give it at least this many."""
    return keep_axes(x, tuple(range(ndim - ndim_of(x))))


def assign(target: Any, new: Any) -> None:
    if isinstance(target, Operand):
        target._assign(new)
    else:
        target[...] = new


def write(target: Any, op: Op, *operands: Any, **attrs: Any) -> None:
    """Overwrite a part of `target` as `op` does."""
    if isinstance(target, Operand):
        target._write(op, *operands, **attrs)
    else:
        target[...] = op(target, *operands, **attrs)


def store(out: Any, result: Any, *, exact_shape: bool = False, fresh: bool = False) -> Any:
    """Write `result` into the array `out`, which is returned. `fresh` says that nothing else holds the result."""
    if not isinstance(out, Operand | np.ndarray) or kind_of(out) is not Kind.ARRAY:
        raise TypeError("return arrays must be of ArrayType")
    if exact_shape:
        require(out.ndim == ndim_of(result), ValueError, "output array has the wrong number of dimensions")
        for given, needed in zip(out.shape, shape_of(result), strict=True):
            require(given == needed, ValueError, "output array has size ", given, " where ", needed, " is needed")
    if fresh and dims_of(out) == dims_of(result):
        assign(out, asarray(result, out.dtype))
    else:
        require(ndim_of(result) <= out.ndim, ValueError, "non-broadcastable output operand: it has too few dimensions")
        write(out, update, result, key=(ALL,) * out.ndim)
    return out


def accumulate_into(out: Any, run: Callable[[Any], Any], dtype: Any) -> Any:
    """Store `run(dtype)`, a sum or a product. With no `dtype` it is computed in that of `out`, if that is wider."""
    result = run(dtype)
    if dtype is None and result.dtype != bool and hasattr(out, "dtype") and not np.can_cast(out.dtype, result.dtype):
        result = run(np.promote_types(result.dtype, out.dtype))
    return store(out, result, exact_shape=True)
