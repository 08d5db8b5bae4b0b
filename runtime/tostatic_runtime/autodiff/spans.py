"""Proves that slices such as `x[:a]`, `x[a:b]` and `x[b:]` use all of an array between them, so it needs no mask."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..ir import Dim
from ..ops.indexing import ALL, Patch, fill, update
from ..ops.queries import known_of


class Span(NamedTuple):
    """A slice along one axis. None stands for the end of the axis on either side."""

    axis: int
    start: Dim | None
    stop: Dim | None


def span_of(mask: Patch) -> Span | None:
    """The slice that a mask consists of, if it is one."""
    bounds = list(map(known_of, mask.operands))
    if mask.write is not update or mask.part is not np.True_ or any(bound is None for bound in bounds):
        return None
    key = [entry for entry in fill(mask.attrs["key"], bounds) if entry is not None]
    cut = [axis for axis, entry in enumerate(key) if entry != ALL]
    if len(cut) != 1:
        return None
    entry, length = key[cut[0]], known_of(mask.shape[cut[0]])
    start, stop, step = entry if isinstance(entry, tuple) else (entry, None if entry == -1 else entry + 1, 1)
    if not isinstance(entry, tuple | int):  # a run-time index may be -1, where no slice from it to the next leads
        return None
    return Span(cut[0], None if start == 0 else start, None if stop == length else stop) if step in (None, 1) else None


def covers(spans: Collection[Span]) -> bool:
    """Whether a chain of them leads from one end of an axis to the other."""
    stops: dict[tuple[int, Dim | None], list[Dim | None]] = {}
    for axis, start, stop in spans:
        stops.setdefault((axis, start), []).append(stop)
    waiting = [place for place in stops if place[1] is None]
    while waiting:
        axis, start = waiting.pop()
        found = stops.pop((axis, start), [])
        if None in found:
            return True
        waiting += [(axis, stop) for stop in found]
    return False
