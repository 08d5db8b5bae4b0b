"""The array that a Tensor on a device holds, and how an op runs on it, for eager code and for programs alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from ..ir import OBJECT, Attrs, Descriptor, Dispatching, DType, Kind, Op, describe
from ..ir.descriptor import WEAK_DTYPES
from ..ops.operands.operand import Operand, kind_of
from ..ops.operands.queries import dtype_of
from ..ops.primitives.conversion import GRADIENT_MARKS, cast, transfer
from ..ops.primitives.indexing import diagonal_of, index, update
from ..ops.primitives.shapes import broadcast, contiguous, refuse_write, reshape
from ..ops.primitives.signals import windows
from .choice import Decomposition, Fallback, Launch, cast_fallback, choose
from .device import Device
from .kernels import KERNELS
from .moving import copy_of
from .storage import DeviceStorage, Recipe, device_of, on_host, raw_of, shares_memory

_PASSING = frozenset([*GRADIENT_MARKS, transfer])


@final
class DeviceArray(DeviceStorage, Operand, Dispatching):
    """Behaves as an ndarray or a NumPy scalar, so that gradient rules and decompositions run on it."""

    __slots__ = ()

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        for x in operands:
            if isinstance(x, Dispatching) and not isinstance(x, DeviceArray):
                return x._apply(op, operands, attrs)
        return run(op, operands, attrs, self.device)

    def _assign(self, new: Any) -> None:
        if not self.writable:
            refuse_write()
        if not self.is_native:
            self.raw[...] = on_host(new)
            return
        whole = broadcast(converted(new, self.dtype, self.device), *self.shape)
        if self.recipe:
            self.recipe.write(whole)
        else:
            with self.device.current():
                self.raw[...] = whole.copy().raw if shares_memory(whole, self, exactly=False) else whole.raw

    def _write(self, op: Op, new: Any, /, *operands: Any, **attrs: Any) -> None:
        if op is update:  # only the part that changes is touched
            part = index(self, *operands, key=attrs["key"], view=True)
            part._assign(part + new if attrs.get("add") else new)
        else:
            self._assign(op(self, new, *operands, **attrs))

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.numpy(), self.device)


def placed(data: Any, device: Device | None) -> Any:
    """An array, a NumPy scalar or a tensor array on this device: itself if it is there, else a copy."""
    if type(data) is tuple:
        return tuple(placed(item, device) for item in data)
    if device_of(data) is device or not isinstance(data, DeviceArray | np.ndarray | np.generic):
        return data
    return on_host(data) if device is None else converted(data, data.dtype, device)


def converted(data: Any, dtype: DType, device: Device) -> DeviceArray:
    """Any operand, on this device and in this dtype: itself if it already is."""
    if device_of(data) is device and data.dtype == dtype:
        return data  # type: ignore[no-any-return]
    kind = Kind.ARRAY if kind_of(data) is Kind.ARRAY else Kind.SCALAR
    with device.current():
        return DeviceArray(raw_of(data, dtype, device), device, dtype, kind)


def fallback_of(op: Op, types: Sequence[Descriptor], attrs: Attrs, device: Device) -> Fallback | None:
    """Whether `compute` will go to the CPU. A view needs no kernel, wherever its array is kept."""
    if op is cast:
        return cast_fallback(types[0].dtype, attrs["dtype"], device)
    choice = None if op in _PASSING or op.write_back is not None else choose(op, types, attrs, device)
    return choice if isinstance(choice, Fallback) else None


def run(op: Op, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    """As `compute`, for eager code: where NumPy gives a view, writes are seen through it."""
    result = compute(op, operands, attrs, device)
    if op.write_back is not None and result.kind is Kind.ARRAY:
        source, *others = operands
        if _is_array_on(source, device):
            if _needs_recipe(op, source, result):
                result.recipe = _recipe(op, source, list(map(int, others)), attrs)
            result.writable = source.writable or not shares_memory(result, source, exactly=False)
        result.writable &= not (op in (broadcast, windows) or (op is diagonal_of and not attrs.get("writable")))
    return result


def _recipe(op: Op, source: DeviceArray, numbers: Sequence[int], attrs: Attrs) -> Recipe:
    def write(new: DeviceArray) -> None:
        assert op.write_back is not None
        source._assign(op.write_back(source, new, *numbers, **attrs))

    return Recipe(source, lambda: compute(op, [source, *numbers], attrs, source.device).raw, write)


def _is_array_on(x: Any, device: Device) -> bool:
    return device_of(x) is device and x.kind is Kind.ARRAY


def _needs_recipe(op: Op, source: DeviceArray, result: DeviceArray) -> bool:
    """Whether NumPy would give a view where the device gave a copy, or a view of one."""
    if source.recipe is None:
        return source.is_native and op not in KERNELS
    if op is reshape:  # NumPy cannot merge the axes of a diagonal or of windows either
        return sum(n != 1 for n in source.shape) < 2 or source.shape == result.shape
    return op is not contiguous


def compute(op: Op, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    """What `op.kernel` gives, with its arrays on `device`. The operands may be anywhere."""
    if op in _PASSING:
        return placed(op.kernel(*operands, **attrs), device)
    if op is cast:
        return _cast(operands[0], device, **attrs)
    if op.write_back is not None:
        return _view(op, operands[0], list(map(int, operands[1:])), attrs, device)
    count = KERNELS[op][0].arrays if op in KERNELS else None
    return _as_chosen(
        op, operands if count is None else [*operands[:count], *map(int, operands[count:])], attrs, device
    )


def _as_chosen(op: Op, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    choice = choose(op, list(map(_describe, operands)), attrs, device)
    if isinstance(choice, Launch):
        return _launch(op, choice, operands, attrs, device)
    if isinstance(choice, Decomposition):
        if op.elementwise:
            operands = [converted(x, dtype, device) for x, dtype in zip(operands, choice.dtypes, strict=True)]
        return choice.run(*(placed(x, device) for x in operands), **attrs)
    choice.warn_once()  # first, since a warning may be an error
    results = op.kernel(*map(on_host, operands), **attrs)
    return placed(tuple(results) if op.many else results, device)


def _launch(op: Op, launch: Launch, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    results = []
    with device.current():
        arrays = [raw_of(x, dtype, device) for x, dtype in zip(operands, launch.dtypes, strict=False)]
        found = launch.kernel.run(device, *arrays, *operands[len(arrays) :], **attrs)
        for raw, type in zip(found if op.many else [found], launch.results, strict=True):
            is_element = op.write_back is not None and type.kind is Kind.SCALAR  # which NumPy copies out
            raw = device.xp.astype(raw, device.dtypes[type.dtype], copy=is_element)
            results.append(DeviceArray(raw, device, type.dtype, type.kind))
    return tuple(results) if op.many else results[0]


def _cast(x: Any, device: Device, *, dtype: DType, kind: Kind, order: str = "C") -> Any:
    if kind is not Kind.WEAK and (fallback := cast_fallback(dtype_of(x), dtype, device)):
        fallback.warn_once()
    if kind is Kind.WEAK or device_of(x) is not device or not (x.is_native and dtype in device.dtypes):
        return placed(cast.kernel(on_host(x), dtype=dtype, kind=kind, order=order), device)
    cast.infer(x.type, dtype=dtype, kind=kind)
    with device.current():
        raw = raw_of(x, dtype, device)
        raw = copy_of(device, raw) if order == "C" else device.xp.astype(raw, raw.dtype, copy=True)
    return DeviceArray(raw, device, dtype, kind)


def _view(op: Op, source: Any, numbers: Sequence[int], attrs: Attrs, device: Device) -> Any:
    if not _is_array_on(source, device):  # a scalar is copied too, so that no write reaches it
        source = _cast(source, device, dtype=dtype_of(source), kind=Kind.ARRAY)
    if source.is_native:
        return _as_chosen(op, [source, *numbers], attrs, device)
    data = op.kernel(source.raw, *numbers, **attrs)
    if data.dtype in device.dtypes or not isinstance(data, np.ndarray):
        return placed(data, device)
    return DeviceArray(data, device, data.dtype, Kind.ARRAY)


def _describe(x: Any) -> Descriptor:
    if isinstance(x, DeviceArray):
        return x.type
    if type(x) is tuple:  # a tensor array
        item = _describe(x[0] if x else np.zeros(0))
        return item.but(kind=Kind.LIST, item_kind=item.kind)
    return describe(x) if isinstance(x, (np.ndarray, np.generic, *WEAK_DTYPES)) else OBJECT
