"""The ways to stage a host call, which decide whether it is a barrier."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir import Descriptor, Value

from ..boundary.accesses import BARRIERS
from ..boundary.environment import environment_of
from ..boundary.host import Flatten, HostFunction, host_function, staged_results
from ..boundary.lending import Loan
from ..boundary.roles import may_reach_state
from ..state.trace import Trace, current
from .barriers import Changes, barriers_of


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

    env = environment_of(current())
    function = host_function(fn, args, {}, returns, without_history, is_barrier=True, loan=Loan(env, args))
    inputs = env.inputs
    inputs.guard_grad_mode()
    if is_recorded != inputs.grad_enabled:
        run = functools.partial(_in_grad_mode, is_recorded, function.run)
        function = replace(function, run=functools.update_wrapper(run, function.run))
    return staged_results(stage_barrier(function))


def _in_grad_mode(is_enabled: bool, run: Callable[..., Any], *operands: Any) -> Any:
    with grad_mode(is_enabled):
        return run(*operands)


def call_observer(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor] = (),
    flatten: Flatten = lambda result: (),
    *,
    may_change: Changes = Changes.NOTHING,
) -> list[Value]:
    """Stage a call of a library's function. It is a barrier if its arguments may lead it to the user's objects."""
    function = host_function(fn, args, kwargs, returns, flatten, is_barrier=True)
    return stage_barrier(function, may_change) if function.meets_objects else function.emit()


def between_barriers(name: str, functions: Iterable[Any], stage: Callable[[], Any]) -> Any:
    """`stage()`, whose nodes call these functions of the user's and cannot be barriers themselves."""
    trace = current()
    if not (_has_barriers(trace) and any(map(may_reach_state, functions))):
        return stage()
    trace.require_specialised(BARRIERS)
    return barriers_of(trace).around(name, stage)


def stage_barrier(function: HostFunction, may_change: Changes = Changes.ANYTHING) -> list[Value]:
    trace = current()
    if not _has_barriers(trace):
        return function.emit()
    trace.require_specialised(BARRIERS)
    return barriers_of(trace).stage(function, may_change).results


def _has_barriers(trace: Trace) -> bool:
    """A file holds no outer objects, and a scratch trace is never run."""
    return not environment_of(trace).inputs.is_for_saving and not trace.scratch_cache
