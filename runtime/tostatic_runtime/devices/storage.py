"""Where the elements of an array on a device are, and how they move to and from the CPU. Nothing here runs an op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir import Described, Descriptor, DType, Kind, conform
from ..ops.operands.operand import kind_of
from .device import Device, Raw


class DeviceFlags(NamedTuple):
    writeable: bool
    c_contiguous: bool


class Recipe(NamedTuple):
    """A view that the standard cannot express, such as a diagonal. Each read computes it from its source again."""

    source: DeviceStorage
    read: Callable[[], Raw]
    write: Callable[[Any], None]


class DeviceStorage(Described):
    """`raw` is the library's array. For a dtype that the device lacks it is an ndarray, kept on the device's behalf."""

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
    def flags(self) -> DeviceFlags:
        return DeviceFlags(
            self.writable and self.kind is Kind.ARRAY, not self.recipe and self.memory.flags.c_contiguous
        )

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


def device_of(data: Any) -> Device | None:
    return data.device if isinstance(data, DeviceStorage) else None


def on_host(data: Any) -> Any:
    """`data` as NumPy has it: itself, unless it or an item of it is on a device."""
    if isinstance(data, DeviceStorage):
        return data.numpy()
    return tuple(map(on_host, data)) if type(data) is tuple else data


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
    if isinstance(a, DeviceStorage):
        a, b = a.memory, b.memory
        if type(a) is not type(b):
            return False
    return bool((np.shares_memory if exactly else np.may_share_memory)(a, b))
