"""Elementary functions of float32 and float64 values with any number of lanes, within 4 ULP.

Each is straight-line code, so a lane's result depends neither on its neighbours nor on the lane count.
Only huge angles, and `sin`, `cos` and `power` on a CPU without FMA, go to the C library.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from ..llvm.indices import maximum, minimum
from ..llvm.values import F32, F64, LLValue
from . import coefficients

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944")


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    exp_underflow: float
    exp_overflow: float
    tanh_saturation: float
    erf_saturation: float
    largest_angle: float

    @property
    def shifter(self) -> float:
        """Adding this rounds a small float to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


_FORMATS = {
    32: _Format(23, 127, -105.0, 89.0, 10.0, 4.0, 2.0**16),
    64: _Format(52, 1023, -746.0, 710.0, 20.0, 6.0, 2.0**23),
}


def exp(x: LLValue) -> LLValue:
    exponent, r = _reduce_by_ln2(_clamp_to_exp_range(x), 2 * _FORMATS[x.type.bits].bias)
    return _scale(x.fn.fma(r * r, _polynomial(r, coefficients.EXP[x.type.bits]), r + 1.0), exponent)


def expm1(x: LLValue) -> LLValue:
    fn, form = x.fn, _FORMATS[x.type.bits]
    clamped = minimum(form.exp_overflow, maximum(-2 * form.tanh_saturation, x))
    return fn.select(abs(x) < 2.0**-60, x, _bounded_expm1(clamped))


def tanh(x: LLValue) -> LLValue:
    """With |x| = n ln(2) / 2 + r and c = r coth(r), exp(2|x|) is 2^n (c + r) / (c - r): one division does both."""
    fn, form = x.fn, _FORMATS[x.type.bits]
    size = minimum(form.tanh_saturation, abs(x))
    exponent, n = _round_product(size, float(2 / _LN2), form.bias - 1)
    r = fn.fma(n, float(-_LN2 / 2), size)
    square = r * r
    series = _polynomial(square, coefficients.COTH[x.type.bits])
    grown = _power_of_two(exponent) - 0.5
    numerator = fn.fma(grown, fn.fma(square, series, r), grown + r)
    return _flip_sign(numerator / (numerator + fn.fma(square, series, -r) + 1.0), _sign_bit(x))


def erf(x: LLValue) -> LLValue:
    fn, form = x.fn, _FORMATS[x.type.bits]
    size = minimum(form.erf_saturation, abs(x))
    exponent = fn.fma(size, _polynomial(size, coefficients.ERF[x.type.bits]), size)
    return fn.intrinsic("copysign", fn.select(size < 2.0**-60, exponent, _bounded_expm1(-exponent)), x)


def log(x: LLValue) -> LLValue:
    return _with_log_limits(x, _finite_log(x, None))


def log1p(x: LLValue) -> LLValue:
    rounded = x + 1.0
    lost = x - (rounded - 1.0)
    return x.fn.select(rounded.eq(1.0), x, _with_log_limits(rounded, _finite_log(rounded, lost / rounded)))


def sin(x: LLValue) -> LLValue:
    if not x.fn.module.target.has_fma:
        return call_libm("sin", x)
    return _mend_huge_angles("sin", x, _flip_sign(_shifted_sine(abs(x), 0), _sign_bit(x)))


def cos(x: LLValue) -> LLValue:
    if not x.fn.module.target.has_fma:
        return call_libm("cos", x)
    return _mend_huge_angles("cos", x, _shifted_sine(abs(x), 1))


def power(x: LLValue, y: LLValue) -> LLValue:
    fn = x.fn
    x, y = fn.unify(x, y)
    if not fn.module.target.has_fma:
        return call_libm("pow", x, y)
    size = abs(x)
    high, low = _wide_log32(size) if x.type.bits == 32 else _wide_log64(size)
    high = _with_log_limits(size, high)
    product = fn.select(size.eq(1.0) | y.eq(0.0), 0.0, y * high)
    tail = fn.fma(y, low, fn.fma(y, high, -product))
    result = _wide_exp(product, fn.select(abs(tail) < 2.0**-10, tail, 0.0))  # A huge product's tail is junk.
    is_whole = _is_whole(y)
    result = fn.select(is_whole & ~_is_whole(y * 0.5), _flip_sign(result, _sign_bit(x)), result)
    return fn.select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


