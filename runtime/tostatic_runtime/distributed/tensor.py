"""Distributed tensors on the tape.

To a gradient rule a distributed tensor is one whole array, so the ordinary rules serve, to any order. A gradient is
laid out like its tensor, except that it is replicated where that is partial.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np

from ..custom import arguments
from ..custom.calls import CustomCall, custom
from ..devices import Device, DeviceError
from ..eager import GradNode, Parameter, Tensor, to_tensor, wrap
from ..eager.tape import Edge, Masks, TensorStorage, needs_gradient
from ..eager.writes import check_writable
from ..errors import UnsupportedError
from ..ir import Attrs, Kind, Op, active
from ..ops.backward.gradients import add_gradient
from ..ops.backward.masks import Step, operand_masks
from ..ops.backward.unused import used_gradients
from ..ops.primitives.conversion import detach, track
from . import rules, spmd
from .placements import MeshLayout, Placement, ProcessMesh, checked_layout, replicated
from .shards import NOT_CONVERTED, Flags, Shards, moved, on_every_rank

_LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)  # whose results are laid out like their argument


class DistributedTensor(Tensor):
    """A Tensor whose parts lie on the ranks of a mesh. `shard_tensor` makes one. Its `.shape` is that of the whole."""

    __slots__ = ()

    _data: Shards

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a distributed tensor with `shard_tensor`")

    @property
    def kind(self) -> Kind:
        return self._data.type.kind

    @property
    def process_mesh(self) -> ProcessMesh:
        return self._data.layout.mesh

    @property
    def placements(self) -> list[Placement]:
        return list(self._data.layout.placements)

    def local(self) -> Tensor | None:
        """A copy of this rank's part, as a Tensor that needs no gradient. None outside the mesh."""
        return None if self._data.local is None else wrap(self._data.local.copy())

    def numpy(self) -> Any:
        """All of it, which every rank of the mesh must ask for. None outside the mesh."""
        return None if self._data.local is None else self._data.whole()

    def detach(self) -> Tensor:
        """A read-only copy that needs no gradient."""
        return _holding(_read_only(self._data))

    def _as_gradient(self) -> Tensor:
        return self.detach()

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if op is detach:
            return self.detach()
        if op is track and not isinstance(operands[0], Tensor):
            return _holding(on_every_rank(np.array(operands[0])[()], self.process_mesh))
        return _apply(op, operands, attrs, self.process_mesh)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(fn, types, args, kwargs)
        if fn in _LIKE and result.shape == self.shape:
            return _in_layout(result, self._data.layout.without_partials())
        return result

    def _assign(self, new: Any) -> None:
        if not self._data.flags.writeable:
            raise ValueError(
                "what indexing, reshaping or detaching a distributed tensor gives is a read-only copy: "
                "assign to the tensor itself, as in `t[k] = t[k] + 1`, or take a `.copy()`"
            )
        check_writable(self)
        _check_mesh("An assignment", [self, new])
        new = _laid_out(new, self._data.layout)
        self._edge = new._edge if needs_gradient(self) or needs_gradient(new) else self._edge
        self._data = replace(new._data, type=self._data.type, local=_as_array(new._data.local))

    def _write(self, op: Op, new: Any, /, *operands: Any, **attrs: Any) -> None:
        self._assign(op(self, new, *operands, **attrs))

    def _restart(self, data: Any) -> None:
        fresh = shard_tensor(data, self.process_mesh, self.placements)
        stops, self._data, self._edge, self._grad = self.stop_gradient, fresh._data, None, None
        self.stop_gradient = stops

    def _on(self, device: Device | None) -> Tensor:
        self._move(device)
        return self

    def _move(self, device: Device | None) -> None:
        if device is not None:
            raise DeviceError("a distributed tensor lives on the 'cpu'")

    def __repr__(self) -> str:
        """Shows only what is here, so that one rank may print it."""
        where = f"{self.dtype}{list(self.shape)}, {self.process_mesh}, {self.placements}"
        return f"DistributedTensor({where}, local={self._data.local})"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self._data.whole(), spec) if spec else repr(self)

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            Tensor.__reduce__(self)  # which refuses
        twin = _holding(replace(self._data, flags=Flags(writeable=True)), None, type(self))
        twin.stop_gradient, twin._grad = self.stop_gradient, copy.deepcopy(self._grad, memo)
        return twin  # type: ignore[return-value]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a distributed tensor cannot be pickled, since no rank has all of it: pickle its `.numpy()`")


class DistributedParameter(DistributedTensor, Parameter):
    """One that a Layer counts among its parameters."""

    __slots__ = ()


def _holding(
    data: Shards, edge: Edge | None = None, cls: type[DistributedTensor] = DistributedTensor
) -> DistributedTensor:
    tensor = cls.__new__(cls)
    tensor._data, tensor._buffer, tensor._edge = data, TensorStorage(), edge
    tensor._view = tensor._grad = None
    return tensor


def _read_only(data: Shards) -> Shards:
    """In the place of a view, since a write could not be seen through both."""
    return replace(data, flags=Flags(writeable=False))


def _as_array(local: Any) -> Any:
    return None if local is None else np.asarray(local)


def _check_mesh(what: str, values: Sequence[Any]) -> None:
    meshes = list(dict.fromkeys(x.process_mesh for x in values if isinstance(x, DistributedTensor)))
    if len(meshes) > 1:
        raise ValueError(f"{what} mixes tensors on differing meshes, {meshes[0]} and {meshes[1]}: `reshard` one")


