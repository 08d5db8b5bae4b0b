"""NumPy's elementwise ops on registers. Operands have one dtype and as many lanes as each other."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....ir import DType
from ....ops.primitives.elementwise import INSTRUCTION_COUNTS
from ..llvm.indices import ceil_div, maximum, minimum
from ..llvm.values import BOOL, I32, I64, U8, U64, LLValue
from . import complex_math, vector_math
from .elements import HALF, Complex, Element, part_type, partwise


class Instruction(NamedTuple):
    """`cost` counts simple instructions."""

    emit: Callable[..., Element]
    cost: int = 1


_INSTRUCTIONS: dict[tuple[str, str], Instruction] = {}
_REAL, _INTEGER = "biuf", "biu"
_COSTS = {ufunc.__name__: count for ufunc, count in INSTRUCTION_COUNTS.items()}
_CALL_COST = 200
_LONG_KERNEL = 3000  # in lines


def instruction(name: str, dtypes: Sequence[DType]) -> Instruction | None:
    """How to compute it on operands of these dtypes, if there is a way. A cast is made by `convert`."""
    if name == "where":
        return _WHERE
    if HALF in dtypes:
        return None
    if len(set(dtypes)) == 1:
        return _INSTRUCTIONS.get((name, dtypes[0].kind))
    return _mixed_comparison(name) if name in _COMPARISONS and {d.kind for d in dtypes} == {"i", "u"} else None


def _define(names: str, kinds: str, emit: Callable[..., Any], cost: int | None = None) -> None:
    """The default cost is that of the ufunc on real numbers, or else 1."""
    for name in names.split():
        made = Instruction(emit, _COSTS.get(name, 1) if cost is None else cost)
        _INSTRUCTIONS.update({(name, kind): made for kind in kinds})


def _select(condition: LLValue | bool, a: Any, b: Any) -> LLValue:
    fn = next(x.fn for x in (condition, a, b) if isinstance(x, LLValue))
    return fn.select(condition, a, b)


def _intrinsic(name: str) -> Callable[..., LLValue]:
    return lambda x, *rest: x.fn.intrinsic(name, x, *rest)


def _libm(name: str) -> Callable[..., LLValue]:
    return functools.partial(vector_math.call_libm, name)


def _inlined_unless_long(emit: Callable[[LLValue], LLValue]) -> Callable[[LLValue], LLValue]:
    """A kernel that is long already calls one copy of the function, which compiles far sooner."""

    def apply(x: LLValue) -> LLValue:
        module, name = x.fn.module, f"{emit.__name__}.{x.type.mangled}"
        if x.fn.length < _LONG_KERNEL:
            return emit(x)
        if name not in module:
            with module.function(name, x.type, [x.type], attributes="noinline") as fn:
                fn.ret(emit(*fn.arguments))
        return x.fn.call(name, x.type, x)

    return apply


def _constant(answer: bool) -> Callable[[LLValue], LLValue]:
    return lambda x: x.fn.value(answer)


def _truth(x: Element) -> LLValue:
    return x.real.ne(0) | x.imag.ne(0) if isinstance(x, Complex) else x.ne(0)


def convert(x: Element, to: DType) -> Element:
    type = part_type(to)
    if to.kind == "b":
        return _truth(x)
    if isinstance(x, Complex):
        return partwise(lambda part: part.cast(type), x) if to.kind == "c" else convert(x.real, to)
    if to.kind == "c":
        return Complex(x.cast(type), x.fn.constant(type.vector(x.type.lanes), 0))
    if x.type.kind == "f" and type is U64:
        return _select(x < 0, x.cast(I64).cast(U64), x.cast(U64))
    if x.type.kind == "f" and to.kind in "iu":  # By way of a signed integer, so that negative numbers wrap.
        x = x.cast(I32 if to.itemsize < 4 or type is I32 else I64)
    return x.cast(type)


_WHERE = Instruction(lambda condition, a, b: partwise(lambda x, y: _select(condition, x, y), a, b))
_COMPARISONS: dict[str, Callable[..., LLValue]] = {
    "equal": LLValue.eq,
    "not_equal": LLValue.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


@functools.cache
def _mixed_comparison(name: str) -> Instruction:
    def compare(a: LLValue, b: LLValue) -> LLValue:
        a_sign, b_sign = ((x < 0).cast(U64) for x in (a, b))
        same_sign = a_sign.eq(b_sign)
        return _COMPARISONS[name](_select(same_sign, a.cast(U64), b_sign), _select(same_sign, b.cast(U64), a_sign))

    return Instruction(compare, 4)


for _name, _compare in _COMPARISONS.items():
    _define(_name, _REAL, _compare)

_define("positive conjugate", _REAL, lambda x: x, 0)
_define("add", "iuf", operator.add)
_define("subtract", "iuf", operator.sub)
_define("multiply", "iuf", operator.mul)
_define("negative", "iuf", operator.neg)
_define("square", "iuf", lambda x: x * x)
_define("absolute fabs", "if", abs)
_define("absolute", "bu", lambda x: x, 0)
_define("sign", "iuf", lambda x: _select(x > 0, 1, _select(x < 0, -1, _select(x.eq(0), 0, x))))
_define("logical_and", "biufc", lambda a, b: _truth(a) & _truth(b))
_define("logical_or", "biufc", lambda a, b: _truth(a) | _truth(b))
_define("logical_xor", "biufc", lambda a, b: _truth(a) ^ _truth(b))
_define("logical_not", "biufc", lambda x: ~_truth(x))
_define("add maximum fmax", "b", operator.or_, 1)
_define("multiply minimum fmin", "b", operator.and_, 1)


# Integers


def _divide_integers(a: LLValue, b: LLValue) -> tuple[LLValue, LLValue]:
    """C's quotient and remainder, with NumPy's answers where the CPU would trap."""
    wraps = b.eq(-1) if a.type.kind == "i" else False
    divisor = _select(b.eq(0) | wraps, 1, b)
    return _select(b.eq(0), 0, _select(wraps, -a, a // divisor)), a % divisor


def _floor_divide_integers(a: LLValue, b: LLValue) -> tuple[LLValue, LLValue]:
    if (divisor := b.known or 0) > 0 and divisor.bit_count() == 1 and divisor.bit_length() < b.type.bits:
        return a >> divisor.bit_length() - 1, a & divisor - 1
    quotient, rest = _divide_integers(a, b)
    overshot = rest.ne(0) & ((rest ^ b) < 0)
    return quotient - overshot.cast(a.type.scalar), _select(overshot, rest + b, rest)


def _fits_shift(count: LLValue) -> LLValue:
    return count.cast(count.type.scalar.with_kind("u")) < count.type.bits


def _shift_right(x: LLValue, count: LLValue) -> LLValue:
    return _select(_fits_shift(count), x >> count, x >> (x.type.bits - 1) if x.type.kind == "i" else 0)


def _integer_power(base: LLValue, exponent: LLValue) -> LLValue:
    fn = base.fn
    result, square = fn.variable(1, base.type), fn.variable(base)
    rest = fn.variable(exponent.cast(exponent.type.scalar.with_kind("u")))
    with fn.loop() as leave_if:
        bits, factor, so_far = rest.value, square.value, result.value
        leave_if(~bits.ne(0).any())
        result.value = _select((bits & 1).ne(0), so_far * factor, so_far)
        square.value, rest.value = factor * factor, bits >> 1
    return result.value


def _gcd(a: LLValue, b: LLValue) -> LLValue:
    fn, unsigned = a.fn, a.type.scalar.with_kind("u")
    first, second = (fn.variable(abs(x).cast(unsigned)) for x in (a, b))
    with fn.loop() as leave_if:
        x, y = first.value, second.value
        leave_if(~y.ne(0).any())
        first.value, second.value = _select(y.eq(0), x, y), _divide_integers(x, y)[1]
    return first.value.cast(a.type.scalar)


def _fits(intrinsic: str, a: LLValue, b: LLValue) -> LLValue:
    """Whether int64 arithmetic does not wrap."""
    fn, callee = a.fn, f"llvm.{intrinsic}.with.overflow.i64"
    fn.module.declarations[callee] = f"declare {{i64, i1}} @{callee}(i64, i64)"
    pair = fn.pure(I64, f"call {{i64, i1}} @{callee}({a}, {b})")
    return ~fn.pure(BOOL, f"extractvalue {{i64, i1}} {pair.text}, 1")


_define("add_fits", "i", functools.partial(_fits, "sadd"))
_define("subtract_fits", "i", functools.partial(_fits, "ssub"))
_define("multiply_fits", "i", functools.partial(_fits, "smul"))
_define("negative_fits", "i", lambda x: x.ne(-(2**63)))
_define("below", "i", lambda a, b: a.cast(U64) < b.cast(U64))
_define("from_front", "i", lambda index, length: _select(index < 0, index + length, index), 3)
_define("divide_up", "i", ceil_div, 40)
_define("bitwise_and", _INTEGER, operator.and_)
_define("bitwise_or", _INTEGER, operator.or_)
_define("bitwise_xor", _INTEGER, operator.xor)
_define("invert", _INTEGER, operator.invert)
_define("floor ceil trunc", _INTEGER, lambda x: x, 0)
_define("isnan isinf", _INTEGER, _constant(False), 0)
_define("isfinite", _INTEGER, _constant(True), 0)
_define("maximum fmax", "iu", lambda a, b: maximum(a, b), 1)
_define("minimum fmin", "iu", lambda a, b: minimum(a, b), 1)
_define("left_shift", "iu", lambda x, count: _select(_fits_shift(count), x << count, 0))
_define("right_shift", "iu", _shift_right)
_define("floor_divide", "iu", lambda a, b: _floor_divide_integers(a, b)[0], 40)
_define("remainder", "iu", lambda a, b: _floor_divide_integers(a, b)[1], 40)
_define("fmod", "iu", lambda a, b: _divide_integers(a, b)[1], 40)
_define("power", "iu", _integer_power, 40)
_define("gcd", "iu", _gcd, _CALL_COST)
_define("bitwise_count", "iu", lambda x: x.fn.intrinsic("ctpop", abs(x)).cast(U8), 4)


# Floats

_floor, _copysign = _intrinsic("floor"), _intrinsic("copysign")


def _fmod(a: LLValue, b: LLValue) -> LLValue:
    """A fused multiply-add gives the exact remainder, so long as the quotient is one that the type can count to."""
    fn = a.fn
    if not fn.module.target.has_fma:
        return vector_math.call_libm("fmod", a, b)
    quotient = fn.intrinsic("trunc", abs(a) / abs(b))
    rest = fn.intrinsic("fma", -quotient, abs(b), abs(a))
    result = fn.variable(_copysign(_select(rest < 0, rest + abs(b), rest), a))
    is_easy = (quotient < 2.0 ** (23 if a.type.bits == 32 else 52)) & (abs(b) < math.inf)
    with fn.when((~is_easy).any(), unlikely=True):
        result.value = vector_math.call_libm("fmod", a, b)
    return result.value


def _floor_divide_floats(a: LLValue, b: LLValue) -> tuple[LLValue, LLValue]:
    """Python's `divmod`, which works from the exact remainder."""
    rest = _fmod(a, b)
    quotient = (a - rest) / b
    overshot = rest.ne(0) & ((b < 0) ^ (rest < 0))
    quotient = _select(overshot, quotient - 1, quotient)
    whole = _floor(quotient)
    whole = _select(quotient - whole > 0.5, whole + 1, whole)
    zero = a.fn.constant(a.type, 0)
    whole = _select(b.eq(0), a / b, _select(quotient.eq(0), _copysign(zero, a / b), whole))
    return whole, _select(overshot, rest + b, _select(rest.eq(0), _copysign(zero, b), rest))


