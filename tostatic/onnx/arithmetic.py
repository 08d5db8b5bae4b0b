"""Elementwise arithmetic, logic and casts, with NumPy's signs, wraps and zero divisors, and Python's overflow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, FLOAT, INT, REGISTRY, Node, Op
from tostatic_runtime.ops.primitives import elementwise as ufuncs
from tostatic_runtime.ops.primitives.conversion import cast

from .arrays import expand, is_inf, is_nan, shape, where, widened
from .graph import Wire, constant, lift, loop, op, require, require_scalar
from .rules import RULES, rule

_TOO_LARGE = "OverflowError: the integer does not fit"


def elementwise(primitive: Op, function: Callable[..., Wire], on_booleans: Callable[..., Wire] | None = None) -> None:
    """Make `function` of wires the rule of an op. It sees float16 as float32, and booleans as integers."""

    def apply(node: Node, *operands: Wire) -> Wire:
        if on_booleans and operands[0].dtype == BOOL:
            return on_booleans(*operands)
        result = function(*(widened(x) if x.dtype in (BOOL, np.float16) else x for x in operands))
        if any(issubclass(error, OverflowError) for error in node.errors):
            require_scalar(~_OVERFLOWS[primitive](result, *operands), _TOO_LARGE)
        return result

    RULES[primitive] = apply


def _product_overflows(product: Wire, a: Wire, b: Wire) -> Wire:
    """A wrap moves the product by 2**64 or more, which is far beyond the rounding of floats."""
    rough = a.cast(FLOAT) * b.cast(FLOAT)
    return abs(rough - product.cast(FLOAT)) > 2.0**62


_OVERFLOWS: dict[Op, Callable[..., Wire]] = {
    ufuncs.add: lambda result, a, b: (result < a) ^ (b < 0),
    ufuncs.subtract: lambda result, a, b: (result > a) ^ (b < 0),
    ufuncs.multiply: _product_overflows,
    ufuncs.negative: lambda result, a: (result < 0) & (a < 0),
}


def is_negative(x: Wire) -> Wire:
    """The sign bit, of -0.0 too. ONNX cannot see that of a NaN."""
    return (x < 0) | (1 / x < 0)


def with_sign(magnitude: Wire, negative: Wire) -> Wire:
    return magnitude * where(negative, constant(-1, magnitude.dtype), 1)


def _safe_divisor(b: Wire) -> Wire:
    """1 in the place of the divisors that trap: 0, and -1 under the lowest integer."""
    if b.constant is not None and np.all(b.constant > 0):
        return b
    return where(b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0), 1, b)


def _fmod(a: Wire, b: Wire) -> Wire:
    if a.dtype.kind == "f":
        return op("Mod", a, b, fmod=1)
    b = _safe_divisor(b)
    return a - a / b * b


def _rounds_up(rest: Wire, b: Wire) -> Wire:
    """Whether the division that left `rest` by truncating was of a negative quotient."""
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Wire, b: Wire) -> Wire:
    if a.dtype.kind != "f":
        return op("Mod", a, _safe_divisor(b))
    rest = _fmod(a, b)
    return with_sign(abs(where(_rounds_up(rest, b), rest + b, rest)), b < 0)


def _floor_divide(a: Wire, b: Wire) -> Wire:
    if a.dtype.kind == "f":
        rest = _fmod(a, b)
        near = (a - rest) / b - _rounds_up(rest, b).cast(a.dtype)
        whole = op("Floor", near)
        whole = with_sign(abs(whole + (near - whole > 0.5).cast(a.dtype)), is_negative(a / b))
        return where(b.equals(0), a / b, whole)
    safe = _safe_divisor(b)
    quotient = a / safe
    quotient = quotient - _rounds_up(a - quotient * safe, b).cast(a.dtype)
    return quotient if safe is b else where(safe.equals(b), quotient, a * b)


def any_of(flags: Wire) -> Wire:
    return op("Size", op("Compress", flags, op("Reshape", flags, [-1])), dtype=INT) > 0


def _power(base: Wire, exponent: Wire) -> Wire:
    """`Pow` on integers goes through floats, so they are squared and multiplied."""
    if base.dtype.kind == "f":
        return op("Pow", base, exponent)
    result = expand(constant(1, base.dtype), shape(base + exponent))
    require(result * exponent >= 0, "ValueError: integers to negative integer powers are not allowed")

    def step(_: Wire, state: Any) -> Any:
        result, square, bits = state
        rest = bits / 2
        return any_of(rest > 0), (where(bits.equals(rest * 2), result, result * square), square * square, rest), ()

    return loop(64, True, (result, base, exponent), step)[0][0]  # type: ignore[no-any-return]


def _gcd(a: Wire, b: Wire) -> Wire:
    def step(_: Wire, pair: Any) -> Any:
        a, b = pair
        rest = _fmod(a, b)
        return any_of(~rest.equals(0)), (where(b.equals(0), a, b), rest), ()

    return abs(loop(128, True, (a, b), step)[0][0])  # type: ignore[no-any-return]


def _shift(direction: str, x: Wire, places: Wire) -> Wire:
    """`BitShift` takes unsigned integers, and says nothing of shifts by the whole width."""
    unsigned, width = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    places = places.cast(unsigned)
    inside = (places < width).cast(unsigned)
    signs = -(x < 0).cast(x.dtype) if direction == "RIGHT" else constant(0, x.dtype)
    bits = op("BitShift", op("BitwiseXor", x, signs).cast(unsigned), places * inside, direction=direction)
    return op("BitwiseXor", (bits * inside).cast(x.dtype), signs)


def _bitwise_count(x: Wire) -> Wire:
    bits = _shift("RIGHT", op("Unsqueeze", abs(x), [-1]), constant(np.arange(8 * x.dtype.itemsize), x.dtype))
    return op("ReduceSum", op("BitwiseAnd", bits.cast(INT), 1), [-1], keepdims=0)


def _extreme(kind: str, beats: Callable[[Wire, Wire], Wire], a: Wire, b: Wire) -> Wire:
    return op(kind, a, b) if a.dtype.kind == "f" else where(beats(a, b), a, b)


def _on_floats(function: Callable[[Wire], Wire], otherwise: Callable[[Wire], Wire] = lambda x: x) -> Any:
    return lambda x: function(x) if x.dtype.kind == "f" else otherwise(x)


def _never(x: Wire) -> Wire:
    return x < x


def _compared(relation: Callable[[Wire, Wire], Wire], a: Wire, b: Wire) -> Wire:
    """NumPy compares int64 with uint64 exactly."""
    if a.dtype == b.dtype:
        return relation(a, b)
    signs = relation((b < 0).cast(INT), (a < 0).cast(INT))
    return where((a < 0) | (b < 0), signs, relation(a.cast(np.uint64), b.cast(np.uint64)))


def _logical(combine: Callable[..., Wire]) -> Callable[..., Wire]:
    return lambda node, *operands: combine(*(x.cast(BOOL) for x in operands))


def _node(kind: str) -> Callable[..., Wire]:
    return functools.partial(op, kind)


maximum = functools.partial(_extreme, "Max", operator.gt)
minimum = functools.partial(_extreme, "Min", operator.lt)

_RELATIONS: dict[str, Callable[[Wire, Wire], Wire]] = {
    "equal": lambda a, b: a.equals(b),
    "not_equal": lambda a, b: ~a.equals(b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_LOGIC: dict[str, Callable[..., Wire]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_FUNCTIONS: dict[str, Callable[..., Wire]] = {
    **{name: functools.partial(_compared, relation) for name, relation in _RELATIONS.items()},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": _on_floats(lambda x: 1 / x, lambda x: 1 / x.cast(FLOAT)),
    "sign": _on_floats(lambda x: where(is_nan(x), x, op("Sign", x)), _node("Sign")),
    "signbit": is_negative,
    "copysign": lambda x, y: with_sign(abs(x), is_negative(y)),
    "maximum": maximum,
    "minimum": minimum,
    "floor": _on_floats(_node("Floor")),
    "ceil": _on_floats(_node("Ceil")),
    "trunc": _on_floats(lambda x: with_sign(op("Floor", abs(x)), is_negative(x))),
    "rint": _node("Round"),
    "isnan": _on_floats(is_nan, _never),
    "isinf": _on_floats(is_inf, _never),
    "isfinite": lambda x: (x - x).equals(0),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "power": _power,
    "gcd": _gcd,
    "lcm": lambda a, b: abs(a) / _safe_divisor(_gcd(a, b)) * abs(b),
    "left_shift": functools.partial(_shift, "LEFT"),
    "right_shift": functools.partial(_shift, "RIGHT"),
    "bitwise_count": _bitwise_count,
}
for _name, _function in _FUNCTIONS.items():
    elementwise(REGISTRY[_name], _function)
for _name, _logic in _LOGIC.items():
    elementwise(REGISTRY["invert" if _name == "not" else f"bitwise_{_name}"], _node(f"Bitwise{_name.title()}"), _logic)
    RULES[REGISTRY[f"logical_{_name}"]] = _logical(_logic)
RULES[ufuncs.where] = lambda node, condition, a, b: where(condition, a, b)


@rule(cast)
def _cast(node: Node, x: Wire) -> Wire:
    dtype = node.output.type.dtype
    if node.errors:
        limits = np.iinfo(dtype)
        if x.dtype.kind == "f":
            whole = _FUNCTIONS["trunc"](x.cast(FLOAT))
            fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
        else:
            own = np.iinfo(x.dtype)
            fits = (x >= lift(max(limits.min, own.min), x.dtype)) & (x <= min(limits.max, own.max))
        require_scalar(fits, f"{_TOO_LARGE} in {dtype}")
    return x.cast(dtype)
