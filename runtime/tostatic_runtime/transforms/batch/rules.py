"""Batching rules: for each op, how to run it on all the rows at once.

A rule takes the builder, the node and its operands, of which at least one is `Batched`. It gives the result with the
rows on its first axis, or raises `Unbatchable`. It must fail if the op fails for an active row, and only then.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import INTEGER_LIMIT, IntegerLimitError
from ...ir import FLOAT, Attrs, Kind, Node, Op
from ...ops.primitives import (
    conversion,
    fourier,
    indexing,
    linalg,
    lists,
    parts,
    reductions,
    shapes,
    signals,
    sorting,
    special,
)
from ...ops.primitives.conversion import cast
from ...ops.primitives.derivatives import cusp
from ...ops.primitives.effects import check, message_text
from ...ops.primitives.elementwise import power
from ...ops.primitives.generic import generic, is_ufunc_call
from .builder import BatchBuilder, Batched, Unbatchable, aligned

Rule = Callable[..., Any]
_RULES: dict[Op, Rule] = {}


def rule(*ops: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def rule_for(op: Op) -> Rule | None:
    return _RULES.get(op) or (_elementwise if op.elementwise else _along_axes if op.combiner else None)


def require_uniform(*operands: Any) -> None:
    if any(isinstance(x, Batched) for x in operands):
        raise Unbatchable


def without(attrs: Attrs, *names: str) -> Attrs:
    return {name: value for name, value in attrs.items() if name not in names}


def _elementwise(builder: BatchBuilder, node: Node, *operands: Any) -> Any:
    if node.op is power and node.output.type.dtype.kind == "i":
        operands = operands[0], builder.harmless(operands[1], 0)
    result = node.op(*(aligned(x, node.output.type.ndim) for x in operands), **without(node.attrs, "weak"))
    if IntegerLimitError in node.errors:
        # Where an int64 has wrapped round, it is at least 2 ** 64 from the true value, and a float is far nearer.
        roughly = node.op(*(cast(x, dtype=FLOAT, kind=Kind.ARRAY) for x in operands))
        builder.require(np.abs(roughly - result) < 2.0**63, IntegerLimitError, INTEGER_LIMIT)
    return result


@rule(cast)
def _cast(builder: BatchBuilder, node: Node, x: Any) -> Any:
    dtype = node.attrs["dtype"]
    if node.errors:
        builder.require(_fits(x, np.iinfo(dtype)), OverflowError, f"Python integer out of bounds for {dtype}")
    return cast(x, dtype=dtype, kind=Kind.ARRAY)


def _fits(x: Any, limits: Any) -> Any:
    if x.dtype.kind == "c":
        raise Unbatchable
    if x.dtype.kind == "f":
        whole = np.trunc(x.astype(FLOAT))
        return (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    own = np.iinfo(x.dtype)
    return (x >= x.dtype.type(max(limits.min, own.min))) & (x <= x.dtype.type(min(limits.max, own.max)))


@rule(generic)
def _generic(builder: BatchBuilder, node: Node, *operands: Any) -> Any:
    """A ufunc takes whole stacks. But its operands are not cast beforehand, and Python numbers promote otherwise."""
    template, ndim = node.attrs["template"], node.outputs[0].type.ndim
    kinds = {value.type.kind for value, x in zip(node.inputs, operands, strict=True) if isinstance(x, Batched)}
    if not is_ufunc_call(node.attrs["function"], template) or template[2][1:] or kinds & {Kind.WEAK, Kind.LIST}:
        raise Unbatchable
    results = tuple((Kind.ARRAY, dtype, (None,) * (ndim + 1)) for _, dtype, _ in node.attrs["results"])
    return generic(*(aligned(builder.harmless(x), ndim) for x in operands), **{**node.attrs, "results": results})


@rule(check)
def _check(builder: BatchBuilder, node: Node, holds: Any, *shown: Any) -> Any:
    builder.require(holds, node.attrs["error"], message_text(node))
    return ()


@rule(conversion.track, conversion.detach, conversion.transfer, conversion.overwrite)
@rule(parts.part_of, parts.with_part, shapes.contiguous, special.fresnel, cusp)
def _on_whole_stacks(builder: BatchBuilder, node: Node, *operands: Any) -> Any:
    """For an op that works element by element, but takes its shape from one operand."""
    ndim = max(value.type.ndim for value in node.inputs)
    return node.op(*(aligned(builder.stacked(x), ndim) for x in operands), **node.attrs)


def _next_axes(attrs: Attrs) -> Attrs:
    if "axes" in attrs:
        return {**attrs, "axes": tuple(axis + 1 for axis in attrs["axes"])}
    return {**attrs, "axis": attrs["axis"] + 1}


@rule(reductions.argmax, reductions.argmin, reductions.recurrence, sorting.sort, sorting.argsort, shapes.concatenate)
def _along_axes(builder: BatchBuilder, node: Node, *operands: Any) -> Any:
    return node.op(*map(builder.stacked, operands), **_next_axes(node.attrs))


@rule(shapes.size, sorting.partition, sorting.argpartition, signals.windows, fourier.fft)
def _along_axis_with_options(builder: BatchBuilder, node: Node, x: Any, *options: Any) -> Any:
    require_uniform(*options)
    return node.op(x, *options, **_next_axes(node.attrs))


@rule(reductions.norm)
def _norm(builder: BatchBuilder, node: Node, x: Any, divisor: Any) -> Any:
    if divisor.ndim:
        divisor = aligned(builder.stacked(divisor), node.output.type.ndim)
    return reductions.norm(builder.stacked(x), divisor, **_next_axes(node.attrs))


@rule(sorting.searchsorted)
def _searchsorted(builder: BatchBuilder, node: Node, edges: Any, x: Any) -> Any:
    require_uniform(edges)
    return sorting.searchsorted(edges, x, **node.attrs)


@rule(shapes.broadcast, shapes.reshape, shapes.sum_to)
def _to_shape(builder: BatchBuilder, node: Node, x: Any, *dims: Any) -> Any:
    require_uniform(*dims)
    return node.op(aligned(x, len(dims)) if node.op is shapes.broadcast else x, builder.count, *dims)


@rule(shapes.transpose)
def _transpose(builder: BatchBuilder, node: Node, x: Any) -> Any:
    return shapes.transpose(x, axes=(0, *_next_axes(node.attrs)["axes"]))


@rule(indexing.diagonal_of)
def _diagonal(builder: BatchBuilder, node: Node, x: Any) -> Any:
    return node.op(x, **node.attrs)


def _as_one_matrix(stack: Any, times: Callable[[Any], Any]) -> Any:
    """`times(stack)`, for a function that treats each row of a matrix on its own, as one call on all those rows."""
    *leading, width = stack.shape
    product = times(shapes.reshape(stack, math.prod(leading), width))
    return shapes.reshape(product, *leading, product.shape[1])


@rule(reductions.matmul)
def _matmul(builder: BatchBuilder, node: Node, a: Any, b: Any) -> Any:
    if b.ndim == 2:
        return _as_one_matrix(a, lambda rows: reductions.matmul(rows, b))
    if a.ndim == 2:
        return _as_one_matrix(b.mT, lambda rows: reductions.matmul(rows, a.mT)).mT
    return reductions.matmul(*(aligned(x, node.output.type.ndim) for x in (a, b)))


@rule(linalg.solve, linalg.solve_triangular, linalg.solve_banded)
def _solve(builder: BatchBuilder, node: Node, a: Any, b: Any) -> Any:
    if a.ndim == 2:  # it is factorised once
        return _as_one_matrix(b.mT, lambda rows: node.op(a, rows.mT, **node.attrs).mT).mT
    if node.op is not linalg.solve:  # only the latest releases of SciPy take stacks
        raise Unbatchable
    return _matrices(builder, node, a, b)


@rule(linalg.inv, linalg.cholesky, linalg.det, linalg.cofactors, linalg.slogdet, linalg.eigh, linalg.eigvalsh)
@rule(linalg.svd, linalg.svdvals, linalg.qr, linalg.as_pseudoinverse, linalg.expm)
def _matrices(builder: BatchBuilder, node: Node, *operands: Any) -> Any:
    ndim = max(value.type.ndim for value in node.inputs)
    stacks = (aligned(builder.harmless(builder.stacked(x)), ndim) for x in operands)
    return node.op(*stacks, **without(node.attrs, "scipy"))


@rule(lists.list_length, lists.list_has, lists.list_get, lists.list_drop, lists.list_put)
def _at_one_position(builder: BatchBuilder, node: Node, items: Any, *others: Any) -> Any:
    position, item = others[:1], others[1:]
    require_uniform(*position)
    return node.op(builder.stacked(items), *position, *map(builder.stacked, item))


def _swapped(x: Any) -> Any:
    return np.swapaxes(x, 0, 1)


@rule(lists.list_stack)
def _list_stack(builder: BatchBuilder, node: Node, items: Any) -> Any:
    return _swapped(lists.list_stack(items))


@rule(lists.list_concatenate, lists.list_sizes)
def _along_items(builder: BatchBuilder, node: Node, items: Any) -> Any:
    rows, first, *others = items.type.shape
    result = node.op(builder.each_item(items, _swapped, items.type.but(shape=(first, rows, *others))))
    return _swapped(result) if node.op.reads_elements else result