def _power_of_array(x: LLValue, exponent: LLValue) -> LLValue:
    """For one exponent of a half NumPy takes the square root, which differs at minus zero and minus infinity."""
    return _select(exponent.eq(0.5), x.fn.intrinsic("sqrt", x), vector_math.power(x, exponent))


def _cube_root(x: LLValue) -> LLValue:
    """The C library's may be one rounding off for a perfect cube, which `int()` of it would show."""
    root = vector_math.call_libm("cbrt", x)
    whole = x.fn.intrinsic("rint", root)
    return _select((whole * whole * whole).eq(x), whole, root)


_define("cbrt", "f", _cube_root, _CALL_COST)
_define("divide", "f", operator.truediv)
_define("reciprocal", "f", lambda x: 1 / x)
_define("sqrt", "f", _intrinsic("sqrt"))
_define("maximum", "f", lambda a, b: _select(a.ne(a), a, maximum(a, b)))
_define("minimum", "f", lambda a, b: _select(a.ne(a), a, minimum(a, b)))
_define("isnan", "f", lambda x: x.ne(x))
_define("isinf", "f", lambda x: abs(x).eq(math.inf))
_define("isfinite", "f", lambda x: abs(x) < math.inf)
_define("signbit", "f", lambda x: x.bitcast(x.type.with_kind("i")) < 0)
_define("fmod", "f", _fmod, 15)
_define("floor_divide", "f", lambda a, b: _floor_divide_floats(a, b)[0], 40)
_define("remainder", "f", lambda a, b: _floor_divide_floats(a, b)[1], 20)
_define("add_reassoc", "f", lambda a, b: a.fn.pure(a.type, f"fadd reassoc {a}, {b.text}"))
_define("power", "f", vector_math.power)
# For one number, the C library is quicker than vector code.
_define("scalar_power", "f", _libm("pow"), _COSTS["power"])
_define("power_of_array", "f", _power_of_array, _COSTS["power"])
for _name in ("floor", "ceil", "trunc", "rint", "copysign"):
    _define(_name, "f", _intrinsic(_name))
