"""Decomposition: replaces the ops that have no rule, and small constant powers, by simpler ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import INT, Block, Node, Op, Rewriter, active
from ....ops.numpy.basics import require
from ....ops.primitives import elementwise, indexing, reductions, shapes
from ....ops.staging.replacing import staged_for
from ....ops.staging.symbolic import Staging, Symbolic
from ..bufferize.rules import rule_for
from ..machine import Machine

_HIGHEST_PLAIN_POWER = 8
_EXTREMES = {reductions.argmax: reductions.max_, reductions.argmin: reductions.min_}


def decompose(block: Block, machine: Machine) -> None:
    def expand(node: Node) -> list[Node] | None:
        if (decomposition := _decomposition(node, machine)) is None:
            return None
        with staged_for(node) as staging:
            try:
                found = decomposition(*map(Symbolic, node.inputs), **node.attrs)
            except node.errors:  # It must fail on these sizes, which its kernel does if the program gets there.
                return None
            for output, result in zip(node.outputs, found if node.op.many else [found], strict=True):
                staging.give(output, result)
        return staging.block.nodes

    rewriter = Rewriter(expand)
    rewriter.revisits = True
    rewriter.block(block)


def _decomposition(node: Node, machine: Machine) -> Callable[..., Any] | None:
    if node.blocks or any(value.type.dtype == np.float16 for value in node.inputs):
        return None
    if node.op is elementwise.power and (exponent := _plain_exponent(node)):
        return lambda x, y, **_: _plain_power(x, exponent)
    if rule_for(node, machine):
        return None
    if node.op is shapes.sum_to:
        return _sum_to
    if (node.op.elementwise or node.op in _EXTREMES) and any(value.type.dtype.kind == "c" for value in node.inputs):
        return None
    return functools.partial(_position_of, node.op) if node.op in _EXTREMES else node.op.decomposition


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
    if exponent < -1:  # The reciprocal comes first, or a power that overflows would hide a subnormal result.
        whole = _repeated_product(np.reciprocal(x if exponent.is_integer() else np.absolute(x)), int(-exponent))
        return whole if exponent.is_integer() else np.multiply(_plain_power(x, -0.5), whole)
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


def _position_of(op: Op, x: Symbolic, *, axis: int) -> Any:
    """The first position that holds the extreme; that is a NaN if there is any."""
    ufuncs, shape, extreme = elementwise.UFUNCS, x.shape, _EXTREMES[op]
    require(shape[axis] != 0, ValueError, f"attempt to get {op.name} of an empty sequence")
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
