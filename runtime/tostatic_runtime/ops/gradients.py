"""Calls an op's gradient rule, and does for every rule what all of them need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import GradientError
from ..ir import Attrs, DType, Kind, Op
from .conversion import cast
from .indexing import Patch, keep_axes
from .operand import kind_of
from .queries import dims_of, dtype_of, ndim_of, shape_of
from .reductions import sum_
from .shapes import filled, sum_to

__all__ = ["Patch", "add_gradient", "operand_gradients", "zeros_like"]


def zeros_like(x: Any) -> Any:
    return filled(0, dtype_of(x), shape_of(x))


def add_gradient(total: Any, contribution: Any) -> Any:
    """The dense sum of a total so far, which may be None, and one entry of `operand_gradients`."""
    if isinstance(contribution, Patch):
        return contribution.dense() if total is None else contribution.add_to(total)
    if total is None or contribution is None:
        return contribution if total is None else total
    return np.add(total, contribution)


def operand_gradients(
    op: Op, wanted: Sequence[bool], g: Any, out: Any, operands: Sequence[Any], attrs: Attrs
) -> list[Any]:
    """For each operand None, a `Patch`, or a value of its dtype and shape, given the gradient `g` of the result."""
    if op.gradient is None:
        raise GradientError(
            f"`{attrs.get('function', op.name)}` has no gradient.",
            "write it in functions that have one, give it one with `ts.custom_op`, or `.detach()` its arguments.",
        )
    results = out if op.many else [out]
    if any(dtype_of(x).kind == "c" for x in (*results, *(x for x, on in zip(operands, wanted, strict=True) if on))):
        raise GradientError(
            f"A gradient cannot pass through the complex numbers of `{op.name}`.",
            "compute with the real and imaginary parts as two real arrays, or `.detach()` what becomes complex.",
        )
    if not op.many and kind_of(g) is Kind.WEAK:
        g = _cast(g, dtype_of(out))  # or a rule would divide as Python does, and raise
    found = op.gradient(wanted, g, out, *operands, **attrs)
    return [
        _fitted(gradient, x, out if op.elementwise else gradient) if on and gradient is not None else None
        for gradient, x, on in zip(found, operands, wanted, strict=True)
    ]


def _cast(x: Any, dtype: DType) -> Any:
    return cast(x, dtype=dtype, kind=Kind.ARRAY if ndim_of(x) else Kind.SCALAR)


def _fitted(gradient: Any, x: Any, broadcast: Any) -> Any:
    if isinstance(gradient, Patch):
        return gradient
    if dims_of(broadcast) != dims_of(x):
        gradient = _unbroadcast(gradient, x)
    return gradient if dtype_of(gradient) == dtype_of(x) else _cast(gradient, dtype_of(x))


def _unbroadcast(gradient: Any, x: Any) -> Any:
    found, dims = dims_of(gradient), dims_of(x)
    added = len(found) - len(dims)
    stretched = tuple(k for k, dim in enumerate(dims) if dim == 1 and found[added + k] != 1)
    if added or stretched:
        gradient = keep_axes(sum_(gradient, axes=(*range(added), *(added + k for k in stretched))), stretched)
    return gradient if dims_of(gradient) == dims else sum_to(gradient, *shape_of(x))
