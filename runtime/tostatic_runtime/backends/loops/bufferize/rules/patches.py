"""The result of a run of writes as one expression, in which each part counts only inside its box."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .....ir import Node, Shape
from ...fused_ops import patched, row_key
from ...ir.arrays import LazyArray, dot, strided
from ...ir.expressions import Expr, Predicated, apply, immediate, integer
from ..scope import BlockScope
from .broadcasting import operand
from .keys import Selection, select
from .registry import rule

_WHY = "several writes to it are made in one pass"


@rule(patched)
def _patched(scope: BlockScope, node: Node) -> LazyArray:
    writes = node.attrs["writes"]
    x, parts, operands = node.inputs[0], node.inputs[1 : 1 + len(writes)], node.inputs[1 + len(writes) :]
    row = select(scope, x, row_key(writes[0]["key"]), operands)
    boxes = [_within_row(select(scope, x, write["key"], operands)) for write in writes]
    for part, box in zip(parts, boxes, strict=True):
        operand(scope, part, box.shape)  # Storing one changes what the others that are the same value read.
    old = scope.array(x)
    is_read = any(not old.buffers.keys().isdisjoint(scope.array(part).buffers) for part in parts)
    in_place = len(row.shape) < len(old.shape) or (old.is_stored and scope.is_reusable(x) and not is_read)
    base = scope.writable(x) if in_place else old
    arrays = [operand(scope, part, box.shape) for part, box in zip(parts, boxes, strict=True)]
    result = _combined(scope, row.of(base), arrays, boxes, [write.get("add", False) for write in writes])
    # Its loads stray from their rows, which fusion assumes that none does.
    if not in_place or any(base.buffer in array.buffers for array in arrays):
        result = scope.copy(result, _WHY, is_isolated=True)
    if in_place:
        scope.write(row.of(base), result, _WHY, is_isolated=True)
    return base if in_place else result


def _within_row(box: Selection) -> Selection:
    return box._replace(starts=tuple(box.starts[step[0]] for step in box.steps if step))


def _combined(
    scope: BlockScope, old: LazyArray, parts: list[LazyArray], boxes: list[Selection], adds: list[bool]
) -> LazyArray:
    shape, nothing = old.shape, immediate(-0.0, old.dtype)
    in_all = anywhere = old.expr
    for part, box, is_added in zip(parts, boxes, adds, strict=True):
        expr = _moved(part, box.starts, shape)
        if is_added:
            in_all = apply("add", in_all, expr)
            anywhere = apply("add", anywhere, _within(scope, shape, [box], expr, nothing))
        else:
            in_all, anywhere = expr, _within(scope, shape, [box], expr, anywhere)
    return LazyArray(shape, _within(scope, shape, boxes, in_all, anywhere)._replace(is_fast_path=True))


def _moved(part: LazyArray, starts: Shape, shape: Shape) -> Expr:
    """The part's expression, for an index into the whole array."""
    return part.viewed(shape, lambda strides: (-dot(starts, strides), strides)).expr


def _within(scope: BlockScope, shape: Shape, boxes: Sequence[Selection], inside: Expr, outside: Expr) -> Predicated:
    """`inside` where all the boxes meet: there, each distance past one of their edges is negative."""
    test: Expr = integer(-1)
    for axis, dim in enumerate(shape):
        start = functools.reduce(scope.builder.maximum, (box.starts[axis] for box in boxes))
        stop = functools.reduce(scope.builder.minimum, (box.starts[axis] + box.shape[axis] for box in boxes))
        for sign, offset in [(-1, start - 1)] * (start != 0) + [(1, -stop)] * (stop != dim):
            distance = strided(None, shape, [sign * (k == axis) for k in range(len(shape))]).view
            test = apply("bitwise_and", test, distance._replace(offset=offset))
    return Predicated(test, inside, outside)
