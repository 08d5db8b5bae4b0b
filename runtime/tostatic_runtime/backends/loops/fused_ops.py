"""Ops that stand for several of the graph's, which are quicker to run together. Only `prepare` makes them."""

from __future__ import annotations

from ...analysis.cost import selects_most
from ...ir import Kind, Shape
from ...ir.op import InternalOp, structural
from ...ops.primitives.indexing import ALL, SLOT, Key

# `matmul_add(total, a, b)`: `total + a @ b`, where the product has the total's dtype and shape.
matmul_add = InternalOp("matmul_add", structural, lambda total, a, b: total.but())

# `patched(x, *parts, *operands, writes)`: `x` after one `update` for each part, with the attributes in `writes`.
patched = InternalOp("patched", structural, lambda x, *_, writes: x.but(kind=Kind.ARRAY))


def is_most(key: Key, shape: Shape) -> bool:
    """Whether a key is fixed slices without steps, which are likely to take more than half of an array."""
    is_plain = all(type(entry) is tuple and SLOT not in entry and entry[2] in (None, 1) for entry in key)
    return is_plain and selects_most(key, shape)


def row_key(key: Key) -> Key:
    """The key with whole axes in the place of its slices."""
    return tuple(ALL if type(entry) is tuple else entry for entry in key)
