"""Lowers one assignment, made through any views, to stores into the caller's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir import (
    Node,
)
from ..ops.primitives.elementwise import where
from ..ops.primitives.indexing import ALL, diagonal_of, gather, index, nonzero, unravelled, update
from ..ops.primitives.parts import part_of, with_part
from ..ops.primitives.shapes import broadcast, iota, reshape
from ..ops.primitives.stores import is_contiguous, store, store_at, store_where
from ..ops.staging.symbolic import Staging, Symbolic
from .assignments import RecoveredAssignment


def store_assignment(staging: Staging, memory: Symbolic, assignment: RecoveredAssignment) -> None:
    """Make an assignment through a reference. Taking the real or imaginary part commutes with other views."""
    if (write := assignment.write) is None:
        return
    halves = [node.attrs["imaginary"] for node in (*assignment.views, write) if node.op in (part_of, with_part)]
    part = {"part": "imag" if halves[0] else "real"} if halves else {}
    staging.imitate(write)
    _through(staging, memory, [view for view in assignment.views if view.op is not part_of], write, part)


def _through(staging: Staging, target: Symbolic, views: Sequence[Node], write: Node, part: dict[str, str]) -> list[Any]:
    if not views:
        _store(staging, target, write, part)
    elif views[0].op is gather:
        _scatter(target, _viewed(staging, Symbolic(views[0].inputs[1]), views[1:]), write, part)
    elif views[0].op is diagonal_of:
        _scatter(target, _viewed(staging, reshape(iota(target.size), *target.shape), views), write, part)
    elif views[0].op is reshape and target.ndim > 1:
        staging.branch(
            is_contiguous(target).value,
            lambda: _through(staging, _viewed(staging, target, views[:1]), views[1:], write, part),
            lambda: _scatter(target, _viewed(staging, iota(target.size), views), write, part),
        )
    else:
        _through(staging, _viewed(staging, target, views[:1]), views[1:], write, part)
    return []


def _viewed(staging: Staging, array: Symbolic, views: Sequence[Node]) -> Symbolic:
    for view in views:
        array = Symbolic(staging.emit(view.op, [array.value, *view.inputs[1:]], view.attrs)[0])
        assert array.value.producer
        array.value.producer.checked = view.checked
    return array


def _store(staging: Staging, target: Symbolic, write: Node, part: dict[str, str]) -> None:
    if write.op is where:
        store_where(target, write.inputs[1], write.inputs[0], **part)
    elif write.op is with_part:
        store(target, write.inputs[1], key=(ALL,) * target.ndim, **part)
    else:
        staging.emit(store if write.op is update else store_at, [target.value, *write.inputs[1:]], write.attrs | part)


def _scatter(target: Symbolic, places: Any, write: Node, part: dict[str, str]) -> list[Any]:
    """Store into a part that no strides describe. `places` holds its elements' flat positions in `target`."""
    new, *operands = map(Symbolic, write.inputs[1:])
    attrs = {name: write.attrs[name] for name in ("add", "function") if name in write.attrs}
    if write.op is where:
        shape = places.shape or (1,)
        chosen = nonzero(broadcast(write.inputs[0], *shape))
        new, places = (gather(broadcast(x, *shape), *chosen) for x in (new, places))
    elif write.op is update:
        places = index(places, *operands, key=write.attrs["key"])
    elif write.op is not with_part:
        places = gather(places, *operands, **{name: write.attrs[name] for name in write.attrs.keys() & {"named_axes"}})
    store_at(target, new, *unravelled(places, target.shape), **attrs, **part)
    return []
