"""Python's operators. They are NumPy's ufuncs, unless every operand is a Python number: then Python's rules hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import INTEGER_LIMIT, IntegerLimitError
from ...ir import BOOL, FLOAT, INT, MAX_INT, Kind, active, python_type, sizes
from ...ir.descriptor import WEAK_DTYPES
from ..operands.dispatch import composes
from ..operands.operand import Flat, Operand, kind_of
from ..operands.queries import constant_of, dtype_of, known_of, shape_of
from ..primitives.conversion import cast
from ..primitives.elementwise import COMPARISONS, UFUNCS
from ..primitives.shapes import filled
from .basics import astype, operand, refuse_unless, require, result_type, store, unwrapped
from .ufuncs import call_ufunc

_ARRAY_LIKE = (Operand, np.ndarray, np.generic, int, float, complex, list, tuple, range)


def weak(ufunc: np.ufunc, *operands: Any) -> Any:
    """A ufunc on Python numbers that gives one, and is plain Python if they all are."""
    if any(isinstance(x, Operand) for x in operands):
        return UFUNCS[ufunc](*operands, weak=True)
    with np.errstate(all="ignore"):
        return ufunc(*operands).item()


def as_weak(x: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(x, Operand):
        return cast.kernel(x, dtype=dtype, kind=Kind.WEAK)
    if active.tracer is None:  # a Tensor knows whether it may become a Python number
        return python_type(dtype)(x)
    return x if x.kind is Kind.WEAK and x.dtype == dtype else cast(x, dtype=dtype, kind=Kind.WEAK)


def either(a: Any, b: Any) -> Any:
    """`a or b`, for weak booleans."""
    if isinstance(a, bool) or isinstance(b, bool):
        return (a or b) if isinstance(a, bool) else (b or a)
    return a | b


def negation(a: Any) -> Any:
    return weak(np.logical_not, a)


def _number(x: Any) -> Any:
    return as_weak(x, INT) if dtype_of(x) == BOOL else x


def _arithmetic(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: weak(ufunc, *map(_number, operands))


def _words_of(fn: Callable[..., Any], *numbers: Any) -> str:
    """The message of a call that fails. Python's differ by type and by release."""
    try:
        fn(*numbers)
    except ArithmeticError as error:
        return str(error)
    raise AssertionError(f"{fn} takes {numbers}")


def _require_divisor(fn: Callable[..., Any], a: Any, b: Any) -> None:
    require(b != 0, ZeroDivisionError, _words_of(fn, *(python_type(dtype_of(x))() for x in (a, b))))


def _quotient_and_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    _require_divisor(divmod, a, b)
    return a // b, a % b


def _division(ufunc: np.ufunc, fn: Callable[..., Any]) -> Callable[..., Any]:
    def divide(a: Any, b: Any) -> Any:
        a, b = _number(a), _number(b)
        _require_divisor(fn, a, b)
        if ufunc is np.floor_divide and dtype_of(a) == dtype_of(b) == INT and (unproved := b != -1) is not True:
            require(either(unproved, a >= -MAX_INT), IntegerLimitError, INTEGER_LIMIT)
        return weak(ufunc, a, b)

    return divide


def _comparison(ufunc: np.ufunc) -> Callable[..., Any]:
    def compare(a: Any, b: Any) -> Any:
        if dtype_of(a).kind == "c" or dtype_of(b).kind == "c":
            if ufunc not in (np.equal, np.not_equal):
                raise TypeError("complex numbers have no order")
        elif (m := known_of(a)) is not None and (n := known_of(b)) is not None:
            answers = {bool(ufunc(sign, 0)) for sign in _possible_signs(m - n)}
            if len(answers) == 1:
                return answers.pop()
        for whole, other in ((a, b), (b, a)):
            if dtype_of(whole) == INT and dtype_of(other) == FLOAT and _may_round(whole, other):
                # Python compares exactly. Where the int rounds to the float, what the rounding lost decides.
                is_tie = weak(np.equal, rounded := as_weak(whole, FLOAT), other)
                lost = (_lost_in(rounded, whole), 0.0)
                by_lost = weak(ufunc, *(lost if whole is a else lost[::-1]))
                return (is_tie & by_lost) | (negation(is_tie) & weak(ufunc, a, b))
        return weak(ufunc, a, b)

    return compare


def _may_round(whole: Any, other: Any) -> bool:
    """Whether an int may have no float, and the float that it is compared with may be that large."""
    return not any((known := constant_of(x)) is not None and not 2**53 <= abs(known) < math.inf for x in (whole, other))


def _lost_in(rounded: Any, whole: Any) -> Any:
    """`whole - rounded`, exactly."""
    if not isinstance(whole, Operand):
        return float(whole - int(rounded))
    return (as_weak(whole & -2048, FLOAT) - rounded) + as_weak(whole & 2047, FLOAT)


