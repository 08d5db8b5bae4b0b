"""Runs an op on a device. Eager Tensors and programs both come here, and `choose` decides for both."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import MAX_INT, Attrs, Descriptor, DType, Kind, Op, describe
from ..ops import lists, reductions
from ..ops.conversion import cast, detach, overwrite, track, transfer
from ..ops.indexing import diagonal_of
from ..ops.shapes import broadcast, contiguous, reshape
from ..ops.signals import windows
from . import array, moving
from .device import Device
from .kernels import KERNELS, Kernel

# Their NumPy kernels only pass arrays on, or are written in other ops.
_PASSING = frozenset([detach, track, overwrite, transfer])
_SELF_LOWERING = frozenset([lists.list_stack, lists.list_concatenate, reductions.recurrence])
_NAMED_BY = {"custom": "name", "generic": "function"}
_LIBRARIES = ("tostatic", "tostatic_runtime", "numpy")
_warned: set[tuple[Any, ...]] = set()


class FallbackWarning(RuntimeWarning):
    """An op runs on the CPU, since the device has no kernel for it."""


class Fallback(NamedTuple):
    """Why an op has to run on the CPU."""

    name: str
    device: Device
    lacking: str

    def __str__(self) -> str:
        return f"`{self.name}` falls back to the CPU: {self.device.name!r} has no {self.lacking}"


def op_name(op: Op, attrs: Attrs) -> str:
    """A custom or a generic op has a name of its own."""
    return op.name if op.name not in _NAMED_BY else attrs[_NAMED_BY[op.name]]


def choose(op: Op, types: Sequence[Descriptor], attrs: Attrs, device: Device) -> Kernel | Callable[..., Any] | Fallback:
    """The device's kernel for operands like these, or else a lowering that stays there, or else the CPU."""
    name = op_name(op, attrs)
    lowering = op.kernel if op in _SELF_LOWERING else op.lowering
    if op not in KERNELS and lowering is None:
        return Fallback(name, device, "kernel for it")
    count = KERNELS[op][0].arrays if op in KERNELS else None
    dtypes = _operand_dtypes(op, types, attrs)[:count]
    numbers = [x.kind is Kind.WEAK and op not in KERNELS for x in types]  # a lowering casts those as it needs
    needed = [dtype for dtype, is_number in zip(dtypes, numbers, strict=False) if not is_number]
    for dtype in [*needed, *(x.dtype for x in op.results(_cast(types, dtypes), attrs))]:
        if dtype not in device.dtypes:
            return Fallback(name, device, str(dtype))
    if op.elementwise and any(isinstance(x.known, int) and abs(x.known) > MAX_INT for x in types):
        return Fallback(name, device, "integers that large")
    for kernel in KERNELS.get(op, ()):
        if all(dtype.kind in kernel.kinds for dtype in dtypes):
            return kernel
    if lowering and not (op.elementwise and any(dtype.kind == "c" for dtype in dtypes)):
        return lowering
    return Fallback(name, device, f"kernel for it on {' and '.join(dict.fromkeys(map(str, dtypes)))}")


def _operand_dtypes(op: Op, types: Sequence[Descriptor], attrs: Attrs) -> list[DType]:
    wanted = op.operand_dtypes(*types, **attrs) if op.operand_dtypes else [None] * len(types)
    return [x.dtype if dtype is None else dtype for x, dtype in zip(types, wanted, strict=True)]


def _cast(types: Sequence[Descriptor], dtypes: Sequence[DType]) -> list[Descriptor]:
    """`types`, with the first of them in these dtypes."""
    kinds = [Kind.SCALAR if x.kind is Kind.WEAK else x.kind for x in types]
    pairs = zip(types, dtypes, kinds, strict=False)
    return [x if x.dtype == dtype else x.but(dtype=dtype, kind=kind) for x, dtype, kind in pairs] + [
        *types[len(dtypes) :]
    ]


def only_moves_data(op: Op) -> bool:
    """Whether it copies, casts or views one array. That works in every dtype, wherever the array is kept."""
    return op is cast or op in _PASSING or op.write_back is not None