for _name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf"):
    _cost = _COSTS.get(_name, _COSTS["exp"])  # NumPy has no `erf`
    _define(_name, "f", _inlined_unless_long(getattr(vector_math, _name)), _cost)
    _define(f"scalar_{_name}", "f", _libm(_name), _cost)
for _name in ("erfc", "log2", "log10", "hypot", "nextafter"):
    _define(_name, "f", _libm(_name), _CALL_COST)
for _name in ("sin", "cos", "tan", "tan2", "cosh"):
    _define(f"arc{_name}", "f", _libm(f"a{_name}"), _CALL_COST)


# Complex numbers

_define("exp", "c", complex_math.exp, 70)
_define("positive", "c", lambda z: z, 0)
_define("add", "c", functools.partial(partwise, operator.add), 2)
_define("subtract", "c", functools.partial(partwise, operator.sub), 2)
_define("negative", "c", functools.partial(partwise, operator.neg), 2)
_define("multiply", "c", complex_math.multiply, 6)
_define("square", "c", lambda z: complex_math.multiply(z, z), 6)
_define("divide", "c", complex_math.divide, 40)
_define("from_parts", "f", Complex, 0)
_define("times_i", "c", lambda z: Complex(-z.imag, z.real))
_define("conjugate", "c", lambda z: Complex(z.real, -z.imag))
_define("real", "c", lambda z: z.real, 0)
_define("imag", "c", lambda z: z.imag, 0)
_define("absolute", "c", complex_math.absolute, 20)
_define("equal", "c", lambda a, b: a.real.eq(b.real) & a.imag.eq(b.imag), 2)
_define("not_equal", "c", lambda a, b: a.real.ne(b.real) | a.imag.ne(b.imag), 2)
_define("isnan", "c", lambda z: z.real.ne(z.real) | z.imag.ne(z.imag), 2)
_define("isinf", "c", lambda z: abs(z.real).eq(math.inf) | abs(z.imag).eq(math.inf), 2)
_define("isfinite", "c", lambda z: (abs(z.real) < math.inf) & (abs(z.imag) < math.inf), 2)
_define("reciprocal", "c", complex_math.reciprocal, 30)
_define("power", "c", complex_math.power, _CALL_COST)
for _name in ("sqrt", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _define(_name, "c", functools.partial(complex_math.call_libm, f"c{_name}"), _CALL_COST)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _define(f"arc{_name}", "c", functools.partial(complex_math.call_libm, f"ca{_name}"), _CALL_COST)
for _base in (2, 10):
    _define(f"log{_base}", "c", functools.partial(complex_math.log_in_base, _base), _CALL_COST)
