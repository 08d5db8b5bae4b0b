"""Runs an op on distributed arrays: chooses the layouts that its kernel can work on, and runs it on the local parts.

It goes by the op's axis signature (`ir/axes.py`). Along each axis of the mesh one label may stay sharded; if the result
lacks it, the result is partial. An op with no signature runs on whole arrays.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..ir import INT, Attrs, Descriptor, Kind, Op, Size, Value, describe, weak
from ..ir.axes import Labels
from ..ops.primitives import generic, indexing, reductions, shapes
from ..ops.primitives.elementwise import divide, multiply
from ..ops.staging.symbolic import Staging
from . import collectives
from .placements import MeshLayout, Partial, Placement, ProcessMesh, Replicate, Shard, replicated
from .shards import Shards, moved

_IN_TWO_STAGES = (reductions.max_, reductions.min_, reductions.prod, reductions.norm)


def run(op: Op, operands: Sequence[Any], attrs: Attrs, mesh: ProcessMesh) -> list[Any]:
    """The op's results. Its operands are `Shards` on `mesh`, and numbers."""
    if op in collectives.OPS:
        raise TypeError(f"`{op.name}` takes a rank's own array, not a distributed tensor: use `reshard` or `.local()`")
    if op in _IN_TWO_STAGES:
        operands = [_reduced_locally(op, operands[0], attrs["axes"]), *operands[1:]]
    if (found := _axis_labels(op, operands, attrs)) is None:
        return _on_whole_arrays(op, operands, attrs, replicated(mesh))
    result, labels = found
    *needed, layout = _layouts(op, operands, result, labels, mesh)
    if layout.coordinates is None:
        return [Shards(None, result, layout)]
    parts = [moved(x, own).local if isinstance(x, Shards) else x for x, own in zip(operands, needed, strict=True)]
    if op is shapes.broadcast:
        parts[1:] = layout.local_shape(result.shape)
    return [Shards(op.kernel(*parts, **attrs), result, layout)]


def described(op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Descriptor]:
    """What the op gives for the whole arrays. Every rank can tell, and raises alike where it cannot be done."""
    values = [
        Value(x.type) if isinstance(x, Shards) else Value(weak(INT, x)) if type(x) is Size else x for x in operands
    ]
    return [value.type.but() for value in Staging().stage(op, values, attrs)]


def _on_whole_arrays(op: Op, operands: Sequence[Any], attrs: Attrs, layout: MeshLayout) -> list[Any]:
    if layout.coordinates is None:
        if op is generic.generic:
            raise ValueError(
                f"a rank outside {layout.mesh} cannot tell what `{attrs['function']}` gives: skip it there"
            )
        return [Shards(None, result, layout) for result in described(op, operands, attrs)]
    results = op.kernel(*(moved(x, layout).local if isinstance(x, Shards) else x for x in operands), **attrs)
    return [
        Shards(x, describe(x).but(), layout) if isinstance(x, np.ndarray | np.generic) else x
        for x in (results if op.many else [results])
    ]


def _reduced_locally(op: Op, x: Shards, axes: tuple[int, ...]) -> Shards:
    """`x` with one element on these axes for each rank that has any: few enough to gather and reduce again."""
    x = moved(x, x.layout.without_partials())
    counts = {p.axis: n for p, n in zip(x.layout.placements, x.layout.mesh.shape, strict=True) if isinstance(p, Shard)}
    if counts.keys().isdisjoint(axes):
        return x
    shape = tuple(min(n, counts.get(k, 1)) if k in axes else n for k, n in enumerate(x.shape))
    local = None if x.local is None else np.empty(x.layout.local_shape(shape), x.dtype)
    if local is not None and local.size:
        local[...] = np.expand_dims(op.kernel(x.local, axes=axes), axes)
    return Shards(local, x.type.but(shape=shape), x.layout)


def _axis_labels(op: Op, operands: Sequence[Any], attrs: Attrs) -> tuple[Descriptor, Sequence[Labels]] | None:
    """The result's descriptor and the axis signature, if the op has one."""
    if not (op.elementwise or op.axes) or op.many or attrs.get("kind") is Kind.WEAK:
        return None
    (result,) = described(op, operands, attrs)
    labels = op.axis_signature([x.shape if isinstance(x, Shards) else () for x in operands], result.shape, attrs)
    return None if labels is None else (result, labels)


def _layouts(
    op: Op, operands: Sequence[Any], result: Descriptor, labels: Sequence[Labels], mesh: ProcessMesh
) -> list[MeshLayout]:
    """For each operand, then for the result."""
    columns: list[list[Placement]] = []
    taken: list[Hashable] = [None]
    for along in range(mesh.ndim):
        found = [x.layout.placements[along] if isinstance(x, Shards) else Replicate() for x in operands]
        sharded = [own[p.axis] for own, p in zip(labels, found, strict=False) if isinstance(p, Shard)]
        label = next((label for label in sharded if label not in taken), None)
        if label is None:
            stays_partial = _is_linear(op, operands, result, along)
            columns.append([Partial() if stays_partial else Replicate()] * len(labels))
        else:
            taken.append(label)
            columns.append([Shard(own.index(label)) if label in own else Replicate() for own in labels[:-1]])
            columns[-1].append(Shard(labels[-1].index(label)) if label in labels[-1] else Partial())
    return [MeshLayout(mesh, placements) for placements in zip(*columns, strict=True)]


def _is_linear(op: Op, operands: Sequence[Any], result: Descriptor, along: int) -> bool:
    """Whether the op of a sum over the ranks is the sum of the op on each, with no rounding to another dtype."""
    arrays, numbers = [x for x in operands if isinstance(x, Shards)], [x for x in operands if type(x) is not Shards]
    if not all(x.layout.placements[along].is_partial() and x.dtype == result.dtype for x in arrays):
        return False
    if op is multiply or (op is divide and isinstance(operands[0], Shards)):
        # Parts that are 0 or differ in sign would make NaN of what is infinite.
        return len(numbers) == 1 and bool(0 < abs(numbers[0]) < np.inf)
    return op.linear and op is not indexing.update and (not numbers or op is shapes.broadcast)
