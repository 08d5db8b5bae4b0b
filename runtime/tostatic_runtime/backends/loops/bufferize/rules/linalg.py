"""LAPACK, through the inner loops of NumPy's own gufuncs. The results are NumPy's, without a call into Python."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from .....ir import BOOL, Dim, DType, Node
from .....ops.primitives import linalg
from ...ir.arrays import LazyArray
from ...ir.expressions import converted, equal, integer
from ...ir.statements import Body, CallHost, Conditional
from ..checks import check
from ..host import for_host
from ..scope import BlockScope
from .broadcasting import broadcast, common_shape
from .registry import rule

_WHY = "LAPACK needs it"


@rule(linalg.solve, linalg.inv, linalg.det, linalg.slogdet, linalg.cholesky, linalg.eigh, linalg.eigvalsh)
def _lapack(scope: BlockScope, node: Node) -> LazyArray | list[LazyArray]:
    gufunc, arguments = _gufunc(node), for_host(scope, node.inputs, _WHY)
    cores = [re.findall(r"\w", core) for core in re.findall(r"\(.*?\)", gufunc.signature)]
    operands = [_converted(scope.array(value), _doubled(value.type.dtype)) for value in node.inputs]
    lengths = _core_lengths(scope, operands, cores)
    batch = common_shape(scope, [x.shape[:-2] for x in operands])
    operands = [broadcast(scope, x if x.is_stored else scope.copy(x, _WHY), batch + x.shape[-2:]) for x in operands]
    results = [
        scope.new_array(_doubled(value.type.dtype), (*batch, *map(lengths.__getitem__, core)))
        for value, core in zip(node.outputs, cores[gufunc.nin :], strict=True)
    ]
    may_have_failed = scope.intrinsic(
        "gufunc",
        BOOL,
        *operands,
        *results,
        *map(integer, lengths.values()),
        options={"gufunc": gufunc},
        writes=[x.buffer for x in results],
    )
    with scope.inside(Body()) as for_its_error:
        scope.builder.append(CallHost(node, arguments, is_fallback=True))
    scope.builder.append(Conditional(may_have_failed, for_its_error, is_unlikely=True))
    results = [_converted(x, value.type.dtype) for x, value in zip(results, node.outputs, strict=True)]
    return results if node.op.many else results[0]


def _gufunc(node: Node) -> Any:
    is_lower = node.attrs.get("lower", True if node.op is linalg.cholesky else None)
    return getattr(_umath_linalg, node.op.name + {None: "", True: "_lo", False: "_up"}[is_lower])


def _doubled(dtype: DType) -> DType:
    """`np.linalg` computes in double precision, whatever it is given."""
    return np.result_type(dtype, np.float64)


def _converted(array: LazyArray, dtype: DType) -> LazyArray:
    return LazyArray(array.shape, converted(array.expr, dtype))


def _core_lengths(scope: BlockScope, operands: Sequence[LazyArray], cores: Sequence[Sequence[str]]) -> dict[str, Dim]:
    lengths: dict[str, Dim] = {}
    for operand, core in zip(operands, cores, strict=False):
        for name, dim in zip(core, operand.shape[-2:], strict=True):
            check(scope, equal(lengths.setdefault(name, dim), dim))
    return lengths
