"""Stages a branch: traces both arms from the same state, and joins what they wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tostatic_runtime.ir import BOOL, Block, Kind, Value
from tostatic_runtime.ops.numpy import basics
from tostatic_runtime.ops.primitives.conversion import cast

from ..boundary.environment import current_environment
from ..joining.joins import Join
from ..joining.patterns import Roots, Side
from ..joining.scalars import is_exact_in
from ..state.arrays import Traced, handle
from ..state.constants import constant
from ..state.trace import Trace, Transaction, Unreachable, bookkeeping, current
from ..state.values import DEAD, Poison, ScalarUnion, TaggedUnion, next_serial
from .raising import is_users_error, stage_raise

Thunk = Callable[[], Any]
RAISED = object()


def trace_block(trace: Trace, run: Thunk) -> Any:
    """Trace `run` and return its result. An exception becomes a staged raise, and the result is then RAISED."""
    try:
        return run()
    except Unreachable:
        return RAISED
    except BaseException as error:
        if not is_users_error(error):
            raise
        stage_raise(trace, error)
        return RAISED


def if_(condition: bool | Traced, then: Thunk, otherwise: Thunk = lambda: None, *, is_among_cases: bool = False) -> Any:
    """The conditional: a Python `if` on a bool, or a staged `if` on a traced condition."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    trace, start, test = current(), next_serial(), condition.value
    with trace.transaction(staged=True) as first:
        first_result = trace_block(trace, then)
    if first_result is RAISED:
        trace.make_if(test, first.block, Block())
        return otherwise()
    with trace.transaction(staged=True) as second:
        second_result = trace_block(trace, otherwise)
    if second_result is RAISED:
        trace.make_if(test, Block(), second.block)
        trace.redo(first)
        return first_result
    join = Join(trace, start, (test,))
    join.is_among_cases = is_among_cases
    result = join_arms(
        trace, join, functools.partial(trace.make_if, test), [first, second], [first_result, second_result]
    )
    if isinstance(result, Poison):
        result.fail()
    return result


@bookkeeping()
def join_arms(
    trace: Trace, join: Join, make: Callable[..., list[Value]], arms: list[Transaction], results: list[Any]
) -> Any:
    """Join what two blocks wrote and gave. `make(*blocks)` adds the region that owns them."""
    sides = [Side(arm.block, arm.finals) for arm in arms]
    written = {key: at for arm in arms if not arm.has_raised for key, (at, _) in arm.finals.items()}
    rows = [
        [DEAD] * (len(written) + 1) if arm.has_raised else [*map(side.read, written.values()), result]
        for arm, side, result in zip(arms, sides, results, strict=True)
    ]
    patterns = join.flatten_rows([*(location.name for location in written.values()), ""], rows, sides)
    outputs, roots = iter(make(*(side.block for side in sides))), Roots()
    *merged, result = (pattern.build(outputs, roots) for pattern in patterns)
    for location, value in zip(written.values(), merged, strict=True):
        trace.journal.write(location, value)
    return result


def cases(value: Any, use: Callable[[Any], Any]) -> Any:
    """Case analysis: `use(value)`, in a branch for each option if `value` is a `TaggedUnion`."""
    value = current_environment().resolved(value)
    if isinstance(value, Poison):
        value.fail()
    if not isinstance(value, TaggedUnion):
        return use(value)

    def use_option(k: int) -> Any:
        option = value.options[k]
        return cases(option, use) if isinstance(option, ScalarUnion) else use(option)

    def among(k: int) -> Any:
        if k == len(value.options) - 1:
            return use_option(k)
        chosen = as_condition(handle(value.which) == k)
        return if_(chosen, lambda: use_option(k), lambda: among(k + 1), is_among_cases=True)

    return among(0)


def each_case(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an operation accept a `TaggedUnion` for any positional argument."""

    @functools.wraps(operation)
    def run(*args: Any, **kwargs: Any) -> Any:
        for k, arg in enumerate(args):
            if isinstance(arg, TaggedUnion | Poison):
                return cases(arg, lambda option, k=k: run(*args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]
        return operation(*args, **kwargs)

    return run


def as_condition(value: Any) -> bool | Traced:
    """The truth of a number or an array: a bool if that is known now."""
    if isinstance(value, ScalarUnion) and is_exact_in(value.promoted.dtype, value):
        value = value.promoted
    if isinstance(value, TaggedUnion):
        return cases(value, as_condition)  # type: ignore[no-any-return]
    if not isinstance(value, Traced):
        return bool(value)
    if value.ndim:
        basics.require_one_element(value)
        value = value.reshape(())
    if (known := constant(current(), value.value)) is not None:
        return bool(known)
    return value if (value.kind, value.dtype) == (Kind.WEAK, BOOL) else cast(value, dtype=BOOL, kind=Kind.WEAK)  # type: ignore[no-any-return]


def require(holds: Any, error: type[Exception], *message: Any) -> None:
    """Raise unless `holds` is true, now or when the program runs. `message` is strings and integers."""
    basics.require(as_condition(holds), error, *message)
