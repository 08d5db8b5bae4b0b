"""One capture: trace a call, as often as it takes to find what must be constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError, LimitError
from tostatic_runtime.ir import Value
from tostatic_runtime.signature import Container, Tree
from tostatic_runtime.signature.guards import ARITY, KEYWORDS, NO_KEYWORDS
from tostatic_runtime.signature.trees import constant, outer

from ..spec import InputSpec
from .boundary.float_errors import guard_error_state
from .boundary.hints import Hints, choices_behind
from .boundary.outside import Outside
from .control.branches import trace_block
from .control.raising import for_the_user
from .entry import Capture, Finisher
from .python import gradients, operators
from .python.unions import as_returned
from .state.arrays import Traced
from .state.forms import container_parts
from .state.trace import Restart, Trace


@dataclass(frozen=True)
class Call:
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


def capture(call: Call, hints: Hints, backend: str) -> tuple[Capture, Hints]:
    """Run-time numbers and staged loops are tried first. Where the code needs constants, it is traced again."""
    hints, first_error, mode = hints.copy(), None, grad_enabled()
    while True:
        trace = Trace()
        trace.outside = Outside(trace, hints, call.specs)
        trace.outside.inputs.is_for_saving = call.is_for_saving
        try:
            with trace.active(), grad_mode(mode):
                return Finisher(trace, call.name, backend).finish(len(call.args), *_run(trace, call)), hints
        except Restart:
            continue
        except RecursionError as error:
            cure = "write the recursion as a loop, or flatten the branches."
            too_deep = LimitError("Calls or blocks are nested too deeply to trace.", cure)
            raise for_the_user(too_deep.with_traceback(error.__traceback__), call.fn) from None
        except ConversionError as error:
            gradients.mend_cure(trace, error)
            first_error = first_error or error
            if not _pin_something(trace.outside, error):
                raise for_the_user(first_error if isinstance(error, LimitError) else error, call.fn) from None


def _pin_something(outside: Outside, error: ConversionError) -> bool:
    numbers = outside.inputs.possible_constants()
    blamed = choices_behind(error.values, {**outside.inputs.optional, **outside.trace.loops})
    for choices in (blamed & (numbers | outside.optional), numbers, outside.optional):
        if not choices <= outside.hints.pinned:
            outside.hints.pinned |= choices
            return True
    return False


def _run(trace: Trace, call: Call) -> tuple[Tree, Any]:
    """The tree of the arguments, and the result."""
    outside, names = trace.outside, tuple(call.kwargs)
    says = f"the arguments are ({', '.join([*call.labels, *(f'{name}=' for name in names)])})"
    outside.guards.require(ARITY, expected=len(call.args), says=says)
    outside.guards.require(KEYWORDS if names else NO_KEYWORDS, expected=names, says=says)
    guard_error_state(outside.guards)
    args = [outside.read("argument", k, label=call.labels[k], found=arg) for k, arg in enumerate(call.args)]
    kwargs = {key: outside.read("argument", key, label=key, found=arg) for key, arg in call.kwargs.items()}
    positions = {each.value: k for k, each in enumerate(outside.inputs.all)}
    given = tuple(_as_given(outside, arg, positions, set()) for arg in [*args, *kwargs.values()])
    fn, arguments = outside.fixed(call.fn), Tree("container", Container(dict, (*call.labels, *names)), given)
    return arguments, trace_block(trace, lambda: as_returned(operators.call(fn)(*args, **kwargs)))


def _as_given(outside: Outside, value: Any, positions: dict[Value, int], above: set[int]) -> Tree:
    if isinstance(value, Traced):  # one that overlaps another is a view of an input
        is_input = value.value in positions
        return Tree("input", positions[value.value]) if is_input else constant(InputSpec(value.shape, value.dtype))
    if id(value) not in above and (parts := container_parts(value)):
        children = (_as_given(outside, child, positions, {*above, id(value)}) for child in parts[1])
        return Tree("container", parts[0], tuple(children))
    return outer(path) if (path := outside.path_of(value)) else constant(value)
