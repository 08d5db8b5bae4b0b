"""Reductions, scans and searches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ....ir import INT, DType, Node, Shape, sizes
from .. import arithmetic, runtime, totals
from ..arithmetic import Operation
from ..arrays import Array, Uniform, applied
from ..elements import Cell, load, part_type, store
from ..emit import Variable
from ..frame import Frame, Held
from ..values import BOOL, I64, U64, Value
from .broadcasting import check
from .registry import rule

_WORD_BITS, _MANY_BITS = 64, 12
_BITS_OF_NIBBLES = [bit for nibble in range(16) for bit in sorted(range(4), key=lambda bit: ~nibble >> bit & 1)]
_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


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
    mask, fn = frame.stored(node.inputs[0], "it is counted and then searched", dense=True), frame.fn
    to_integer = arithmetic.conversion(mask.dtype, INT)
    assert to_integer is not None
    count = frame.register_at(extreme(frame, applied(to_integer, INT, mask), "add"))
    length = frame.extents.define(node.outputs[0].type.shape[0], frame.extents.name(count, is_length=True))
    results, found = [frame.allocate(frame.new_buffer(INT, (length,))).whole() for _ in node.outputs], fn.variable(0)

    def record(index: Sequence[Value], is_set: Value | bool) -> None:
        is_kept = (found.value < count) & is_set  # Another thread could be changing an argument.
        for result, position in zip(results, index, strict=True):
            # What is not kept is stored too, out of the way: a branch on the mask would be mispredicted.
            fn.select(is_kept, frame.address(result.view, found.value), frame.unit.scratch).store(position)
        found.value += is_kept.cast(I64)

    def record_nibbles(row: Sequence[Value], start: Value, bits: Value) -> None:
        """Each stores four positions, and keeps as many as it has bits set."""
        fn.module.table("bits_of_nibbles", I64, _BITS_OF_NIBBLES)
        with fn.range(0, _WORD_BITS, 4) as first:
            nibble = (bits >> first & 15).cast(I64)
            columns = (fn.symbol("bits_of_nibbles", I64.pointer) + 4 * nibble).load(4) + (start + first)
            for result, position in zip(results, [*row, columns], strict=True):
                frame.address(result.view, found.value).store(position.splat(4))
            found.value += fn.intrinsic("ctpop", nibble)

    runtime.spend(frame.heap, frame.extents.index(mask.size))
    columns = frame.extents.index(mask.shape[-1])
    with each_index(frame, mask.shape[:-1]) as row:
        with fn.range(0, columns & -_WORD_BITS, _WORD_BITS) as start:
            bits = fn.variable(frame.address(mask.view, *row, start).load(_WORD_BITS).bitcast(U64))
            with fn.when((fn.intrinsic("ctpop", bits.value) > _MANY_BITS) & (found.value + _WORD_BITS <= count)):
                record_nibbles(row, start, bits.value)
                bits.value = 0
            with fn.loop() as leave_if:
                leave_if(bits.value.eq(0))
                record([*row, start + fn.call("llvm.cttz.i64", I64, bits.value, fn.constant(BOOL, 1))], True)
                bits.value &= bits.value - 1
        with fn.range(columns & -_WORD_BITS, columns) as column:
            record([*row, column], frame.register_at(mask, *row, column))
    return list(results)


def _can_search(node: Node) -> bool:
    return node.inputs[0].type.ndim == 1 and all(value.type.dtype.char not in "eFD" for value in node.inputs)


@rule("searchsorted", when=_can_search)
def _search(frame: Frame, node: Node) -> Held:
    fn, type = frame.fn, part_type(np.result_type(*(value.type.dtype for value in node.inputs)))
    edges, items = frame.stored(node.inputs[0], "it is searched"), frame.array(node.inputs[1])
    result = frame.allocate(frame.new_buffer(INT, items.shape), is_brief=not items.shape).whole()

    def is_before(a: Value, b: Value) -> Value:
        return (a < b) | (b.ne(b) & a.eq(a))  # NaN sorts last.

    count, place = frame.extents.value(edges.shape[0]), fn.variable(0)
    with each_index(frame, items.shape) as index:
        item = frame.register_at(items, *index).cast(type)

        def is_above(position: Value) -> Value:
            edge = frame.register_at(edges, position).cast(type)
            return is_before(edge, item) if node.attrs["side"] == "left" else ~is_before(item, edge)

        with fn.when(count > 0):
            _bisect(place, count, is_above)
        frame.address(result.view, *index).store(place.value)
    return result


def _bisect(place: Variable, count: Value, is_above: Callable[[Value], Value]) -> None:
    """Move `place` to the number of edges that an item is above. For items in order it is often there already."""
    fn, old = count.fn, place.value
    stays = (old.eq(0) | is_above(fn.maximum(old - 1, 0))) & (old.eq(count) | ~is_above(fn.minimum(old, count - 1)))
    with fn.when(~stays):
        low, length = fn.variable(0), fn.variable(count)
        with fn.loop() as leave_if:
            leave_if(length.value <= 1)
            half = length.value >> 1
            low.value += half & -is_above(low.value + half - 1).cast(I64)  # A branch would be mispredicted.
            length.value -= half
        place.value = low.value + is_above(low.value).cast(I64)
