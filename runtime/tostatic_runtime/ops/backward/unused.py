"""Gradients to which an unused element adds nothing, even where its slope is infinite or NaN.

The gradient that arrives is zero outside its mask. That is not enough, since `0 * inf` is NaN; nor may every zero
count as unused, since the slope of `sqrt(x) ** 2` at 0 is not 0.

Only such a pole needs the mask, though. A slope like that of `x * y` is not finite only where the result is not, and
stays so nearby; there a zero gradient rightly gives zero. So a program tests the gradient instead, and the masks that
no pole reads are dead code. A higher derivative is still that of the form with the mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Op, active
from ..operands.queries import PLAIN, constant_of, dims_of
from ..primitives import linalg, parts, reductions, signals, special
from ..primitives.conversion import cast, overwrite
from ..primitives.derivatives import cusp
from ..primitives.elementwise import UFUNCS, where
from ..primitives.linalg import only
from ..staging.symbolic import Staging
from .gradients import operand_gradients
from .masks import MOVING, SOLVERS, Step, masks_by_rule


def _ops(*ufuncs: np.ufunc) -> set[Op]:
    return {UFUNCS[ufunc] for ufunc in ufuncs}


_FINITE_SLOPE = (
    MOVING
    | {cast, where, cusp, parts.from_parts, parts.part_of, parts.with_part}
    | _ops(np.add, np.subtract, np.negative, np.positive, np.conjugate)
)
_FINITE_SLOPE |= _ops(np.maximum, np.minimum, np.fmax, np.fmin, np.floor, np.ceil, np.rint, np.trunc)
_NO_POLE = {special.expit, special.erf, special.erfc} | _ops(np.multiply, np.square, np.absolute, np.logaddexp, np.sign)
_NO_POLE |= _ops(np.exp, np.expm1, np.sin, np.cos, np.arctan, np.sinh, np.cosh, np.tanh)
_MULTIPLY, _DIVIDE, _POWER = (UFUNCS[ufunc] for ufunc in (np.multiply, np.divide, np.power))


def used_gradients(step: Step, wanted: Sequence[bool]) -> list[Any]:
    """As `operand_gradients`, for a result of which only `step.used` counts."""
    if step.used is None or step.op in _FINITE_SLOPE:
        return _plain(step, wanted)
    if step.op.elementwise:
        return operand_gradients(
            step.op, wanted, step.g, step.out, step.operands, step.attrs, lambda k, found: _masked(step, k, found)
        )
    return _matmul(step, wanted) if step.op is reductions.matmul else _without_unused(step, wanted)


def _plain(step: Step, wanted: Sequence[bool]) -> list[Any]:
    return operand_gradients(step.op, wanted, step.g, step.out, step.operands, step.attrs)


def _is_clean(gradient: Any) -> bool:
    """Whether it is plain data with no NaN, which is all that an unused element can add."""
    return gradient is None or (isinstance(gradient, PLAIN) and not np.isnan(gradient).any())


def _masked(step: Step, k: int, gradient: Any) -> Any:
    """The gradient of operand `k` of an elementwise op, before it is summed over the broadcast axes."""
    if _is_clean(gradient) or _is_scaling(step, k):
        return gradient
    exact = where(step.used, gradient, 0)
    if active.tracer is None or has_pole(step.op, step.operands, k):
        return exact
    return overwrite(exact, where(step.g == 0, 0, gradient))


def _is_scaling(step: Step, k: int) -> bool:
    factor = constant_of(step.operands[1 - k]) if step.op is _MULTIPLY or (step.op is _DIVIDE and k == 0) else None
    return factor is not None and bool(0 < abs(factor) < np.inf)


def has_pole(op: Op, operands: Sequence[Any], k: int) -> bool:
    """Whether an elementwise op's slope in one operand may be infinite or NaN where its result is finite."""
    if op is _POWER:
        exponent = constant_of(operands[1])
        return k == 1 or exponent is None or bool(np.imag(exponent)) or not np.real(exponent) >= 1
    return k == 1 if op is _DIVIDE else op not in _NO_POLE and op not in _FINITE_SLOPE


def _without_unused(step: Step, wanted: Sequence[bool]) -> list[Any]:
    """For an op that mixes elements: zeros stand in for the unused ones that its rule would multiply by."""
    op, out, attrs = step.op, step.out, step.attrs
    if op in (reductions.matmul, signals.convolve):
        factors = [wanted[1], wanted[0]]
    else:
        factors = [k == 0 and op in (reductions.cumprod, reductions.recurrence) for k in range(len(wanted))]
    masks = masks_by_rule(step, [a or b for a, b in zip(wanted, factors, strict=True)])
    operands = [only(mask, x) if on else x for mask, x, on in zip(masks, step.operands, factors, strict=True)]
    if op in SOLVERS and wanted[0]:
        out = only(linalg.used_columns(step.used), out)
    if op in linalg.TAKE_MASKS:
        attrs = {**attrs, "used": step.used}
    return list(map(only, masks, operand_gradients(op, wanted, step.g, out, operands, attrs)))


def _matmul(step: Step, wanted: Sequence[bool]) -> list[Any]:
    """Leaving out rows costs a copy of each factor, so that is done only once the plain product has failed."""
    if isinstance(staging := active.tracer, Staging):
        exact = _without_unused(step, wanted)
        return [x if x is None else overwrite(x, _checked_product(staging, step, k)) for k, x in enumerate(exact)]
    if isinstance(step.g, PLAIN) and all(map(_is_clean, gradients := _plain(step, wanted))):
        return gradients
    return _without_unused(step, wanted)


def _checked_product(staging: Staging, step: Step, k: int) -> Any:
    g, product = step.g, _plain(step, [k == 0, k == 1])[k]
    if g.ndim == 2 and dims_of(g)[1 - k] == 1:  # an outer product, which is elementwise
        return where(g == 0, 0, product)
    # An element of the other factor that is not finite spoils a whole line of the product, and each line meets this.
    edge = product[..., :1] if k else product[..., :1, :]
    return staging.choose(np.isfinite(np.sum(edge)), lambda: product, lambda: _product_again(step, k))


def _product_again(step: Step, k: int) -> Any:
    """Without the rows or columns of the other factor that meet only zeros."""
    masks = masks_by_rule(step._replace(used=step.g != 0), [k == 1, k == 0])
    return _plain(step._replace(operands=list(map(only, masks, step.operands))), [k == 0, k == 1])[k]
