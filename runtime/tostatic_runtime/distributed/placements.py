"""Where the parts of a distributed tensor are: a mesh of ranks, and a placement along each of its axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .world import world


class ProcessMesh:
    """Some ranks, in a list or in nested lists. Their order is that of the shards."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        ranks = np.array(mesh)
        if not (ranks.ndim and ranks.size and ranks.dtype.kind in "iu" and ranks.min() >= 0):
            raise ValueError(f"a ProcessMesh takes a list of ranks, or nested lists of them, not {mesh!r:.80}")
        if len(np.unique(ranks)) < ranks.size:
            raise ValueError(f"a ProcessMesh has each rank once, but {ranks.tolist()} repeats one")
        self.dim_names = [f"d{k}" for k in range(ranks.ndim)] if dim_names is None else list(dim_names)
        if len(self.dim_names) != ranks.ndim:
            raise ValueError(f"a ProcessMesh of dimension {ranks.ndim} cannot have the dim_names {self.dim_names}")
        ranks.flags.writeable = False
        self.mesh, self.shape, self.ndim = ranks, list(ranks.shape), ranks.ndim
        self.process_ids: list[int] = ranks.ravel().tolist()
        self._places = dict(zip(self.process_ids, np.ndindex(ranks.shape), strict=True))

    def __contains__(self, rank: int) -> bool:
        return rank in self._places

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and (self.shape, self.process_ids) == (other.shape, other.process_ids)

    def __hash__(self) -> int:
        return hash(tuple(self.process_ids))

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()})"


class Placement:
    """How a tensor lies along one axis of a mesh."""

    def is_shard(self, axis: int | None = None) -> bool:
        return isinstance(self, Shard) and axis in (None, self.axis)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Each rank has a piece of this axis, as `np.array_split` cuts it."""

    axis: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", operator.index(self.axis))

    def __repr__(self) -> str:
        return f"Shard({self.axis})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Each rank has all of it."""


@dataclass(frozen=True)
class Partial(Placement):
    """It is the sum of what the ranks have."""


Placements = tuple[Placement, ...]


class MeshLayout(NamedTuple):
    mesh: ProcessMesh
    placements: Placements

    @property
    def coordinates(self) -> tuple[int, ...] | None:
        """This rank's place in the mesh, if it has one."""
        return self.mesh._places.get(world().position)

    def line(self, along: int) -> list[int]:
        """The ranks that differ from this one only on one axis of the mesh."""
        key = [slice(None) if k == along else at for k, at in enumerate(self.coordinates or ())]
        return self.mesh.mesh[tuple(key)].tolist()  # type: ignore[no-any-return]

    def local_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        local = list(shape)
        for placement, count, at in zip(self.placements, self.mesh.shape, self.coordinates or (), strict=True):
            if isinstance(placement, Shard):
                local[placement.axis] = len(span(shape[placement.axis], count, at))
        return tuple(local)

    def replacing(self, along: int, placement: Placement) -> MeshLayout:
        return MeshLayout(self.mesh, (*self.placements[:along], placement, *self.placements[along + 1 :]))

    def without_partials(self) -> MeshLayout:
        return MeshLayout(self.mesh, tuple(Replicate() if p.is_partial() else p for p in self.placements))


def span(size: int, count: int, at: int) -> range:
    """Piece `at` of `count`. The first pieces take what is left over."""
    even, extra = divmod(size, count)
    return range(at * even + min(at, extra), (at + 1) * even + min(at + 1, extra))


def replicated(mesh: ProcessMesh) -> MeshLayout:
    return MeshLayout(mesh, (Replicate(),) * mesh.ndim)


def checked_layout(mesh: Any, placements: Any, ndim: int) -> MeshLayout:
    """The layout that a user gives for a tensor with `ndim` axes."""
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"a mesh is a ProcessMesh, such as ProcessMesh([0, 1]), not a {type(mesh).__name__}")
    if max(mesh.process_ids) >= len(world().ranks):
        raise ValueError(f"{mesh} names a rank that the job lacks: it has {len(world().ranks)}")
    given = list(placements) if isinstance(placements, list | tuple) else [placements]
    if not all(isinstance(placement, Shard | Replicate | Partial) for placement in given):
        raise TypeError(f"placements are a list of Shard(axis), Replicate() or Partial(), not {placements!r:.80}")
    if len(given) != mesh.ndim:
        raise ValueError(f"{mesh} needs one placement for each of its axes, which is {mesh.ndim}, not {given}")
    for placement in given:
        if isinstance(placement, Shard) and not -ndim <= placement.axis < ndim:
            raise ValueError(f"{placement} does not fit a tensor of dimension {ndim}")
    given = [Shard(p.axis % ndim) if isinstance(p, Shard) else p for p in given]
    if any(p.is_shard() and given.count(p) > 1 for p in given):
        raise ValueError(f"{given} shards one axis twice: use a mesh with a single axis for it")
    return MeshLayout(mesh, tuple(given))
