"""`nonzero` and `searchsorted`, without the branches that their data would make the CPU mispredict."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....loops.ir.arrays import LazyArray
from ....loops.ir.expressions import Expr
from ....loops.ir.statements import Intrinsic
from ...llvm.builder import Variable
from ...llvm.indices import maximum, minimum
from ...llvm.values import BOOL, I64, U64, LLValue
from ...math.elements import part_type
from ..environment import EmitEnv
from ..expressions import address, noncomplex
from .registry import each_index, intrinsic

_WORD_BITS, _MANY_BITS = 64, 12
_BITS_OF_NIBBLES = [bit for nibble in range(16) for bit in sorted(range(4), key=lambda bit: ~nibble >> bit & 1)]


@intrinsic("nonzero")
def _nonzero(env: EmitEnv, statement: Intrinsic, mask: LazyArray, *results: LazyArray) -> None:
    fn, count, found = env.fn, env.value(results[0].shape[0]), env.fn.variable(0)

    def record(index: Sequence[LLValue], is_set: LLValue | bool) -> None:
        is_kept = (found.value < count) & is_set  # Another thread could be changing an argument.
        for result, position in zip(results, index, strict=True):
            # What is not kept is stored too, out of the way.
            fn.select(is_kept, address(env, result.view, found.value), env.scratch(1)).store(position)
        found.value += is_kept.cast(I64)

    def record_nibbles(row: Sequence[LLValue], start: LLValue, bits: LLValue) -> None:
        """Each stores four positions, and keeps as many as it has bits set."""
        fn.module.table("bits_of_nibbles", I64, _BITS_OF_NIBBLES)
        with fn.range(0, _WORD_BITS, 4) as first:
            nibble = (bits >> first & 15).cast(I64)
            columns = (fn.symbol("bits_of_nibbles", I64.pointer) + 4 * nibble).load(4) + (start + first)
            for result, position in zip(results, [*row, columns], strict=True):
                address(env, result.view, found.value).store(position.splat(4))
            found.value += fn.intrinsic("ctpop", nibble)

    env.count_work(env.index(mask.size))
    columns = env.index(mask.shape[-1])
    with each_index(env, mask.shape[:-1]) as row:
        with fn.range(0, columns & -_WORD_BITS, _WORD_BITS) as start:
            bits = fn.variable(address(env, mask.view, *row, start).load(_WORD_BITS).bitcast(U64))
            with fn.when((fn.intrinsic("ctpop", bits.value) > _MANY_BITS) & (found.value + _WORD_BITS <= count)):
                record_nibbles(row, start, bits.value)
                bits.value = 0
            with fn.loop() as leave_if:
                leave_if(bits.value.eq(0))
                record([*row, start + fn.call("llvm.cttz.i64", I64, bits.value, fn.constant(BOOL, 1))], True)
                bits.value &= bits.value - 1
        with fn.range(columns & -_WORD_BITS, columns) as column:
            record([*row, column], noncomplex(env, mask.expr, *row, column))


@intrinsic("searchsorted")
def _search(
    env: EmitEnv, _: Intrinsic, edges: LazyArray, items: LazyArray, result: LazyArray, is_sorted: Expr, side: str
) -> None:
    """Any search will do for edges that are known to be sorted, so those get a quicker one than NumPy's."""
    fn, count = env.fn, env.value(edges.shape[0])

    def precedes(a: LLValue, b: LLValue) -> LLValue:
        return _is_before(a, b) if side == "left" else ~_is_before(b, a)

    def edge(position: LLValue) -> LLValue:
        return noncomplex(env, edges.expr, position)

    is_known_sorted = noncomplex(env, is_sorted)
    with fn.when(is_known_sorted):
        place = fn.variable(0)
        with each_index(env, items.shape) as index:
            item = noncomplex(env, items.expr, *index)
            _bisect(place, count, lambda position: precedes(edge(position), item))
            address(env, result.view, *index).store(place.value)
    with fn.when(~is_known_sorted):
        _search_as_numpy(env, count, items, result, edge, precedes)


def _is_before(a: LLValue, b: LLValue) -> LLValue:
    return (a < b) | (b.ne(b) & a.eq(a))  # NaN sorts last.


def _search_as_numpy(
    env: EmitEnv,
    count: LLValue,
    items: LazyArray,
    result: LazyArray,
    edge: Callable[[LLValue], LLValue],
    precedes: Callable[[LLValue, LLValue], LLValue],
) -> None:
    """NumPy 2.4's bisection, step by step. Each item keeps one bound from the last, which shows on unsorted edges."""
    fn = env.fn
    low, high, last = fn.variable(0), fn.variable(count), fn.variable(fn.constant(part_type(items.dtype), 0))
    with each_index(env, items.shape) as index:
        item = noncomplex(env, items.expr, *index)
        rises, last.value = precedes(last.value, item), item  # for the first item, both ways give the whole range
        low.value, high.value = (
            fn.select(rises, low.value, 0),
            fn.select(rises, count, minimum(high.value + 1, count)),
        )
        with fn.loop() as leave_if:
            leave_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            above = -precedes(edge(middle), item).cast(I64)
            low.value += (middle + 1 - low.value) & above
            high.value = middle + ((high.value - middle) & above)
        address(env, result.view, *index).store(low.value)


def _bisect(place: Variable, count: LLValue, is_above: Callable[[LLValue], LLValue]) -> None:
    """Move `place` to the number of edges that an item is above. For items in order it is often there already."""
    fn, old = count.fn, place.value
    stays = (old.eq(0) | is_above(maximum(old - 1, 0))) & (old.eq(count) | ~is_above(minimum(old, count - 1)))
    with fn.when(~stays):
        low, length = fn.variable(0), fn.variable(count)
        with fn.loop() as leave_if:
            leave_if(length.value <= 1)
            half = length.value >> 1
            low.value += half & -is_above(low.value + half - 1).cast(I64)
            length.value -= half
        place.value = low.value + is_above(low.value).cast(I64)
