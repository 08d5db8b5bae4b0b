"""Uses of a scalar whose type depends on the path. One that cannot tell the types apart needs no branch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, FLOAT, INT, DType, Kind, promoted
from tostatic_runtime.ir.descriptor import WEAK_DTYPES
from tostatic_runtime.ops.numpy.basics import as_size

from ..control.branches import cases, each_case
from ..joining.scalars import (
    descriptor_of,
    has_one_dtype,
    in_type,
    is_exact_in,
    options_of,
    promoted_of,
    promotion_is_unseen,
    with_promoted,
)
from ..state.arrays import Traced, handle
from ..state.values import ScalarUnion, TaggedUnion
from .calls import special_method

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LOGICAL = (*COMPARISONS, "and", "or", "xor")  # the operators that do not take Python's bools for ints


def is_numeric(value: Any) -> bool:
    return isinstance(value, Traced | ScalarUnion | np.number | np.bool) or type(value) in WEAK_DTYPES


def is_scalar(value: Any) -> bool:
    return is_numeric(value) and not descriptor_of(value).shape


def operator_on_cases(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    """As `each_case`, for one of Python's operators."""
    branching = each_case(operation)

    def run(*operands: Any) -> Any:
        if not (any(isinstance(x, ScalarUnion) for x in operands) and computes_alike(name, operands)):
            return branching(*operands)
        if len(set(map(_are_pythons, _combinations(operands)))) == 1:
            return operation(*map(promoted_of, operands))
        result = branching(*operands)  # which has Python's errors, and says whose number the result is
        if isinstance(result, ScalarUnion) and has_one_dtype(result):
            return with_promoted(result, operation(*map(promoted_of, operands)))
        return result

    return run


def _combinations(operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(itertools.product(*map(options_of, operands)))


def _are_pythons(numbers: Sequence[Any]) -> bool:
    return all(descriptor_of(number).kind is Kind.WEAK for number in numbers)


def _computed_in(name: str, numbers: Sequence[Any]) -> DType:
    dtype = promoted(*map(descriptor_of, numbers))
    return INT if dtype == BOOL and name not in _LOGICAL and _are_pythons(numbers) else dtype


def computes_alike(name: str, operands: Sequence[Any]) -> bool:
    """Whether an operator gives the same value and dtype on the promoted operands as on any of their options."""
    if not all(map(is_numeric, operands)) or (name == "pow" and isinstance(operands[-1], ScalarUnion)):
        return False  # NumPy treats some exponents of Python's apart
    if name in COMPARISONS and _compares_exactly(operands):
        return True
    dtype = _computed_in(name, operands)
    if not all(promotion_is_unseen(dtype, x) for x in operands):
        return False
    return all(
        _computed_in(name, numbers) == dtype
        and not (name in COMPARISONS and _are_pythons(numbers) and not _is_exact_comparison(numbers, dtype))
        for numbers in _combinations(operands)
    )


def _compares_exactly(operands: Sequence[Any]) -> bool:
    """Whether no number is rounded, either on its way to the promoted type or by the comparison."""
    ways = [*_combinations(operands), tuple(map(promoted_of, operands))]
    return all(is_exact_in(descriptor_of(x).dtype, x) and descriptor_of(x).dtype.kind != "c" for x in operands) and all(
        _are_pythons(numbers) or _is_exact_comparison(numbers, promoted(*map(descriptor_of, numbers)))
        for numbers in ways
    )


def _is_exact_comparison(numbers: Sequence[Any], dtype: DType) -> bool:
    are_integers = all(descriptor_of(x).dtype.kind in "biu" for x in numbers)
    return are_integers or all(is_exact_in(dtype, x) for x in numbers)


def by_value(value: Any) -> Any:
    """A union as one number, if its options differ only in being Python's or NumPy's. For uses that ignore that."""
    return value.promoted if isinstance(value, ScalarUnion) and has_one_dtype(value) else value


def as_returned(result: Any) -> Any:
    """A result with each union of float and float64, or int and int64, as NumPy's type, so that it needs no tag."""
    if type(result) is tuple and any(map(_has_union, result)):
        return tuple(map(as_returned, result))
    return by_value(result) if isinstance(result, ScalarUnion) and result.promoted.dtype in (FLOAT, INT) else result


def _has_union(value: Any) -> bool:
    return any(map(_has_union, value)) if type(value) is tuple else isinstance(value, ScalarUnion)


def as_promoted(value: Any) -> Any:
    """One of several scalars or arrays without axes, as one scalar. Anything else stays as it is."""
    if type(value) is TaggedUnion and all(map(is_scalar, value.options)):
        value = cases(value, lambda x: handle(in_type(x, descriptor_of(x).dtype)))
    return promoted_of(value)


def as_index(value: Any) -> Any:
    """A union of integers as one integer."""
    if not isinstance(value, ScalarUnion) or any(descriptor_of(x).dtype.kind not in "iu" for x in value.options):
        return value
    return value.promoted if value.promoted.dtype.kind in "iu" else value


def by_own_index(value: Any) -> Any:
    """What an instance's own `__index__` gives. Anything else stays as it is."""
    method = None if isinstance(value, int) else special_method(value, "__index__")
    return method() if method else value


def as_integer(value: Any) -> Any:
    """`operator.index`, of any number."""
    value = as_index(by_own_index(value))
    return cases(value, as_size) if isinstance(value, TaggedUnion) else as_size(value)


def for_elements_of(dtype: DType, value: Any) -> Any:
    """A union that is about to be stored in an array, as one number if no option could fail to fit."""
    if not isinstance(value, ScalarUnion):
        return value
    is_rounded = dtype.kind in "fc" and np.can_cast(value.promoted.dtype, dtype, "same_kind")
    return handle(in_type(value, dtype)) if is_rounded or is_exact_in(dtype, value) else value
