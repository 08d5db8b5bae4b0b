"""Tensor arrays. A change is made in place if the list has no other reference, and else to a copy of its slots."""

from __future__ import annotations

from .....ir import sizes
from ....loops.ir.arrays import LazyArray
from ....loops.ir.expressions import Buffer, Expr, Scalar
from ....loops.ir.statements import Intrinsic, Reference
from ...llvm.values import I64, PTR, U64, Index, LLValue
from ...math.elements import Element, load, store, typed
from ...runtime import heap
from ...runtime.context import WORDS, words
from ...runtime.heap import CAPACITY, HEADER, ITEM_STRIDE, LENGTH, REFERENCES
from ...runtime.lists import slot_words
from ..environment import EmitEnv
from ..expressions import address, byte_count, element, noncomplex
from ..passing import bind_block
from .registry import intrinsic

_FIRST_SLOTS = 16


def _stride(items: Buffer) -> int:
    return slot_words(items.dtype, items.item_rank or 0)


def _slot(block: LLValue, items: Buffer, position: Index) -> LLValue:
    return block + HEADER + position * _stride(items)


def _within(block: LLValue, position: LLValue) -> LLValue:
    return position.cast(U64) < block[LENGTH].cast(U64)


def _result(statement: Intrinsic) -> Reference:
    (result,) = statement.results
    assert isinstance(result, Reference)
    return result


def _reach(env: EmitEnv, block: LLValue, items: Buffer, position: LLValue) -> LLValue:
    return env.require_block(env.fn.call("tostatic.list_reach", WORDS, env.context, block, position, _stride(items)))


@intrinsic("list_new")
def _new(env: EmitEnv, statement: Intrinsic) -> None:
    items = _result(statement).buffer
    block = env.require_block(heap.allocate(env.context, 8 * _stride(items) * _FIRST_SLOTS))
    block[LENGTH], block[ITEM_STRIDE] = 0, _stride(items) if items.item_rank else 0
    bind_block(env, items, block)


@intrinsic("list_length")
def _length(env: EmitEnv, statement: Intrinsic, items: Buffer) -> list[Element]:
    return [env.block(items)[LENGTH]]


@intrinsic("list_has")
def _has(env: EmitEnv, statement: Intrinsic, items: Buffer, where: Expr) -> list[Element]:
    block, position, found = env.block(items), noncomplex(env, where), env.fn.variable(False)
    with env.fn.when(_within(block, position)):
        found.value = _slot(block, items, position)[0].ne(0)
    return [found.value]


@intrinsic("list_get")
def _get(env: EmitEnv, statement: Intrinsic, items: Buffer, where: Expr) -> list[Element] | None:
    slot = _slot(env.block(items), items, noncomplex(env, where))
    if isinstance(statement.results[0], Scalar):
        return [load(typed(slot + 1, items.dtype), items.dtype)]
    for axis, length in _result(statement).lengths.items():
        env.bind(length.atom, slot[1 + axis])
    heap.retain(item := words(slot[0]))
    bind_block(env, _result(statement).buffer, item)
    return None


@intrinsic("list_put")
def _put(env: EmitEnv, statement: Intrinsic, items: Buffer, where: Expr, item: LazyArray | Expr) -> None:
    fn, block, position = env.fn, env.block(items), noncomplex(env, where)
    first_word = _item_block(env, item).cast(I64) if isinstance(item, LazyArray) else 1
    result, has_room = fn.variable(block), 8 * _stride(items) * (position + 1) <= block[CAPACITY]
    with fn.if_else(block[REFERENCES].eq(1) & position.eq(block[LENGTH]) & has_room, likely=True) as otherwise:
        block[LENGTH] = position + 1
        otherwise()
        result.value = _reach(env, block, items, position)
    slot = _slot(result.value, items, position)
    slot[0] = first_word
    if isinstance(item, LazyArray):
        for axis, dim in enumerate(item.shape):
            slot[1 + axis] = env.index(dim)
    else:
        store(typed(slot + 1, items.dtype), items.dtype, element(env, item))
    bind_block(env, _result(statement).buffer, result.value)


def _item_block(env: EmitEnv, item: LazyArray) -> LLValue:
    contents = env.block(item.buffer), address(env, item.view), byte_count(env, item)
    return env.require_block(env.fn.call("tostatic.list_item", WORDS, env.context, *contents))


@intrinsic("list_drop")
def _drop(env: EmitEnv, statement: Intrinsic, items: Buffer, where: Expr) -> None:
    fn, block, position = env.fn, env.block(items), noncomplex(env, where)
    result, length = fn.variable(block), block[LENGTH]
    with fn.when(_within(block, position)):
        result.value = _reach(env, block, items, position)
        result.value[LENGTH] = fn.select(position.eq(length - 1), position, length)
    bind_block(env, _result(statement).buffer, result.value)


@intrinsic("list_sizes")
def _sizes(env: EmitEnv, statement: Intrinsic, items: Buffer, result: LazyArray) -> None:
    block = env.block(items)
    with env.fn.range(0, block[LENGTH]) as position:
        slot = _slot(block, items, position)
        address(env, result.view, position).store(env.fn.select(slot[0].eq(0), 0, slot[1]))


@intrinsic("list_joined_shape")
def _joined_shape(env: EmitEnv, statement: Intrinsic, items: Buffer, concatenates: bool) -> list[Element]:
    """Gives whether there are items and they fit, and if so the shape of the result."""
    fn, block, shared_axes = env.fn, env.block(items), range(concatenates, items.item_rank or 0)
    count, first = block[LENGTH], _slot(block, items, 0)
    fits, lengths = fn.variable(count > 0), [fn.variable(0) for _ in range(1 + len(shared_axes))]
    with fn.range(0, count) as position:
        slot = _slot(block, items, position)
        fits.value &= slot[0].ne(0)
        lengths[0].value += slot[1] if concatenates else 1
        for axis, length in zip(shared_axes, lengths[1:], strict=True):
            length.value = first[1 + axis]
            fits.value &= slot[1 + axis].eq(length.value)
    return [fits.value, *(length.value for length in lengths)]


@intrinsic("list_join")
def _join(env: EmitEnv, statement: Intrinsic, items: Buffer, result: LazyArray, concatenates: bool) -> None:
    env.count_work(env.index(result.size))
    block, end = env.block(items), env.fn.variable(address(env, result.view).cast(PTR))
    row_bytes = env.index(sizes.product(result.shape[1:]) * result.dtype.itemsize)
    with env.fn.range(0, block[LENGTH]) as position:
        slot = _slot(block, items, position)
        size = slot[1] * row_bytes if concatenates else row_bytes
        heap.copy_bytes(end.value, heap.data_of(words(slot[0])) if items.item_rank else slot + 1, size)
        end.value += size
