"""Reductions, scans and matmul."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ....ir import INT, DType, Node, Shape, sizes
from .. import arithmetic, runtime, totals
from ..arithmetic import Operation
from ..arrays import Array, Uniform, applied
from ..elements import Cell, load, store
from ..extents import guess
from ..frame import Frame, Held
from ..matmul import Matrix, matmul
from ..schedule import Call
from ..values import Index, Value
from .broadcasting import broadcast, check, common_shape
from .registry import rule

_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_SMALLEST_PRODUCT = 128  # in multiplications: below this, calling a kernel costs more than the work


def binary(name: str, dtype: DType) -> Operation:
    found = arithmetic.operation(name, [dtype, dtype])
    assert found is not None
    return found


def _combiner(node: Node) -> str:
    return _COMBINERS[node.op.name.removeprefix("cum")]


def _can_combine(node: Node) -> bool:
    return arithmetic.operation(_combiner(node), [node.output.type.dtype] * 2) is not None


def reduced(frame: Frame, array: Array, axes: Sequence[int], combine: str) -> Array:
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape, dtype = tuple(array.shape[axis] for axis in kept), array.dtype
    identity = Array(shape, Uniform(totals.identity(frame.fn, combine, dtype), dtype))
    if array.size == 0:
        return identity
    if all(array.shape[axis] == 1 for axis in axes):
        return applied(binary(combine, dtype), dtype, identity, array.picked(shape, kept))
    result = frame.new_buffer(dtype, shape).whole()
    target = result.picked(array.shape, [kept.index(k) if k in kept else None for k in range(len(array.shape))])
    frame.write(target, array, "it is a reduction", combine)
    return result


def extreme(frame: Frame, array: Array, combine: str) -> Array:
    return reduced(frame, array, range(len(array.shape)), combine)


@contextlib.contextmanager
def each_index(frame: Frame, shape: Shape) -> Iterator[list[Value]]:
    """Plain loops in C order, for work that cannot be done in any other. The queue is run first."""
    frame.flush()
    runtime.spend(frame.heap, frame.extents.index(sizes.product(shape)))
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(frame.fn.range(0, frame.extents.index(dim))) for dim in shape]


@rule(*_COMBINERS, when=_can_combine)
def _reduce(frame: Frame, node: Node) -> Held:
    array, axes = frame.array(node.inputs[0]), node.attrs["axes"]
    check(frame, *(frame.extents.holds(array.shape[k] - 1) or frame.extents.value(array.shape[k]) > 0 for k in axes))
    return reduced(frame, array, axes, _combiner(node))


@rule(*(f"cum{name}" for name in _COMBINERS), when=_can_combine)
def _scan(frame: Frame, node: Node) -> Held:
    array, axis = frame.array(node.inputs[0]), node.attrs["axis"]
    dtype, result = array.dtype, frame.allocate(frame.new_buffer(array.dtype, array.shape)).whole()
    running = Cell(frame.fn, dtype)
    with each_index(frame, array.shape) as index:
        item = frame.element_at(array, *index)
        with frame.fn.if_else(index[axis].eq(0)) as otherwise:
            running.value = item
            otherwise()
            if axis < len(index) - 1:
                running.value = load(frame.address(result.sliced(axis, -1, array.shape[axis]).view, *index), dtype)
            running.value = binary(_combiner(node), dtype).emit(running.value, item)
        store(frame.address(result.view, *index), dtype, running.value)
    return result


@rule("nonzero")
def _nonzero(frame: Frame, node: Node) -> list[Held]:
    mask, fn = frame.stored(node.inputs[0], "it is counted and then searched"), frame.fn
    to_integer = arithmetic.conversion(mask.dtype, INT)
    assert to_integer is not None
    count = frame.element_at(extreme(frame, applied(to_integer, INT, mask), "add"))
    assert isinstance(count, Value)
    length = frame.extents.define(node.outputs[0].type.shape[0], frame.extents.name(count, is_length=True))
    results, found = [frame.allocate(frame.new_buffer(INT, (length,))).whole() for _ in node.outputs], fn.variable(0)
    with each_index(frame, mask.shape) as index:
        is_set = frame.element_at(mask, *index)
        assert isinstance(is_set, Value)
        with fn.when(is_set & (found.value < count)):  # Another thread could be changing an argument.
            for result, position in zip(results, index, strict=True):
                frame.address(result.view, found.value).store(position)
            found.value += 1
    return list(results)


@rule("matmul", when=lambda node: arithmetic.operation("multiply", [node.output.type.dtype] * 2))
def _matmul(frame: Frame, node: Node) -> Held:
    (*a_batch, m, k), (*b_batch, other_k, n) = (frame.array(value).shape for value in node.inputs)
    check(frame, frame.extents.equal(k, other_k))
    batch, dtype = common_shape(frame, [tuple(a_batch), tuple(b_batch)]), node.output.type.dtype
    # A product with a vector is bound by memory, and gains more from fusion than from a kernel.
    is_loop = dtype.kind != "f" or 1 in (m, n, k) or guess(m * n * k) < _SMALLEST_PRODUCT
    for value, repeats in zip(node.inputs, (n, m), strict=True):
        if repeats != 1 or not is_loop:
            frame.stored(value, "matmul reads each element many times")
    a, b = (frame.array(value) for value in node.inputs)
    a, b = broadcast(frame, a, (*batch, m, k)), broadcast(frame, b, (*batch, other_k, n))
    if is_loop:
        rank, shape = len(batch), (*batch, m, k, n)
        factors = a.picked(shape, [*range(rank + 2), None]), b.picked(shape, [*range(rank), None, rank, rank + 1])
        return reduced(frame, applied(binary("multiply", dtype), dtype, *factors), [rank + 1], "add")
    result = frame.new_buffer(dtype, (*batch, m, n)).whole()
    frame.enqueue(Call([a.buffer, b.buffer], result.buffer, lambda: _multiply(frame, a, b, result)))
    return result


def _multiply(frame: Frame, a: Array, b: Array, result: Array) -> None:
    def matrix(array: Array) -> Matrix:
        *batch, row, column = map(frame.extents.index, array.view.strides)
        return Matrix(frame.address(array.view), row, column, tuple(batch))

    shape: list[Index] = [frame.extents.index(dim) for dim in result.shape]
    runtime.spend(frame.heap, frame.extents.index(result.size + a.size))
    matmul(
        frame.fn, matrix(a), matrix(b), matrix(result), *shape[-2:], frame.extents.index(a.shape[-1]), batch=shape[:-2]
    )
    frame.unit.notes.append("kernel: matmul")
