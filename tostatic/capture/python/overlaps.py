"""Assignments between two lines of one array, such as `a[::2] = a[:4]` or `m[:, 2] = m[1]`.

NumPy copies an overlapping source first, unless both sides have one axis and run the same way in memory. Then it only
chooses which end to start from, and with unequal strides it may read an element that it has just overwritten.
A program reads its source first, so it refuses just those cases.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.compositions.basics import refuse_unless
from tostatic_runtime.ops.compositions.subscripts import Subscript
from tostatic_runtime.ops.indexing import index
from tostatic_runtime.ops.shapes import iota
from tostatic_runtime.signature.overlap import data_of

from ..control.branches import as_condition
from ..state.aliases import Line, Selection, Step
from ..state.arrays import Buffer, Traced, handle, rely_on_layout
from ..state.trace import current

_READS_ITS_WRITES = (
    "These two views overlap with unequal strides, so NumPy would read elements that it has overwritten."
)


def refuse_reading_own_writes(array: Any, key: Any, value: Any) -> None:
    """Call before `array[key] = value`."""
    if not (isinstance(array, Traced) and isinstance(value, Traced) and value.buffer is array.buffer):
        return
    if value.ndim != 1 or value.type.device or (subscript := Subscript(array, key)).arrays:
        return
    trace, whole = current(), Traced(array.buffer)
    store = Step(index, tuple(map(trace.lift, subscript.slots)), {"key": subscript.key})
    with trace.on_values(), trace.unchecked():
        written, read = (Selection.by(whole.shape, steps) for steps in [(*array.steps, store), value.steps])
        if not (written and read) or len(written.axes) != 1 or _is_plainly_safe(written, read):
            return
        target, source = written.line(), read.line()
        strides = _strides(whole)
        is_safe = trace.lift(np.logical_not(np.any(_reads_after_writing(target, source, strides))))
    refuse_unless(as_condition(handle(is_safe)), _READS_ITS_WRITES, "assign a `.copy()` of the view.", UnsupportedError)


def _is_plainly_safe(written: Selection, read: Selection) -> bool:
    """Whether they run along one axis, by steps that are known to be equal or to have opposite signs."""
    a, b = (each.entries[each.axes[0]][2] for each in (written, read))
    a, b = 1 if a is None else a, 1 if b is None else b
    return written.axes == read.axes and type(a) is type(b) is int and (a == b or a * b < 0)


def _strides(whole: Traced) -> list[Any]:
    """Those of a dense array whose elements are in the same order in memory."""
    rely_on_layout(whole)
    strides, stride = [0] * whole.ndim, 1
    for axis in reversed(whole.layouts.options[0].order):
        strides[axis], stride = stride, stride * whole.shape[axis]
    return [-stride if falls else stride for stride, falls in zip(strides, _falling(whole.buffer), strict=True)]


def _falling(buffer: Buffer) -> Sequence[bool]:
    """Which axes run backwards in memory. Only those of an argument that is not dense can."""
    outside, (layout, *_) = current().outside, buffer.layouts.options
    if not buffer.path or layout.strides is None or outside.inputs.is_for_saving:
        return [False] * len(layout.order)
    found, label = _reversed_axes(outside.inputs.example_of(buffer)), f"the reversed axes of {buffer.path.label}"
    return [sign == "-" for sign in outside.read("call", _reversed_axes, buffer.path, label=label, found=found)]


def _reversed_axes(array: Any) -> str:
    return "".join("-" if stride < 0 else "+" for stride in data_of(array).strides)


def _reads_after_writing(target: Line, source: Line, strides: Sequence[Any]) -> Any:
    """For each write that may hit the source, whether it comes before the read of that element."""

    def address(position: Sequence[Any]) -> Any:
        return sum(k * stride for k, stride in zip(position, strides, strict=True))

    n, to, start = target.length, address(target.first), address(source.first)
    step, source_step = (line.step * strides[line.axis] for line in (target, source))
    step, source_step = step + (step == 0), source_step + (source_step == 0)  # as in an empty array
    if target.axis == source.axis:
        i = iota(n)
    else:  # they cross once at most
        i = (source.first[target.axis] - target.first[target.axis]) // target.step
    offset = to + i * step - start
    j = offset // source_step
    hits = (offset % source_step == 0) & (i >= 0) & (i < n) & (j >= 0) & (j < n) & (source.length == n)
    # NumPy goes up through memory, or down if the target's lowest address lies inside the source.
    falls = (step < 0) * 1
    gap = to - start + falls * (n - 1) * (step - source_step)
    goes_down = (gap > 0) & (gap < n * source_step * (1 - 2 * falls))
    goes_forwards = goes_down == (step < 0)
    return hits & ((step < 0) == (source_step < 0)) & (i != j) & ((i < j) == goes_forwards)
