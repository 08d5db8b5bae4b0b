"""Tests whether a traced value is a Tensor, or needs a gradient, which may depend on the path.

A loop's later iterations are not known while its body is traced. So capture speculates that the descriptor is exact. If
the finished program shows otherwise, capture restarts, and that line of the user's becomes a run-time test.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tostatic_runtime.analysis.trackings import UncertainTrackings
from tostatic_runtime.ir import Tracking, Value
from tostatic_runtime.transforms.tracking_flags import tracking_flag

from .trace import Trace


def has_tracking(trace: Trace, value: Value, level: Tracking) -> bool | Value:
    if value.type.tracking < level:
        return False
    site = tracking_flag, trace.where()
    if site in trace.specialised:
        return trace.emit(tracking_flag, [value], {"level": level})[0]
    trace.assumed.append((value, level, site))
    return True


def if_tensor(trace: Trace, value: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Value:
    """`then()` on the paths where `value` is a Tensor, else `otherwise()`."""
    is_tensor = has_tracking(trace, value, Tracking.TENSOR)
    if isinstance(is_tensor, Value):
        return trace.choose(is_tensor, then, otherwise).value
    return trace.lift(then() if is_tensor else otherwise())


def uncertain_trackings(trace: Trace) -> UncertainTrackings:
    """The path-dependent trackings of a finished trace. Restarts the capture if it assumed one of them."""
    uncertain = UncertainTrackings(trace.block, trace.placeholders)
    trace.require_specialised(*(site for value, level, site in trace.assumed if (value, level) in uncertain))
    return uncertain
