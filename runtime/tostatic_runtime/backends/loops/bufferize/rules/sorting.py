"""Sorts and searches. A sort is NumPy's own C function, so ties fall as they do in NumPy."""

from __future__ import annotations

import numpy as np

from .....ir import BOOL, INT, Node
from .....ops.primitives.indexing import nonzero
from .....ops.primitives.shapes import inverse_order
from .....ops.primitives.sorting import argsort, searchsorted, sort
from ...ir.arrays import LazyArray, strided
from ...ir.expressions import Uniform, all_of, apply, as_expr, converted, immediate
from ...ir.statements import Intrinsic
from ...machine import Machine
from ..scope import BlockScope
from .reductions import reduce_all
from .registry import rule

_WHY = "it is sorted"
_EDGES_PER_ITEM = 1024  # about as many can be tested for order in the time of one of NumPy's searches


def _routine(node: Node) -> str:
    return f"{node.op.name}_{node.attrs.get('algorithm', 'quicksort')}"


@rule(sort, argsort, when=lambda node, machine: machine.has_routine(_routine(node), node.inputs[0].type.dtype))
def _sort(scope: BlockScope, node: Node) -> LazyArray:
    operand, axis = scope.array(node.inputs[0]), node.attrs["axis"]
    last = len(operand.shape) - 1
    axes = (*range(axis), *range(axis + 1, last + 1), axis)
    rows = operand.transposed(axes)
    if node.op is sort:
        arrays = [scope.copy(rows, _WHY)]
    else:
        order = scope.copy(strided(None, rows.shape, (*[0] * last, 1)), _WHY)
        arrays = [rows if rows.is_dense else scope.copy(rows, _WHY), order]
    scope.builder.append(Intrinsic("sort_rows", arrays, (), {"routine": _routine(node)}, [arrays[-1].buffer]))
    return arrays[-1].transposed(inverse_order(axes))


@rule(nonzero)
def _nonzero(scope: BlockScope, node: Node) -> list[LazyArray]:
    mask = scope.materialize(node.inputs[0], "it is counted and then searched", dense=True)
    count = reduce_all(scope, LazyArray(mask.shape, converted(mask.expr, INT)), "add")
    length = scope.sizes.define(node.outputs[0].type.shape[0], scope.builder.dim(count, is_length=True))
    results = [scope.new_array(INT, (length,)) for _ in node.outputs]
    scope.builder.append(Intrinsic("nonzero", [mask, *results], writes=[x.buffer for x in results]))
    return results


def _can_search(node: Node, machine: Machine) -> bool:
    return node.inputs[0].type.ndim == 1 and all(value.type.dtype.char not in "eFD" for value in node.inputs)


@rule(searchsorted, when=_can_search)
def _search(scope: BlockScope, node: Node) -> LazyArray:
    arrays = scope.materialize(node.inputs[0], "it is searched"), scope.array(node.inputs[1])
    dtype, result = np.result_type(*(x.dtype for x in arrays)), scope.new_array(INT, arrays[1].shape)
    edges, items = (LazyArray(x.shape, converted(x.expr, dtype)) for x in arrays)
    arguments = [edges, items, result, _is_known_sorted(scope, edges, items)]
    scope.builder.append(Intrinsic("searchsorted", arguments, (), node.attrs, [result.buffer]))
    return result


def _is_known_sorted(scope: BlockScope, edges: LazyArray, items: LazyArray) -> Uniform:
    """Whether there are edges, and they never fall. It is tested only if there are enough items to pay for that."""
    builder, (count,) = scope.builder, edges.shape
    if not items.shape:
        return immediate(False, BOOL)
    is_tested = as_expr(all_of(apply("greater", count, 0), apply("less_equal", count, items.size * _EDGES_PER_ITEM)))
    pairs = builder.select(is_tested, count - 1, 0, is_length=True)
    rises = scope.mapped("less_equal", edges.sliced(0, 0, pairs), edges.sliced(0, 1, pairs), dtype=BOOL)
    return builder.let(as_expr(all_of(is_tested, reduce_all(scope, rises, "minimum"))))
