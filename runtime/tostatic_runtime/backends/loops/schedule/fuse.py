"""Loop fusion: gathers stages into nests, and nests into kernels.

Stages in one *nest* share an index, and pass values in registers. Nests in one *kernel* share their leading axes, the
kernel's *rows*: it runs them all on a few rows, then on the next few, so what one stores is in cache for the next.

A softmax over rows is three stages: a maximum; the exponentials and their sum; the quotients. Each needs all of a row
from the one before, so they are three nests. None needs another row, so they are one kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ....ir import Dim
from ..ir.arrays import lie_apart
from ..ir.expressions import Access, Buffer
from ..ir.statements import FusedKernel, Let, MatMul, Name, Stage, Statement
from .rows import row_counts, stays_in_row

_MOST_STAGES_IN_NEST, _MOST_NESTS_IN_KERNEL, _MOST_STREAMS = 24, 16, 20

Work = Stage | MatMul | Let


@dataclass(eq=False)
class _Group:
    """A kernel that is being gathered, or a product; then the scalars that can be computed once that has run."""

    row_counts: list[Dim] = field(default_factory=list)
    nests: list[list[Stage]] = field(default_factory=list)
    after: list[MatMul | Let] = field(default_factory=list)


def fuse(queue: Mapping[Work, set[Name]]) -> list[Statement]:
    """Statements that, run in order, do what the queue does. It gives the names that each item needs."""
    groups: list[_Group] = []
    touched: dict[Name, list[tuple[Work, int]]] = defaultdict(list)  # who uses each buffer, or defines each scalar
    for item, names in queue.items():
        neighbours = dict(entry for name in names for entry in touched.get(name, ()))
        before = {other: position for other, position in neighbours.items() if _must_follow(item, other, queue)}
        position = _place(item, groups, before, sorted(set(neighbours.values())))
        recorded: list[Name] = [name for name in names if isinstance(name, Buffer)]
        recorded += [item.result.atom] if isinstance(item, Let) else []
        for name in recorded:
            touched[name].append((item, position))
    kernels = ([FusedKernel(group.row_counts[-1], group.nests)] if group.nests else [] for group in groups)
    return [statement for kernel, group in zip(kernels, groups, strict=True) for statement in (*kernel, *group.after)]


def _place(item: Work, groups: list[_Group], before: Mapping[Work, int], nearby: Sequence[int]) -> int:
    """Put it in the first group that can take it, of those `nearby` that touch its buffers; or else in a new one."""
    first = max(before.values(), default=0)
    if isinstance(item, Let):
        groups[first].after.append(item)
        return first
    for position in nearby if isinstance(item, Stage) else ():
        needed = [other for other in before if before[other] == position]
        if position >= first and _join(groups[position], item, needed):  # type: ignore[arg-type]
            return position
    groups.append(_Group(row_counts(item), [[item]]) if isinstance(item, Stage) else _Group(after=[item]))
    return len(groups) - 1


def _must_follow(item: Work, earlier: Work, needs: Mapping[Work, set[Name]]) -> bool:
    groups = [x.disjoint_group if isinstance(x, Stage) else None for x in (item, earlier)]
    if groups[0] is groups[1] is not None:
        return False
    produced = [earlier.result.atom] if isinstance(earlier, Let) else earlier.written()
    return not (needs[item].isdisjoint(produced) and needs[earlier].isdisjoint(item.written()))


def _join(group: _Group, stage: Stage, needed: Sequence[Work]) -> bool:
    """Add a stage to a kernel, after the `needed` ones in it, if that is legal."""
    earlier = [other for other in needed if isinstance(other, Stage)]
    if len(earlier) < len(needed) or len(group.nests) >= _MOST_NESTS_IN_KERNEL:
        return False
    counts = [rows for rows in row_counts(stage) if rows in group.row_counts]
    counts = [rows for rows in counts if all(_is_row_local(stage, other, rows) for other in earlier)]
    if not counts:
        return False
    group.row_counts = counts
    first = max((k for k, nest in enumerate(group.nests) if any(other in nest for other in earlier)), default=0)
    for nest in group.nests[first:]:
        if _has_room(nest, stage) and all(_has_zero_distance(stage, other) for other in earlier if other in nest):
            nest.append(stage)
            return True
    group.nests.append([stage])
    return True


def _conflicts(stage: Stage, earlier: Stage) -> Iterator[tuple[Access, Access]]:
    """Pairs of accesses that may touch one element, of which one or both are stores."""
    # Steps of a recurrence would stall each other in one loop, so no overlap test may let them share it.
    is_chained = stage.output is earlier.output and earlier.store in stage.loads
    is_strict = is_chained or stage.combiner or earlier.combiner
    for mine in (stage.store, *stage.loads):
        for theirs in (earlier.store, *earlier.loads):
            may_clash = mine.buffer is theirs.buffer and (mine is stage.store or theirs is earlier.store)
            if may_clash and (is_strict or not lie_apart(mine, stage.shape, theirs, earlier.shape)):
                yield mine, theirs


def _has_zero_distance(stage: Stage, earlier: Stage) -> bool:
    """Whether each index of `stage` depends on no index of `earlier` but the same one."""
    return stage.shape == earlier.shape and all(
        mine == theirs and not (earlier.combiner and theirs.buffer is earlier.output)
        for mine, theirs in _conflicts(stage, earlier)
    )


def _is_row_local(stage: Stage, earlier: Stage, rows: Dim) -> bool:
    return _has_zero_distance(stage, earlier) or all(
        stays_in_row(mine, stage, rows) and stays_in_row(theirs, earlier, rows)
        for mine, theirs in _conflicts(stage, earlier)
    )


def _has_room(nest: list[Stage], stage: Stage) -> bool:
    streams = {access for other in nest for access in (other.store, *other.loads)}
    fits = len(nest) < _MOST_STAGES_IN_NEST and len(streams) < _MOST_STREAMS + len(nest)
    return fits and nest[0].shape == stage.shape
