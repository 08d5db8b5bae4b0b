"""The layouts of CPython's and NumPy 2's objects, from their headers, and of the tables that describe a program."""

from __future__ import annotations

import enum

from ...llvm.values import I32, PTR, LLValue
from ...runtime.context import HOST_WORDS, words
from ...runtime.numpy_c import PAYLOAD

_TYPE, _TUPLE_ITEMS = PAYLOAD - 1, tuple.__basicsize__ // 8
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, _, ARRAY_DTYPE, ARRAY_FLAGS, _, _, ARRAY_ALLOCATOR = range(
    PAYLOAD, PAYLOAD + 10
)
DENSE_AND_ALIGNED, OWNS_DATA, WRITEABLE = 0x101, 0x4, 0x400

# The adapter's words of a context.
TABLE, THREAD_STATE, NEXT_SIGNAL_CHECK, KEPT = range(HOST_WORDS, HOST_WORDS + 4)

# In an error record, in the place of the number of a check. The bytes that were refused and held follow.
OUT_OF_MEMORY = -1


class Form(enum.IntEnum):
    """What an item of a record is in Python. The first three are ndarrays."""

    ARRAY = 0
    ZERO_DIMENSIONAL = 1
    VIEW = 2  # of the caller's memory
    NUMPY_SCALAR = 3
    FLOAT = 4
    COMPLEX = 5
    INT = 6
    BOOL = 7
    OBJECT = 8
    LIST = 9
    BORROWED_LIST = 10
    ARGUMENT = 11  # a result that is one of the arguments, and has no item


# The words that describe one item. An object is read as it is if it has this TYPE, and for an ndarray this DTYPE and
# RANK and these FLAGS. Any other is given to CONVERT; or, if the item DECLINES it, the whole call goes to the fallback.
FORM, WIDTH, RANK, ITEMSIZE, TYPE, DTYPE, FLAGS, CONVERT, DECLINES, POSITION, ITEM_WORDS = range(11)

# The words that describe a call, of the program or by it. Each side is a count of items and their address.
# An exception of the classes that it is ABORTED_BY takes no error path.
CALLEE, INPUTS, OUTPUTS, IS_BARE, ABORTED_BY, CALL_WORDS = 0, 1, 3, 5, 6, 7
# The program's table goes on. The last seven are Python objects.
ARGUMENT_WORDS, RECORD_WORDS, CONSTANT_ARRAYS, HOST_CALLS = range(CALL_WORDS, CALL_WORDS + 4)
FALLBACK, RAISE_FAILURE, ALLOCATOR, GENERATOR_TYPE, GENERATOR_HANDLES = range(CALL_WORDS + 4, CALL_WORDS + 9)
HELD_ERRORS, RAISE_HELD = range(CALL_WORDS + 9, CALL_WORDS + 11)


def type_of(pointer: LLValue) -> LLValue:
    """As a word."""
    return words(pointer)[_TYPE]


def length_of_list(pointer: LLValue) -> LLValue:
    return words(pointer)[PAYLOAD]


def tuple_items(pointer: LLValue) -> LLValue:
    return (words(pointer) + _TUPLE_ITEMS).cast(PTR.pointer)


def int_field(array: LLValue, word: int) -> LLValue:
    """The address of a C `int` in an ndarray."""
    return (words(array) + word).cast(I32.pointer)
