"""Ops that read and write parts of an array.

A `key` is a basic index with one entry for each axis of the array, plus new axes:
an int, a `(start, stop, step)` triple, or None for a new axis. `SLOT` in the place of any int takes the next
integer operand. Negative numbers and slices past the end mean what they do in NumPy.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import (
    INT,
    Attrs,
    ComplexRule,
    Cost,
    Descriptor,
    DType,
    Errors,
    Kind,
    Node,
    Op,
    Schema,
    Shape,
    Value,
    array,
    computed,
    sizes,
)
from ...ir.axes import Labels, Shapes, broadcasting
from ...ir.op import InternalOp
from ...ir.schema import AttributeTest, each, integers_after, is_count, is_flag, is_integer, one_of, row
from ...ir.sizes import Dim
from .elementwise import UFUNCS
from .shapes import (
    broadcast_shapes,
    broadcasts_statically,
    check_broadcast,
    filled,
    iota,
    refuse_write,
    reshape,
    value_error_unless,
)

SLOT = "?"
ALL, REVERSED = (None, None, None), (None, None, -1)
Key = tuple[Any, ...]


def fill(key: Key, operands: Iterable[Any]) -> Key:
    """`key` with its slots filled."""
    remaining = iter(operands)

    def filled(entry: Any) -> Any:
        return tuple(map(filled, entry)) if type(entry) is tuple else next(remaining) if entry == SLOT else entry

    return tuple(map(filled, key))


def numpy_key(key: Key, operands: Sequence[Any]) -> Key:
    entries = fill(key, map(int, operands)) if operands else key
    return tuple([slice(*entry) if type(entry) is tuple else entry for entry in entries])


def _is_bound(bound: Any, _: Any) -> bool:
    return bound is None or bound == SLOT or is_integer(bound)


def _key_after(leading: int) -> AttributeTest:
    """Tests for a key whose slots take all the operands after the `leading` ones."""
    is_key = each(lambda entry, _: (row(*[_is_bound] * 3) if type(entry) is tuple else _is_bound)(entry, ()))

    def slots(key: Key) -> int:
        return sum(entry.count(SLOT) if type(entry) is tuple else entry == SLOT for entry in key)

    return lambda key, operands: is_key(key, ()) and slots(key) == len(operands) - leading


def _slice_length(n: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Dim:
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if not any(isinstance(part, sizes.Size) for part in (n, start, stop, step)):
        return len(range(n)[start:stop:step])  # type: ignore[arg-type,index]
    if step == -1 and start is None and stop is None:
        return n
    if step in (None, 1) and sizes.is_nonnegative(start or 0):
        if stop is None or stop == n:
            return sizes.at_least_zero(n - (start or 0))
        if isinstance(stop, int) and stop < 0:
            return sizes.at_least_zero(n + stop - (start or 0))
    return sizes.function_of("slice", n, start, stop, step)


def _indexed_shape(x: Descriptor, operands: Iterable[Descriptor], key: Key) -> Shape:
    if sum(entry is not None for entry in key) != x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional")
    shape: list[Dim] = []
    axes = iter(enumerate(x.shape))
    for written, entry in zip(key, fill(key, (operand.known for operand in operands)), strict=True):
        if entry is None:
            shape.append(1)
            continue
        axis, n = next(axes)
        if type(entry) is tuple:
            # An operand may be a placeholder, on a path that never runs. Its error waits for the program.
            shape.append(sizes.fresh() if entry[2] == 0 and written[2] == SLOT else _slice_length(n, *entry))
        elif isinstance(written, int) and isinstance(n, int) and not -n <= entry < n:
            raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {n}")
    return tuple(shape)


def _key_errors(node: Node) -> Errors:
    entries = list(zip((e for e in node.attrs["key"] if e is not None), node.inputs[0].type.shape, strict=True))
    unproved = any(e == SLOT or (type(e) is int and not isinstance(n, int)) for e, n in entries)
    zero_step = any(type(e) is tuple and e[2] == SLOT for e, _ in entries)
    return (IndexError,) * unproved + value_error_unless(not zero_step)


@dataclass(frozen=True, slots=True)
class SparseCotangent:
    """A gradient that is zero except in the part that `index` or `gather` read, kept as just that part."""

    shape: tuple[Any, ...]
    part: Any
    write: Callable[..., Any]
    operands: tuple[Any, ...]
    attrs: Attrs

    def add_to(self, total: Any) -> Any:
        return self.write(total, self.part, *self.operands, **self.attrs, add=True)

    def dense(self) -> Any:
        return self.add_to(filled(0, self.part.dtype, self.shape))

    def add_in_place(self, total: np.ndarray[Any, Any]) -> None:
        if self.write is scatter:
            np.add.at(total, self.operands, self.part)
        else:
            total[numpy_key(self.attrs["key"], self.operands)] += self.part


def _index_gradient(wanted: Any, g: Any, out: Any, x: Any, *operands: Any, key: Key, view: bool = False) -> list[Any]:
    shape = np.shape(x)
    entries = zip((entry for entry in key if entry is not None), shape, strict=True)
    if all(entry in (ALL, REVERSED) or (entry == 0 and isinstance(n, int) and n == 1) for entry, n in entries):
        # Every element is read once: only unit axes came or went.
        return [index(g, key=tuple(0 if entry is None else None if entry == 0 else entry for entry in key))]
    return [SparseCotangent(shape, g, update, operands, {"key": key}), *[None] * len(operands)]


def _index(x: Any, *operands: Any, key: Key, view: bool = False) -> Any:
    return np.asarray(x)[numpy_key(key, operands) + (...,) * view]


def _infer_index(x: Descriptor, *operands: Descriptor, key: Key, view: bool = False) -> Descriptor:
    return (array if view else computed)(x.dtype, _indexed_shape(x, operands, key))


def _index_axes(shapes: Shapes, result: Any, *, key: Key, view: bool = False) -> list[Labels] | None:
    labelled = [(entry, k if entry == ALL else None) for k, entry in enumerate(key)]
    read = [label for entry, label in labelled if entry is not None]
    kept = [label for entry, label in labelled if entry is None or type(entry) is tuple]
    return [read, kept] if len(shapes) == 1 else None


# One element is a NumPy scalar, or with `view` a 0-d array.
index = Op(
    "index",
    _index,
    _infer_index,
    _index_gradient,
    raises=_key_errors,
    operand_dtypes=lambda x, *operands, **_: [None, *[INT] * len(operands)],
    write_back=lambda base, new, *operands, key, view=False: update(base, new, *operands, key=key),
    cost=Cost.FREE,
    restrides=True,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    axes=_index_axes,
    schema=Schema("N[is]*", {"key": _key_after(1)}, {"view": is_flag}, integers_after(1)),
)


def keep_axes(x: Any, axes: tuple[int, ...]) -> Any:
    """`x` with unit axes at these positions of the result, as `keepdims` leaves them. With none it is `x` itself."""
    return index(x, key=tuple(None if k in axes else ALL for k in range(np.ndim(x) + len(axes)))) if axes else x


def _update(x: Any, new: Any, *operands: Any, key: Key, add: bool = False) -> Any:
    result, where = np.array(x), numpy_key(key, operands)
    result[where] = result[where] + new if add else new
    return result


def _infer_update(x: Descriptor, new: Descriptor, *operands: Descriptor, key: Key, add: bool = False) -> Descriptor:
    check_broadcast(new.shape, _indexed_shape(x, operands, key))
    return array(x.dtype, x.shape)


def _update_errors(node: Node) -> Errors:
    x, new, *operands = (value.type for value in node.inputs)
    fits = broadcasts_statically(new.shape, _indexed_shape(x, operands, node.attrs["key"]))
    return _key_errors(node) + value_error_unless(fits)


def _write_dtypes(x: Descriptor, new: Descriptor, *indices: Descriptor, **attrs: Any) -> list[DType | None]:
    return [None, x.dtype, *[INT] * len(indices)]


def _update_gradient(
    wanted: Sequence[bool], g: Any, out: Any, x: Any, new: Any, *operands: Any, key: Key, add: bool = False
) -> list[Any]:
    kept = g if add or not wanted[0] else update(g, g.dtype.type(0), *operands, key=key)
    return [kept, index(g, *operands, key=key) if wanted[1] else None, *[None] * len(operands)]


def _update_axes(shapes: Shapes, result: Any, *, key: Key, add: bool = False) -> list[Labels] | None:
    return broadcasting(shapes, result) if all(entry == ALL for entry in key) else None


# `x` with `new` broadcast into the keyed part, or with `add` added to it.
update: Op = Op(
    "update",
    _update,
    _infer_update,
    _update_gradient,
    raises=_update_errors,
    operand_dtypes=_write_dtypes,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    updates=True,
    axes=_update_axes,
    schema=Schema("NN[is]*", {"key": _key_after(2)}, {"add": is_flag}, integers_after(2)),
)


def assigns_to_source_of(write: Node, part: Value) -> bool:
    """Whether an `update` assigns to the very elements that `part` was read from."""
    read = part.producer
    if read is None or read.op is not index or write.attrs.get("add"):
        return False
    return read.attrs["key"] == write.attrs["key"] and read.inputs == [write.inputs[0], *key_operands(write)]


def key_operands(node: Node) -> list[Value]:
    """What fills the slots of an `index`, an `update` or a `store`."""
    return node.inputs[1 if node.op is index else 2 :]


def _bounds_check(position: Any, length: Any, *, axis: int) -> tuple[()]:
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {length}")
    return ()


# `bounds_check(index, length)` raises as a subscript would. `passes/checks.py` takes these out of the ops above.
bounds_check = InternalOp(
    "bounds_check",
    _bounds_check,
    lambda position, length, axis: (),
    raises=lambda node: (IndexError,),
    schema=Schema("ii", {"axis": is_count}),
    many=True,
)


def _gathered_shape(x: Descriptor, indices: tuple[Descriptor, ...]) -> Shape:
    if not 0 < len(indices) <= x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional")
    try:
        return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]
    except ValueError:
        raise IndexError("shape mismatch: indexing arrays could not be broadcast together") from None


def naming_axes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a kernel take `named_axes`: for its IndexError, the axis of the user's array that each index is on."""

    def run(*operands: Any, named_axes: tuple[int, ...] = (), **attrs: Any) -> Any:
        try:
            return kernel(*operands, **attrs)
        except IndexError as error:
            if named_axes:
                error.args = (re.sub(r"(?<=for axis )\d+", lambda k: str(named_axes[int(k[0])]), str(error)),)
            raise

    return run


