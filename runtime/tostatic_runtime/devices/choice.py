"""How an op is to run on a device. It follows from descriptors alone, so `.explain()` knows it beforehand."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir import MAX_INT, Attrs, Descriptor, DType, Kind, Op
from ..ops.primitives import lists, reductions
from ..ops.primitives.conversion import cast
from .device import Device
from .kernels import KERNELS, DeviceKernel

_WRITTEN_IN_OPS = frozenset([lists.list_stack, lists.list_concatenate, reductions.recurrence])
_LIBRARIES = ("tostatic", "tostatic_runtime", "numpy")
_warned: set[tuple[Any, ...]] = set()


class FallbackWarning(RuntimeWarning):
    """An op runs on the CPU, since the device has no kernel for it."""


class Launch(NamedTuple):
    kernel: DeviceKernel
    dtypes: Sequence[DType]  # that its arrays are cast to
    results: Sequence[Descriptor]


class Decomposition(NamedTuple):
    run: Callable[..., Any]
    dtypes: Sequence[DType]


class Fallback(NamedTuple):
    name: str
    device: Device
    lacking: str
    is_cast: bool = False

    def __str__(self) -> str:
        return f"`{self.name}` falls back to the CPU: {self.device.name!r} has no {self.lacking}"

    def warn_once(self) -> None:
        key = self.name, getattr(self.name, "op", None), self.device  # a custom op may be defined anew
        is_old_news = self.is_cast and (self.lacking, self.device) in _warned  # it comes with other ops
        if key not in _warned and not is_old_news:
            warnings.warn(f"{self}.", FallbackWarning, stacklevel=_users_level())
            _warned.update([key, (self.lacking, self.device)])


def choose(op: Op, types: Sequence[Descriptor], attrs: Attrs, device: Device) -> Launch | Decomposition | Fallback:
    """The device's kernel for operands like these, or else a decomposition that stays there, or else the CPU."""
    kernels = KERNELS.get(op, [])
    decomposition = op.kernel if op in _WRITTEN_IN_OPS else op.decomposition
    if not kernels and decomposition is None:
        return _fallback(op, attrs, device, "kernel for it")
    if op.operand_dtypes:
        types = list(map(_cast, types, op.operand_dtypes(*types, **attrs)))
    dtypes, results = [x.dtype for x in types[: kernels[0].arrays if kernels else None]], op.results(types, attrs)
    for dtype in [*dtypes, *(x.dtype for x in results)]:
        if dtype not in device.dtypes:
            return _fallback(op, attrs, device, str(dtype))
    if any(x.dtype.kind in "iu" and isinstance(x.known, int) and abs(x.known) > MAX_INT for x in types):
        return _fallback(op, attrs, device, "integers that large")
    for kernel in kernels:
        if all(dtype.kind in kernel.kinds for dtype in dtypes):
            return Launch(kernel, dtypes, results)
    if decomposition and not (
        op.elementwise and any(dtype.kind == "c" for dtype in dtypes)
    ):  # those are for real numbers
        return Decomposition(decomposition, dtypes)
    return _fallback(op, attrs, device, f"kernel for it on {' and '.join(dict.fromkeys(map(str, dtypes)))}")


def cast_fallback(source: DType, target: DType, device: Device) -> Fallback | None:
    """A mere copy works in every dtype."""
    lacking = [dtype for dtype in (source, target) if dtype not in device.dtypes]
    return _fallback(cast, {}, device, str(lacking[0])) if lacking and source != target else None


def _fallback(op: Op, attrs: Attrs, device: Device, lacking: str) -> Fallback:
    return Fallback(op.label(attrs), device, lacking, is_cast=op is cast)


def _cast(x: Descriptor, dtype: DType | None) -> Descriptor:
    if dtype is None or dtype == x.dtype:
        return x
    return x.but(dtype=dtype, kind=Kind.SCALAR if x.kind is Kind.WEAK else x.kind)


def _users_level() -> int:
    """The `stacklevel` of the innermost frame that is the user's. Generated code has no module, and is ours."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "tostatic").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level
