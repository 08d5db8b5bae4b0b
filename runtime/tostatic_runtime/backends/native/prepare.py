"""What is done to a program before its code is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import INT, Block, Node, Value, active
from ...ops.primitives import elementwise, indexing, reductions, shapes
from ...ops.staging.replacing import staged_for
from ...ops.staging.symbolic import Staging, Symbolic
from .elements import HALF
from .patches import gather_patches
from .rules import rule_for

_HIGHEST_PLAIN_POWER = 8


def prepare(block: Block) -> None:
    """Spell out in place the ops that have no rule, and move late what would cut a fused kernel in two."""
    for node in block.nodes:
        for inner in node.blocks:
            prepare(inner)
    gather_patches(block)
    _mark_scratch(block)
    block.nodes = _postponed([simple for node in block.nodes for simple in _expanded(node)])


def _mark_scratch(block: Block) -> None:
    """Find each `scatter` that is only read back where it wrote, and so needs only the shape of its array."""
    for read in (node for node in block.nodes if node.op is indexing.gather):
        write = read.inputs[0].producer
        if (
            write
            and write.op is indexing.scatter
            and not (write.attrs.get("add") or write.errors)
            and write in block.nodes
        ):
            readers = [node for node in block.nodes if write.output in node.reads()]
            if readers == [read] and write.inputs[2:] == read.inputs[1:] and write.output not in block.yields:
                write.attrs = {**write.attrs, "is_scratch": True}


def _expanded(node: Node) -> list[Node]:
    decomposition = _decomposition(node)
    if decomposition is None:
        return [node]
    with staged_for(node) as staging:
        found = decomposition(*map(Symbolic, node.inputs), **node.attrs)
        for output, result in zip(node.outputs, found if node.op.many else [found], strict=True):
            staging.give(output, result)
    prepare(staging.block)
    return staging.block.nodes


def _decomposition(node: Node) -> Callable[..., Any] | None:
    if node.blocks or any(value.type.dtype == HALF for value in node.inputs):
        return None
    if node.op.name == "power" and (exponent := _plain_exponent(node)):
        return lambda x, y, **_: _plain_power(x, exponent)
    if rule_for(node):
        return None
    if node.op.name == "sum_to":
        return _sum_to
    if any(value.type.dtype.kind == "c" for value in node.inputs):
        return None
    if node.op.name in ("argmax", "argmin"):
        return functools.partial(_position_of, reductions.max_ if node.op.name == "argmax" else reductions.min_)
    return node.op.decomposition


def _plain_exponent(node: Node) -> float:
    """A small constant exponent that a few products give, else 0."""
    exponent = node.inputs[1].constant
    if exponent is None or np.ndim(exponent) or np.imag(exponent):
        return 0
    exponent = float(np.real(exponent))
    is_whole = exponent in range(2, _HIGHEST_PLAIN_POWER + 1)
    is_halves = node.output.type.dtype.kind == "f" and 2 * exponent in range(-8, 9) and exponent != 0.5
    return exponent if is_whole or is_halves else 0


def _plain_power(x: Any, exponent: float) -> Any:
    if exponent < 0:
        return np.reciprocal(_plain_power(x, -exponent))
    if exponent.is_integer():
        return _repeated_product(x, int(exponent))
    root = np.where(x == -np.inf, np.inf, np.absolute(np.sqrt(x)))
    return np.multiply(root, _repeated_product(np.absolute(x), int(exponent))) if exponent > 1 else root


def _repeated_product(x: Symbolic, exponent: int) -> Any:
    multiply = elementwise.UFUNCS[np.multiply]
    if exponent == 1:
        return x
    root = _repeated_product(x, exponent // 2)
    return multiply(multiply(root, root), x) if exponent % 2 else multiply(root, root)


def _position_of(extreme: Callable[..., Any], x: Symbolic, *, axis: int) -> Any:
    """The first position that holds the extreme; that is a NaN if there is any."""
    ufuncs, shape = elementwise.UFUNCS, x.shape
    best = indexing.index(
        extreme(x, axes=(axis,)), key=tuple(None if k == axis else indexing.ALL for k in range(x.ndim))
    )
    # Positions as narrow as the elements leave the vectors as many lanes.
    fits = isinstance(shape[axis], int) and shape[axis] < 2**31
    dtype = np.dtype(np.int32) if fits and x.dtype.itemsize <= 4 else INT
    places = indexing.index(shapes.iota(shape[axis]).astype(dtype), key=(indexing.ALL, *[None] * (x.ndim - 1 - axis)))
    is_best = ufuncs[np.logical_or](ufuncs[np.equal](x, best), ufuncs[np.isnan](x))
    return reductions.min_(elementwise.where(is_best, places, dtype.type(np.iinfo(dtype).max)), axes=(axis,))


def _sum_to(x: Symbolic, *dims: Symbolic) -> Any:
    staging = active.tracer
    assert isinstance(staging, Staging)
    for axis, dim in enumerate(dims):
        if dim.type.known != x.type.shape[axis]:
            key = tuple(None if k == axis else indexing.ALL for k in range(x.ndim))
            is_same = staging.lift(elementwise.UFUNCS[np.equal](dim, x.shape[axis]))
            arms = (
                lambda x=x: [x.value],
                lambda x=x, k=axis, key=key: [indexing.index(reductions.sum_(x, axes=(k,)), key=key).value],
            )
            x = Symbolic(arms[1]()[0] if dim.type.known == 1 else staging.branch(is_same, *arms)[0])
    return x


def _postponed(nodes: Sequence[Node]) -> list[Node]:
    """Make some nodes wait until their results are needed.

    Pushing on a list or using a total would make waiting stages run. A write before a read of the old contents
    would have to copy them.
    """
    last_read = {value: node for node in nodes for value in node.inputs}
    ordered: list[Node] = []
    waiting: dict[Node, None] = {}
    for node in nodes:
        if _can_wait(node, waiting, last_read):
            waiting[node] = None
            continue
        needed = list(waiting) if node.blocks else _ancestors(node, waiting)
        for earlier in needed:
            del waiting[earlier]
        ordered += [*needed, node]
    return [*ordered, *waiting]


def _can_wait(node: Node, waiting: dict[Node, None], last_read: dict[Value, Node]) -> bool:
    if node.errors:
        return False
    if node.op.name in ("update", "scatter", "list_drop"):
        return last_read[node.inputs[0]] is not node
    if not node.op.elementwise or node.output.type.shape:
        return node.op.name == "list_put"
    producers = [value.producer for value in node.inputs if value.producer]
    return any(producer in waiting or "axes" in producer.attrs for producer in producers)


def _ancestors(node: Node, waiting: dict[Node, None]) -> list[Node]:
    wanted: set[Node | None] = {value.producer for value in node.inputs if value.producer in waiting}
    found = []
    for earlier in reversed(waiting) if wanted else ():
        if earlier in wanted:
            found.append(earlier)
            wanted.update(value.producer for value in earlier.inputs)
    return found[::-1]
