"""Which elements of an op's result move with the inputs, given which elements of its operands do.

An element that does not move has a tangent of exactly zero, whatever the slope behind it: `sqrt(maximum(x, 0))` is flat
where `x < 0`. As in reverse mode, a mask follows from what ops select and move, never from a tangent that happens to
be zero, and only an op with a pole reads it. A mask that is too full costs a NaN, never a wrong number.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import BOOL, Kind
from ...ops.backward.masks import MOVING
from ...ops.operands.queries import dims_of
from ...ops.primitives.conversion import track, transfer
from ...ops.primitives.elementwise import UFUNCS, where
from ...ops.primitives.indexing import keep_axes
from ...ops.primitives.reductions import sum_
from ...ops.primitives.shapes import broadcast, filled, transpose
from ...ops.staging.symbolic import Symbolic
from .rules import Push, applied_to, result_tangents

# Their slopes are never negative, and are zero only where the result does not depend on the element.
_ROUTING = MOVING | {where, *(UFUNCS[ufunc] for ufunc in (np.maximum, np.minimum, np.fmax, np.fmin))}
_ROUTING |= {UFUNCS[ufunc] for ufunc in (np.floor, np.ceil, np.rint, np.trunc, np.floor_divide)}


def result_masks(push: Push) -> Sequence[Any]:
    """For each result a mask of its shape, or None if every element may move."""
    node = push.node
    moving = [k for k, tangent in enumerate(push.tangents) if tangent is not None]
    is_whole = [push.masks[k] is None for k in moving]
    if node.op in (track, transfer):
        return push.masks[:1]
    if node.op in _ROUTING and node.op.linear:
        if all(is_whole) and len(moving) == sum(x.type.dtype.kind in "fc" for x in node.inputs):
            return [None]
        return [applied_to(node, _filled_masks(push), lambda x: filled(False, BOOL, x.shape))]
    if node.op in _ROUTING:
        ones = [x if x is None else x.astype(t.dtype) for x, t in zip(_filled_masks(push), push.tangents, strict=True)]
        (routed,) = result_tangents(push._replace(tangents=ones, masks=[None] * len(ones)))
        return [filled(False, BOOL, push.out.shape) if routed is None else routed != 0]
    if any(is_whole) or any(node.inputs[k].type.kind is Kind.LIST for k in moving):
        return [None] * len(node.outputs)
    results = map(Symbolic, node.outputs)
    return [broadcast(functools.reduce(np.logical_or, (_reach(push, k) for k in moving)), *y.shape) for y in results]


def _filled_masks(push: Push) -> list[Any]:
    rows = zip(push.node.inputs, push.tangents, push.masks, strict=True)
    return [filled(True, BOOL, Symbolic(x).shape) if t is not None and mask is None else mask for x, t, mask in rows]


def _reach(push: Push, k: int) -> Any:
    """The elements of the result that one operand may move, by the op's axis signature. It broadcasts to the result."""
    node, mask = push.node, push.masks[k]
    if node.op.elementwise:
        return mask
    shapes = [value.type.shape for value in node.inputs]
    labels = None if node.op.many else node.op.axis_signature(shapes, dims_of(push.out), node.attrs)
    own, result = (list(labels[k]), list(labels[-1])) if labels else ([None] * mask.ndim, [])
    kept = [label for label in own if label is not None and label in result]
    mixed = tuple(axis for axis, label in enumerate(own) if label not in kept)
    mask = sum_(mask, axes=mixed) if mixed else mask
    mask = transpose(mask, axes=tuple(kept.index(label) for label in result if label in kept)) if kept else mask
    return keep_axes(mask, tuple(axis for axis, label in enumerate(result) if label not in kept))
