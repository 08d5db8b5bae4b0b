"""`x[key]` and `x[key] = value`: any NumPy index as a basic index, then integer arrays on leading axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import BOOL, INT, MAX_INT, Kind, Op, python_type
from ..operands.dispatch import NotComposed, composes, composition_of
from ..operands.operand import Flat, Operand, kind_of
from ..operands.queries import PLAIN, dims_of, dtype_of, known_of, ndim_of
from ..primitives.elementwise import where
from ..primitives.indexing import ALL, SLOT, gather, index, keep_axes, nonzero, scatter, update
from ..primitives.shapes import broadcast, concatenate, filled, inverse_order, iota, reshape, transpose
from .basics import (
    as_element,
    as_size,
    asarray,
    astype,
    copied,
    fits,
    flattened,
    must_fit,
    operand,
    require,
    reshaped,
    store,
    strong,
    with_rank,
    write,
)

_NOT_AN_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
    "are valid indices"
)
_ELEMENTS_TAKE_NO_ARRAYS = np.lib.NumpyVersion(np.__version__) >= "2.4.0"  # earlier, one of size 1 will do


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or type(entry) in (int, slice):
        return entry
    if hasattr(entry, "__index__") and not isinstance(entry, Operand | np.ndarray | bool | np.bool_):
        return operator.index(entry)
    try:
        found = np.zeros(0, INT) if isinstance(entry, list | tuple) and not entry else operand(entry)
    except NotComposed:
        raise IndexError(_NOT_AN_INDEX) from None
    if dtype_of(found).kind not in "biu":
        raise IndexError(_NOT_AN_INDEX)
    return found


def _is_value(entry: Any) -> bool:
    return entry is not None and entry is not ... and type(entry) is not slice


def _is_mask(entry: Any) -> bool:
    return _is_value(entry) and dtype_of(entry) == BOOL


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is ... else ndim_of(entry) if _is_mask(entry) else 1


def _check_mask(x: Any, axis: int, mask: Any) -> None:
    """NumPy lets an empty axis of a mask stand for one of any size."""
    for k in range(ndim_of(mask)):
        if dims_of(x)[axis + k] != dims_of(mask)[k]:
            n, m = x.shape[axis + k], mask.shape[k]
            words = f"boolean index did not match indexed array along axis {axis + k}; size of axis is "
            require((n == m) | (m == 0), IndexError, words, n, " but size of corresponding boolean axis is ", m)


class Subscript:
    """An index into `x`, taken apart.

    `key` and `slots` are its basic part, which keeps whole the axes in `arrays`: these map to their integer arrays.
    """

    def __init__(self, x: Any, key: Any) -> None:
        self.x, self.has_ellipsis, self.has_positions, self.copies = x, False, False, False
        self.key: tuple[Any, ...] = ()
        self.slots: list[Any] = []
        self.arrays: dict[int, Any] = {}
        self.named_axes: list[int] = []  # the axis of `x` that each of them is on
        self.ndim = 0  # of the basic part's result
        given = key if isinstance(key, tuple) else (key,)
        if {*map(type, given)} == {int} and len(given) <= x.ndim:  # the commonest index needs no taking apart
            self.ndim = x.ndim - len(given)
            self.key = (*given, *[ALL] * self.ndim)
        else:
            self._take_apart(x, list(map(_entry, given)))

    def _take_apart(self, x: Any, entries: list[Any]) -> None:
        ellipses, self.spare = sum(entry is ... for entry in entries), x.ndim - sum(map(_axes_used, entries))
        if ellipses > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        if self.spare < 0:
            used = x.ndim - self.spare
            raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed")
        self.has_ellipsis, found = bool(ellipses), []
        for k, entry in enumerate(entries if ellipses else [*entries, ...]):
            if _is_value(entry):
                found.append((k, self.ndim))
            self._add(entry)
        # The arrays' axes stand where they were if nothing comes between them, and otherwise first.
        self.position = found[0][1] if found and found[-1][0] - found[0][0] == len(found) - 1 else 0

    def _slot(self, n: Any) -> Any:
        if n is None or isinstance(n := as_size(n), int):
            return n
        self.slots.append(n)
        return SLOT

    def _keep(self, entry: Any, array: Any = None) -> None:
        if array is not None:
            self.arrays[self.ndim] = array
            self.named_axes.append(self._next_axis)
        self.key += (entry,)
        self.ndim += 1

    def _add(self, entry: Any) -> None:
        if entry is None:
            self._keep(None)
        elif entry is ...:
            for _ in range(self.spare):
                self._keep(ALL)
        elif type(entry) is slice:
            self._keep((self._slot(entry.start), self._slot(entry.stop), self._slot(entry.step)))
        elif _is_mask(entry):
            _check_mask(self.x, self._next_axis, entry)
            for positions in nonzero(with_rank(entry, 1)):
                self._keep(ALL if ndim_of(entry) else None, positions)
        elif ndim_of(entry):
            self.has_positions = True
            self._keep(ALL, entry)
        else:
            self.copies |= kind_of(entry) is Kind.ARRAY
            if isinstance(entry, Operand) and entry.dtype == np.uint64:  # NumPy's own error, and no limit of ours
                require(entry <= MAX_INT, OverflowError, "Python int too large to convert to C long")
            self.key += (self._slot(entry),)

    @property
    def is_element(self) -> bool:
        return not (self.ndim or self.has_ellipsis)

    @property
    def _next_axis(self) -> int:
        return sum(part is not None for part in self.key)

    @property
    def _naming(self) -> dict[str, Any]:
        """The attribute by which an error names the right axis, if it needs one. A mask is never out of bounds."""
        is_needed = self.has_positions and self.named_axes != list(range(len(self.arrays)))
        return {"named_axes": tuple(self.named_axes)} if is_needed else {}

    @property
    def _is_whole(self) -> bool:
        return all(entry == ALL for entry in self.key)

    @property
    def _arrays_first(self) -> tuple[int, ...]:
        return (*self.arrays, *(k for k in range(self.ndim) if k not in self.arrays))

    @property
    def _result_order(self) -> tuple[int, ...]:
        """The transposition from what `gather` gives to what NumPy does."""
        rank = max(map(ndim_of, self.arrays.values()))
        others = range(rank, rank + self.ndim - len(self.arrays))
        return (*others[: self.position], *range(rank), *others[self.position :])

    def _source(self) -> Any:
        return permuted(self.x if self._is_whole else index(self.x, *self.slots, key=self.key), self._arrays_first)

    def read(self) -> Any:
        if self.arrays:
            return permuted(gather(self._source(), *self.arrays.values(), **self._naming), self._result_order)
        view = {"view": True} if self.has_ellipsis and not self.ndim else {}
        part = index(self.x, *self.slots, key=self.key, **view)
        return copied(part) if self.copies and kind_of(part) is Kind.ARRAY else part

    def write(self, value: Any, finish: Callable[..., Any] = write, combine: Op = scatter, **attrs: Any) -> Any:
        """Write `value` here, by `finish(x, op, *operands, **attrs)`. `combine` is the op for integer arrays."""
        if not self.arrays:
            return finish(self.x, update, _trimmed(value, self.ndim), *self.slots, key=self.key, **attrs)
        order = self._result_order
        value = _trimmed(value, len(order))
        if ndim_of(value) and self.position:
            value = permuted(with_rank(value, len(order)), inverse_order(order))
        if self._is_whole and self._arrays_first == tuple(range(self.ndim)) and combine is scatter:
            return finish(self.x, scatter, value, *self.arrays.values(), **attrs)
        part = combine(self._source(), value, *self.arrays.values(), **attrs, **self._naming)
        return finish(self.x, update, permuted(part, inverse_order(self._arrays_first)), *self.slots, key=self.key)


def permuted(x: Any, axes: tuple[int, ...]) -> Any:
    return x if axes == tuple(range(len(axes))) else transpose(x, axes=axes)


def _trimmed(value: Any, ndim: int) -> Any:
    """`value` without the leading unit axes that an assignment overlooks."""
    extra = ndim_of(value) - ndim
    if extra <= 0:
        return value
    if any(isinstance(dim, int) and dim != 1 for dim in dims_of(value)[:extra]):
        raise ValueError(f"could not broadcast input array from shape {dims_of(value)} into {ndim} dimensions")
    return reshape(value, *value.shape[extra:])


@composes(operator.getitem)
def getitem(x: Any, key: Any, /) -> Any:
    if isinstance(x, Flat):
        _check_flat_position(x.base, key)
        return x.base.ravel()[key].copy()
    if not isinstance(x, (Operand, *PLAIN, int, float, complex)):
        builder = composition_of(x.__getitem__) if type(x).__module__.startswith("numpy") else None
        return builder.run(key) if builder else x[key]
    if kind_of(x) is Kind.WEAK:
        raise TypeError(f"'{python_type(dtype_of(x)).__name__}' object is not subscriptable")
    return Subscript(x, key).read()


def along(x: Any, axis: int, entry: Any) -> Any:
    """`x` indexed on one axis."""
    return getitem(x, (*[slice(None)] * axis, entry))


def replaced(x: Any, key: Any, value: Any, **attrs: Any) -> Any:
    """A new array: `x` after `x[key] = value`."""
    return Subscript(x, key).write(operand(value), lambda x, op, *operands, **attrs: op(x, *operands, **attrs), **attrs)


@composes(operator.setitem)
def setitem(x: Any, key: Any, value: Any, /) -> None:
    if isinstance(x, Flat):
        _set_flat(x.base, key, operand(value, x.base.dtype))
        return
    if kind_of(x) is not Kind.ARRAY:
        raise TypeError("a scalar does not support item assignment")
    value = operand(value, x.dtype)
    if dtype_of(value).kind == "c" and x.dtype.kind not in "cb" and kind_of(value) is Kind.WEAK:
        raise TypeError("a complex number cannot be stored in a real array")
    is_mask = isinstance(key, Operand | np.ndarray) and key.dtype == BOOL and kind_of(key) is not Kind.LIST
    if not is_mask or ndim_of(value) > x.ndim - key.ndim:
        subscript = Subscript(x, key)
        if ndim_of(value) and _ELEMENTS_TAKE_NO_ARRAYS and subscript.is_element and x.dtype != BOOL:
            subscript.read()
            raise (TypeError if x.dtype.kind == "c" else ValueError)("setting an array element with a sequence.")
        if is_mask and key.ndim == x.ndim > 0 and ndim_of(value) > 1:
            raise TypeError("NumPy boolean array indexing assignment requires a 0 or 1-dimensional input")
        if not subscript.arrays and must_fit(kind_of(value), dtype_of(value), x.dtype):
            subscript.read()  # a bad index is reported before a bad number
            value = as_element(value, x.dtype)
        subscript.write(value)
        return
    # One value for every place needs no positions, and so no run-time size.
    _check_mask(x, 0, key)
    if dims_of(key) != dims_of(x)[: key.ndim]:  # it may be empty where `x` is not
        key = replaced(filled(False, BOOL, x.shape[: key.ndim]), tuple(map(slice, key.shape)), key)
    value = astype(value, x.dtype)
    value = broadcast(value, *x.shape[key.ndim :]) if value.ndim else value
    store(x, where(keep_axes(key, tuple(range(key.ndim, x.ndim))), value, x), fresh=True)


def cycled(values: Any, places: Any) -> Any:
    """The elements of `values` at `places`, which start again from the first when they run out. Zeros, if empty."""
    x = flattened(asarray(values))
    n = x.shape[0]
    if (n > 0) is not True:
        x, n = concatenate(x, filled(0, x.dtype, (1,)), axis=0), n + (n == 0)
    return getitem(x, places % n)


def if_any(places: Any, values: Any) -> Any:
    """The vector `places`, or none of it if `values` is empty: NumPy then writes nothing."""
    has_values = values.size > 0
    return places if has_values is True else getitem(places, slice(places.shape[0] * has_values))


def _check_flat_position(x: Any, key: Any) -> None:
    """The error of `.flat` names no axis."""
    if known_of(key) is not None and not isinstance(key, bool):
        n = x.size
        require((key >= -n) & (key < n), IndexError, "index ", key, " is out of bounds for size ", n)


def _set_flat(x: Any, key: Any, values: Any) -> None:
    _check_flat_position(x, key)
    places = getitem(iota(x.size), key)
    if not ndim_of(places) and must_fit(kind_of(values), dtype_of(values), x.dtype):
        require(fits(strong(values), x.dtype), ValueError, "Error setting single item of array.")
    store_cycled(x, places, values)


def store_cycled(x: Any, places: Any, values: Any) -> None:
    """Write `values` at flat positions, starting again from the first when they run out."""
    if ndim_of(values):
        places = if_any(flattened(places), values)
        values = cycled(values, iota(places.shape[0]))
    store(x, reshaped(replaced(flattened(x), places, values), *x.shape))
