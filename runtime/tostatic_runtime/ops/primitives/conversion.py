"""Ops that change what a value is rather than what it holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import IntegerLimitError, in_64_bits
from ...ir import INT, ComplexRule, Cost, Descriptor, DType, Errors, Kind, Node, Op, Schema, Tracking, conform, sizes
from ...ir.descriptor import WEAK_DTYPES
from ...ir.schema import are_alike, is_dtype, is_kind, of_type, one_of, same_shapes


def _cast(x: Any, *, dtype: DType, kind: Kind, order: Any = "C") -> Any:
    if kind is Kind.WEAK and dtype == INT:
        x = in_64_bits(int(x))  # as strict as Python: NaN and infinity raise
    return conform(np.array(x, dtype) if type(x) in WEAK_DTYPES else np.asarray(x).astype(dtype, order), kind)


def _infer_cast(x: Descriptor, *, dtype: DType, kind: Kind, order: str = "C") -> Descriptor:
    if x.shape and kind is not Kind.ARRAY:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    keeps_value = x.known is not None and np.can_cast(x.dtype, dtype) and dtype.kind in "iu"
    return Descriptor(kind, dtype, x.shape, known=x.known if keeps_value else None)


def _cast_errors(node: Node) -> Errors:
    x, result = node.inputs[0].type, node.output.type
    if Kind.WEAK in (x.kind, result.kind) and result.dtype.kind in "iu" and not np.can_cast(x.dtype, result.dtype):
        too_large = IntegerLimitError if result.kind is Kind.WEAK else OverflowError
        return tuple(dict.fromkeys([too_large, *[OverflowError, ValueError] * (x.dtype.kind in "fc")]))
    return ()


# `astype`, and the way between kinds; always a copy. To or from a Python number, an integer that does not fit raises.
# The copy is in C order unless `order` is "K", which matters only to whether a reshape of it is a view.
cast = Op(
    "cast",
    _cast,
    _infer_cast,
    lambda wanted, g, out, x, **_: [g],
    raises=_cast_errors,
    rearranges=True,
    elementwise=True,
    cost=Cost.CHEAP,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("N", {"dtype": is_dtype, "kind": is_kind}, {"order": one_of("C", "F", "K", "A")}),
)

_MARK = Schema("N|l", {"tracking": of_type(Tracking)})

# Its operand with the given `tracking`, cut from the gradient of what came before.
detach = Op(
    "detach",
    lambda x, tracking: x,
    lambda x, tracking: x,
    lambda *_, **__: [None],
    on_complex=ComplexRule.REAL_SLOPES,
    schema=_MARK,
)

# Its operand as a value of its own with the given `tracking`. Gradients pass.
track = Op(
    "track",
    lambda x, tracking: x,
    lambda x, tracking: x,
    lambda wanted, g, *_, **__: [g],
    cost=Cost.FREE,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=_MARK,
)

# Its operand as a value that belongs to `device`, which is None for the CPU. Only programs have it.
transfer: Op = Op(
    "transfer",
    lambda x, device: x,
    lambda x, device: x,
    lambda wanted, g, out, x, **_: [transfer(g, device=x.type.device)],
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
)

# The data of `new` in the place of `old` in the gradient's graph: a write under `no_grad`.
overwrite = Op(
    "overwrite",
    lambda old, new: new,
    lambda old, new: new,
    lambda wanted, g, *_: [g, None],
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("NN", holds=are_alike, preconditions=same_shapes),
)


def _round_decimal(x: Any, digits: Any) -> Any:
    rounded = round(x, digits)
    return in_64_bits(rounded) if type(rounded) is int else rounded


def _rounding_errors(node: Node) -> Errors:
    x, digits = (value.type for value in node.inputs)
    if digits.known is not None and sizes.is_nonnegative(digits.known):
        return ()
    return (OverflowError if x.dtype.kind == "f" else IntegerLimitError,)


# Python's `round(x, digits)`, which rounds the exact decimal value where NumPy scales.
round_decimal = Op(
    "round_decimal",
    _round_decimal,
    lambda x, digits: x.but(),
    lambda wanted, g, *_: [g * 0, None],
    raises=_rounding_errors,
    schema=Schema("[bis][bis]"),
)

# Each gives the data of its last operand, and means something only to differentiation.
GRADIENT_MARKS = detach, track, overwrite
