"""In-place writes to Tensors.

A write through a view gives its base a new history. Each view rebuilds its own once the version has moved.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..devices import DeviceArray
from ..errors import GradientError, UnsupportedError
from ..ir import Attrs, Op, active
from ..ops.numpy import basics
from ..ops.primitives.indexing import index, numpy_key, update
from ..ops.primitives.parts import part_of
from . import overlaps, races, recording, refusals, tensor
from .mode import mode
from .tape import Accumulator, Edge, GradNode, Masks, ancestry
from .views import Step, follow_path


def _written(base: Any, path: Sequence[Step], new: Any) -> Any:
    """A copy of `base` with `new` at the end of `path`."""
    stages = [base]
    for step in path[:-1]:
        stages.append(follow_path(stages[-1], [step]))
    for stage, (op, operands, attrs) in zip(stages[::-1], path[::-1], strict=False):
        assert op.write_back is not None
        new = op.write_back(stage, new, *operands, **attrs)
    return new


class WriteNode(GradNode):
    """The grad node of a write. Its inputs are the old base, and the value written at the end of the view's path."""

    __slots__ = ("path",)

    def __init__(self, old: Edge | None, new: Edge | None, path: Sequence[Step]) -> None:
        self.connect((old, new), 1)
        self.path = path

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        if used is None and not (self.path and self.masks_needed(wanted)[0]):
            return self.backward(grads, wanted, create_graph), None
        (mask,) = used or [np.ones(grads[0].shape, bool)]
        gradients, to_elements = (
            self.backward(grads, wanted, create_graph),
            [s for s in self.path if s[0] is not part_of],
        )
        if len(to_elements) < len(self.path):
            return gradients, [mask, follow_path(mask, to_elements)]  # each old element keeps its other part
        return gradients, self.backward([mask], wanted, create_graph)

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool], create_graph: bool) -> Sequence[Any]:
        (g,) = grads
        part = follow_path(g, self.path)
        keeps_some = wanted[0] and self.path
        return [_written(g, self.path, np.zeros_like(part)) if keeps_some else None, part]


def assign(target: tensor.Tensor, new: Any) -> None:
    """Overwrite all of `target`."""
    (data,), edges = recording.split([new])
    on_device = type(target._data) is DeviceArray or type(data) is DeviceArray
    if on_device:
        tensor.check_one_device("An assignment", [target, new])
    copy = basics.assign if on_device else np.copyto
    _commit(target, edges[0] if edges else None, lambda: copy(target._data, data))


def hand_over(target: tensor.Tensor, data: Any) -> None:
    """Overwrite `target` as under `no_grad`, taking ownership of `data`, which on a device is a Tensor.

    If no view or saved value shares the memory of `target`, it swaps buffers instead of copying. A program that has
    written in place passes the Tensor's own memory.
    """
    if target._buffer.watches:
        races.report_write(target._buffer, target._data)
    is_alone = sys.getrefcount(target._buffer) == 2  # the Tensor's reference, and the argument's
    if type(target._data) is DeviceArray:
        target._data._assign(data._data)
    elif is_alone and target._data.flags.carray and data.flags.carray:
        target._data = data
    else:
        np.copyto(target._data, data)
    note_write(target)


def note_write(target: tensor.Tensor, part: Any = None) -> None:
    """Bump its version, after a write to `part` or to all of it. What was saved for a gradient is now out of date."""
    if target._buffer.watches:
        races.report_write(target._buffer, target._data if part is None else part)
    target._buffer.version += 1
    target._buffer.first_reader = None


def write(target: tensor.Tensor, op: Op, operands: Sequence[Any], attrs: Attrs) -> None:
    """`target[...] = op(target, *operands)` for `update` and `scatter`, touching only the part that changes."""
    values = [target, *operands]
    data, edges = recording.split(values)
    array, new, *indices = data
    on_device = DeviceArray in map(type, data)
    if on_device:
        tensor.check_one_device("An assignment", values)

    def store() -> None:
        where = numpy_key(attrs["key"], indices) if op is update else tuple(indices)
        if on_device:
            basics.write(array, op, new, *indices, **attrs)
        elif attrs.get("add"):
            np.add.at(array, where, new)
        else:
            array[where] = new

    edge = None
    if edges and array.dtype.kind in "fc":
        is_line = op is update and not on_device and np.ndim(new) == 1 and np.may_share_memory(array, new)
        if is_line and overlaps.has_hazard(array[numpy_key(attrs["key"], indices)], new):
            raise GradientError(overlaps.CAUSE, overlaps.CURE)
        edge = recording.OpNode(op, attrs, edges, [*values, target], [*data, array]), 0
    is_watched_part = target._buffer.watches and op is update
    _commit(target, edge, store, index(array, *indices, key=attrs["key"], view=True) if is_watched_part else None)


def check_writable(target: tensor.Tensor) -> None:
    # While tracing it is written at once, whether or not the program will take this path.
    if (tracer := active.tracer) and (
        tracer.scope() not in (None, target._buffer.scope) or not target._data.flags.writeable
    ):
        raise UnsupportedError(
            "A Tensor is written to that is a new Parameter, or belongs to code that is not converted.",
            "make it with `ts.to_tensor`, or write to a `.copy()` of it.",
        )
    base = target if target._view is None else target._view.base
    if mode.enabled and base._edge and isinstance(base._edge[0], Accumulator):
        raise refusals.written_leaf()
    if not target._data.flags.writeable:  # nor is a scalar
        raise ValueError("assignment destination is read-only")


def _commit(target: tensor.Tensor, new: Edge | None, store: Callable[[], None], part: Any = None) -> None:
    """Run `store`, after which `target` holds the value whose history is `new`."""
    check_writable(target)
    buffer = target._buffer
    if new and buffer.first_reader is not None:
        for node in ancestry([new[0]], buffer.first_reader):  # as in `y *= z`, whose gradient needs the old `y`
            node.preserve(buffer)
    if buffer.watches:
        races.report_write(buffer, target._data if part is None else part)
    store()
    note_write(target, part)
    base, path = (target, ()) if target._view is None else (target._view.base, target._view.path)
    if mode.enabled and (new or base._edge):
        base._edge = WriteNode(base._edge, new, path), 0


tensor.kernels.assign, tensor.kernels.write = assign, write
