"""The array that a Tensor on a device holds, and the ways there and back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np

from ..ir import Attrs, Described, Descriptor, Dispatching, DType, Kind, Op, conform
from ..ops.operands.operand import Operand, kind_of
from ..ops.primitives.indexing import index, update
from ..ops.primitives.shapes import broadcast, refuse_write
from . import dispatch
from .device import Device, Raw


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool


class Recipe(NamedTuple):
    """A view that the standard cannot express, such as a diagonal. Each read computes it from its source again."""

    op: Op
    source: DeviceArray
    operands: Sequence[Any]
    attrs: Attrs

    def read(self) -> Raw:
        return dispatch.compute(self.op, [self.source, *self.operands], self.attrs, self.source.device).raw

    def write(self, new: DeviceArray) -> None:
        assert self.op.write_back is not None
        self.source._assign(self.op.write_back(self.source, new, *self.operands, **self.attrs))


@final
class DeviceArray(Described, Operand, Dispatching):
    """Behaves as the ndarray or NumPy scalar that it stands for, so that gradient rules and decompositions run on it.

    `raw` is the library's array. For a dtype that the device lacks it is an ndarray, kept on the device's behalf.
    """

    __slots__ = ("_raw", "device", "recipe", "type", "writable")

    type: Descriptor

    def __init__(self, raw: Raw, device: Device, dtype: DType, kind: Kind, writable: bool = True) -> None:
        self._raw, self.device, self.writable = raw, device, writable
        self.type = Descriptor(kind, dtype, tuple(raw.shape))
        self.recipe: Recipe | None = None

    @property
    def raw(self) -> Raw:
        return self._raw if self.recipe is None else self.recipe.read()

    @property
    def is_native(self) -> bool:
        """Whether the device has its dtype."""
        return self.dtype in self.device.dtypes

    @property
    def memory(self) -> Any:
        if self.recipe:
            return self.recipe.source.memory
        return self.device.memory(self.raw) if self.is_native else self.raw

    @property
    def flags(self) -> Flags:
        return Flags(self.writable and self.kind is Kind.ARRAY, not self.recipe and self.memory.flags.c_contiguous)

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        for x in operands:
            if isinstance(x, Dispatching) and not isinstance(x, DeviceArray):
                return x._apply(op, operands, attrs)
        return dispatch.run(op, operands, attrs, self.device)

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

    def numpy(self) -> Any:
        """A copy on the CPU."""
        return conform(self.device.download(self.raw) if self.is_native else np.array(self.raw), self.kind)

    def item(self, *position: Any) -> Any:
        return self.numpy().item(*position)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec)

    def __str__(self) -> str:
        return str(self.numpy())

    def __repr__(self) -> str:
        return f"<{self.type} on {self.device.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.numpy(), self.device)


def device_of(data: Any) -> Device | None:
    return data.device if isinstance(data, DeviceArray) else None


def on_host(data: Any) -> Any:
    """`data` as NumPy has it: itself, unless it or an item of it is on a device."""
    if isinstance(data, DeviceArray):
        return data.numpy()
    return tuple(map(on_host, data)) if type(data) is tuple else data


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


def raw_of(data: Any, dtype: DType, device: Device) -> Raw:
    """What a `DeviceArray` of this dtype would hold for any operand."""
    if device_of(data) is device and data.is_native and dtype in device.dtypes:
        raw, xp = data.raw, device.xp
        if data.dtype.kind == "c" and dtype.kind != "c":  # a cast that the standard forbids
            raw = xp.not_equal(raw, device.constant(0, raw)) if dtype.kind == "b" else xp.real(raw)
        return xp.astype(raw, device.dtypes[dtype], copy=data.dtype != dtype)
    host = on_host(data)
    host = np.array(host, dtype) if kind_of(host) is Kind.WEAK else np.asarray(host).astype(dtype)
    return device.upload(host) if dtype in device.dtypes else host


def shares_memory(a: Any, b: Any, *, exactly: bool = True) -> bool:
    """`np.shares_memory`, or else `np.may_share_memory`, for arrays that may be on devices."""
    if device_of(a) is not device_of(b):
        return False
    if isinstance(a, DeviceArray):
        a, b = a.memory, b.memory
        if type(a) is not type(b):
            return False
    return bool((np.shares_memory if exactly else np.may_share_memory)(a, b))
