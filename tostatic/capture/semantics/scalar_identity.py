"""Object identity of numbers and other immutable values: `is`, and the shortcut by which a container finds a NaN.

A program holds a number's value and not its address. So identity is answered from the types, from where the two
came from, or from their values being unequal. In the remaining case the running program refuses.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import CONST, Kind, Value
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.effects import check
from tostatic_runtime.ops.primitives.elementwise import UFUNCS, where
from tostatic_runtime.ops.primitives.indexing import index

from ..boundary.environment import current_environment
from ..control.branches import as_condition
from ..joining.scalars import descriptor_of, options_of, promoted_of
from ..state.arrays import Traced, eager_type
from ..state.trace import current
from ..state.values import SHARED_INTS, ScalarUnion, is_nan, is_one_object
from .replacements import replaces

_MAY_GIVE_AN_OPERAND = (where, UFUNCS[np.positive], UFUNCS[np.conjugate])
_EQUAL = (
    "`is` compares two equal numbers, and a program does not know whether they are one object.\n"
    "Cure: compare their values with `==` or `math.isnan`, or compare their positions."
)
_TWO_NANS = (
    "A container compares two NaNs, which match only if they are one object, and a program does not know that.\n"
    "Cure: test for NaN with `math.isnan`, and keep it out of the search or the keys."
)


def is_run_time_number(value: Any) -> bool:
    return isinstance(value, Traced) and issubclass(eager_type(value), int | float | complex | np.generic)


def are_identical(a: Any, b: Any) -> bool | Traced:
    """`a is b`, where one at least is a run-time number."""
    cls = eager_type(a)
    if a is b or cls is not eager_type(b):
        return a is b
    if cls in (bool, np.bool) or any(type(x) is int and x in SHARED_INTS for x in (a, b)):
        return as_condition(a == b)
    if _one_is_newer(a, b):
        return False
    if not (_is_computed(a) or _is_computed(b) or current_environment().inputs.is_for_saving):
        return current_environment().are_identical(a, b)
    if cls is int:
        is_shared = (a >= SHARED_INTS.start) & (a < SHARED_INTS.stop)
        _refuse_unless((a != b) | is_shared, _EQUAL)
        return as_condition(a == b)
    _refuse_unless((a != b) & ((a == a) | (b == b)), _EQUAL)
    return False


@replaces(is_one_object)
def _is_one_object(a: Any, b: Any) -> bool:
    """The caller goes on to `==`, so False will do for anything but two NaNs."""
    if is_nan(a) and is_nan(b):
        return current_environment().are_identical(a, b)
    if a is b or _nan_types(a).isdisjoint(_nan_types(b)):
        return a is b
    if ScalarUnion not in (type(a), type(b)) and _one_is_newer(a, b):
        return False
    a, b = promoted_of(a), promoted_of(b)
    _refuse_unless((a == a) | (b == b), _TWO_NANS)
    return False


def _nan_types(value: Any) -> set[type]:
    """The classes of the NaNs that it may be."""
    return {
        eager_type(x)
        for x in options_of(value)
        if is_nan(x) or is_run_time_number(x) and descriptor_of(x).dtype.kind in "fc"
    }


def _is_computed(value: Any) -> bool:
    return isinstance(value, Traced) and not value.buffer.path


def _one_is_newer(a: Any, b: Any) -> bool:
    """Whether one of two numbers is a new object that was made when the other existed already."""
    computed = sorted(filter(_is_computed, (a, b)), key=lambda x: x.born)
    if not computed or (len(computed) == 2 and a.value is b.value):
        return False
    return is_new_number(computed[-1].value)


def is_new_number(value: Value) -> bool:
    """Whether Python makes a new object for it. A join, an item of a list and `+x` may give an old one."""
    node = value.producer
    if node is None or (value.type.kind is Kind.WEAK and value.type.dtype.kind in "bi"):
        return False
    if node.op is cast:
        (source,) = node.inputs
        return (source.type.kind, source.type.dtype) != (value.type.kind, value.type.dtype) and is_new_number(source)
    if node.op is index:  # a constant array may stand for a list
        return not (node.inputs[0].producer and node.inputs[0].producer.op is CONST)
    return bool(node.op.combiner) or (node.op.elementwise and node.op not in _MAY_GIVE_AN_OPERAND)


def _refuse_unless(holds: Any, message: str) -> None:
    """Not through `emit`: a refusal is not for the user's handlers, and so is no reason to refuse them."""
    if (holds := as_condition(holds)) is not True:
        trace = current()
        trace.append(check, [trace.lift(holds)], {"error": UnsupportedError, "message": (message,)})
