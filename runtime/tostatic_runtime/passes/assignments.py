"""Recovers the assignments of the user's code from the nodes that capture made for them.

`a.T[i] = v` is captured as `transpose(update(transpose(a), v, i))`: views down to the part, one write, and the
views' write-backs up again. This holds only before `optimize`, which drops the copies that tell arrays apart.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..ir import CONST, Kind, Node, Value
from ..ops.primitives.barriers import reread
from ..ops.primitives.conversion import cast
from ..ops.primitives.elementwise import where
from ..ops.primitives.indexing import ALL, diagonal_of, gather, index, scatter, scatter_extreme, scatter_with, update
from ..ops.primitives.parts import part_of, with_part
from ..ops.primitives.shapes import inverse_order, iota, reshape, size, transpose


@dataclass(frozen=True)
class RecoveredAssignment:
    """An assignment in the user's code: the nodes that give `base` with one part replaced."""

    base: Value
    write: Node | None  # None if the part is assigned to itself, as at the end of `a[i] += b`
    views: tuple[Node, ...] = ()  # from `base` to the array that `write` takes
    inner: tuple[Node, ...] = ()  # the write-backs and the write below its last node, outermost first


def find_assignment(node: Node, earlier: dict[Value, RecoveredAssignment]) -> RecoveredAssignment | None:
    """The assignment that ends with this node. `earlier` has those that end before it."""
    if node.op is reread:
        return RecoveredAssignment(node.inputs[0], None)
    if node.op is where:
        old, new = node.inputs[2].type, node.output.type
        is_masked = (old.kind, old.dtype, old.ndim) == (Kind.ARRAY, new.dtype, new.ndim)
        return RecoveredAssignment(node.inputs[2], node) if is_masked else None
    if node.op in (scatter_with, scatter_extreme) or (node.op in (update, scatter) and node.attrs.get("add")):
        return RecoveredAssignment(node.inputs[0], node)
    if node.op in (transpose, reshape):
        return _through_diagonal(node, earlier) or _written_back(node, node.inputs[0], earlier)
    if node.op not in (update, scatter, with_part):
        return None
    if _undoes(node, node.inputs[1].producer):
        return RecoveredAssignment(node.inputs[0], None)
    return _written_back(node, node.inputs[1], earlier) or RecoveredAssignment(node.inputs[0], node)


def _written_back(node: Node, part: Value, earlier: dict[Value, RecoveredAssignment]) -> RecoveredAssignment | None:
    """The assignment that made `part`, if that went through the view which `node` writes back."""
    if (found := earlier.get(part)) is None or part.producer is None:
        return None
    found, view = replace(found, inner=(part.producer, *found.inner)), found.base.producer
    if node.op is update and all(entry == ALL for entry in node.attrs["key"]) and _same(found.base, node.inputs[0]):
        return replace(found, base=node.inputs[0])
    if view is None or not _undoes(node, view) or view.output.type.kind is not Kind.ARRAY:
        return None
    base = view.inputs[0] if node.op in (transpose, reshape) else node.inputs[0]
    return replace(found, base=base, views=(view, *found.views))


def _through_diagonal(node: Node, earlier: dict[Value, RecoveredAssignment]) -> RecoveredAssignment | None:
    """The same for a diagonal, whose write-back is `transpose(scatter(transpose(base), transpose(part), k, k))`."""
    put = node.inputs[0].producer
    if put is None or put.op is not scatter or put.attrs or not _undoes(node, moved := put.inputs[0].producer):
        return None
    turned = put.inputs[1].producer
    part = turned.inputs[0] if turned and turned.op is transpose else put.inputs[1]
    found = earlier.get(part)
    view = found.base.producer if found else None
    if not (found and view and moved and part.producer and view.op is diagonal_of):
        return None
    rows, *columns = put.inputs[2:]
    if columns != [rows] or not rows.producer or rows.producer.op is not iota:
        return None
    if moved.attrs["axes"][:2] != (view.output.type.ndim - 1, view.output.type.ndim):
        return None
    inner = tuple(dict.fromkeys([put, turned or part.producer, part.producer, *found.inner]))
    is_its_own = _same(view.inputs[0], moved.inputs[0])
    return RecoveredAssignment(moved.inputs[0], found.write, (view, *found.views), inner) if is_its_own else None


def _undoes(node: Node, view: Node | None) -> bool:
    """Whether `node` puts a value back where `view` took it from."""
    if view is None or _VIEWS.get(node.op) is not view.op:
        return False
    if node.op is transpose:
        return tuple(node.attrs["axes"]) == inverse_order(tuple(view.attrs["axes"]))
    if node.op is reshape:
        return node.output.type.shape == view.inputs[0].type.shape
    if node.op is scatter and not _are_distinct(node.inputs[2:]):
        return False
    is_alike = all(view.attrs.get(name) == node.attrs.get(name) for name in ("key", "imaginary"))
    return is_alike and _all_same(view.inputs, [node.inputs[0], *node.inputs[2:]])


_VIEWS = {update: index, scatter: gather, with_part: part_of, transpose: transpose, reshape: reshape}


def _are_distinct(indices: list[Value]) -> bool:
    """Whether they are constant and distinct, as the positions of an argument inside shared memory are."""
    positions = indices[0].constant if len(indices) == 1 else None
    if positions is None or np.any(positions < 0):
        return False
    ordered = np.sort(positions, axis=None, kind="stable")  # quick, since they come in runs
    return bool(np.all(ordered[1:] != ordered[:-1]))


def _same(a: Value, b: Value) -> bool:
    """Whether two values are equal by construction. Capture spells out a view again each time that it is used."""
    first, second = a.producer, b.producer
    if a is b or first is None or second is None or first.op is not second.op:
        return a is b
    if first.op is CONST:
        return a.type.is_integer and a.type.known == b.type.known and isinstance(a.type.known, int)
    is_respelt = first.op.is_view or first.op in (size, gather) or (first.op is cast and a.type.is_integer)
    return is_respelt and first.attrs == second.attrs and _all_same(first.inputs, second.inputs)


def _all_same(first: list[Value], second: list[Value]) -> bool:
    return len(first) == len(second) and all(map(_same, first, second))
