"""The kernels of every device, written in the Array API standard. Here are the table, and those that compute.

A kernel takes the device, then its op's operands and attributes. Its arrays are the library's own and already have
the dtypes that NumPy would compute in, and the op's descriptor rule has found no fault with them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir import INT, Op
from ..ops.primitives import reductions, shapes, sorting
from ..ops.primitives.elementwise import UFUNCS, where
from .device import Device, Raw

Run = Callable[..., Any]


class DeviceKernel(NamedTuple):
    run: Run
    kinds: str  # of the dtypes that its arrays may have
    arrays: int | None  # how many operands are arrays, if the rest are sizes or positions and come as ints


KERNELS: dict[Op, list[DeviceKernel]] = {}


def kernel(op: Op, kinds: str = "biufc", arrays: int | None = None) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        KERNELS.setdefault(op, []).append(DeviceKernel(run, kinds, arrays))
        return run

    return register


def _calling(name: str) -> Run:
    return lambda device, *operands, **attrs: getattr(device.xp, name)(*operands, **attrs)


def _as_bytes(run: Run) -> Run:
    """For booleans, on which the standard has no arithmetic and no order. The result is cast back like any other."""
    return lambda device, *xs, **attrs: run(device, *(device.xp.astype(x, device.xp.uint8) for x in xs), **attrs)


def _as_booleans(run: Run) -> Run:
    def on_truth(device: Device, *operands: Raw) -> Raw:
        return run(device, *(device.xp.not_equal(x, device.xp.zeros_like(x)) for x in operands))

    return on_truth


def _elementwise(names: str, *kinds: str) -> None:
    """Each name is NumPy's, with the standard's after a colon where that is another."""
    for spelled in names.split():
        op, run = UFUNCS[getattr(np, spelled.partition(":")[0])], _calling(spelled.rpartition(":")[2])
        for each in kinds:
            kernel(op, each)(_as_bytes(run) if each == "b" else run)


_elementwise("add multiply absolute:abs equal not_equal", "b", "ifc", "u")
_elementwise("greater greater_equal less less_equal maximum minimum", "b", "if", "u")
_elementwise("subtract negative positive square sign", "iufc")
_elementwise("isfinite isinf isnan", "b", "iufc")
_elementwise("floor_divide remainder", "iuf")
_elementwise("divide reciprocal sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh rint:round", "fc")
_elementwise("arcsin:asin arccos:acos arctan:atan arcsinh:asinh arccosh:acosh arctanh:atanh", "fc")
_elementwise("arctan2:atan2 hypot copysign logaddexp nextafter signbit floor ceil trunc fabs:abs", "f")
_elementwise("conjugate:conj", "c")
_elementwise("conjugate:positive", "iuf")
_elementwise("floor:positive ceil:positive trunc:positive", "b", "iu")
_elementwise("power:pow", "ufc")
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"):
    kernel(UFUNCS[getattr(np, _name)], "biu")(_calling(_name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    kernel(UFUNCS[getattr(np, _name)], "b")(_calling(_name))
    kernel(UFUNCS[getattr(np, _name)])(_as_booleans(_calling(_name)))
kernel(where)(_calling("where"))


@kernel(UFUNCS[np.power], "i")
def _integer_power(device: Device, x: Raw, y: Raw) -> Raw:
    if device.xp.any(device.xp.broadcast_arrays(x, y)[1] < 0):
        raise ValueError("Integers to negative integer powers are not allowed.")
    return device.xp.pow(x, y)


def _shift_counts(device: Device, counts: Raw) -> tuple[Raw, Raw]:
    """Which counts are within the dtype's width, and the counts with the highest such in the place of the others."""
    highest = device.constant(device.xp.iinfo(counts.dtype).bits - 1, counts)
    fits = (counts >= 0) & (counts <= highest)
    return fits, device.xp.where(fits, counts, highest)


@kernel(UFUNCS[np.left_shift], "iu")
def _left_shift(device: Device, x: Raw, counts: Raw) -> Raw:
    fits, counts = _shift_counts(device, counts)
    return device.xp.where(fits, x << counts, device.constant(0, x))


@kernel(UFUNCS[np.right_shift], "iu")
def _right_shift(device: Device, x: Raw, counts: Raw) -> Raw:
    fits, counts = _shift_counts(device, counts)
    return device.xp.where(fits, x >> counts, (x >> counts) >> 1)


def _reduction(name: str, keeps_dtype: bool = False) -> Run:
    def reduce(device: Device, x: Raw, *, axes: tuple[int, ...]) -> Raw:
        return getattr(device.xp, name)(x, axis=axes, **({"dtype": x.dtype} if keeps_dtype else {}))

    return reduce


kernel(reductions.sum_, "b")(_reduction("any"))
kernel(reductions.prod, "b")(_reduction("all"))
kernel(reductions.sum_, "iufc")(_reduction("sum", keeps_dtype=True))
kernel(reductions.prod, "iufc")(_reduction("prod", keeps_dtype=True))
for _op, _run in [
    (reductions.max_, _reduction("max")),
    (reductions.min_, _reduction("min")),
    (reductions.argmax, _calling("argmax")),
    (reductions.argmin, _calling("argmin")),
    (sorting.sort, _calling("sort")),
    (sorting.argsort, lambda d, x, axis, algorithm: d.xp.argsort(x, axis=axis, stable=_is_stable(algorithm))),
    (sorting.searchsorted, _calling("searchsorted")),
]:
    kernel(_op, "iuf")(_run)
    kernel(_op, "b")(_as_bytes(_run))
kernel(reductions.cumsum, "iufc")(lambda device, x, axis: device.xp.cumulative_sum(x, axis=axis, dtype=x.dtype))
kernel(reductions.cumprod, "iufc")(lambda device, x, axis: device.xp.cumulative_prod(x, axis=axis, dtype=x.dtype))
kernel(reductions.matmul, "iufc")(_calling("matmul"))


def _is_stable(algorithm: str | None) -> bool:
    return algorithm in ("stable", "mergesort")


@kernel(reductions.matmul, "b")
def _boolean_matmul(device: Device, a: Raw, b: Raw) -> Raw:
    return device.xp.matmul(device.xp.astype(a, device.xp.int32), device.xp.astype(b, device.xp.int32))


@kernel(shapes.sum_to, "iufc", arrays=1)
def _sum_to(device: Device, x: Raw, *dims: int) -> Raw:
    axes = tuple(k for k, dim in enumerate(dims) if dim != x.shape[k])
    return device.xp.sum(x, axis=axes, keepdims=True, dtype=x.dtype)


def _running(name: str) -> Run:
    """A scan in doubling steps."""

    def scan(device: Device, x: Raw, *, axis: int) -> Raw:
        xp = device.xp
        totals = xp.asarray(xp.moveaxis(x, axis, 0), device=device.handle, copy=True)
        for shift in doubling(totals.shape[0]):
            totals[shift:, ...] = getattr(xp, name)(totals[:-shift, ...], totals[shift:, ...])
        return xp.moveaxis(totals, 0, axis)

    return scan


def doubling(length: int) -> list[int]:
    """The powers of two below `length`."""
    return [2**k for k in range(max(length - 1, 0).bit_length())]


def positions(device: Device, count: int) -> Raw:
    return device.xp.arange(count, dtype=device.dtypes[INT], device=device.handle)


kernel(reductions.cummax, "iuf")(_running("maximum"))
kernel(reductions.cummin, "iuf")(_running("minimum"))
