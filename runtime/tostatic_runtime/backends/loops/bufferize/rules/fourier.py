"""Fourier transforms, through the inner loops of NumPy's own gufuncs."""

from __future__ import annotations

from .....ir import BOOL, Dim, DType, Node, Shape, sizes
from .....ops.primitives.fourier import fft
from ...ir.arrays import LazyArray, dense_strides, strided
from ...ir.expressions import apply, integer
from ..host import fall_back_on_host
from ..scope import BlockScope
from .registry import rule

_CACHE_LINE, _CLASHING_STRIDE = 64, 512  # in bytes


@rule(fft)
def _fft(scope: BlockScope, node: Node) -> LazyArray:
    x, n, axis = scope.materialize(node.inputs[0], "an FFT reads it"), scope.dim(node.inputs[1]), node.attrs["axis"]
    length = n
    if node.attrs["transform"] == "rfft":
        length = n // 2 + 1 if isinstance(n, int) else scope.builder.dim(apply("right_shift", n, 1), is_length=True) + 1
    result = _new_result(scope, node.output.type.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]), axis)
    order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
    arguments = x.transposed(order), result.transposed(order), integer(n)
    options = {name: node.attrs[name] for name in ("transform", "norm")}
    is_done = scope.intrinsic("fft_rows", BOOL, *arguments, options=options, writes=[result.buffer])
    fall_back_on_host(scope, node, result, unless=is_done)
    return result


def _new_result(scope: BlockScope, dtype: DType, shape: Shape, axis: int) -> LazyArray:
    """An array in C order, with gaps if the elements along `axis` would crowd into a few sets of the cache."""
    inner = sizes.product(shape[axis + 1 :])
    if (gap := _gap(scope, inner, dtype)) == 0:
        return scope.new_array(dtype, shape)
    buffer = scope.new_array(dtype, (*shape[: axis + 1], inner + gap)).buffer
    return strided(buffer, shape, (*dense_strides(buffer.shape)[:-1], *dense_strides(shape[axis + 1 :])))


def _gap(scope: BlockScope, stride: Dim, dtype: DType) -> Dim:
    period = _CLASHING_STRIDE // dtype.itemsize
    clashes = (
        stride % period == 0 if isinstance(stride, int) else apply("equal", apply("bitwise_and", stride, period - 1), 0)
    )
    return scope.builder.select(clashes, _CACHE_LINE // dtype.itemsize, 0, is_length=True)
