"""Tensor arrays. A change is made in place if the list has no other reference, and else to a copy of its slots."""

from __future__ import annotations

from .... import ir
from ....ir import INT, Descriptor, Node, Shape, sizes
from .. import boundary, runtime
from .. import heap as memory
from ..arrays import Buffer
from ..elements import load, store, typed
from ..frame import Frame, Held
from ..heap import CAPACITY, HEADER, ITEM_STRIDE, LENGTH, REFERENCES, WORDS, words
from ..slots import slot_words
from ..values import PTR, U64, Index, Value
from .registry import rule

_FIRST_SLOTS = 16


def _buffer(frame: Frame, value: ir.Value) -> Buffer:
    held = frame.values[value]
    assert isinstance(held, Buffer)
    return held


def _block(frame: Frame, value: ir.Value) -> Value:
    block = _buffer(frame, value).block
    assert block is not None
    return block


def _slot(block: Value, type: Descriptor, position: Index) -> Value:
    return block + HEADER + position * slot_words(type)


def _within(block: Value, position: Value) -> Value:
    return position.cast(U64) < block[LENGTH].cast(U64)


def _adopted(frame: Frame, node: Node, block: Value) -> Held:
    return frame.adopt(node.output.type.dtype, (), block, exclusive=False)


@rule("list_new")
def _new(frame: Frame, node: Node) -> Held:
    type = node.output.type
    block = memory.allocate(frame.heap, 8 * slot_words(type) * _FIRST_SLOTS)
    block[LENGTH], block[ITEM_STRIDE] = 0, slot_words(type) if type.ndim else 0
    return _adopted(frame, node, block)


@rule("list_length")
def _length(frame: Frame, node: Node) -> Held:
    length, known = _block(frame, node.inputs[0])[LENGTH], node.output.type.known
    assert known is not None
    frame.extents.define(known, frame.extents.name(length, is_length=True))
    return length


@rule("list_has")
def _has(frame: Frame, node: Node) -> Value:
    block, position = _block(frame, node.inputs[0]), frame.register(node.inputs[1])
    found = frame.fn.variable(False)
    with frame.fn.when(_within(block, position)):
        found.value = _slot(block, node.inputs[0].type, position)[0].ne(0)
    return found.value


@rule("list_get")
def _get(frame: Frame, node: Node) -> Held:
    if node.errors:
        boundary.require(frame, _has(frame, node))
    type = node.output.type
    slot = _slot(_block(frame, node.inputs[0]), type, frame.register(node.inputs[1]))
    if not type.shape:
        return load(typed(slot + 1, type.dtype), type.dtype)
    shape, item = _shape_in(frame, slot, type.shape), words(slot[0])
    memory.retain(item)
    return frame.adopt(type.dtype, shape, item, exclusive=False).whole()


def _shape_in(frame: Frame, slot: Value, described: Shape) -> Shape:
    extents = frame.extents
    return tuple(extents.define(dim, extents.name(slot[1 + k], is_length=True)) for k, dim in enumerate(described))


@rule("list_put")
def _put(frame: Frame, node: Node) -> Held:
    fn, (items, where, item), type = frame.fn, node.inputs, node.output.type
    position = frame.register(where)
    if node.checked and not frame.extents.holds(frame.dim(where)):
        boundary.require(frame, position >= 0)
    first_word = _item_block(frame, item).cast(U64) if type.shape else 1
    block, stride = frame.take(_buffer(frame, items))[0], slot_words(type)
    result = fn.variable(block)
    appends = block[REFERENCES].eq(1) & position.eq(block[LENGTH]) & (8 * stride * (position + 1) <= block[CAPACITY])
    with fn.if_else(appends, likely=True) as otherwise:
        block[LENGTH] = position + 1
        otherwise()
        result.value = fn.call("tostatic.list_reach", WORDS, frame.heap, block, position, stride)
    slot = _slot(result.value, type, position)
    slot[0] = first_word
    for axis, dim in enumerate(frame.array(item).shape):
        slot[1 + axis] = frame.extents.index(dim)
    if not type.shape:
        store(typed(slot + 1, type.dtype), type.dtype, frame.element(item))
    return _adopted(frame, node, result.value)


def _item_block(frame: Frame, item: ir.Value) -> Value:
    array = frame.stored(item, "it goes into a list", dense=True)
    frame.wait_for(array.buffers)
    frame.share(array.buffer)
    block = memory.foreign_block(frame.fn) if array.buffer.block is None else array.buffer.block
    return frame.fn.call(
        "tostatic.list_item", WORDS, frame.heap, block, frame.address(array.view), frame.byte_count(array)
    )


@rule("list_drop")
def _drop(frame: Frame, node: Node) -> Held:
    fn, position = frame.fn, frame.register(node.inputs[1])
    block = frame.take(_buffer(frame, node.inputs[0]))[0]
    result, length = fn.variable(block), block[LENGTH]
    with fn.when(_within(block, position)):
        result.value = fn.call("tostatic.list_reach", WORDS, frame.heap, block, position, slot_words(node.output.type))
        result.value[LENGTH] = fn.select(position.eq(length - 1), position, length)
    return _adopted(frame, node, result.value)


@rule("list_sizes")
def _sizes(frame: Frame, node: Node) -> Held:
    block = _block(frame, node.inputs[0])
    length = frame.extents.define(node.output.type.shape[0], frame.extents.name(block[LENGTH], is_length=True))
    result = frame.allocate(frame.new_buffer(INT, (length,))).whole()
    with frame.fn.range(0, block[LENGTH]) as position:
        slot = _slot(block, node.inputs[0].type, position)
        frame.address(result.view, position).store(frame.fn.select(slot[0].eq(0), 0, slot[1]))
    return result


@rule("list_stack", "list_concatenate")
def _join(frame: Frame, node: Node) -> Held:
    fn, extents, type, described = frame.fn, frame.extents, node.inputs[0].type, node.output.type.shape
    block, free = _block(frame, node.inputs[0]), int(node.op.name == "list_concatenate")
    count, first = block[LENGTH], _slot(block, type, 0)
    fits, length = fn.variable(count > 0), fn.variable(0)
    with fn.range(0, count) as position:
        slot = _slot(block, type, position)
        fits.value &= slot[0].ne(0)
        for axis in range(free, type.ndim):
            fits.value &= slot[1 + axis].eq(first[1 + axis])
        length.value += slot[1] if free else 1
    with fn.when(~fits.value, unlikely=True):
        boundary.invoke(frame, node)
        memory.abandon(frame.heap)
    rest = _shape_in(frame, first + free, described[1:])
    shape = (extents.define(described[0], extents.name(length.value, is_length=True)), *rest)
    result = frame.allocate(frame.new_buffer(type.dtype, shape))
    assert result.data is not None
    runtime.spend(frame.heap, extents.index(result.size))
    end, row_bytes = fn.variable(result.data.cast(PTR)), extents.index(sizes.product(rest) * type.dtype.itemsize)
    with fn.range(0, count) as position:
        slot = _slot(block, type, position)
        size = slot[1] * row_bytes if free else row_bytes
        memory.copy_bytes(end.value, memory.data_of(words(slot[0])) if type.shape else slot + 1, size)
        end.value += size
    return result.whole()