def call_libm(name: str, *operands: LLValue) -> LLValue:
    """Apply the C library's function `name`, or its float32 twin, lane by lane."""
    fn, type = operands[0].fn, operands[0].type
    name += "f" if type.bits == 32 else ""
    if type.lanes == 1:
        return fn.call(name, type, *operands)
    spilled = [fn.stack(type.scalar, type.lanes) for _ in operands]
    for lanes, operand in zip(spilled, operands, strict=True):
        lanes.store(operand)
    with fn.range(0, type.lanes) as lane:
        spilled[0][lane] = fn.call(name, type.scalar, *(lanes[lane] for lanes in spilled))
    return spilled[0].load(type.lanes)


def _clamp_to_exp_range(x: LLValue) -> LLValue:
    form = _FORMATS[x.type.bits]
    return minimum(form.exp_overflow, maximum(form.exp_underflow, x))


def _scale(x: LLValue, twice_biased_exponent: LLValue) -> LLValue:
    """Two factors reach the denormals and infinity, which one could not."""
    half = twice_biased_exponent >> 1
    return x * _power_of_two(half) * _power_of_two(twice_biased_exponent - half)


def _wide_exp(x: LLValue, tail: LLValue) -> LLValue:
    """exp(x + tail), closely enough that a power which the type can hold, such as 10^2, comes out exact."""
    exponent, r = _reduce_by_ln2(_clamp_to_exp_range(x), 2 * _FORMATS[x.type.bits].bias, tail)
    return _scale(_small_expm1(r) + 1.0, exponent)


def _bounded_expm1(x: LLValue) -> LLValue:
    """For `x` between about -80 and overflow. Halving the scale keeps it finite at the top of that range."""
    exponent, r = _reduce_by_ln2(x, _FORMATS[x.type.bits].bias - 1)
    half_scale = _power_of_two(exponent)
    return x.fn.fma(half_scale, _small_expm1(r), half_scale - 0.5) * 2.0


def _small_expm1(r: LLValue) -> LLValue:
    return r.fn.fma(r * r, _polynomial(r, coefficients.EXPM1[r.type.bits]), r)


def _reduce_by_ln2(x: LLValue, bias: int, tail: LLValue | None = None) -> tuple[LLValue, LLValue]:
    """n + bias in the low bits of an integer, and the least r, such that x + tail = n ln(2) + r."""
    high, low = _ln2_parts(x)
    exponent, n = _round_product(x, float(1 / _LN2), bias)
    exact = x.fn.fma(n, -high, x)
    return exponent, x.fn.fma(n, -low, exact) if tail is None else exact + x.fn.fma(n, -low, tail)


def _ln2_parts(like: LLValue) -> list[float]:
    """The first is short enough that its product with any exponent is exact."""
    return _split(_LN2, 15 if like.type.bits == 32 else 42, 2)


def _finite_log(x: LLValue, correction: LLValue | None) -> LLValue:
    fn = x.fn
    high, low = _ln2_parts(x)
    exponent, mantissa = _split_float(x)
    f = mantissa - 1.0
    s = f / (mantissa + 1.0)
    small = exponent * low if correction is None else fn.fma(exponent, low, correction)
    small = fn.fma(s, fn.fma(s * s, _polynomial(s * s, coefficients.LOG[x.type.bits]), -f), small)  # 2s = f - sf
    return fn.fma(exponent, high, f + small)


def _wide_log32(x: LLValue) -> tuple[LLValue, LLValue]:
    """The logarithm of a finite positive float32 as a sum of two, by way of float64."""
    exponent, mantissa = (part.cast(F64) for part in _split_float(x))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    wide = x.fn.fma(s, _polynomial(s * s, (2.0, 2 / 3, *coefficients.WIDE_LOG[32])), exponent * float(_LN2))
    high = wide.cast(F32)
    return high, (wide - high.cast(F64)).cast(F32)


def _wide_log64(x: LLValue) -> tuple[LLValue, LLValue]:
    """The logarithm of a finite positive float64 as a sum of two. Each `_low` is what its namesake lost to rounding."""
    fma = x.fn.fma
    exponent, mantissa = _split_float(x)
    f, divisor = mantissa - 1.0, mantissa + 1.0
    reciprocal = 1.0 / divisor
    s = f * reciprocal
    s_low = fma(-s, mantissa - (divisor - 1.0), fma(-s, divisor, f)) * reciprocal
    square = s * s
    cube = square * s
    cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    two_thirds, two_thirds_low = _split(Fraction(2, 3), 53, 2)
    term = cube * two_thirds
    term_low = fma(cube_low, two_thirds, fma(cube, two_thirds, -term))
    rest = fma(cube, _polynomial(square, (two_thirds_low, *coefficients.WIDE_LOG[64])), term_low)
    rest = fma(s_low, _polynomial(square, (2.0, 2.0, 2.0)), rest)
    ln2, ln2_low = _ln2_parts(x)
    total, first_low = _add_smaller(exponent * ln2, s + s)
    total, second_low = _add_smaller(total, term)
    return _add_smaller(total, fma(exponent, ln2_low, first_low + second_low) + rest)


