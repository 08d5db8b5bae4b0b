"""Sorting, through the C functions that NumPy keeps for each dtype. So ties fall as they do in NumPy."""

from __future__ import annotations

from ....ir import Node
from ....ops.primitives.shapes import inverse_order
from .. import heap, runtime
from ..arrays import Array, positions
from ..frame import Frame, Held
from ..values import I32, PTR
from .reductions import each_index
from .registry import rule

# Where each function lies in a `PyArray_ArrFuncs`, in words.
_WORDS = {("sort", "quicksort"): 33, ("argsort", "quicksort"): 36, ("argsort", "stable"): 38}
_WHY = "it is sorted"


def _word(node: Node) -> int | None:
    return _WORDS.get((node.op.name, node.attrs.get("algorithm", "quicksort")))


def _function(node: Node) -> int:
    return runtime.dtype_function(node.inputs[0].type.dtype, word) if (word := _word(node)) else 0


@rule("sort", "argsort", when=_function)
def _sort(frame: Frame, node: Node) -> Held:
    operand, axis = frame.array(node.inputs[0]), node.attrs["axis"]
    last = len(operand.shape) - 1
    axes = (*range(axis), *range(axis + 1, last + 1), axis)
    rows = operand.transposed(axes)
    if node.op.name == "sort":
        arrays = [frame.copy(rows, _WHY)]
    else:
        order = frame.copy(positions(rows.shape, (*[0] * last, 1)), _WHY)
        arrays = [rows if rows.is_dense else frame.copy(rows, _WHY), order]
    _sort_rows(frame, node, arrays)
    return arrays[-1].transposed(inverse_order(axes))


def _sort_rows(frame: Frame, node: Node, arrays: list[Array]) -> None:
    fn, shape, name = frame.fn, arrays[0].shape, f"numpy.{arrays[0].dtype.name}.{_word(node)}"
    fn.module.imports[name], length = _function(node), frame.extents.value(shape[-1])
    frame.flush()
    with fn.when(length > 1), each_index(frame, shape[:-1]) as index:
        runtime.spend(frame.heap, length)
        status = fn.call(name, I32, *(frame.address(x.view, *index) for x in arrays), length, fn.constant(PTR, 0))
        with fn.when(status < 0, unlikely=True):  # It found no memory to work in.
            heap.abandon(frame.heap)
