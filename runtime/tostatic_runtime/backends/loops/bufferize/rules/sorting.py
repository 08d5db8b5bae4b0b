"""Sorts and searches. A sort is NumPy's own C function, so ties fall as they do in NumPy."""

from __future__ import annotations

import numpy as np

from .....ir import INT, Node
from .....ops.primitives.indexing import nonzero
from .....ops.primitives.shapes import inverse_order
from .....ops.primitives.sorting import argsort, searchsorted, sort
from ...ir.arrays import LazyArray, strided
from ...ir.expressions import converted
from ...ir.statements import Intrinsic
from ...machine import Machine
from ..scope import BlockScope
from .reductions import reduce_all
from .registry import rule

_WHY = "it is sorted"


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
    scope.builder.append(Intrinsic("searchsorted", [edges, items, result], (), node.attrs, [result.buffer]))
    return result
