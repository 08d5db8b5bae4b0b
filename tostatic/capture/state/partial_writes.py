"""The writes that NumPy makes element by element, and so leaves half done when one element fails.

An op that fails writes nothing. So `np.put(a, [0, 9, 1], v)` is staged after a cold branch:

    if any index is out of bounds:
        np.put(a, the indices before the first such, v)
        raise IndexError
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, INT, Block, Kind
from tostatic_runtime.ops.numpy.basics import asarray, flattened, is_tensor_array, operand, require
from tostatic_runtime.ops.numpy.subscripts import store_cycled
from tostatic_runtime.ops.operands.dispatch import NotComposed
from tostatic_runtime.ops.operands.operand import Flat
from tostatic_runtime.ops.primitives.conversion import cast

from .arrays import Traced, handle, is_c_contiguous, layouts_of, may_overlap
from .constants import constant
from .trace import current


def stage_partial_write(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Stage what `fn(*args, **kwargs)` writes if it fails midway. True if the rest of the call is staged too."""
    if fn is operator.setitem and isinstance(args[0], Flat):
        return _scatter(args[0].base, args[1], args[2], is_put=False)
    if fn is np.put or fn is np.ndarray.put:
        given = dict(zip(("a", "ind", "v", "mode"), args, strict=False), **kwargs)
        if given.pop("mode", "raise") == "raise" and given.keys() == {"a", "ind", "v"}:
            indices = list(ind) if isinstance(ind := given["ind"], tuple) else ind
            return _scatter(given["a"], indices, given["v"], is_put=True)
    elif fn is operator.ipow:
        _power(args[0], args[1], args[0])
    elif fn is np.power and kwargs.keys() <= {"out"} and len(operands := [*args, *kwargs.values()]) == 3:
        _power(*operands)
    return False


def _is_plain_array(value: Any) -> bool:
    """A write to a Tensor is an op in eager code too."""
    return isinstance(value, Traced) and value.kind is Kind.ARRAY and not value.tracking


def _several_integers(value: Any) -> Any:
    """`value` as an array, if it holds integers and may have more than one. Else None."""
    if not (isinstance(value, list | range) or getattr(value, "ndim", 0) > 0 or is_tensor_array(value)):
        return None
    try:
        array = asarray(value)
    except (NotComposed, ValueError, OverflowError):  # the call itself reports these
        return None
    if array.dtype.kind not in "iu" or not np.can_cast(array.dtype, INT) or (array.size > 1) is False:
        return None
    return handle(current().lift(array)) if isinstance(array, np.ndarray) else array


def _puts_in_place(array: Traced, *operands: Any) -> bool:
    """Otherwise `np.put` works on a copy, which an error throws away."""
    return bool(is_c_contiguous(array)) and not any(may_overlap(array, x) and is_c_contiguous(x) for x in operands)


def _scatter(array: Any, key: Any, values: Any, *, is_put: bool) -> bool:
    if not _is_plain_array(array) or (places := _several_integers(key)) is None:
        return False
    size, known = array.size, constant(current(), places.value)
    if known is not None and isinstance(size, int) and np.all((known >= -size) & (known < size)):
        return False
    if is_put and not _puts_in_place(array, key, values):
        return False
    values, places = asarray(values, array.dtype), flattened(places.astype(INT, copy=False))
    if is_put:
        require((size > 0) | (places.size == 0), IndexError, "cannot replace elements of an empty array")

    def write(valid: Any) -> None:
        with current().unchecked():  # the test for the cold branch takes the place of the write's own
            store_cycled(array, valid, values)

    def write_until_error() -> None:
        first, axis = np.argmax((places < -size) | (places >= size)), "axis 0 with " * is_put
        write(places[:first])
        _fail(IndexError, "index ", places[first], f" is out of bounds for {axis}size ", size)

    is_outside = (np.min(places, initial=0) < -size) | (np.max(places, initial=-1) >= size)
    _stage_cold(is_outside & (values.size > 0), write_until_error)
    write(places)
    return True


def _power(base: Any, exponent: Any, out: Any) -> None:
    """In another layout or dtype NumPy goes through buffers, and what it has written is undefined."""
    (out,) = out if isinstance(out, tuple) and len(out) == 1 else (out,)
    if not (_is_plain_array(out) and out.dtype.kind == "i" and isinstance(base, Traced | int)):
        return
    if (exponents := _several_integers(exponent)) is None or exponents.dtype.kind != "i":
        return
    known, dtype = constant(current(), exponents.value), np.result_type(getattr(base, "dtype", base), exponents.dtype)
    are_in_order = all(each.is_c_ordered for x in (out, exponents) for each in layouts_of(x).options)
    if dtype != out.dtype or not are_in_order or (known is not None and np.all(known >= 0)):
        return

    def write_until_error() -> None:
        is_bad = np.zeros_like(out, BOOL) | (exponents < 0)
        is_done = (np.cumsum(is_bad) == 0).reshape(is_bad.shape)
        np.power(operand(base), np.maximum(exponents, 0), out=out, where=is_done)
        _fail(ValueError, "Integers to negative integer powers are not allowed.")

    _stage_cold(np.any(exponents < 0) & (out.size > 0), write_until_error)


def _fail(error: type[Exception], *message: Any) -> None:
    require(cast(False, dtype=BOOL, kind=Kind.WEAK), error, *message)


def _stage_cold(fails: Any, write_until_error: Callable[[], None]) -> None:
    trace, test = current(), cast(fails, dtype=BOOL, kind=Kind.WEAK).value
    with trace.transaction(staged=True) as cold:
        write_until_error()
    trace.make_if(test, cold.block, Block())