def _named_axes_after(leading: int) -> dict[str, AttributeTest]:
    return {"named_axes": lambda axes, operands: each(is_count)(axes, ()) and len(axes) == len(operands) - leading}


def _gather_gradient(wanted: Any, g: Any, out: Any, x: Any, *indices: Any, **_: Any) -> list[Any]:
    return [SparseCotangent(x.shape, g, scatter, indices, {}), *[None] * len(indices)]


# Integer arrays, broadcast together, index the leading axes. Always a copy.
gather = Op(
    "gather",
    naming_axes(lambda x, *indices: x[tuple(map(np.asarray, indices))].copy()),
    lambda x, *indices, **_: computed(x.dtype, _gathered_shape(x, indices)),
    _gather_gradient,
    raises=lambda node: (IndexError,),
    operand_dtypes=lambda x, *indices, **_: [None, *[INT] * len(indices)],
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("[vm]N+", optional=_named_axes_after(1), holds=integers_after(1)),
)


@naming_axes
def _scatter(x: Any, new: Any, *indices: Any, add: bool = False) -> Any:
    result = np.array(x)
    if add:
        np.add.at(result, indices, new)
    else:
        # NumPy goes through the indices in the order of their memory, and which write is the last depends on that.
        result[tuple(np.asarray(each, order="C") for each in indices)] = new
    return result


