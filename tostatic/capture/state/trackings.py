"""Answers whether a traced value is a Tensor, or needs a gradient, which may depend on the path.

A loop's later trips are not known while its body is traced. So the descriptor answers at first. If the finished program
shows that it may be wrong, capture starts again, and on that line of the user's the running program answers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tostatic_runtime.execute.trackings import Doubts, reaches
from tostatic_runtime.ir import Tracking, Value

from .trace import Trace


def has_tracking(trace: Trace, value: Value, level: Tracking) -> bool | Value:
    if value.type.tracking < level:
        return False
    site = reaches, trace.where()
    if site in trace.specialised:
        return trace.emit(reaches, [value], {"level": level})[0]
    trace.assumed.append((value, level, site))
    return True


def if_tensor(trace: Trace, value: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Value:
    """One of two values."""
    is_tensor = has_tracking(trace, value, Tracking.TENSOR)
    if isinstance(is_tensor, Value):
        return trace.choose(is_tensor, then, otherwise).value
    return trace.lift(then() if is_tensor else otherwise())


def checked_doubts(trace: Trace) -> Doubts:
    """Those of a finished trace, none of which it has taken for a fact."""
    doubts = Doubts(trace.block, trace.placeholders)
    trace.require_specialised(*(site for value, level, site in trace.assumed if (value, level) in doubts))
    return doubts
