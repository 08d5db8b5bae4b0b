"""The capture driver: traces a call, and again after each speculation that fails."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError, LimitError, UnsupportedError
from tostatic_runtime.ir import Value
from tostatic_runtime.signature import Container, Tree
from tostatic_runtime.signature.guards import ARITY, KEYWORDS, NO_KEYWORDS
from tostatic_runtime.signature.trees import constant, outer

from ..spec import InputSpec
from . import dispatch, operators  # noqa: F401  (`dispatch` registers itself)
from .boundary.environment import Environment
from .boundary.float_errors import guard_error_state
from .boundary.hints import Hints, choices_behind
from .boundary.tracer import CaptureTrace
from .control.barriers import barriers_of
from .control.branches import trace_block
from .control.raising import for_the_user
from .control.reloads import EITHER_TYPE, RELOADED, of_sort, reload_choices
from .entry import Capture, Finisher
from .semantics.contexts import closing_generators
from .semantics.unions import as_returned
from .state.arrays import Traced
from .state.forms import container_parts
from .state.trace import CaptureFault, Restart
from .tensors import gradients


@dataclass(frozen=True)
class CaptureRequest:
    """A call to capture. `labels` name its positional arguments."""

    fn: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    labels: Sequence[str]
    specs: dict[int, InputSpec]  # by the id of an argument
    is_for_saving: bool = False  # Tensors count as on the CPU, and what has a spec is only a stand-in

    @property
    def name(self) -> str:
        return getattr(getattr(self.fn, "fn", self.fn), "__name__", "function")


def capture(call: CaptureRequest, hints: Hints, backend: str) -> tuple[Capture, Hints]:
    """Capture a call.

    Run-time numbers and staged loops are tried first, and specialised where the code needs constants.
    """
    hints, first_error, mode = hints.copy(), None, grad_enabled()
    while True:
        trace = CaptureTrace(hints, call.specs)
        trace.environment.inputs.is_for_saving = call.is_for_saving
        try:
            with trace.active(), grad_mode(mode):
                return Finisher(trace, call.name, backend).finish(len(call.args), *_run(trace, call)), hints
        except Restart:
            continue
        except RecursionError as error:
            cure = "make a recursive generator a function that appends to a list, or flatten the branches."
            too_deep = LimitError("Calls or blocks are nested too deeply to trace.", cure)
            raise for_the_user(too_deep.with_traceback(error.__traceback__), call.fn) from None
        except CaptureFault as fault:
            cure = 'report it as a bug in tostatic. Meanwhile, use `fallback="eager"`.'
            failed = UnsupportedError(f"Capture failed at this branch or loop, with {fault.__cause__!r}.", cure)
            raise for_the_user(failed.with_traceback(fault.__traceback__), call.fn) from fault.__cause__
        except ConversionError as error:
            gradients.mend_cure(trace, error)
            first_error = first_error or error
            if not _specialise_further(trace, error):
                raise for_the_user(first_error if isinstance(error, LimitError) else error, call.fn) from None


def _specialise_further(trace: CaptureTrace, error: ConversionError) -> bool:
    """Take back the speculations that `error` blames, or else all numbers, or else all. False if none is left.

    A reload goes before any other that is blamed. If none is, they go by halves, those that were read last first.
    """
    env = trace.environment
    numbers, reloads = env.inputs.possible_constants(), reload_choices(trace)
    blamed = choices_behind(error.values, {**env.inputs.optional, **trace.loops})
    latest = set(reloads[-max(len(of_sort(RELOADED, trace.specialised)), 1) :])
    blamed_first = of_sort(EITHER_TYPE, blamed), of_sort(RELOADED, blamed), blamed & (numbers | trace.speculated)
    for choices in (*blamed_first, numbers, latest, trace.speculated):
        if not choices <= trace.specialised:
            trace.specialised |= choices
            return True
    return False


def _run(trace: CaptureTrace, call: CaptureRequest) -> tuple[Tree, Any]:
    """Trace the call. Returns the tree of its arguments, and its result."""
    env, names = trace.environment, tuple(call.kwargs)
    says = f"the arguments are ({', '.join([*call.labels, *(f'{name}=' for name in names)])})"
    env.guards.require(ARITY, expected=len(call.args), says=says)
    env.guards.require(KEYWORDS if names else NO_KEYWORDS, expected=names, says=says)
    guard_error_state(env.guards)
    args = [env.read("argument", k, label=call.labels[k], found=arg) for k, arg in enumerate(call.args)]
    kwargs = {key: env.read("argument", key, label=key, found=arg) for key, arg in call.kwargs.items()}
    positions = {each.value: k for k, each in enumerate(env.inputs.all)}
    given = tuple(_as_given(env, arg, positions, set()) for arg in [*args, *kwargs.values()])
    fn, arguments = env.fixed(call.fn), Tree("container", Container(dict, (*call.labels, *names)), given)

    def trace_call(leaving: Callable[[Any], Any]) -> Any:
        with closing_generators():
            return trace_block(trace, lambda: leaving(operators.call(fn)(*args, **kwargs)))

    if env.accesses.is_on:  # where a number that a host call has set keeps its very type
        return arguments, barriers_of(trace).trace_to_fixed_point(lambda: trace_call(lambda result: result))
    return arguments, trace_call(as_returned)


def _as_given(env: Environment, value: Any, positions: dict[Value, int], above: set[int]) -> Tree:
    if isinstance(value, Traced):  # one that overlaps another is a view of an input
        is_input = value.value in positions
        return Tree("input", positions[value.value]) if is_input else constant(InputSpec(value.shape, value.dtype))
    if id(value) not in above and (parts := container_parts(value)):
        children = (_as_given(env, child, positions, {*above, id(value)}) for child in parts[1])
        return Tree("container", parts[0], tuple(children))
    return outer(path) if (path := env.path_of(value)) else constant(value)
