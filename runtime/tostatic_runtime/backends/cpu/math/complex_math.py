"""Arithmetic and elementary functions of complex numbers with any number of lanes.

Products, quotients, `abs` and `exp` are vector code. The rest are the C library's, as they are in NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ..llvm.builder import LLFunction
from ..llvm.values import I64, LLValue
from . import vector_math
from .elements import Complex

_LONGEST_PRODUCT = 100  # NumPy multiplies out the whole powers below this


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method: scale by the divisor's larger part, so that no square overflows."""
    select, wide = a.real.fn.select, abs(b.real) >= abs(b.imag)
    large, small = select(wide, b.real, b.imag), select(wide, b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = select(wide, a.real + a.imag * ratio, a.real * ratio + a.imag) * scale
    imag = select(wide, a.imag - a.real * ratio, a.imag * ratio - a.real) * scale
    by_zero = _is_zero(b)
    return Complex(select(by_zero, a.real / abs(large), real), select(by_zero, a.imag / abs(large), imag))


def reciprocal(z: Complex) -> Complex:
    select, wide = z.real.fn.select, abs(z.imag) <= abs(z.real)
    large, small = select(wide, z.real, z.imag), select(wide, z.imag, z.real)
    ratio = small / large
    divisor = large + small * ratio
    return Complex(select(wide, 1, ratio) / divisor, -select(wide, ratio, 1) / divisor)


def absolute(z: Complex) -> LLValue:
    fn, real, imag = z.real.fn, abs(z.real), abs(z.imag)
    large, small = fn.select(real > imag, real, imag), fn.select(real > imag, imag, real)
    ratio = fn.select(small.eq(0), small, small / large)
    length = large * fn.intrinsic("sqrt", fn.fma(ratio, ratio, 1))
    return fn.select(real.eq(math.inf) | imag.eq(math.inf), math.inf, length)


def exp(z: Complex) -> Complex:
    """A large modulus is applied in two halves, since it may overflow where the parts do not."""
    select, is_large = z.real.fn.select, z.real > 80
    first = vector_math.exp(select(is_large, z.real * 0.5, z.real))
    real, imag = (wave(z.imag) * first * select(is_large, first, 1) for wave in (vector_math.cos, vector_math.sin))
    has_no_angle = abs(z.real).eq(math.inf) & ~(abs(z.imag) < math.inf)
    imag = select(z.imag.eq(0), z.imag, select(has_no_angle & (z.real < 0), 0, imag))
    return Complex(select(has_no_angle, first, real), imag)


def log_in_base(base: float, z: Complex) -> Complex:
    natural = call_libm("clog", z)
    return Complex(natural.real * (1 / math.log(base)), natural.imag * (1 / math.log(base)))


def power(a: Complex, b: Complex) -> Complex:
    return _lane_by_lane("power", _power, a, b)


def _power(a: Complex, b: Complex) -> Complex:
    """NumPy's cases: a zero exponent, a zero base, a small whole exponent, and the rest."""
    fn, type = a.real.fn, a.real.type
    found = [fn.unset_variable(type) for _ in a]
    is_whole = b.imag.eq(0) & fn.intrinsic("trunc", b.real).eq(b.real) & (abs(b.real) < _LONGEST_PRODUCT)
    with fn.if_else(is_whole) as otherwise:
        found[0].value, found[1].value = _whole_power(fn, a, b.real.cast(I64))
        otherwise()
        found[0].value, found[1].value = _c_function("cpow", a, b)
    of_zero = fn.select(b.real > 0, fn.constant(type, 0), math.nan)
    return Complex(*(fn.select(_is_zero(a) & ~_is_zero(b), of_zero, part.value) for part in found))


def _whole_power(fn: LLFunction, base: Complex, exponent: LLValue) -> Complex:
    """By repeated squaring. Up to a cube the product starts from the base, as a factor of 1 would spoil an infinity."""
    one = Complex(fn.constant(base.real.type, 1), fn.constant(base.real.type, 0))
    starts_at_base = (exponent >= 1) & (exponent <= 3)
    first = _select(starts_at_base, base, one)
    total, square = ([fn.variable(part) for part in z] for z in (first, base))
    left = fn.variable(fn.select(starts_at_base, exponent - 1, abs(exponent)))
    with fn.loop() as leave_if:
        leave_if(left.value.eq(0))
        factor = Complex(square[0].value, square[1].value)
        with fn.when((left.value & 1).ne(0)):
            total[0].value, total[1].value = multiply(Complex(total[0].value, total[1].value), factor)
        square[0].value, square[1].value = multiply(factor, factor)
        left.value >>= 1
    product = Complex(total[0].value, total[1].value)
    return _select(exponent < 0, divide(one, product), product)


def call_libm(name: str, z: Complex) -> Complex:
    """Apply the C library's function `name`, or its single-precision twin."""
    return _lane_by_lane(name, functools.partial(_c_function, name), z)


def _c_function(name: str, *operands: Complex) -> Complex:
    """C passes a complex number as its two parts in registers. x86-64 packs those of a `float complex` into one."""
    fn, type = operands[0].real.fn, operands[0].real.type
    name += "f" if type.bits == 32 else ""
    if type.bits == 32 and fn.module.target.is_x86:
        packed = fn.call(name, type.vector(2), *(z.real.splat(2).shuffle([0, 2], z.imag.splat(2)) for z in operands))
        return Complex(packed.lane(0), packed.lane(1))
    parts, pair = [part for z in operands for part in z], f"{{{type.text}, {type.text}}}"
    fn.module.declarations[name] = f"declare {pair} @{name}({', '.join([type.text] * len(parts))}) nonlazybind"
    both = fn.instruction(type, f"call {pair} @{name}({', '.join(map(repr, parts))})")
    return Complex(*(fn.instruction(type, f"extractvalue {pair} {both.text}, {k}") for k in range(2)))


def _lane_by_lane(name: str, emit: Callable[..., Complex], *operands: Complex) -> Complex:
    """Calls one copy of the scalar code that `emit` writes, which stores its result over its first operand."""
    parts = [part for z in operands for part in z]
    fn, type = parts[0].fn, parts[0].type
    if (function := f"complex.{name}.{type.scalar.mangled}") not in fn.module:
        with fn.module.function(function, None, [type.pointer] * len(parts)) as scalar:
            given = [pointer.load() for pointer in scalar.arguments]
            scalar.arguments[0][0], scalar.arguments[1][0] = emit(*map(Complex, given[::2], given[1::2]))
    spilled = [fn.stack(type.scalar, type.lanes) for _ in parts]
    for lanes, part in zip(spilled, parts, strict=True):
        lanes.store(part)
    with fn.range(0, type.lanes) as lane:
        fn.call(function, None, *(lanes + lane for lanes in spilled))
    return Complex(spilled[0].load(type.lanes), spilled[1].load(type.lanes))


def _select(condition: LLValue, a: Complex, b: Complex) -> Complex:
    return Complex(condition.fn.select(condition, a.real, b.real), condition.fn.select(condition, a.imag, b.imag))


def _is_zero(z: Complex) -> LLValue:
    return z.real.eq(0) & z.imag.eq(0)