def _possible_signs(n: sizes.Dim) -> list[int]:
    ruled_out = {
        -1: sizes.is_nonnegative(n),
        0: sizes.is_nonnegative(n - 1) or sizes.is_nonnegative(-n - 1),
        1: sizes.is_nonnegative(-n),
    }
    return [sign for sign, out in ruled_out.items() if not out]


def _absolute(x: Any) -> Any:
    x = _number(x)
    if dtype_of(x) == INT:
        require(x >= -MAX_INT, IntegerLimitError, INTEGER_LIMIT)
    return weak(np.absolute, x)


def _shift(ufunc: np.ufunc) -> Callable[..., Any]:
    def shift(a: Any, count: Any) -> Any:
        result = weak(ufunc, _number(a), _number(count))
        require(count >= 0, ValueError, "negative shift count")
        if ufunc is np.left_shift:
            require(weak(np.right_shift, result, _number(count)) == a, IntegerLimitError, INTEGER_LIMIT)
        return result

    return shift


def _power(a: Any, b: Any) -> Any:
    a, b = _number(a), _number(b)
    if dtype_of(a) == dtype_of(b) == INT and ((b <= 0) is not True or (b == 0) is True):
        return _integer_power(a, b)
    if "c" in (dtype_of(a).kind, dtype_of(b).kind):
        return _complex_power(a, b)
    whole = dtype_of(b) == INT or weak(np.floor, b) == b
    if (rises := negation(b < 0)) is not True:
        require(either(rises, a != 0), ZeroDivisionError, _words_of(pow, 0.0, -1.0))
    if whole is not True:
        cause = "A negative number to a fractional power is complex, and the program is made for a float."
        refuse_unless(either(whole, negation(a < 0)), cause, "write `complex(x) ** y`, if that is meant.")
    return checked_power(as_weak(a, FLOAT), as_weak(b, FLOAT), _words_of(pow, 1e308, 2.0))


def _complex_power(a: Any, b: Any) -> Any:
    if (rises := negation(b.real < 0) & (b.imag == 0)) is not True:
        require(either(rises, a != 0), ZeroDivisionError, _words_of(pow, 0j, -1))
    result = weak(np.power, a, b)
    if dtype_of(b) == INT:  # Python's product starts from 1, so two infinite parts become NaNs, which are no overflow
        result = (1 + 0j) * result
    require(negation(weak(np.isinf, result)), OverflowError, _words_of(pow, 1e308 + 0j, 2))
    return result


def checked_power(a: Any, b: Any, message: str) -> Any:
    result = a * a if constant_of(b) == 2 else weak(np.power, a, b)
    was_infinite = either(weak(np.isinf, a), weak(np.isinf, b))
    require(either(negation(weak(np.isinf, result)), was_infinite), OverflowError, message)
    return result


def _integer_power(a: Any, b: Any) -> Any:
    if isinstance(b, int) and 0 < b <= 4:
        return a if b == 1 else a * _integer_power(a, b - 1)
    cause = "An int to a negative power is a float, and the program is made for an int."
    refuse_unless(b >= 0, cause, "write the base as a float, as in `2.0 ** n`.")
    require(abs(weak(np.power, as_weak(a, FLOAT), as_weak(b, FLOAT))) < 2.0**63, IntegerLimitError, INTEGER_LIMIT)
    return weak(np.power, a, b)


def _no_matmul(a: Any, b: Any) -> Any:
    raise TypeError("unsupported operand type(s) for @: two Python numbers")


_ON_NUMBERS: dict[np.ufunc, Callable[..., Any]] = {
    **{u: _arithmetic(u) for u in (np.add, np.subtract, np.multiply, np.negative, np.positive, np.invert)},
    **{u: _comparison(u) for u in COMPARISONS},
    **{u: _shift(u) for u in (np.left_shift, np.right_shift)},
    np.bitwise_and: lambda a, b: weak(np.bitwise_and, a, b),
    np.bitwise_or: lambda a, b: weak(np.bitwise_or, a, b),
    np.bitwise_xor: lambda a, b: weak(np.bitwise_xor, a, b),
    np.divide: _division(np.divide, operator.truediv),
    np.floor_divide: _division(np.floor_divide, operator.floordiv),
    np.remainder: _division(np.remainder, operator.mod),
    np.divmod: _quotient_and_remainder,
    np.power: _power,
    np.absolute: _absolute,
    np.matmul: _no_matmul,
}
# What ndarray's `**` does for these exponents.
_SIMPLE_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 1: np.positive}


def _is_foreign(x: Any, other: Any, ufunc: np.ufunc) -> bool:
    """Whether `x` is something that the number or array `other` leaves to answer for itself."""
    if isinstance(x, list | tuple | range):
        return kind_of(other) is Kind.WEAK or (kind_of(other) is Kind.SCALAR and ufunc is np.multiply)
    return not isinstance(x, _ARRAY_LIKE) and not hasattr(x, "__array__") and not isinstance(x, Flat)


def _is_array(x: Any) -> bool:
    return isinstance(x, Operand) and x.kind is Kind.ARRAY


