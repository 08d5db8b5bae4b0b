"""Calls of the matmul kernels."""

from __future__ import annotations

from ....loops.ir.arrays import LazyArray
from ....loops.ir.expressions import Buffer
from ....loops.ir.statements import Intrinsic, MatMul
from ...matmul import Matrix, matmul, pack, packed_matrix
from ..environment import EmitEnv
from ..expressions import address
from .registry import intrinsic


def emit_matmul(env: EmitEnv, product: MatMul) -> None:
    *batch, m, n, k = map(env.index, (*product.result.shape, product.a.shape[-1]))
    a, c, parts = _matrix(env, product.a), _matrix(env, product.result), _parts(product.result)
    b = packed_matrix(env.data(product.packed), k) if product.packed else _matrix(env, product.b)
    env.count_work(env.index(product.result.size + product.a.size + product.b.size))
    matmul(env.fn, a, b, c, m, n * parts, k * parts, batch=batch, accumulate=product.accumulates)


@intrinsic("pack")
def _pack(env: EmitEnv, statement: Intrinsic, b: LazyArray, packed: Buffer) -> None:
    k, n = map(env.index, b.shape)
    pack(env.fn, _matrix(env, b), n, k, env.data(packed))


def _matrix(env: EmitEnv, array: LazyArray) -> Matrix:
    """Complex numbers must lie densely along their rows, and count as twice as many real ones."""
    parts = _parts(array)
    *batch, row, column = (env.index(stride * parts) for stride in array.view.strides)
    return Matrix(address(env, array.view), row, column if parts == 1 else 1, tuple(batch))


def _parts(array: LazyArray) -> int:
    return 2 if array.dtype.kind == "c" else 1
