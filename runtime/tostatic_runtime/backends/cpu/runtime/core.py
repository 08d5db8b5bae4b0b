"""The routines that every program needs. An adapter defines them in its own module."""

from __future__ import annotations

from ..llvm.builder import COLD, LLFunction, LLModule
from ..llvm.values import I64, LLValue
from . import heap
from .context import BUDGET, ERROR_RECORD, GENERATOR, POLL_HOOK, REFILL, STATUS, WORDS, Status, call_hook, words

_IMPOSSIBLE_WORK = 2**44  # in elements: NumPy could not have allocated them


def define(module: LLModule) -> None:
    heap.define(module)
    with module.function("tostatic.poll", I64, [WORDS], export=True, attributes=COLD) as fn:
        _poll(fn, *fn.arguments)
    with module.function("tostatic.fail", WORDS, [WORDS, I64, I64], export=True, attributes=COLD) as fn:
        _fail(fn, *fn.arguments)


def _poll(fn: LLFunction, context: LLValue) -> None:
    with fn.when(context[BUDGET] < -_IMPOSSIBLE_WORK):
        context[STATUS] = Status.NO_MEMORY
        fn.ret(Status.NO_MEMORY)
    call_hook(context, POLL_HOOK)
    context[BUDGET], context[GENERATOR] = REFILL, 0
    fn.ret(Status.OK)


def _fail(fn: LLFunction, context: LLValue, check: LLValue, count: LLValue) -> None:
    """Start an error record. Gives the address for its `count` values, or null."""
    with fn.when((block := heap.allocate(context, 8 * (count + 1))).ne(0)):
        record = words(heap.data_of(block))
        record[0], context[ERROR_RECORD], context[STATUS] = check, record.cast(I64), Status.CHECK_FAILED
        fn.ret(record + 1)
    fn.ret(0)