def _infer_scatter(x: Descriptor, new: Descriptor, *indices: Descriptor, **attrs: Any) -> Descriptor:
    check_broadcast(new.shape, _gathered_shape(x, indices))
    return array(x.dtype, x.shape)


def _scatter_errors(node: Node) -> Errors:
    x, new, *indices = (value.type for value in node.inputs)
    fits = broadcasts_statically(new.shape, _gathered_shape(x, tuple(indices)))
    return IndexError, *value_error_unless(fits and node.attrs.get("function") != "power")


def _last_writes(x: Any, indices: tuple[Any, ...]) -> Any:
    """For each write of a `scatter`, whether no later one goes to the same place."""
    places = filled(0, INT, x.shape[: len(indices)])
    shape = np.broadcast_arrays(*indices)[0].shape
    order = reshape(iota(math.prod(shape)), *shape)
    last = gather(scatter(places, order, *indices), *indices) == order
    return keep_axes(last, tuple(range(len(shape), len(shape) + x.ndim - len(indices))))


def _scatter_gradient(
    wanted: Sequence[bool], g: Any, out: Any, x: Any, new: Any, *indices: Any, add: bool = False, **_: Any
) -> list[Any]:
    kept = g if add or not wanted[0] else scatter(g, g.dtype.type(0), *indices)
    written: Any = gather(g, *indices) if wanted[1] else None
    if wanted[1] and not add:
        written = np.where(_last_writes(x, indices), written, 0)
    return [kept, written, *[None] * len(indices)]


