"""Local rewrites. Each gives a replacement for a node's one result, or None.

Every one keeps NumPy's answer for NaN, signed zero, overflow and empty arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import BOOL, INT, Kind, Node, Op, Value
from ..ops.primitives.conversion import GRADIENT_MARKS, cast
from ..ops.primitives.derivatives import cusp
from ..ops.primitives.elementwise import (
    COMPARISONS,
    UFUNCS,
    add,
    divide,
    floor_divide,
    multiply,
    negative,
    power,
    subtract,
)
from ..ops.primitives.indexing import ALL, assigns_to_source_of, index, update
from ..ops.primitives.linalg import as_pseudoinverse
from ..ops.primitives.memory import gradient_budget, over_budget
from ..ops.primitives.shapes import broadcast, reshape, size, sum_to, transpose

Rule = Callable[[Node], Any]
REWRITES: dict[Op, list[Rule]] = {}


def rewrite(*ops: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            REWRITES.setdefault(op, []).append(rule)
        return rule

    return register


def _if_alike(value: Value, node: Node) -> Value | None:
    """`value`, if it can stand for the node's result with no cast or broadcast."""
    a, b = value.type, node.output.type
    return value if (a.kind, a.dtype, a.shape) == (b.kind, b.dtype, b.shape) else None


def _is_number(value: Value, number: float) -> bool:
    return value.constant is not None and not value.type.shape and bool(value.constant == number)


def _made_by(value: Value, op: Op) -> Node | None:
    return value.producer if value.producer and value.producer.op is op else None


@rewrite(gradient_budget)
def take_budget_of_this_process(node: Node) -> Any:
    return gradient_budget.kernel(**node.attrs)


@rewrite(*GRADIENT_MARKS, over_budget, as_pseudoinverse)
def forget_gradient_marks(node: Node) -> Value:
    return node.inputs[-1]


@rewrite(cusp)
def forget_cusp(node: Node) -> Value:
    return node.inputs[0]


@rewrite(cast, reshape, broadcast, sum_to)
def skip_when_nothing_changes(node: Node) -> Value | None:
    return _if_alike(node.inputs[0], node)


@rewrite(cast)
def merge_changes_of_kind(node: Node) -> Any:
    inner = _made_by(node.inputs[0], cast)
    if inner and inner.inputs[0].type.dtype == inner.output.type.dtype == node.output.type.dtype:
        return _if_alike(inner.inputs[0], node) or cast(inner.inputs[0], **node.attrs)
    return None


@rewrite(index)
def skip_index_of_everything(node: Node) -> Value | None:
    return _if_alike(node.inputs[0], node) if all(entry == ALL for entry in node.attrs["key"]) else None


@rewrite(update)
def skip_update_of_everything(node: Node) -> Value | None:
    whole = all(entry == ALL for entry in node.attrs["key"]) and not node.attrs.get("add")
    return _if_alike(node.inputs[1], node) if whole else None


@rewrite(update)
def skip_write_of_what_was_just_written(node: Node) -> Value | None:
    """`a[i] += b` writes through the view `a[i]`, and then assigns that view to `a[i]`."""
    base, new = node.inputs[:2]
    return base if assigns_to_source_of(node, new) else None


@rewrite(transpose)
def merge_transposes(node: Node) -> Any:
    axes, inner = node.attrs["axes"], _made_by(node.inputs[0], transpose)
    if inner:
        return transpose(inner.inputs[0], axes=tuple(inner.attrs["axes"][axis] for axis in axes))
    return _if_alike(node.inputs[0], node) if list(axes) == sorted(axes) else None


@rewrite(multiply, divide, power)
def skip_one(node: Node) -> Value | None:
    a, b = node.inputs
    if node.output.type.dtype.kind == "c":
        return None
    if _is_number(b, 1):
        return _if_alike(a, node)
    return _if_alike(b, node) if node.op is multiply and _is_number(a, 1) else None


@rewrite(add, subtract)
def skip_integer_zero(node: Node) -> Value | None:
    a, b = node.inputs
    if node.output.type.dtype.kind not in "iu":
        return None
    if _is_number(b, 0):
        return _if_alike(a, node)
    return _if_alike(b, node) if node.op is add and _is_number(a, 0) else None


@rewrite(negative)
def cancel_double_negation(node: Node) -> Value | None:
    inner = _made_by(node.inputs[0], negative)
    return _if_alike(inner.inputs[0], node) if inner else None


@rewrite(UFUNCS[np.conjugate])
def skip_conjugate_of_real_numbers(node: Node) -> Value | None:
    return None if node.output.type.dtype.kind == "c" else _if_alike(node.inputs[0], node)


@rewrite(*(UFUNCS[ufunc] for ufunc in COMPARISONS))
def compare_without_widening(node: Node) -> Any:
    """Integers are cast to int64 to meet a Python int, which costs vector lanes and is needless if that fits them."""
    for order in (1, -1):
        array, number = node.inputs[::order]
        widening = _made_by(array, cast)
        if widening and array.type.shape and array.type.dtype == INT and isinstance(number.type.known, int):
            dtype = widening.inputs[0].type.dtype
            is_narrow = dtype.kind in "iu" and dtype.itemsize < INT.itemsize
            if is_narrow and np.iinfo(dtype).min <= number.type.known <= np.iinfo(dtype).max:
                return node.op(*[widening.inputs[0], dtype.type(number.type.known)][::order])
    return None


@rewrite(UFUNCS[np.bitwise_or], UFUNCS[np.bitwise_and], UFUNCS[np.logical_or], UFUNCS[np.logical_and])
def simplify_logic(node: Node) -> Value | None:
    if node.inputs[0].type.dtype != BOOL:
        return None
    neutral = node.op in (UFUNCS[np.bitwise_and], UFUNCS[np.logical_and])
    for a, b in (node.inputs, node.inputs[::-1]):
        if a is b or _is_number(b, neutral):
            return _if_alike(a, node)
        if _is_number(b, not neutral):
            return _if_alike(b, node)
    return None


@rewrite(size, add, subtract, multiply, floor_divide)
def use_known_integer(node: Node) -> Any:
    type = node.output.type
    if not isinstance(type.known, int) or node.errors:
        return None
    return type.known if type.kind is Kind.WEAK else np.int64(type.known)
