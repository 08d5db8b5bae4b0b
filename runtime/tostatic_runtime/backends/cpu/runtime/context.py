"""The calling convention: `status f(context, arguments, results)`, with no unwinding and nothing of any host's.

A *context* is the state of one call: its heap, its error record, and the hooks by which it reaches its host. Arguments
and results are *records*: words, with one item after another. A function that fails also leaves its status in the
context. The host then reads the error record, and has the heap take back every block.
"""

from __future__ import annotations

import enum

from ..llvm.values import I64, PTR, LLValue

WORDS = I64.pointer


class Status(enum.IntEnum):
    OK = 0
    CHECK_FAILED = 1  # The error record has the number of the check, and then the values that describe its operands.
    NO_MEMORY = 2
    HOST_FAILED = 3  # A hook failed, and the host knows why.


# The words of a context. The host sets the first row before each call, and the heap's words follow the last.
(CONSTANTS, POLL_HOOK, CALL_HOOK, GENERATOR_HOOK, DEPTH_LEFT, BUDGET, GENERATOR) = range(7)
(GENERATOR_STATE, STATUS, ERROR_RECORD, HOST_WORDS) = range(7, 11)
HEAP_WORDS = HOST_WORDS + 4

# CONSTANTS: the address of each constant array.
# POLL_HOOK(context): called when BUDGET, which safepoints spend, has run out.
# CALL_HOOK(context, number of the host call, record): replaces the operands in the record with the results.
# GENERATOR_HOOK(context, generator): sets GENERATOR, and GENERATOR_STATE to its `bitgen_t`, or to null if it has none.
#     The host clears GENERATOR whenever another thread may have run.
# DEPTH_LEFT: how many more calls may nest.
FIRST_BUDGET, REFILL = 2**15, 2**17

# The words of an item in a record. A number or an object fills them from the first. An array is the address of its
# data, a reference to its block, its shape, and its strides in bytes. A tensor array is its block alone.
DATA, BLOCK, SHAPE = range(3)


def item_words(rank: int) -> int:
    return SHAPE + 2 * rank


def words(pointer: LLValue) -> LLValue:
    return pointer.cast(WORDS)


def call_hook(context: LLValue, hook: int, *arguments: LLValue | int) -> LLValue:
    """Gives a status."""
    return context.fn.call(context[hook].cast(PTR), I64, context, *arguments)
