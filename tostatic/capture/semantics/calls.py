"""The call operator, and the limits on inlining a recursion. `capture/dispatch.py` decides what each callee means."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tostatic_runtime.errors import LimitError

from ...convert import is_converted
from ..boundary.roles import is_library_class
from ..control.branches import cases
from ..control.loops import MOST_NODES, MOST_OPEN_STEPS
from ..state.trace import Recursion, current
from ..state.values import Poison, TaggedUnion
from ..static_callable import StaticCallable
from .classes import class_attribute
from .provenance import adopted, is_convertible
from .replacements import replacement_for

MOST_STAGED_RECURSION = 32


def invoke(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(fn, TaggedUnion | Poison):
        return cases(fn, lambda option: invoke(option, *args, **kwargs))
    if isinstance(fn, FunctionType) and is_converted(fn.__code__):
        return call_converted(fn, *args, **kwargs)
    return replacement_for(fn)(*args, **kwargs)


def is_converted_class(cls: type) -> bool:
    return cls.__module__ == "contextlib" or not is_library_class(cls)


def special_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method such as `__len__` that the user's own class defines, ready to call."""
    found = class_attribute(type(owner), name) if is_converted_class(type(owner)) else None
    return (
        functools.partial(invoke, found, owner) if is_convertible(found) or isinstance(found, StaticCallable) else None
    )


def call_converted(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = current()
    recursion = trace.recursion.get(id(fn.__code__))
    if recursion and recursion.open_calls:
        recursion.calls += 1
        if excess := _excess(recursion, trace.work):
            cure = "write it as a loop, with a list as its stack if need be."
            raise LimitError(f"`{fn.__name__}` calls itself {excess}.", cure)
    else:
        recursion = trace.recursion[id(fn.__code__)] = Recursion(trace.work)
    recursion.open_calls.append(sum(transaction.staged for transaction in trace.transactions))
    try:
        result = fn(*args, **kwargs)
    finally:
        recursion.open_calls.pop()
    return adopted(result) if inspect.isgenerator(result) else result


def _excess(recursion: Recursion, work: int) -> str:
    """The limit that a recursion has passed, as part of a message. Empty if it has passed none."""
    if len(set(recursion.open_calls)) > MOST_STAGED_RECURSION:
        return f"under a test on run-time values, over {MOST_STAGED_RECURSION} levels deep"
    if work - recursion.work_before > MOST_NODES:
        return f"so often that unrolling it takes more than {MOST_NODES:,} ops"
    return f"more than {MOST_OPEN_STEPS:,} times" if recursion.calls > MOST_OPEN_STEPS else ""
