"""LAPACK, through the inner loops of NumPy's own gufuncs. The results are NumPy's, without a call into Python."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from ....ir import Dim, DType, Node, Shape
from .. import arithmetic, boundary, runtime
from ..arrays import Array, applied
from ..frame import Frame, Held
from ..matmul.layout import on_stack
from ..values import I64, PTR, Value
from .broadcasting import broadcast, check, common_shape
from .reductions import each_index
from .registry import rule

_LOOPS = runtime.PAYLOAD + 2  # the word of `functions` in a `PyUFuncObject`
_FUEL_FOR_A_CALL = 256
_WHY = "LAPACK needs it"


@rule("solve", "inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh")
def _lapack(frame: Frame, node: Node) -> Held | list[Held]:
    gufunc = _gufunc(node)
    cores = [re.findall(r"\w", core) for core in re.findall(r"\(.*?\)", gufunc.signature)]
    boundary.settle(frame, node.inputs, _WHY)
    operands = [_converted(frame.array(value), _doubled(value.type.dtype)) for value in node.inputs]
    lengths = _core_lengths(frame, operands, cores)
    batch = common_shape(frame, [x.shape[:-2] for x in operands])
    operands = [x if x.is_stored else frame.copy(x, _WHY) for x in operands]
    arrays = [broadcast(frame, x, batch + x.shape[-2:]) for x in operands]
    for value, core in zip(node.outputs, cores[gufunc.nin :], strict=True):
        buffer = frame.new_buffer(_doubled(value.type.dtype), (*batch, *map(lengths.__getitem__, core)))
        arrays.append(frame.allocate(buffer, is_brief=not buffer.shape).whole())
    may_have_failed = frame.fn.variable(False)
    with each_index(frame, batch) as index:
        runtime.spend(frame.heap, frame.extents.index(_FUEL_FOR_A_CALL + lengths["m"] * sum(lengths.values())))
        _run_loop(frame, gufunc, arrays, [*lengths.values()], index)
        may_have_failed.value |= _starts_with_nan(frame, arrays[gufunc.nin], index)
    with frame.fn.when(may_have_failed.value, unlikely=True):
        boundary.invoke(frame, node)  # for its error, if it has one
    results: list[Held] = [_converted(x, v.type.dtype) for x, v in zip(arrays[gufunc.nin :], node.outputs, strict=True)]
    return results if node.op.many else results[0]


def _gufunc(node: Node) -> Any:
    is_lower = node.attrs.get("lower", True if node.op.name == "cholesky" else None)
    return getattr(_umath_linalg, node.op.name + {None: "", True: "_lo", False: "_up"}[is_lower])


def _doubled(dtype: DType) -> DType:
    """`np.linalg` computes in double precision, whatever it is given."""
    return np.result_type(dtype, np.float64)


def _converted(array: Array, dtype: DType) -> Array:
    conversion = arithmetic.conversion(array.dtype, dtype)
    assert conversion is not None
    return array if array.dtype == dtype else applied(conversion, dtype, array)


def _core_lengths(frame: Frame, operands: Sequence[Array], cores: Sequence[Sequence[str]]) -> dict[str, Dim]:
    lengths: dict[str, Dim] = {}
    for operand, core in zip(operands, cores, strict=False):
        for name, dim in zip(core, operand.shape[-2:], strict=True):
            check(frame, frame.extents.equal(lengths.setdefault(name, dim), dim))
    return lengths


def _run_loop(frame: Frame, gufunc: Any, arrays: Sequence[Array], lengths: Sequence[Dim], index: list[Value]) -> None:
    """On the matrices at one index of the stack."""
    fn, letter = frame.fn, arrays[0].dtype.char
    loops = ctypes.POINTER(ctypes.c_void_p).from_address(id(gufunc) + 8 * _LOOPS)
    name = f"numpy.{gufunc.__name__}.{letter}"
    fn.module.imports[name] = loops[[types[0] for types in gufunc.types].index(letter)]
    steps = [_steps(x)[len(index) :] for x in arrays]
    pointers = on_stack(fn, PTR, [frame.address(x.view, *index).cast(PTR) for x in arrays])
    numbers = [1, *lengths], [*[0] * len(arrays), *(step for each in steps for step in each)]
    tables = [on_stack(fn, I64, [*map(frame.extents.index, each)]) for each in numbers]
    fn.call(name, None, pointers, *tables, fn.constant(PTR, 0))


def _steps(array: Array) -> Shape:
    return tuple(stride * array.dtype.itemsize for stride in array.view.strides)


def _starts_with_nan(frame: Frame, result: Array, index: list[Value]) -> Value:
    """A loop that fails fills its result with NaN. An empty result counts, since it has no room to tell."""
    is_nan = frame.fn.variable(True)
    with frame.fn.when(frame.extents.value(result.size) > 0):
        first = frame.address(result.view, *index).load()
        is_nan.value = first.ne(first)
    return is_nan.value
