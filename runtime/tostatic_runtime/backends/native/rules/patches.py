"""The result of a run of writes as one formula, in which each part counts only inside its box."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ....ir import INT, Node, Shape
from ..arrays import Apply, Array, Term, Uniform, Within, applied, positions
from ..elements import literal
from ..frame import Frame, Held
from ..patches import row_key
from .broadcasting import operand
from .keys import Selection, select
from .reductions import binary
from .registry import rule

_WHY = "several writes to it are made in one pass"


@rule("patched")
def _patched(frame: Frame, node: Node) -> Held:
    writes = node.attrs["writes"]
    x, parts, operands = node.inputs[0], node.inputs[1 : 1 + len(writes)], node.inputs[1 + len(writes) :]
    row = select(frame, x, row_key(writes[0]["key"]), operands)
    boxes = [_within_row(select(frame, x, write["key"], operands)) for write in writes]
    for part, box in zip(parts, boxes, strict=True):
        operand(frame, part, box.shape)  # Storing one changes what the others that are the same value read.
    old = frame.array(x)
    is_read = any(not old.buffers.keys().isdisjoint(frame.array(part).buffers) for part in parts)
    in_place = len(row.shape) < len(old.shape) or (old.is_stored and frame.is_spare(x) and not is_read)
    base = frame.writable(x) if in_place else old
    arrays = [operand(frame, part, box.shape) for part, box in zip(parts, boxes, strict=True)]
    result = _formula(frame, row.of(base), arrays, boxes, [write.get("add", False) for write in writes])
    # Its reads stray from their rows, which fusion assumes that none does.
    frame.flush()
    if not in_place or any(base.buffer in array.buffers for array in arrays):
        result = frame.copy(result, _WHY)
        frame.flush()
    if in_place:
        frame.write(row.of(base), result, _WHY)
        frame.flush()
    return base if in_place else result


def _within_row(box: Selection) -> Selection:
    return box._replace(starts=tuple(box.starts[step[0]] for step in box.steps if step))


def _formula(frame: Frame, old: Array, parts: list[Array], boxes: list[Selection], adds: list[bool]) -> Array:
    shape, dtype = old.shape, old.dtype
    add, nothing = binary("add", dtype), Uniform(literal(frame.fn, dtype, -0.0), dtype)
    in_all = anywhere = old.term
    for part, box, is_added in zip(parts, boxes, adds, strict=True):
        term = _moved(part, box.starts, shape)
        if is_added:
            in_all = Apply(add, (in_all, term), dtype)
            anywhere = Apply(add, (anywhere, _within(frame, shape, [box], term, nothing)), dtype)
        else:
            in_all, anywhere = term, _within(frame, shape, [box], term, anywhere)
    return Array(shape, _within(frame, shape, boxes, in_all, anywhere)._replace(is_shortcut=True))


def _moved(part: Array, starts: Shape, shape: Shape) -> Term:
    """The part's formula, for an index into the whole array."""
    return part.viewed(shape, lambda strides: (-sum(a * b for a, b in zip(starts, strides, strict=True)), strides)).term


def _within(frame: Frame, shape: Shape, boxes: Sequence[Selection], inside: Term, outside: Term) -> Within:
    """`inside` where all the boxes meet: there, each distance past one of their edges is negative."""
    extents, test = frame.extents, Array(shape, Uniform(frame.fn.value(-1), INT))
    for axis, dim in enumerate(shape):
        start = functools.reduce(extents.maximum, (box.starts[axis] for box in boxes))
        stop = functools.reduce(extents.minimum, (box.starts[axis] + box.shape[axis] for box in boxes))
        edges = [(-1, start - 1)] * (start != 0) + [(1, -stop)] * (stop != dim)
        for sign, offset in edges:
            distance = positions(shape, tuple(sign * (k == axis) for k in range(len(shape)))).view._replace(
                offset=offset
            )
            test = applied(binary("bitwise_and", INT), INT, test, Array(shape, distance))
    return Within(test.term, inside, outside)