def _are_complex_scalars(a: Any, b: Any) -> bool:
    """Whether a complex scalar of NumPy's does the operation itself, rather than call the ufunc."""
    if Kind.ARRAY in (kind_of(a), kind_of(b)) or (kind_of(a) is Kind.SCALAR and a.dtype == BOOL):
        return False
    return any(kind_of(x) is Kind.SCALAR and x.dtype.kind == "c" and x.dtype == result_type(a, b) for x in (a, b))


def _applied(ufunc: np.ufunc, *operands: Any, **options: Any) -> Any:
    if ufunc in (np.less, np.less_equal, np.greater, np.greater_equal) and _are_complex_scalars(*operands):
        a, b = (astype(x, result_type(*operands)) for x in operands)
        # Unlike the ufunc, it overlooks an imaginary NaN where the real parts decide.
        return unwrapped(np.where(a.real == b.real, ufunc(a.imag, b.imag), ufunc(a.real, b.real)))
    if ufunc is np.power and type(operands[1]) in (int, float) and operands[1] in _SIMPLE_POWERS:
        x, exponent = operand(operands[0]), operands[1]
        is_array = kind_of(x) is Kind.ARRAY
        squares_booleans = is_array and dtype_of(x) == BOOL and type(exponent) is int and exponent == 2  # gives int8
        if squares_booleans or (dtype_of(x).kind == "f" and (exponent != 0.5 or is_array)):
            return call_ufunc(_SIMPLE_POWERS[exponent], x, **options)
    if ufunc is np.power and (shortcut := _shortcut_for(*operands)):
        return _power_with_shortcut(operands[0], operands[1], shortcut, options)
    return call_ufunc(ufunc, *operands, **options)


def _shortcut_for(x: Any, exponent: Any) -> float | None:
    """The exponent for which `**` of this array has a ufunc of its own, that differs from `np.power` at an infinity."""
    is_number = type(exponent) in WEAK_DTYPES or (isinstance(exponent, Operand) and exponent.kind is Kind.WEAK)
    if not (is_number and isinstance(x, Operand | np.ndarray) and kind_of(x) is Kind.ARRAY and x.dtype.char in "eFDG"):
        return None
    return {FLOAT: 0.5, INT: -1}.get(dtype_of(exponent))


def _power_with_shortcut(x: Any, exponent: Any, shortcut: float, options: dict[str, Any]) -> Any:
    is_taken, simple = exponent == shortcut, _SIMPLE_POWERS[shortcut]
    if isinstance(is_taken, bool):
        return call_ufunc(simple, x, **options) if is_taken else call_ufunc(np.power, x, exponent, **options)
    result = np.where(is_taken, simple(np.where(is_taken, x, 1)), np.power(x, exponent))
    return store(options["out"], result, fresh=True) if options else unwrapped(result)


def _define(ufunc: np.ufunc, fn: Callable[..., Any], in_place: Any = None) -> None:
    op = None if ufunc is np.power else UFUNCS.get(ufunc)

    def apply(*operands: Any) -> Any:
        a, b = operands[0], operands[-1]
        if op and _is_array(a) and (_is_array(b) or type(b) in WEAK_DTYPES):  # the common case, kept short
            return op(*operands)
        if type(a) in WEAK_DTYPES and type(b) in WEAK_DTYPES:
            return fn(*operands)
        if _is_foreign(a, b, ufunc) or _is_foreign(b, a, ufunc):
            return _against_foreign(ufunc, a, b)
        if kind_of(a) is Kind.WEAK and kind_of(b) is Kind.WEAK:
            return _ON_NUMBERS[ufunc](*operands)
        return _applied(ufunc, *operands)

    def apply_in_place(a: Any, b: Any, /) -> Any:
        if kind_of(a) is not Kind.ARRAY or _is_foreign(b, a, ufunc):
            return apply(a, b)
        if ufunc is np.matmul and np.ndim(b) < 2:
            raise ValueError("inplace matrix multiplication requires a second operand of at least two dimensions")
        return _applied(ufunc, a, b, out=a)

    composes(fn)(apply)
    if in_place:
        composes(in_place)(apply_in_place)


def _against_foreign(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """An array differs from None or a string in every element; anything else answers for itself."""
    x, other = (b, a) if a is None or isinstance(a, str) else (a, b)
    if ufunc in (np.equal, np.not_equal) and (other is None or isinstance(other, str)) and kind_of(x) is not Kind.WEAK:
        return unwrapped(filled(ufunc is np.not_equal, BOOL, shape_of(x)))
    return NotImplemented


for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "invert": np.invert,
    "abs": np.absolute,
}.items():
    _define(_ufunc, getattr(operator, _name), getattr(operator, f"i{_name.rstrip('_')}", None))
_define(np.absolute, abs)
_define(np.divmod, divmod)


@composes(pow)
def _pow(base: Any, exp: Any) -> Any:
    return base**exp


@composes(np.divmod)
def _divmod(a: Any, b: Any, /) -> tuple[Any, Any]:
    return UFUNCS[np.floor_divide](a, b), UFUNCS[np.remainder](a, b)