# `x` with `new` broadcast into the places that `gather` reads. Of two writes to a place the last stays; `add` sums.
scatter: Op = Op(
    "scatter",
    _scatter,
    _infer_scatter,
    _scatter_gradient,
    raises=_scatter_errors,
    operand_dtypes=_write_dtypes,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    updates=True,
    schema=Schema("[vm]NN+", optional={"add": is_flag, **_named_axes_after(2)}, holds=integers_after(2)),
)


@naming_axes
def _scatter_with(x: Any, new: Any, *indices: Any, function: str) -> Any:
    result = np.array(x)
    np.ufunc.at(getattr(np, function), result, indices, new)
    return result


def _extreme_gradient(wanted: Any, g: Any, out: Any, x: Any, new: Any, *indices: Any, **_: Any) -> list[Any]:
    stays, arrives = x == out, new == gather(out, *indices)
    share = g / scatter(stays.astype(g.dtype), arrives.astype(g.dtype), *indices, add=True)
    return [np.where(stays, share, 0), np.where(arrives, gather(share, *indices), 0), *[None] * len(indices)]


def _at_schema(*ufuncs: np.ufunc) -> Schema:
    function = one_of(*(ufunc.__name__ for ufunc in ufuncs))
    return Schema("[vm]NN+", {"function": function}, _named_axes_after(2), integers_after(2))


# `ufunc.at`, for the ufunc named `function`; the second for `maximum` and `minimum`, which have a gradient.
scatter_with = Op(
    "scatter_with", _scatter_with, _infer_scatter, raises=scatter.raises, updates=True, schema=_at_schema(*UFUNCS)
)
scatter_extreme = Op(
    "scatter_extreme",
    _scatter_with,
    _infer_scatter,
    _extreme_gradient,
    on_complex=ComplexRule.REAL_SLOPES,
    raises=scatter.raises,
    updates=True,
    schema=_at_schema(np.maximum, np.minimum),
)


def positions(n: Any, axis: int, ndim: int) -> Any:
    """0, 1, ..., n - 1 on one axis, to broadcast against an array with `ndim` of them."""
    return keep_axes(iota(n), tuple(range(1, ndim - axis)))


def unravelled(places: Any, shape: Sequence[Any]) -> list[Any]:
    """`np.unravel_index`, for flat positions that are known to be in range."""
    indices: list[Any] = []
    for length in shape[:0:-1]:
        indices, places = [places % length, *indices], places // length
    return [places, *indices]


def along_axis(shape: Sequence[Any], indices: Any, axis: int) -> list[Any]:
    """The integer arrays with which `gather` and `scatter` go along one axis, as `take_along_axis` does."""
    return [indices if k == axis else positions(n, k, len(shape)) for k, n in enumerate(shape)]


def _infer_nonzero(x: Descriptor) -> tuple[Descriptor, ...]:
    if x.kind is not Kind.ARRAY or not x.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    return (array(INT, (sizes.fresh(),)),) * x.ndim


nonzero = Op(
    "nonzero", np.nonzero, _infer_nonzero, operand_dtypes=lambda x: [np.dtype(bool)], many=True, schema=Schema("[vm]")
)


def shorter_side(x: Descriptor) -> Dim:
    m, n = x.shape[-2:]
    if isinstance(m, int) and isinstance(n, int):
        return min(m, n)
    return m if m == n else sizes.function_of("min", m, n)


def _diagonal_places(x: Any) -> Any:
    m, n = x.shape[-2:]
    return iota(n if (m == n) is True else np.minimum(m, n))


def _gathered_diagonal(x: Any, **attrs: Any) -> Any:
    places = _diagonal_places(x)
    return x[..., places, places]


def _with_diagonal(x: Any, new: Any) -> Any:
    places, last = _diagonal_places(x), (-2, -1)
    return np.moveaxis(scatter(np.moveaxis(x, last, (0, 1)), np.moveaxis(new, -1, 0), places, places), (0, 1), last)


# The main diagonal of the last two axes. NumPy's view of it is read-only, unless `einsum` made it.
diagonal_of = Op(
    "diagonal",
    lambda x, writable=False: np.einsum("...ii->...i", x) if writable else np.diagonal(x, 0, -2, -1),
    lambda x, **_: array(x.dtype, (*x.shape[:-2], shorter_side(x))),
    lambda wanted, g, out, x, **_: [_with_diagonal(filled(0, g.dtype, x.shape), g)],
    decomposition=_gathered_diagonal,
    write_back=lambda base, new, writable=False: _with_diagonal(base, new) if writable else refuse_write(),
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("m", optional={"writable": is_flag}),
)
