"""NumPy's ufuncs as ops. Each is named after its ufunc.

With `weak=True` the operands are Python numbers and so is the result; an integer past int64 raises IntegerLimitError.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import IntegerLimitError, in_64_bits
from ...ir import (
    BOOL,
    INT,
    ComplexRule,
    Cost,
    Descriptor,
    DType,
    Errors,
    Kind,
    Node,
    Op,
    Schema,
    array,
    computed,
    promoted,
    sizes,
)
from ...ir import weak as weak_scalar
from ...ir.schema import is_flag
from .conversion import cast
from .decompositions import FORMULAS
from .derivatives import COMPLEX_RULES, PARTIALS, rule_from
from .shapes import broadcast_errors, broadcast_shapes

COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
# About how many simple instructions each takes on real numbers. Passes and the CPU back end both go by this.
INSTRUCTION_COUNTS: dict[np.ufunc, int] = {
    **dict.fromkeys([np.add, np.subtract, np.multiply, np.negative, np.square, np.conjugate, *COMPARISONS], 1),
    **dict.fromkeys([np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift], 1),
    **dict.fromkeys([np.logical_and, np.logical_or, np.logical_xor, np.logical_not], 1),
    **dict.fromkeys([np.absolute, np.fabs, np.copysign, np.floor, np.ceil, np.trunc, np.rint], 1),
    **dict.fromkeys([np.isnan, np.isinf, np.isfinite], 1),
    **{np.minimum: 2, np.maximum: 2, np.sign: 3, np.divide: 6, np.reciprocal: 6, np.sqrt: 8, np.power: 100},
    **dict.fromkeys([np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos], 20),
}
_PYTHON_TYPES = {"b": BOOL, "i": int, "f": float, "c": complex}
# For `Op.on_integers`: Python's own arithmetic. These are also the ops on Python ints that can overflow.
_ON_INTEGERS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
}


def _loop_dtypes(ufunc: np.ufunc, operands: tuple[Descriptor, ...]) -> tuple[DType, ...]:
    """The dtypes that NumPy computes in: the operands', then the result's."""
    return _resolved(ufunc, *[(x.dtype, x.kind is Kind.WEAK, x.dtype.num) for x in operands])


@functools.cache
def _resolved(ufunc: np.ufunc, *operands: tuple[DType, bool, int]) -> tuple[DType, ...]:
    """Each operand is its dtype, whether it is weak, and the number that tells `long` from `longlong`."""
    all_weak = all(is_weak for _, is_weak, _ in operands)
    # A comparison takes a Python int at its full width, where arithmetic would make it fit or raise.
    exact = ufunc in COMPARISONS and all(dtype.kind in "iu" for dtype, _, _ in operands)
    given = [_PYTHON_TYPES[x.kind] if is_weak and not (all_weak or exact) else x for x, is_weak, _ in operands]
    return ufunc.resolve_dtypes((*given, None))  # type: ignore[arg-type]


def _weak_only_without_axes(*operands: Descriptor, weak: bool = False) -> bool:
    return not (weak and any(x.shape for x in operands))


def _is_plain_ufunc(x: Any) -> bool:
    return isinstance(x, np.ufunc) and x.nout == 1 and not x.signature


def _cost(ufunc: np.ufunc) -> Cost:
    if (count := INSTRUCTION_COUNTS.get(ufunc)) is None:
        return Cost.HEAVY
    return Cost.CHEAP if count <= 2 else Cost.MODERATE if count <= 6 else Cost.COSTLY


def _ufunc_op(ufunc: np.ufunc) -> Op:
    on_integers = _ON_INTEGERS.get(ufunc)
    on_sizes: Callable[..., Any] | None = sizes.floor_divide if ufunc is np.floor_divide else on_integers

    def kernel(*operands: Any, weak: bool = False) -> Any:
        if weak and on_integers and all(isinstance(x, int | np.integer) for x in operands):
            return in_64_bits(on_integers(*map(int, operands)))
        return ufunc(*operands).item() if weak else ufunc(*operands)

    def infer(*operands: Descriptor, weak: bool = False) -> Descriptor:
        dtype, known = _loop_dtypes(ufunc, operands)[-1], None
        if dtype == INT and on_sizes and all(x.known is not None for x in operands):
            known = on_sizes(*(x.known for x in operands))
            known = known if sizes.is_short(known) else None
        shape = broadcast_shapes(*(x.shape for x in operands))
        return weak_scalar(dtype, known) if weak else computed(dtype, shape, known)

    def raises(node: Node) -> Errors:
        integers = node.output.type.dtype.kind == "i"
        known = node.output.type.known
        is_checked = integers and on_integers is not None and node.attrs.get("weak", False)
        overflows = is_checked and (known is None or not sizes.interval(known).fits_int64)
        negative_power = integers and ufunc is np.power
        return broadcast_errors(node) + (IntegerLimitError,) * overflows + (ValueError,) * negative_power

    def operand_dtypes(*operands: Descriptor, weak: bool = False) -> tuple[DType, ...]:
        return _loop_dtypes(ufunc, operands)[:-1]

    def decomposition(*operands: Any, weak: bool = False) -> Any:
        dtype = _loop_dtypes(ufunc, tuple(x.type for x in operands))[-1]
        result = FORMULAS[ufunc](*(x if x.ndim else cast(x, dtype=dtype, kind=Kind.SCALAR) for x in operands))
        return result if result.ndim else cast(result, dtype=dtype, kind=Kind.WEAK if weak else Kind.SCALAR)

    return Op(
        ufunc.__name__,
        kernel,
        infer,
        rule_from(*PARTIALS[ufunc]) if ufunc in PARTIALS else None,
        decomposition=decomposition if ufunc in FORMULAS else None,
        raises=raises,
        operand_dtypes=operand_dtypes,
        on_integers=on_integers,
        cost=_cost(ufunc),
        elementwise=True,
        linear=ufunc in (np.add, np.subtract, np.negative, np.positive, np.conjugate),
        on_complex=COMPLEX_RULES.get(ufunc, ComplexRule.NONE),
        schema=Schema("N" * ufunc.nin, optional={"weak": is_flag}, holds=_weak_only_without_axes),
    )


UFUNCS = {u: _ufunc_op(u) for u in dict.fromkeys(filter(_is_plain_ufunc, vars(np).values()))}

# Those that passes and back ends look for most, as in `node.op is add`.
add, subtract, multiply, divide = (UFUNCS[u] for u in (np.add, np.subtract, np.multiply, np.divide))
negative, power, floor_divide, remainder = (UFUNCS[u] for u in (np.negative, np.power, np.floor_divide, np.remainder))
minimum, maximum, equal, not_equal = (UFUNCS[u] for u in (np.minimum, np.maximum, np.equal, np.not_equal))
less, less_equal, greater, greater_equal = (UFUNCS[u] for u in (np.less, np.less_equal, np.greater, np.greater_equal))


def _where_dtypes(condition: Descriptor, *choices: Descriptor) -> list[DType]:
    return [BOOL, *[promoted(*choices)] * 2]


where: Op = Op(
    "where",
    np.where,
    lambda c, a, b: array(a.dtype, broadcast_shapes(c.shape, a.shape, b.shape)),
    rule_from(None, lambda g, out, c, a, b: where(c, g, 0), lambda g, out, c, a, b: where(c, 0, g)),
    raises=broadcast_errors,
    operand_dtypes=_where_dtypes,
    elementwise=True,
    cost=Cost.CHEAP,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("NNN"),
)
