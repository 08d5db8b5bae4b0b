"""Branches on emptiness, where NumPy gives another dtype for an empty operand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.ir import FLOAT, Kind
from tostatic_runtime.ops.numpy.basics import refuse_unless

from ..control.branches import as_condition, if_
from ..joining.patterns import has_an_item
from ..state.arrays import Traced
from ..state.trace import current
from . import sequences
from .iteration import StagedRange

_BOTH_DTYPES = "empty operands"  # a choice that capture takes back if the code after it cannot be converted for both


def call_or_call_on_empty(given: list[Any], operands: list[Any], call: Callable[[list[Any]], Any]) -> Any:
    """`call(operands)`, with a branch for each of the `given` arguments whose dtype changes if it is empty."""
    if any(isinstance(value, type | np.dtype | str) for value in given):  # a dtype is given
        return call(operands)
    for k, (value, operand) in enumerate(zip(given, operands, strict=True)):
        if (count := _count_that_matters(value, operand)) is not None:
            call = functools.partial(_by_emptiness, k, count, call)
    return call(operands)


def _count_that_matters(value: Any, operand: Any) -> Any:
    """The length of a list or a range whose dtype depends on it, since NumPy makes an empty one float64. Else None."""
    if isinstance(value, StagedRange):
        return value.length()
    if not (sequences.has_segment(value) and isinstance(operand, Traced) and operand.kind is Kind.LIST):
        return None
    return None if has_an_item(value) or operand.ndim or operand.dtype == FLOAT else sequences.length(value)


def _by_emptiness(k: int, count: Any, call: Callable[[list[Any]], Any], operands: list[Any]) -> Any:
    return unless_empty(count, lambda: call(operands), lambda: call([*operands[:k], [], *operands[k + 1 :]]))


def unless_empty(count: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    trace, is_filled = current(), as_condition(count > 0)
    if isinstance(is_filled, Traced) and _BOTH_DTYPES in trace.specialised:
        cause = "This is empty, so NumPy would give another dtype than the program is made for."
        refuse_unless(is_filled, cause, "test for that case with `if`, or give the dtype: `np.array(items, dtype)`.")
        return then()
    trace.speculated.add(_BOTH_DTYPES)
    return if_(is_filled, then, otherwise, is_among_cases=True)
