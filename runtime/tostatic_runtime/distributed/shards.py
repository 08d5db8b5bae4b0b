"""The data of a distributed tensor, and how it moves from one layout to another."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import UnsupportedError
from ..ir import Described, Descriptor, active, conform, describe
from .placements import MeshLayout, Partial, ProcessMesh, Replicate, Shard, replicated, span
from .world import group_of, world

NOT_CONVERTED = (
    "A distributed tensor cannot be used in a converted function.",
    "use it outside, or pass in its `.local()` or its `.numpy()`.",
)


class Flags(NamedTuple):
    writeable: bool


@dataclass(frozen=True, eq=False)
class Shards(Described):
    """One array, of which this rank holds `local`: None outside the mesh. Nothing ever writes to that."""

    local: Any
    type: Descriptor  # of the whole
    layout: MeshLayout
    flags: Flags = Flags(writeable=True)  # of the Tensor that holds it

    def whole(self) -> Any:
        """A copy of all of it. Every rank of the mesh must ask."""
        if active.tracer is not None:
            raise UnsupportedError(*NOT_CONVERTED)
        if self.local is None:
            raise ValueError(f"rank {world().position} is not in {self.layout.mesh}, so it has none of this tensor")
        return moved(self, replicated(self.layout.mesh), "gathering").local.copy()

    # What a Tensor asks of its data.

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.whole(), dtype)

    def item(self, *position: Any) -> Any:
        return self.whole().item(*position)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __bool__(self) -> bool:
        return bool(self.whole())

    def __int__(self) -> int:
        return int(self.whole())

    def __index__(self) -> int:
        return operator.index(self.whole())

    def __float__(self) -> float:
        return float(self.whole())

    def __complex__(self) -> complex:
        return complex(self.whole())


def on_every_rank(data: Any, mesh: ProcessMesh) -> Shards:
    """A copy of an ndarray or NumPy scalar that each rank of the mesh has."""
    layout = replicated(mesh)
    return Shards(None if layout.coordinates is None else data.copy(), describe(data).but(), layout)


def moved(x: Shards, layout: MeshLayout, why: str = "resharding") -> Shards:
    """The same array in another layout. It is made whole along each axis of the mesh that changes, then cut again."""
    if layout.mesh != x.layout.mesh:
        x = _on_other_mesh(moved(x, replicated(x.layout.mesh), why), layout.mesh)
    if x.local is None:
        return Shards(None, x.type, layout)
    changed = [k for k, placement in enumerate(layout.placements) if placement != x.layout.placements[k]]
    for along in changed:
        x = replace(x, local=_joined(x, along, why), layout=x.layout.replacing(along, Replicate()))
    local = x.local
    for along in changed:
        local = _cut(local, layout, along)
    return Shards(conform(local, x.type.kind), x.type, layout)


def _joined(x: Shards, along: int, why: str) -> Any:
    placement, line = x.layout.placements[along], x.layout.line(along)
    if placement.is_replicated() or len(line) == 1:
        return x.local
    group = group_of(line)
    group.meet(f"the {why} of {x.dtype}{list(x.shape)} with {list(x.layout.placements)} on {x.layout.mesh}")
    if not isinstance(placement, Shard):
        return group.reduce(x.local)
    sizes = [len(span(x.shape[placement.axis], len(line), at)) for at in range(len(line))]
    own = np.moveaxis(x.local, placement.axis, 0)
    padded = group.gather(np.pad(own, [(0, sizes[0] - len(own)), *[(0, 0)] * (own.ndim - 1)]))
    pieces = [padded[group.ranks.index(rank), :size] for rank, size in zip(line, sizes, strict=True)]
    return np.concatenate([np.moveaxis(piece, 0, placement.axis) for piece in pieces], placement.axis)


def _cut(whole: Any, layout: MeshLayout, along: int) -> Any:
    placement, line = layout.placements[along], layout.line(along)
    at = line.index(world().position)
    if isinstance(placement, Shard):
        return np.array_split(whole, len(line), placement.axis)[at].copy()
    return np.zeros_like(whole) if isinstance(placement, Partial) and at else whole


def _on_other_mesh(x: Shards, mesh: ProcessMesh) -> Shards:
    """`x` is replicated, and so is the result. The first rank of its mesh sends it to those that lack it."""
    source, layout, local = x.layout.mesh.process_ids[0], replicated(mesh), x.local
    ranks = [source, *(rank for rank in mesh.process_ids if rank not in x.layout.mesh)]
    if len(ranks) > 1 and world().position in ranks:
        group = group_of(ranks)
        group.meet(f"the resharding of {x.dtype}{list(x.shape)} from {x.layout.mesh} to {mesh}")
        local = group.broadcast(np.empty(x.shape, x.dtype) if local is None else local, source)
    return Shards(None if layout.coordinates is None else local, x.type, layout)
