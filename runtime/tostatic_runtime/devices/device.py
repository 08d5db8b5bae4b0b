"""The devices: a GPU by way of CuPy, or one of an Array API library. Within the runtime, None stands for the CPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from typing import Any

import numpy as np

from ..ir import DType

Raw = Any  # an array of the device's own library


class DeviceError(ValueError):
    """A device that is absent, or Tensors of two devices in one op."""


class Device:
    """A device of the Array API library `xp`, whose arrays can be written to and whose views share memory."""

    def __init__(self, xp: Any, handle: Any) -> None:
        self.xp, self.handle = xp, handle
        self.name = handle  # what a Tensor's `.device` gives
        self._info = xp.__array_namespace_info__()
        self.dtypes: dict[DType, Any] = {np.dtype(k): own for k, own in self._info.dtypes(device=handle).items()}

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which its kernels run."""
        return contextlib.nullcontext()

    def upload(self, data: np.ndarray[Any, Any]) -> Raw:
        return self.xp.asarray(data, device=self.handle, copy=True)

    def download(self, raw: Raw) -> np.ndarray[Any, Any]:
        return np.array(self.memory(raw))

    def memory(self, raw: Raw) -> Any:
        """Something on the same memory, for `.flags` and `np.shares_memory`, which the standard lacks."""
        return np.asarray(self.xp.asarray(raw, device=self._info.default_device()))

    def constant(self, number: Any, like: Raw) -> Raw:
        return self.xp.asarray(number, dtype=like.dtype, device=self.handle)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.name,)


class Cuda(Device):
    def __init__(self, xp: Any, handle: Any) -> None:
        super().__init__(xp, handle)
        self.name = CudaName(f"cuda:{handle.id}")
        self.dtypes[np.dtype(np.float16)] = np.dtype(np.float16)  # which is no part of the standard

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return type(self.handle)(self.handle.id)  # type: ignore[no-any-return]

    def download(self, raw: Raw) -> np.ndarray[Any, Any]:
        return raw.get(order="A")  # type: ignore[no-any-return]

    def memory(self, raw: Raw) -> Any:
        return raw


class CudaName(str):
    """The `.device` of a Tensor on a GPU: "cuda:N", which is also equal to the other ways to name that GPU."""

    def __eq__(self, other: object) -> bool:
        return str(self) == f"cuda:{_gpu_number(other)}"

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _library(x: Any) -> str:
    return str(type(x).__module__).partition(".")[0]


def _gpu_number(name: Any) -> int | None:
    if not isinstance(name, str):
        return name.id if _library(name) == "cupy" and is_device_object(name) else None
    match = re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", name)
    return int(match[1] or 0) if match else None


def _namespace(x: Any) -> Any:
    """The Array API library that `x` comes from, or None."""
    library = sys.modules.get(_library(x))
    return library if library is not np and hasattr(library, "__array_namespace_info__") else None


def is_device_object(x: Any) -> bool:
    """Whether `x` is one of the devices of CuPy or of an Array API library."""
    if _library(x) == "cupy":
        return type(x).__name__ == "Device"
    xp = _namespace(x)
    return xp is not None and any(type(x) is type(each) for each in xp.__array_namespace_info__().devices())


def find_device(name: Any) -> Device | None:
    """The device that a user names."""
    if isinstance(name, str) and name == "cpu":
        return None
    if (number := _gpu_number(name)) is not None:
        return _gpu(number)
    if is_device_object(name):
        return _standard_device(_namespace(name), name)
    raise DeviceError(
        f"there is no device {name!r:.80}: use 'cpu', 'cuda', 'cuda:N', a Tensor's `.device`, or a device object of "
        "an Array API library"
    )


_standard_device = functools.cache(Device)


@functools.cache
def _gpu(number: int) -> Device:
    absent = f"there is no device 'cuda:{number}'"
    try:
        xp = importlib.import_module("array_api_compat.cupy")
        gpus = xp.__array_namespace_info__().devices()
    except ImportError as error:
        cure = "Install CuPy with `pip install '.[cuda]'` in tostatic's clone, or use 'cpu'"
        raise DeviceError(f"{absent}: {error}. {cure}.") from None
    except RuntimeError as error:  # CUDA's own, when it finds no driver or no GPU
        raise DeviceError(f"{absent}: {error}. Check the GPU's driver with `nvidia-smi`, or use 'cpu'.") from None
    if number >= len(gpus):
        raise DeviceError(f"{absent}: CuPy sees {len(gpus)} GPU(s), numbered from 0. Use one of those, or 'cpu'.")
    return Cuda(xp, gpus[number])


def device_holding(x: Any) -> Device | None:
    """The device of an array of CuPy or of an Array API library; None for anything else."""
    is_array = (_library(x) == "cupy" or _namespace(x)) and is_device_object(getattr(x, "device", None))
    return find_device(x.device) if is_array else None


def public_name(device: Device | None) -> Any:
    return "cpu" if device is None else device.name


def mixed_devices(what: str, first: Device | None, second: Device | None) -> DeviceError:
    return DeviceError(
        f"{what} mixes Tensors on {public_name(first)!r} and on {public_name(second)!r}: move one with `.to(device)`"
    )
