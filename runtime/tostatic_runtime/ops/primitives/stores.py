"""Ops on the caller's memory. Buffer donation puts them in a program that is about to run; no other program has them.

A *reference* is a donated input, or a view of one. It stands for memory rather than for a value: only `load` and
`snapshot` read through it, and only the stores write. All are effects, so no pass moves, shares or drops one. A call
may pass a donated input on, whole, and it is then one of the callee too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import AliasError, Source
from ...ir import BOOL, CALL, Block, Errors, Node, Value, callee_of, weak
from ...ir.op import InternalOp
from .indexing import Key, naming_axes, numpy_key, scatter, update
from .shapes import broadcasts_statically, value_error_unless

# What a reference holds now. It is a value like any other: a back end copies what is needed of it after a store.
load = InternalOp("load", lambda x: x, lambda x: x, effect=True)

# The same as a copy, which no other thread can change.
snapshot = InternalOp("snapshot", lambda x: np.array(x, order="C"), lambda x: x, effect=True)

# Whether a reference lies in C order, so that any reshape of it is a view.
is_contiguous = InternalOp("is_contiguous", lambda x: x.flags.c_contiguous, lambda x: weak(BOOL), reads_elements=False)


def _store(x: Any, new: Any, *operands: Any, key: Key, add: bool = False, part: str = "") -> tuple[()]:
    target, where = _part_of(x, part), numpy_key(key, operands)
    target[where] = target[where] + new if add else new
    return ()


@naming_axes
def _store_at(x: Any, new: Any, *indices: Any, add: bool = False, function: str = "", part: str = "") -> tuple[()]:
    if add or function:
        np.ufunc.at(getattr(np, function or "add"), _part_of(x, part), indices, new)
    else:
        _part_of(x, part)[tuple(np.asarray(each, order="C") for each in indices)] = new  # the last write stays
    return ()


def _store_where(x: Any, new: Any, mask: Any, *, part: str = "") -> tuple[()]:
    np.copyto(_part_of(x, part), new, where=mask)
    return ()


def _part_of(x: Any, part: str) -> Any:
    return getattr(x, part) if part else x


def _mask_errors(node: Node) -> Errors:
    x, *others = (value.type.shape for value in node.inputs)
    return value_error_unless(all(broadcasts_statically(shape, x) for shape in others))


# `update`, `scatter` or `scatter_with`, and `where(mask, new, x)`, in place. `part` is "real", "imag" or all of it.
store = InternalOp("store", _store, lambda *_, **__: (), raises=update.raises, effect=True, many=True)
store_at = InternalOp("store_at", _store_at, lambda *_, **__: (), raises=scatter.raises, effect=True, many=True)
store_where = InternalOp("store_where", _store_where, lambda *_, **__: (), raises=_mask_errors, effect=True, many=True)
# Stands before a host call that may write to any of it, and so counts as a store.
expose = InternalOp("expose", lambda x: (), lambda x: (), effect=True, many=True)
STORES = store, store_at, store_where, expose


def references(body: Block) -> dict[Value, Value]:
    """Each reference in a program, with the donated input that it is a view of."""
    found = {node.inputs[0]: node.inputs[0] for node in body.nodes if node.op is load}
    for node in body.walk() if found else ():
        if node.op.is_view and node.inputs[0] in found:
            found[node.output] = found[node.inputs[0]]
    return found


def stored_by(node: Node, inputs: Mapping[Value, Value]) -> list[Value]:
    """The donated inputs that a store or a call writes to. `inputs` is what `references` gives."""
    targets = node.inputs[:1] if node.op in STORES else node.inputs if node.op is CALL else ()
    return [inputs[value] for value in targets if value in inputs]


def first_writes(body: Block) -> dict[int, Source | None]:
    """The position of each donated input that is stored to, with a line that does it. A host call shares the others."""
    lines = _first_stores(body, {body})
    return {k: lines[value] for k, value in enumerate(body.args) if value in lines}


def _first_stores(body: Block, entered: set[Block]) -> dict[Value, Source | None]:
    inputs, lines = references(body), dict[Value, Source | None]()
    for node in body.walk() if inputs else ():
        targets = [] if node.op is expose else stored_by(node, inputs)
        if targets and node.op is CALL:
            callee = callee_of(node).body
            # A parameter is one memory in all calls, so the first entry finds every store to it.
            stores = _first_stores(callee, entered | {callee}) if callee not in entered else {}
            targets = [inputs[x] for x, arg in zip(node.inputs, callee.args, strict=True) if arg in stores]
        lines = dict.fromkeys(targets, node.source) | lines
    return lines


def overlaps_itself(array: np.ndarray[Any, Any]) -> bool:
    """Whether two of its elements may share memory. No slice, transpose or reshape of a plain array does."""
    if array.flags.forc:
        return False
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def refuse_self_overlap(inputs: Sequence[Any], written: Mapping[int, Source | None]) -> None:
    """A program takes a write to one element to leave the others as they are."""
    for position, source in written.items():
        if overlaps_itself(inputs[position]):
            raise AliasError(
                "An array is written to whose elements overlap, as those of a sliding window or a broadcast do.",
                "pass the array that it is a view of, or a `.copy()`.",
                source=source,
            )