def _add_smaller(large: LLValue, small: LLValue) -> tuple[LLValue, LLValue]:
    """A rounded sum and its exact error."""
    total = large + small
    return total, small - (total - large)


def _split_float(x: LLValue) -> tuple[LLValue, LLValue]:
    """Floats e and m, with m between sqrt(1/2) and sqrt(2), such that a finite positive `x` is m 2^e."""
    fn, form = x.fn, _FORMATS[x.type.bits]
    is_denormal = x < form.smallest_normal
    one, root_half = _bits_of(1.0, x), _bits_of(math.sqrt(0.5), x)
    bits = _bits(fn.select(is_denormal, x * 2.0**form.fraction_bits, x)) + (one - root_half)
    mantissa = ((bits & (2**form.fraction_bits - 1)) + root_half).bitcast(x.type)
    shifted = (bits >> form.fraction_bits | _bits_of(form.shifter, x)).bitcast(x.type)
    offset = fn.select(is_denormal, fn.constant(x.type, form.fraction_bits), 0.0)
    return shifted - (form.shifter + form.bias) - offset, mantissa


def _with_log_limits(x: LLValue, finite_log: LLValue) -> LLValue:
    select = x.fn.select
    return select(
        x > 0.0, select(x < math.inf, finite_log, x), select(x.eq(0.0), x.fn.constant(x.type, -math.inf), math.nan)
    )


def _shifted_sine(x: LLValue, right_angles: int) -> LLValue:
    """sin(x + right_angles pi / 2)."""
    fn, bits = x.fn, x.type.bits
    quadrant, n = _round_product(x, float(2 / _PI), right_angles)
    r = x
    for part in _split(_PI / 2, _FORMATS[bits].fraction_bits + 1, 3):
        r = fn.fma(n, -part, r)
    sine = fn.fma(r * r * r, _polynomial(r * r, coefficients.SIN[bits]), r)
    cosine = fn.fma(r * r, _polynomial(r * r, coefficients.COS[bits]), 1.0)
    is_odd = (quadrant << (bits - 1)).cast(x.type.with_kind("i")) < 0
    return _flip_sign(fn.select(is_odd, cosine, sine), _sign_bit(quadrant << (bits - 2)))


def _mend_huge_angles(name: str, x: LLValue, answer: LLValue) -> LLValue:
    is_huge = abs(x) > _FORMATS[x.type.bits].largest_angle
    result = x.fn.variable(answer)
    with x.fn.when(is_huge.any(), unlikely=True):
        result.value = x.fn.select(is_huge, call_libm(name, x), answer)
    return result.value


def _polynomial(x: LLValue, terms: Sequence[float]) -> LLValue:
    """Horner's rule on pairs of terms, which halves the chain of dependent instructions."""
    fn = x.fn
    if len(terms) == 1:
        return fn.constant(x.type, terms[0])
    if len(terms) <= 3:
        return fn.fma(_polynomial(x, terms[1:]), x, terms[0])
    return fn.fma(_polynomial(x, terms[2:]), x * x, _polynomial(x, terms[:2]))


def _round_product(x: LLValue, factor: float, bias: int) -> tuple[LLValue, LLValue]:
    """The integer nearest `x * factor`: plus `bias` in the low bits of an integer, and as a float."""
    shifter = _FORMATS[x.type.bits].shifter + bias
    shifted = x.fn.fma(x, factor, shifter)
    return _bits(shifted), shifted - shifter


def _power_of_two(biased_exponent: LLValue) -> LLValue:
    shift = _FORMATS[biased_exponent.type.bits].fraction_bits
    return (biased_exponent << shift).bitcast(biased_exponent.type.with_kind("f"))


def _is_whole(x: LLValue) -> LLValue:
    return x.fn.intrinsic("trunc", x).eq(x)


def _bits(x: LLValue) -> LLValue:
    return x.bitcast(x.type.with_kind("u"))


def _bits_of(number: float, like: LLValue) -> int:
    return int.from_bytes(struct.pack(">f" if like.type.bits == 32 else ">d", number))


def _sign_bit(x: LLValue) -> LLValue:
    return _bits(x) & 1 << (x.type.bits - 1)


def _flip_sign(x: LLValue, sign_bit: LLValue) -> LLValue:
    return (_bits(x) ^ sign_bit).bitcast(x.type)


def _split(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `number`, all but the last with at most `bits` significant bits."""
    if count == 1:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    head = round(number / unit) * unit
    return [float(head), *_split(number - head, bits, count - 1)]
