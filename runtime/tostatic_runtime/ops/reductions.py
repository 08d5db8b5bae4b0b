"""Reductions, scans and matmul. Axes are non-negative and sorted; a reduction keeps its operand's dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir import INT, Descriptor, Errors, Node, Op, Shape, array, computed, sizes
from .shapes import broadcast_shapes, broadcasts_statically, value_error_unless


def _without(x: Descriptor, axes: tuple[int, ...]) -> Shape:
    if list(axes) != sorted(set(axes) & set(range(x.ndim))):
        raise ValueError(f"axes {axes} do not fit an array of dimension {x.ndim}")
    return tuple(dim for k, dim in enumerate(x.shape) if k not in axes)


def _empty_errors(node: Node, axes: tuple[int, ...]) -> Errors:
    shape = node.inputs[0].type.shape
    return value_error_unless(all(isinstance(shape[k], int) and shape[k] != 0 for k in axes))


def _reduction(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    return Op(
        name,
        lambda x, axes: ufunc.reduce(x, axis=axes, dtype=x.dtype),
        lambda x, axes: computed(x.dtype, _without(x, axes)),
        raises=lambda node: _empty_errors(node, node.attrs["axes"]) if ufunc.identity is None else (),
        **fields,
    )


# On booleans, `sum` is `any` and `prod` is `all`.
sum_ = _reduction("sum", np.add)
prod = _reduction("prod", np.multiply)
max_ = _reduction("max", np.maximum)
min_ = _reduction("min", np.minimum)


def _position(name: str) -> Op:
    return Op(
        name,
        getattr(np, name),
        lambda x, axis: computed(INT, _without(x, (axis,))),
        raises=lambda node: _empty_errors(node, (node.attrs["axis"],)),
    )


argmax, argmin = _position("argmax"), _position("argmin")

cumsum = Op("cumsum", lambda x, axis: np.cumsum(x, axis, x.dtype), lambda x, axis: array(x.dtype, x.shape))


def _infer_matmul(a: Descriptor, b: Descriptor) -> Descriptor:
    if min(a.ndim, b.ndim) < 2 or sizes.same(a.shape[-1], b.shape[-2]) is False:
        raise ValueError(f"matmul: Input operand 1 has a mismatch in its core dimension: {a.shape} and {b.shape}")
    return array(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


def _matmul_errors(node: Node) -> Errors:
    (a, b), batch = (x.type.shape for x in node.inputs), node.output.type.shape[:-2]
    return value_error_unless(a[-1] == b[-2] and all(broadcasts_statically(x[:-2], batch) for x in (a, b)))


# Both operands have two axes or more; the leading ones broadcast.
matmul = Op(
    "matmul",
    np.matmul,
    _infer_matmul,
    raises=_matmul_errors,
    operand_dtypes=lambda a, b: [np.result_type(a.dtype, b.dtype)] * 2,
)
