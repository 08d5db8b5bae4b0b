"""Arithmetic on sizes and conditions, done in Python where they are known and emitted where they are not."""

from typing import Any, TypeAlias, overload

from .values import Index, LLValue, Operand

Flag: TypeAlias = LLValue | bool


def is_exactly(index: Index, number: int) -> bool:
    """Whether this is known now."""
    return isinstance(index, int) and index == number


def equal(index: Index, number: int) -> Flag:
    return index == number if isinstance(index, int) else index.eq(number)


def negate(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def every(*flags: Flag) -> Flag:
    result: Flag = True
    for flag in flags:
        if flag is False:
            return False
        if flag is not True:
            result = flag if result is True else flag & result
    return result


def some(*flags: Flag) -> Flag:
    return negate(every(*map(negate, flags)))


def where(flag: Flag, if_true: Index, if_false: Index) -> Index:
    if isinstance(flag, bool):
        return if_true if flag else if_false
    return flag.fn.select(flag, if_true, if_false)


@overload
def minimum(a: LLValue, b: Operand) -> LLValue: ...
@overload
def minimum(a: Operand, b: LLValue) -> LLValue: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Any, b: Any) -> Any:
    """`a if a < b else b`: one instruction on x86, and `b` if either is NaN."""
    return where(a < b, a, b)


@overload
def maximum(a: LLValue, b: Operand) -> LLValue: ...
@overload
def maximum(a: Operand, b: LLValue) -> LLValue: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Any, b: Any) -> Any:
    """`a if a > b else b`."""
    return where(a > b, a, b)


def magnitude(index: Index) -> Index:
    return maximum(index, -index)


def ceil_div(a: Index, b: Index) -> Index:
    """For `a` that is not negative and `b` that is positive."""
    return (a + b - 1) // b


def round_up(a: Index, multiple: Index) -> Index:
    return ceil_div(a, multiple) * multiple
