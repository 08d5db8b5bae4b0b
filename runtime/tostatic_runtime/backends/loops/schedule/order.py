"""Loop interchange within a stage: the order of its axes."""

from __future__ import annotations

import dataclasses

from ....analysis.cost import likely_elements, likely_size
from ..ir.statements import Body, Stage

_FEW_ROWS = 32


def order_axes(body: Body) -> None:
    """Unit axes go. A reduction follows its source's memory, but a short one is cut along the axes that it keeps."""
    body.statements = [_ordered(x) if isinstance(x, Stage) else x for x in body.statements]


def _ordered(stage: Stage) -> Stage:
    axes = [axis for axis, dim in enumerate(stage.shape) if dim != 1]
    kept = [axis for axis in axes if stage.store.strides[axis] != 0]
    if stage.combiner and kept:
        axes = _memory_order(stage, axes)
        leading = axes[: next(k for k, axis in enumerate(axes) if axis in kept)]
        rows, outputs = (likely_elements(tuple(stage.shape[k] for k in some)) for some in (leading, kept))
        if rows < _FEW_ROWS and outputs > 32 * _FEW_ROWS:
            axes.sort(key=lambda axis: axis not in kept)
    if axes and axes == list(range(len(stage.shape))):
        return stage
    shape = tuple(stage.shape[axis] for axis in axes) or (1,)
    target, source = (array.picked(shape, [*axes] or [None]) for array in (stage.target, stage.source))
    return dataclasses.replace(stage, target=target, source=source)


def _memory_order(stage: Stage, axes: list[int]) -> list[int]:
    """The axes by falling stride, if the loads that move along them all agree on that."""
    full = [load.strides for load in stage.loads if load.buffer and all(load.strides[k] != 0 for k in axes)]
    orders = {tuple(sorted(axes, key=lambda k: -abs(likely_size(strides[k])))) for strides in full}
    return list(orders.pop()) if len(orders) == 1 else axes
