"""The ways to stage a host call, which decide whether it is a barrier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir import Descriptor, Value

from ..boundary.accesses import BARRIERS
from ..boundary.environment import environment_of
from ..boundary.host import Flatten, HostFunction, host_function, staged_results
from ..state.trace import current
from .barriers import barriers_of


def call_staged(fn: Any, args: Sequence[Any], returns: Sequence[Descriptor], flatten: Flatten) -> tuple[Any, ...]:
    """`ts.host_call` in a converted function."""
    name, is_recorded = getattr(fn, "__name__", "host"), grad_enabled()

    def without_history(result: Any) -> Sequence[Any]:
        results = flatten(result)
        if is_recorded and any(map(needs_gradient, results)):  # from a Tensor that is no input of the program
            raise GradientError(
                f"`{name}` runs on the host and returns a value that needs a gradient, which would be lost.",
                "call it directly, or apply `ts.stop_gradient` to what it returns.",
            )
        return results

    return staged_results(stage_barrier(host_function(fn, args, {}, returns, without_history, is_barrier=True)))


def call_observer(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor] = (),
    flatten: Flatten = lambda result: (),
) -> list[Value]:
    """Stage a call of a library's function. It is a barrier if its arguments may lead it to the user's objects."""
    function = host_function(fn, args, kwargs, returns, flatten, is_barrier=True)
    return stage_barrier(function, reloads=False) if function.meets_objects else function.emit()


def store_for_host() -> None:
    """Make the stores so far, for host calls that cannot be barriers themselves."""
    if environment_of(current()).written():
        stage_barrier(host_function(tuple, (), {}, (), tuple), reloads=False)


def stage_barrier(function: HostFunction, *, reloads: bool = True) -> list[Value]:
    trace = current()
    if environment_of(trace).inputs.is_for_saving or trace.scratch_cache:  # such a program never runs it
        return function.emit()
    trace.require_specialised(BARRIERS)
    return barriers_of(trace).stage(function, reloads)
