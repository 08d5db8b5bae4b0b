"""Runs an op on Tensors, and records on the tape what its gradient rule will need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..devices import DeviceArray, shares_memory
from ..errors import GradientError
from ..ir import Attrs, Dispatching, DType, Kind, Op
from ..ops.backward.gradients import operand_gradients
from ..ops.backward.masks import SELECTING, Step, operand_masks
from ..ops.backward.unused import used_gradients
from ..ops.operands.operand import Operand
from ..ops.primitives.conversion import detach
from . import tensor
from .mode import mode
from .tape import Edge, GradNode, Masks, TensorStorage
from .tensor import HOST_TYPES, check_one_device

_ARRAYS = (np.ndarray, DeviceArray)
_VALUES = (*_ARRAYS, np.generic)


def apply(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    if op is detach:
        return operands[0].detach()
    data, edges = split(operands)
    run = op.kernel
    for x in data:
        if type(x) not in HOST_TYPES:
            if special := _with_own_ops(operands):
                return special[0]._apply(op, operands, attrs)
            check_one_device(f"`{op.label(attrs)}`", operands)
            run = op
            break
    result = run(*data, **attrs) if attrs else run(*data)
    if op.many:
        return tuple(_record_many(op, operands, attrs, data, edges, result))
    if not isinstance(result, _VALUES):
        return result
    out = tensor.wrap(result)
    if op.write_back is not None and _is_view(result, operands[0]):
        out._become_view(operands[0], (op, data[1:], attrs))
    if edges and result.dtype.kind in "fc":
        out._edge = OpNode(op, attrs, edges, [*operands, out], [*data, result]), 0
    return out


def _with_own_ops(operands: Sequence[Any]) -> list[tensor.Tensor]:
    """The Tensors of a subclass that runs ops in its own way."""
    return [x for x in operands if isinstance(x, tensor.Tensor) and type(x)._apply is not tensor.Tensor._apply]


def split(operands: Sequence[Any]) -> tuple[list[Any], list[Edge | None] | None]:
    """The operands' data, and their edges if there is anything to record."""
    data, edges, recorded = [], [], False
    for x in operands:
        if isinstance(x, tensor.Tensor):
            edge = x._edge if x._view is None else x._current_edge()
            data.append(x._data)
            edges.append(edge)
            recorded = recorded or edge is not None
        else:
            data.append(x)
            edges.append(None)
    return data, edges if recorded and mode.enabled else None


def _is_view(result: Any, source: Any) -> bool:
    if not (isinstance(result, _ARRAYS) and isinstance(source, tensor.Tensor)):
        return False
    if isinstance(result, DeviceArray):
        return shares_memory(result, source._data, exactly=False)
    return np.may_share_memory(result, source._data)  # a reshape may have had to copy


def _record_many(
    op: Op, operands: Sequence[Any], attrs: Attrs, data: list[Any], edges: list[Edge | None] | None, results: Any
) -> list[Any]:
    results = [
        np.float64(x) if edges and type(x) is float else x for x in results
    ]  # only a Tensor can refuse a gradient
    outs = [tensor.wrap(result) if isinstance(result, _VALUES) else result for result in results]
    if edges:
        node = OpNode(op, attrs, edges, [*operands, *outs], [*data, *results])
        for index, out in enumerate(outs):
            if isinstance(out, tensor.Tensor) and out.dtype.kind in "fc":
                out._edge = node, index
    return outs


class OpNode(GradNode):
    """The grad node of one op. It saves the data of its operands, then of its results."""

    __slots__ = ("attrs", "op", "saved", "stamps")

    def __init__(
        self, op: Op, attrs: Attrs, edges: Sequence[Edge | None], values: Sequence[Any], saved: list[Any]
    ) -> None:
        self.connect(edges, len(saved) - len(edges))
        self.op, self.attrs, self.saved = op, attrs, saved
        self.stamps: dict[int, tuple[TensorStorage, int]] = {}  # by position in `saved`: the version that was read
        linear = op.linear  # Its rule reads no float, so those need neither a copy nor a version check.
        if linear and op.elementwise:
            return
        for position, data in enumerate(saved):
            if not isinstance(data, _ARRAYS) or (linear and data.dtype.kind in "fc"):
                continue
            if isinstance(value := values[position], tensor.Tensor):
                buffer = value._buffer
                self.stamps[position] = buffer, buffer.version
                if buffer.first_reader is None:
                    buffer.first_reader = self.serial
            else:
                saved[position] = data.copy(order="K")  # a plain array has no version to check

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        op, count = self.op, len(self.edges)
        values = self._tracked() if create_graph else self.saved.copy()
        for position, (buffer, version) in self.stamps.items():
            if buffer.version != version:
                role = f"operand {position + 1}" if position < count else "the result"
                values[position] = Overwritten(self.saved[position], f"{role} of `{op.name}`")
        g, out = (tuple(grads), tuple(values[count:])) if op.many else (grads[0], values[count])
        if used is None and op not in SELECTING:
            return operand_gradients(op, wanted, g, out, values[:count], self.attrs), None
        step = Step(op, g, used if op.many or used is None else used[0], out, values[:count], self.attrs)
        gradients = used_gradients(step, wanted)
        return gradients, operand_masks(step, self.masks_needed(wanted), gradients)

    def _tracked(self) -> list[Any]:
        """The saved values, as Tensors with the history that they had."""
        outputs = [(self, index) for index in range(self.output_count)]
        values = self.saved.copy()
        for position, edge in enumerate([*self.edges, *outputs]):
            data = values[position]
            if edge and not (isinstance(data, _VALUES) and data.dtype.kind in "fc"):
                continue
            if edge or position in self.stamps:
                values[position] = tensor.wrap(data, edge)
            if position in self.stamps:
                values[position]._buffer = self.stamps[position][0]
        return values

    def keep_only(self, operands: Sequence[int], results: Sequence[int]) -> None:
        """Let go of the data at every other position."""
        kept = {*operands, *(len(self.edges) + position for position in results)}
        for position, data in enumerate(self.saved):
            if position not in kept and isinstance(data, _ARRAYS):
                self.saved[position] = np.broadcast_to(np.zeros((), data.dtype), data.shape)
                self.stamps.pop(position, None)

    def release(self) -> None:
        if self.op.write_back is not None and not self.stamps:
            self.released = False  # a view such as `weight.T` serves any number of passes
        else:
            self.saved, self.stamps = [], {}

    def preserve(self, buffer: TensorStorage) -> None:
        for position, stamp in list(self.stamps.items()):
            if stamp == (buffer, buffer.version):
                self.saved[position] = self.saved[position].copy(order="K")
                del self.stamps[position]


class Overwritten(Operand, Dispatching):
    """A placeholder for a saved value that has been written to since. A rule may ask only for its shape and dtype."""

    __slots__ = ("_like", "_role")

    def __init__(self, like: np.ndarray[Any, DType], role: str) -> None:
        self._like, self._role = like, role

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._like.shape)

    @property
    def dtype(self) -> DType:
        return self._like.dtype

    @property
    def kind(self) -> Kind:
        return Kind.ARRAY

    def _apply(self, *_: Any, **__: Any) -> NoReturn:
        raise GradientError(
            f"The gradient needs {self._role}, a {self.dtype} array of shape {self.shape}, which was modified in "
            "place after it was used.",
            "write to a copy, or call backward() before the write.",
        )

    __array__ = __bool__ = _apply


tensor.kernels.apply = apply
