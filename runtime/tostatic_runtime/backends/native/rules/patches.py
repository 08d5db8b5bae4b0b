"""The result of a run of writes as one formula, in which each part counts only inside its box."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ....ir import INT, Node, Shape
from ..arrays import Apply, Array, Term, Uniform, Within, applied, positions
from ..elements import literal
from ..frame import Frame, Held
from .broadcasting import operand
from .keys import Selection, select
from .reductions import binary
from .registry import rule


@rule("patched")
def _patched(frame: Frame, node: Node) -> Held:
    x, *parts = node.inputs
    shape, dtype, writes = frame.array(x).shape, x.type.dtype, node.attrs["writes"]
    boxes = [select(frame, x, write["key"], []) for write in writes]
    for part, box in zip(parts, boxes, strict=True):
        operand(frame, part, box.shape)  # Storing one changes what the others that are the same value read.
    terms = [_moved(operand(frame, part, box.shape), box.starts, shape) for part, box in zip(parts, boxes, strict=True)]
    add, nothing = binary("add", dtype), Uniform(literal(frame.fn, dtype, -0.0), dtype)
    in_all = anywhere = frame.array(x).term
    for write, box, term in zip(writes, boxes, terms, strict=True):
        if write.get("add"):
            in_all = Apply(add, (in_all, term), dtype)
            anywhere = Apply(add, (anywhere, _within(frame, shape, [box], term, nothing)), dtype)
        else:
            in_all, anywhere = term, _within(frame, shape, [box], term, anywhere)
    formula = _within(frame, shape, boxes, in_all, anywhere)._replace(is_shortcut=True)
    # Its reads stray from their rows, which fusion assumes that none does.
    frame.flush()
    result = frame.copy(Array(shape, formula), "several writes to it are made in one pass")
    frame.flush()
    return result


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
