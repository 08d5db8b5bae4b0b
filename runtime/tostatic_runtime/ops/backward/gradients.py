"""Calls an op's gradient rule, and does for every rule what all of them need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import GradientError
from ...ir import Attrs, ComplexRule, DType, Kind, Op
from ..operands.operand import kind_of
from ..operands.queries import PLAIN, dims_of, dtype_of, is_complex, ndim_of, shape_of
from ..primitives.conversion import cast
from ..primitives.indexing import SparseCotangent, keep_axes
from ..primitives.parts import conjugated
from ..primitives.reductions import sum_
from ..primitives.shapes import filled, sum_to

__all__ = ["SparseCotangent", "add_gradient", "operand_gradients", "unbroadcast", "zeros_like"]

_CURE = "write it in functions that have one, give it one with `ts.custom_op`, or use `ts.stop_gradient`."


def zeros_like(x: Any) -> Any:
    return filled(0, dtype_of(x), shape_of(x))


def add_gradient(total: Any, contribution: Any) -> Any:
    """The dense sum of a total so far, which may be None, and one entry of `operand_gradients`."""
    if isinstance(contribution, SparseCotangent):
        return contribution.dense() if total is None else contribution.add_to(total)
    if total is None or contribution is None:
        return contribution if total is None else total
    return np.add(total, contribution)


def operand_gradients(
    op: Op,
    wanted: Sequence[bool],
    g: Any,
    out: Any,
    operands: Sequence[Any],
    attrs: Attrs,
    adjust: Callable[[int, Any], Any] | None = None,
) -> list[Any]:
    """For each operand None, a `SparseCotangent`, or a value of its dtype and shape, from the result's gradient `g`.

    The gradient of a complex number is `d/dre + 1j * d/dim`. For `y = f(x)` with a complex derivative that makes it
    `conj(f'(x)) * g`, which is `conj(rule(conj(g)))`; a real operand takes the real part.

    `adjust(position, gradient)` may replace what the rule gives, before broadcasting is undone.
    """
    if op.gradient is None:
        raise GradientError(f"`{op.label(attrs)}` has no gradient.", _CURE)
    if not (op.many or isinstance(g, PLAIN)) and kind_of(g) is Kind.WEAK:
        g = _cast(g, dtype_of(out))  # or a rule would divide as Python does, and raise
    conjugates = _meets_complex(op, wanted, out, operands) and ComplexRule.ADJOINT not in op.on_complex
    if conjugates:
        if not op.on_complex:
            raise GradientError(f"`{op.label(attrs)}` has no gradient for complex numbers.", _CURE)
        g = tuple(map(conjugated, g)) if op.many else conjugated(g)
    fitted: list[Any] = []
    for gradient, x, on in zip(op.gradient(wanted, g, out, *operands, **attrs), operands, wanted, strict=True):
        if on:
            gradient = adjust(len(fitted), gradient) if adjust else gradient
            gradient = _fitted(gradient, x, out if op.elementwise else gradient)
        fitted.append((conjugated(gradient) if conjugates else gradient) if on else None)
    return fitted


def _meets_complex(op: Op, wanted: Sequence[bool], out: Any, operands: Sequence[Any]) -> bool:
    return any(map(is_complex, (*(out if op.many else (out,)), *itertools.compress(operands, wanted))))


def _cast(x: Any, dtype: DType) -> Any:
    return cast(x, dtype=dtype, kind=Kind.ARRAY if ndim_of(x) else Kind.SCALAR)


def _fitted(gradient: Any, x: Any, broadcast: Any) -> Any:
    if gradient is None or type(gradient) is SparseCotangent:
        return gradient
    if type(gradient) is type(x) is np.ndarray and broadcast.shape == x.shape and gradient.dtype == x.dtype:
        return gradient
    if kind_of(x) is Kind.LIST:
        return gradient
    is_broadcast = dims_of(broadcast) != dims_of(x)
    if is_complex(gradient) and not is_complex(x):
        gradient = _cast(gradient.real, dtype_of(x))
    if is_broadcast:
        gradient = unbroadcast(gradient, x)
    return gradient if dtype_of(gradient) == dtype_of(x) else _cast(gradient, dtype_of(x))


def unbroadcast(gradient: Any, x: Any) -> Any:
    """The sum over the axes along which `x` was broadcast."""
    found, dims = dims_of(gradient), dims_of(x)
    if found == dims:
        return gradient
    added = len(found) - len(dims)
    stretched = tuple(k for k, dim in enumerate(dims) if dim == 1 and found[added + k] != 1)
    if added or stretched:
        gradient = keep_axes(sum_(gradient, axes=(*range(added), *(added + k for k in stretched))), stretched)
    return gradient if dims_of(gradient) == dims else sum_to(gradient, *shape_of(x))
