"""Ops that order elements. `algorithm` is NumPy's `kind`, which decides the order of ties."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import BOOL, INT, ComplexRule, Op, Schema, array, computed
from ...ir.schema import AXIS, integers_after, is_text, one_of, or_none
from .indexing import SparseCotangent, along_axis, gather, scatter

_PARTITIONING = Schema("NN", AXIS, holds=integers_after(1))


def _sort_gradient(wanted: Any, g: Any, out: Any, x: Any, *, axis: int) -> list[Any]:
    order = argsort(x, axis=axis, algorithm="stable")
    return [SparseCotangent(x.shape, g, scatter, tuple(along_axis(x.shape, order, axis)), {})]


sort = Op(
    "sort",
    np.sort,
    lambda x, axis: array(x.dtype, x.shape),
    _sort_gradient,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("N", AXIS),
)

argsort = Op(
    "argsort",
    lambda x, axis, algorithm: np.argsort(x, axis, algorithm),
    lambda x, **_: array(INT, x.shape),
    schema=Schema("N", {**AXIS, "algorithm": or_none(is_text)}),
)

argpartition = Op(
    "argpartition",
    np.argpartition,
    lambda x, kth, axis: array(INT, x.shape),
    raises=lambda node: (ValueError,),
    schema=_PARTITIONING,
)


def _is_sorted(x: Any) -> Any:
    return np.all(x[1:] >= x[:-1])


# Whether a vector never falls. It is one op so that it can be moved out of a loop, whatever the vector's length.
is_sorted = Op("is_sorted", _is_sorted, lambda x: computed(BOOL, ()), decomposition=_is_sorted, schema=Schema("v"))

searchsorted = Op(
    "searchsorted",
    np.searchsorted,
    lambda edges, x, side: computed(INT, x.shape),
    schema=Schema("vN", {"side": one_of("left", "right")}),
)


def _partition_gradient(wanted: Any, g: Any, out: Any, x: Any, kth: Any, *, axis: int) -> list[Any]:
    """Sorted, the result and the operand line up."""
    order = along_axis(x.shape, argsort(out, axis=axis, algorithm="stable"), axis)
    return [*_sort_gradient(wanted, gather(g, *order), out, x, axis=axis), None]


partition = Op(
    "partition",
    np.partition,
    lambda x, kth, axis: array(x.dtype, x.shape),
    _partition_gradient,
    on_complex=ComplexRule.REAL_SLOPES,
    raises=lambda node: (ValueError,),
    schema=_PARTITIONING,
)
