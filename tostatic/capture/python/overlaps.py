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
from tostatic_runtime.ops.numpy.basics import refuse_unless
from tostatic_runtime.ops.numpy.subscripts import Subscript
from tostatic_runtime.ops.operands.queries import known_of
from tostatic_runtime.ops.primitives.indexing import index
from tostatic_runtime.ops.primitives.shapes import iota, reshape
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature.overlap import data_of

from ..control.branches import as_condition
from ..state.aliases import Selection, Step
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
        written, read = (_selection(whole, steps) for steps in [(*array.steps, store), value.steps])
        if not (written and read) or len(written.axes) != 1 or _is_plainly_safe(written, read):
            return
        is_safe = trace.lift(np.logical_not(np.any(_reads_after_writing(whole, written, read))))
    refuse_unless(as_condition(handle(is_safe)), _READS_ITS_WRITES, "assign a `.copy()` of the view.", UnsupportedError)


def _selection(whole: Traced, steps: Sequence[Step]) -> Selection | None:
    """Of `whole`, or of the shape that the first step gives it."""
    if steps and steps[0].op is reshape:
        return Selection.by([Symbolic(size) for size in steps[0].operands], steps[1:])
    return Selection.by(whole.shape, steps)


def _are_equal(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    return list(map(known_of, shape)) == list(map(known_of, other))


def _is_plainly_safe(written: Selection, read: Selection) -> bool:
    """Whether they run along one axis, by steps that are known to be equal or to have opposite signs."""
    a, b = (each.entries[each.axes[0]][2] for each in (written, read))
    a, b = 1 if a is None else a, 1 if b is None else b
    is_one_axis = _are_equal(written.shape, read.shape) and written.axes == read.axes
    return is_one_axis and type(a) is type(b) is int and (a == b or a * b < 0)


def _strides(whole: Traced, shape: Sequence[Any]) -> list[Any]:
    """Those of a dense array of this shape, whose elements are in the same order in memory as those of `whole`."""
    rely_on_layout(whole)
    order, falling = whole.layouts.options[0].order, _falling(whole.buffer)
    if not _are_equal(shape, whole.shape):  # a view by `reshape` runs through memory in C order
        order, falling = tuple(range(len(shape))), [any(falling)] * len(shape)
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return [-stride if falls else stride for stride, falls in zip(strides, falling, strict=True)]


def _falling(buffer: Buffer) -> Sequence[bool]:
    """Which axes run backwards in memory. Only those of an argument that is not dense can."""
    outside, (layout, *_) = current().outside, buffer.layouts.options
    if not buffer.path or layout.strides is None or outside.inputs.is_for_saving:
        return [False] * len(layout.order)
    found, label = _reversed_axes(outside.inputs.example_of(buffer)), f"the reversed axes of {buffer.path.label}"
    return [sign == "-" for sign in outside.read("call", _reversed_axes, buffer.path, label=label, found=found)]


def _reversed_axes(array: Any) -> str:
    return "".join("-" if stride < 0 else "+" for stride in data_of(array).strides)


def _in_memory(whole: Traced, selection: Selection) -> tuple[Any, Any]:
    """The offset of a line's first element, and its stride."""
    line, strides = selection.line(), _strides(whole, selection.shape)
    return sum(k * stride for k, stride in zip(line.first, strides, strict=True)), line.step * strides[line.axis]


def _reads_after_writing(whole: Traced, written: Selection, read: Selection) -> Any:
    """For each write that may hit the source, whether it comes before the read of that element."""
    target, source = written.line(), read.line()
    n, (to, step), (start, source_step) = target.length, _in_memory(whole, written), _in_memory(whole, read)
    step, source_step = step + (step == 0), source_step + (source_step == 0)  # as in an empty array
    if target.axis == source.axis or not _are_equal(written.shape, read.shape):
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
