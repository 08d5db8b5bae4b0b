"""Packs nested numbers and arrays into one vector, for a transform that needs a fixed number of values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import optree

from tostatic_runtime.errors import RunTimeValueError
from tostatic_runtime.ir import FLOAT, Kind
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.shapes import reshape

from ..joining.patterns import ListSegment
from ..prelude import basics
from ..semantics import calls, operands, sequences, unions
from ..semantics.provenance import adopted
from ..state.arrays import Traced, handle
from ..state.trace import current


def flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """A list of run-time length is one leaf."""
    return optree.tree_flatten(tree, is_leaf=sequences.has_segment)


def settled(tree: Any) -> Any:
    """With one type for each number or sum of arrays whose type depends on the path."""
    return operands.map_unions(lambda union: operands.sum_as_array(unions.as_promoted(union)), tree)


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Traced | np.ndarray | np.generic | int | float | complex)


def as_traced(leaf: Any) -> Traced:
    return leaf if isinstance(leaf, Traced) else handle(current().lift(leaf))


def refuse_run_time_lists(name: str, leaves: Iterable[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, ListSegment):
            raise RunTimeValueError(
                f"{name} is given a list whose length is known only when the program runs.",
                "make it an array, with `np.stack` or `np.array`.",
                values=(leaf.length,),
            )


def pack(items: Any) -> Traced:
    """All the numbers in a list of run-time length, as one vector."""
    dtypes = []

    def pack_item(item: Any) -> Any:
        leaves = flatten(settled(item))[0]
        if not all(is_numeric(x) or sequences.has_segment(x) for x in leaves):
            raise TypeError("a list that is differentiated holds only numbers, arrays and containers of them")
        parts = [pack(x) if sequences.has_segment(x) else np.ravel(as_traced(x)) for x in leaves]
        vector = np.concatenate(parts or [as_traced(np.zeros(0))])
        dtypes.append(vector.dtype)
        return vector

    parts = calls.invoke(basics.mapped, pack_item, items)
    start = as_traced(np.zeros(0, dtypes[-1] if dtypes else FLOAT))  # since the list may be empty
    return calls.invoke(np.concatenate, adopted([start, *parts]))  # type: ignore[no-any-return]


def unpack(items: Any, rows: Any, *, as_tangents: bool) -> Any:
    """A list nested like `items`, from an array, or a container of arrays, with a row for each number in them."""

    def take(start: Any, item: Any) -> tuple[Any, Any]:
        if sequences.has_segment(item):
            start, found = calls.invoke(basics.scanned, take, start, item)
            return start, tuple(found) if isinstance(item, tuple) else found
        (leaves, structure), parts = flatten(settled(item)), []
        for leaf in leaves:
            if sequences.has_segment(leaf):
                start, part = take(start, leaf)
            else:
                part = optree.tree_map(functools.partial(rows_for, x := as_traced(leaf), start), rows)
                start = start + math.prod(x.shape)
            parts.append(part)
        return start, adopted(structure.unflatten(parts))

    def rows_for(x: Traced, start: Any, array: Any) -> Any:
        part = reshape(array[start : start + math.prod(x.shape)], *x.shape, *array.shape[1:])
        dtype = (x.dtype if x.dtype.kind in "fc" else FLOAT) if as_tangents else part.dtype
        part = part if dtype.kind == "c" else part.real
        return cast(part, dtype=dtype, kind=Kind.ARRAY if part.ndim else Kind.SCALAR)

    return take(0, items)[1]
