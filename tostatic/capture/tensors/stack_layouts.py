"""The layout that `np.stack` gives the results of `ts.vmap`. It keeps the rows' own order of axes, if they agree."""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime.ir import Shape, tracing
from tostatic_runtime.ops.numpy.basics import as_size

from ..state.arrays import handle, layouts_of
from ..state.layouts import ArrayLayout, Layouts, laid_out, looked_up
from ..state.storage import Storage


class RowLayouts:
    """Those that one result has in any row, on any path."""

    def __init__(self) -> None:
        self.options: list[ArrayLayout] = []
        self.inputs: frozenset[Storage] | None = frozenset()

    def tag(self, result: Any) -> Any:
        """The number of this row's layout among the options."""
        own = layouts_of(result)
        self.options += [option for option in own.options if option not in self.options]
        self.inputs = None if self.inputs is None or own.inputs is None else self.inputs | own.inputs
        numbers = list(map(self.options.index, own.options))
        return handle(looked_up(numbers, {own.which: len(numbers)})) if own.which else numbers[0]

    def stacked(self, tags: Any, axis: int, shape: Shape) -> Layouts:
        """Given each row's tag. Rows that disagree give C order."""
        found = [_stacked(option, axis, shape) for option in self.options]
        if len(set(found)) == 1:
            return Layouts((found[0],), None, self.inputs)
        options = tuple(dict.fromkeys([ArrayLayout(tuple(range(len(shape)))), *found]))
        which = sum(k * np.all(_is_among(tags, found, option)) for k, option in enumerate(options) if k)
        return Layouts(options, as_size(which).value, self.inputs)


def _is_among(tags: Any, found: list[ArrayLayout], option: ArrayLayout) -> Any:
    return sum(tags == tag for tag, layout in enumerate(found) if layout == option) > 0


def _stacked(row: ArrayLayout, axis: int, shape: Shape) -> ArrayLayout:
    if row.is_c_contiguous or len(row.order) != len(shape) - 1:
        return ArrayLayout(tuple(range(len(shape))))
    sample = laid_out(np.zeros([1 if n == 1 else 2 for n in (*shape[:axis], *shape[axis + 1 :])]), row)
    with tracing(None):
        return ArrayLayout.dense(ArrayLayout.of(np.stack([sample, sample], axis)).order, shape)