def run(op: Op, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    """What `op.kernel` gives, with its arrays on `device`. The operands may be anywhere."""
    result = compute(op, operands, attrs, device)
    if op.write_back is not None and result.kind is Kind.ARRAY:
        source, *others = operands
        if array.device_of(source) is device and source.kind is Kind.ARRAY:
            if _needs_recipe(op, source, result):
                result.recipe = array.Recipe(op, source, list(map(int, others)), attrs)
            result.writable = source.writable or not array.shares_memory(result, source, exactly=False)
        result.writable &= not (op in (broadcast, windows) or (op is diagonal_of and not attrs.get("writable")))
    return result


def _needs_recipe(op: Op, source: array.DeviceArray, result: array.DeviceArray) -> bool:
    """Whether NumPy would give a view where the device gave a copy, or a view of one."""
    if source.recipe is None:
        return source.is_native and op not in KERNELS
    if op is reshape:  # which can split an axis, but not merge those of a diagonal or of windows
        return sum(n != 1 for n in source.shape) < 2 or source.shape == result.shape
    return op is not contiguous


def compute(op: Op, operands: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    """As `run`, but a view is not tied to its source."""
    if op in _PASSING:
        return array.placed(op.kernel(*operands, **attrs), device)
    if op is cast:
        return _copy(operands[0], device, **attrs)
    if op.write_back is not None:
        source = array.placed(operands[0], device) if hasattr(operands[0], "dtype") else np.array(operands[0])
        source = source if array.device_of(source) and source.kind is Kind.ARRAY else _copy(source, device)
        operands = [source, *map(int, operands[1:])]
        if not source.is_native:
            return _kept(op.kernel(source.raw, *operands[1:], **attrs), device)
    if op in KERNELS and (count := KERNELS[op][0].arrays) is not None:
        operands = [*operands[:count], *map(int, operands[count:])]
    types = [_describe(x) for x in operands] if op in KERNELS or op.lowering or op in _SELF_LOWERING else []
    choice = choose(op, types, attrs, device)
    if isinstance(choice, Fallback):
        _warn(choice)
        results = op.kernel(*map(array.on_host, operands), **attrs)
        return array.placed(tuple(results) if op.many else results, device)
    dtypes = _operand_dtypes(op, types, attrs)
    if isinstance(choice, Kernel):
        return _launch(op, choice, operands, attrs, types, dtypes[: choice.arrays], device)
    if op.elementwise:
        operands = [array.converted(x, dtype, device) for x, dtype in zip(operands, dtypes, strict=True)]
    return choice(*(array.placed(x, device) for x in operands), **attrs)


def _launch(
    op: Op,
    kernel: Kernel,
    operands: Sequence[Any],
    attrs: Attrs,
    types: Sequence[Descriptor],
    dtypes: Sequence[DType],
    device: Device,
) -> Any:
    declared = op.results(_cast(types, dtypes), attrs)
    with device.current():
        arrays = [array.raw_of(x, dtype, device) for x, dtype in zip(operands, dtypes, strict=False)]
        found = kernel.run(device, *arrays, *operands[len(arrays) :], **attrs)
        results = []
        for raw, type in zip(found if op.many else [found], declared, strict=True):
            is_element = op.write_back is not None and type.kind is Kind.SCALAR  # which NumPy copies out
            raw = device.xp.astype(raw, device.dtypes[type.dtype], copy=is_element)
            results.append(array.DeviceArray(raw, device, type.dtype, type.kind))
    return tuple(results) if op.many else results[0]


def _copy(x: Any, device: Device, dtype: DType | None = None, kind: Kind = Kind.ARRAY, order: str = "C") -> Any:
    """The op `cast`."""
    dtype = x.dtype if dtype is None else dtype
    if kind is Kind.WEAK or array.device_of(x) is not device or not (x.is_native and dtype in device.dtypes):
        return array.placed(cast.kernel(array.on_host(x), dtype=dtype, kind=kind, order=order), device)
    cast.infer(x.type, dtype=dtype, kind=kind)
    with device.current():
        raw = array.raw_of(x, dtype, device)
        raw = moving.copy_of(device, raw) if order == "C" else device.xp.astype(raw, raw.dtype, copy=True)
    return array.DeviceArray(raw, device, dtype, kind)


def _kept(data: Any, device: Device) -> Any:
    """A view of an array whose dtype the device lacks. Its real part may be of one that it has."""
    if data.dtype in device.dtypes or not isinstance(data, np.ndarray):
        return array.placed(data, device)
    return array.DeviceArray(data, device, data.dtype, Kind.ARRAY, data.flags.writeable)


def _describe(x: Any) -> Descriptor:
    if type(x) is tuple:  # a tensor array
        item = _describe(x[0]) if x else describe(np.zeros(0))
        return item.but(kind=Kind.LIST, item_kind=item.kind)
    return x.type if isinstance(x, array.DeviceArray) else describe(x)


def _warn(fallback: Fallback) -> None:
    key = fallback.name, getattr(fallback.name, "op", None), fallback.device  # a custom op may be defined anew
    if key not in _warned:
        warnings.warn(f"{fallback}.", FallbackWarning, stacklevel=_users_level())
        _warned.add(key)


def _users_level() -> int:
    """The `stacklevel` of the innermost frame that is not tostatic's."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "tostatic").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level
