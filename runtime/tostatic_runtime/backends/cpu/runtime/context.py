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
    """No error path is taken for the last two."""

    OK = 0
    CHECK_FAILED = 1  # The error record has the number of the check, and then the values that describe its operands.
    HOST_FAILED = 2  # A hook failed, and the host knows why.
    NO_MEMORY = 3
    ABORTED = 4  # A hook failed in a way that the program is not prepared for.


# The words of a context. The host sets the first two rows before each call, and the heap's words follow the last.
(POLL_HOOK, INTERRUPT_HOOK, CALL_HOOK, CATCH_HOOK, GENERATOR_HOOK) = range(5)
(CONSTANTS, RECURSION_LIMIT, BUDGET, MAY_BE_INTERRUPTED, GENERATOR) = range(5, 10)
(GENERATOR_STATE, STACK_LIMIT, STATUS, ERROR_RECORD, HOST_WORDS) = range(10, 15)
HEAP_WORDS = HOST_WORDS + 4

# POLL_HOOK(context): called when BUDGET, which work spends, has run out. It may set MAY_BE_INTERRUPTED.
# INTERRUPT_HOOK(context): called where the program can be stopped, if MAY_BE_INTERRUPTED. It clears that, and may fail.
# CALL_HOOK(context, number of the host call, record): replaces the operands in the record with the results.
# CATCH_HOOK(context, record): ends the failure in STATUS. Unless the record is null, it gets the error as an object.
# GENERATOR_HOOK(context, generator): sets GENERATOR, and GENERATOR_STATE to its `bitgen_t`, or to null if it has none.
#     The host clears GENERATOR whenever another thread may have run.
# CONSTANTS: the address of each constant array.
# RECURSION_LIMIT: how many calls may nest. They also stop when the stack pointer falls to STACK_LIMIT.
FIRST_BUDGET, REFILL = 2**15, 2**17

# The words of an item in a record. A number fills them from the first. An array is the address of its data, a
# reference to its block, its shape, and its strides in bytes. A tensor array is its block alone. An object of the host
# is like an array without axes, whose data is the object.
DATA, BLOCK, SHAPE = range(3)


def item_words(rank: int) -> int:
    return SHAPE + 2 * rank


def words(pointer: LLValue) -> LLValue:
    return pointer.cast(WORDS)


def call_hook(context: LLValue, hook: int, *arguments: LLValue | int) -> LLValue:
    """Gives a status."""
    return context.fn.call(context[hook].cast(PTR), I64, context, *arguments)