def _laid_out(x: Any, layout: MeshLayout) -> DistributedTensor:
    """A new tensor, whose gradient comes back to `x`. What is not distributed is taken to be the same on all ranks."""
    if isinstance(x, DistributedTensor):
        data, source = x._data, x._data.layout.without_partials()
    elif isinstance(x, Tensor) and x._device is not None:
        raise DeviceError(f"a distributed tensor lives on the 'cpu', and cannot be mixed with one on {x.device!r}")
    else:
        plain = x._data if isinstance(x, Tensor) else x
        data, source = on_every_rank(plain if hasattr(plain, "dtype") else np.array(plain)[()], layout.mesh), None
    return _holding(moved(data, layout), (_Reshard(x, layout.mesh, source), 0) if needs_gradient(x) else None)


def _in_layout(g: Any, layout: MeshLayout) -> DistributedTensor:
    return g if isinstance(g, DistributedTensor) and g._data.layout == layout else _laid_out(g, layout)


class _Reshard(GradNode):
    """Brings a gradient back to the layout `source`. For None that is a plain Tensor, on each rank of `mesh`."""

    __slots__ = ("mesh", "source")

    def __init__(self, x: Tensor, mesh: ProcessMesh, source: MeshLayout | None) -> None:
        super().__init__([x], 1)
        self.mesh, self.source = mesh, source

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool], create_graph: bool) -> Sequence[Any]:
        g = _in_layout(grads[0], self.source or replicated(self.mesh))
        if self.source is not None:
            return [g]
        edge = (_Reshard(g, self.mesh, g._data.layout), 0) if needs_gradient(g) else None
        return [None if g._data.local is None else wrap(g._data.local, edge)]

    def release(self) -> None:
        self.released = False  # it holds nothing, and serves any number of passes


def _apply(op: Op, operands: Sequence[Any], attrs: Attrs, mesh: ProcessMesh) -> Any:
    call = CustomCall(**attrs) if op is custom else None
    _check_mesh(f"`{call.name if call else op.name}`", operands)
    in_slots = arguments.labels(call.op.inputs, call.inputs) if call else ()
    operands = [
        _laid_out(x, replicated(mesh))
        if (isinstance(x, Tensor | np.ndarray) or k in in_slots) and not isinstance(x, DistributedTensor)
        else x
        for k, x in enumerate(operands)
    ]
    data = [x._data if isinstance(x, DistributedTensor) else x for x in operands]
    results = spmd.run(call, data, mesh) if call else rules.run(op, data, attrs, mesh)
    if op.write_back is not None and results[0].type.kind is Kind.ARRAY:
        results = [_read_only(results[0])]
    node = _ShardedOpNode(op, attrs, operands, [*data, *results]) if any(map(needs_gradient, operands)) else None
    outputs = [_tracked(x, (node, k) if node else None) for k, x in enumerate(results)]
    return tuple(outputs) if op.many else outputs[0]


def _tracked(data: Any, edge: Edge | None) -> Any:
    return _holding(data, edge if data.dtype.kind in "fc" else None) if isinstance(data, Shards) else data


class _ShardedOpNode(GradNode):
    """Keeps the operands, then the results. A write gives a tensor new data, so there are no versions to check."""

    __slots__ = ("attrs", "op", "saved")

    def __init__(self, op: Op, attrs: Attrs, operands: Sequence[Any], saved: list[Any]) -> None:
        super().__init__(operands, len(saved) - len(operands))
        self.op, self.attrs, self.saved = op, attrs, saved

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        op, count = self.op, len(self.edges)
        values = list(map(_tracked, self.saved, [*self.edges, *((self, k) for k in range(self.output_count))]))
        grads = list(map(_gradient_for, self.saved[count:], grads))
        g, out = (tuple(grads), tuple(values[count:])) if op.many else (grads[0], values[count])
        step = Step(op, g, used if op.many or used is None else used[0], out, values[:count], self.attrs)
        gradients = used_gradients(step, wanted)
        needed = [
            on and edge is not None and type(edge[0]) is _ShardedOpNode
            for on, edge in zip(wanted, self.edges, strict=True)
        ]
        return list(map(_gradient_for, self.saved, gradients)), operand_masks(step, needed, gradients)

    def release(self) -> None:
        if self.op.write_back is not None:
            self.released = False  # as on the plain tape, `weight.T` serves any number of passes
        else:
            self.saved = []


def _gradient_for(x: Shards, g: Any) -> DistributedTensor | None:
    return None if g is None else _in_layout(add_gradient(None, g), x.layout.without_partials())


def _refuse_if_tracing() -> None:
    if active.tracer is not None:
        raise UnsupportedError(*NOT_CONVERTED)


def shard_tensor(
    data: Any, mesh: ProcessMesh, placements: Sequence[Placement], stop_gradient: bool = True, *, dtype: Any = None
) -> DistributedTensor:
    """A distributed leaf. Every rank gives the same whole `data`, and keeps a copy of its own part; nothing is sent.

    It is a Parameter if `data` is, which is trained only with `stop_gradient=False`.
    """
    _refuse_if_tracing()
    whole = to_tensor(data, dtype, device="cpu")
    cls = DistributedParameter if isinstance(data, Parameter) else DistributedTensor
    tensor = _holding(_laid_out(whole, checked_layout(mesh, placements, whole.ndim))._data, None, cls)
    tensor.stop_gradient = stop_gradient
    return tensor


def reshard(t: Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> DistributedTensor:
    """The same values in other placements, or on another mesh. The gradient comes back. Both meshes' ranks call it."""
    _refuse_if_tracing()
    if not isinstance(t, Tensor):
        raise TypeError(f"reshard takes a Tensor, not a {type(t).__name__}: see `shard_tensor`")
    return _laid_out(t, checked_layout(mesh, placements, t.ndim))
