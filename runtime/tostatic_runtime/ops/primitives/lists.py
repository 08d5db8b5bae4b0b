"""Tensor arrays: the Python lists that a staged block touches, and the stacks of a loop's gradient.

A kernel's tensor array is a tuple. None marks an empty slot, which only a gradient has.
Their gradients need control flow, so the rules are in `transforms/vjp/lists.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import BOOL, INT, Descriptor, DType, Kind, Op, Schema, array, join, sizes, weak
from ...ir.schema import is_dtype, is_kind, is_shape

Items = Sequence[Any]
_OF_ARRAYS = Schema("l", holds=lambda items: items.ndim > 0)


def _infer_new(*, dtype: DType, shape: tuple[int | None, ...], kind: Kind) -> Descriptor:
    return Descriptor(Kind.LIST, dtype, tuple(sizes.UNSET if dim is None else dim for dim in shape), item_kind=kind)


list_new = Op(
    "list_new", lambda **_: (), _infer_new, schema=Schema("", {"dtype": is_dtype, "shape": is_shape, "kind": is_kind})
)


def list_attrs(item: Descriptor) -> dict[str, Any]:
    """The attributes of a `list_new` that will hold items like this one."""
    shape = tuple(dim if isinstance(dim, int) else None for dim in item.shape)
    return {"dtype": item.dtype, "shape": shape, "kind": item.item_kind or item.kind}


list_length = Op("list_length", len, lambda items: weak(INT, sizes.fresh()), reads_elements=False, schema=Schema("l"))

list_has = Op(
    "list_has",
    lambda items, i: 0 <= i < len(items) and items[i] is not None,
    lambda items, i: weak(BOOL),
    reads_elements=False,
    schema=Schema("li"),
)


def _get(items: Items, i: int) -> Any:
    if not list_has.kernel(items, i):
        raise IndexError("list index out of range")
    return items[i]


# No list op takes a negative index.
list_get = Op("list_get", _get, lambda items, i: items.item(), raises=lambda node: (IndexError,), schema=Schema("li"))


def _put(items: Items, i: int, item: Any) -> Items:
    if i < 0:
        raise IndexError("list assignment index out of range")
    items = tuple(items)
    return (*items[:i], *[None] * (i - len(items)), item, *items[i + 1 :])


# Fills slot i, growing the list to reach it: putting at the length appends.
list_put = Op(
    "list_put",
    _put,
    lambda items, i, item: join(items, item.but(kind=Kind.LIST, item_kind=item.kind)),
    updates=True,
    schema=Schema("liN"),
)


def _drop(items: Items, i: int) -> Items:
    if i == len(items) - 1:
        return tuple(items)[:-1]
    return _put(items, i, None) if list_has.kernel(items, i) else items


# Empties slot i, if there is one. The last slot goes altogether, which is a pop.
list_drop = Op("list_drop", _drop, lambda items, i: items, updates=True, schema=Schema("li"))


def _infer_stack(items: Descriptor) -> Descriptor:
    return array(items.dtype, (sizes.fresh(), *items.item().shape))


def _infer_concatenate(items: Descriptor) -> Descriptor:
    if not items.shape:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    return array(items.dtype, (sizes.fresh(), *items.item().shape[1:]))


# Both join along the first axis, and raise ValueError if there are no items or their sizes do not fit.
list_stack = Op(
    "list_stack",
    lambda items: np.stack(list(items)),
    _infer_stack,
    raises=lambda node: (ValueError,),
    schema=Schema("l"),
)
list_concatenate = Op(
    "list_concatenate",
    lambda items: np.concatenate(list(items)),
    _infer_concatenate,
    raises=lambda node: (ValueError,),
    schema=_OF_ARRAYS,
)

# The first size of each item.
list_sizes = Op(
    "list_sizes",
    lambda items: np.array([len(item) for item in items], INT),
    lambda items: array(INT, (sizes.fresh(),)),
    reads_elements=False,
    schema=_OF_ARRAYS,
)
