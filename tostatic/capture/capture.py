"""One capture: trace a call, and make the program and the Python entry that guards, runs and unpacks it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.devices.programs import check_devices, uses_devices
from tostatic_runtime.eager import Tensor, grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.eager.writes import hand_over
from tostatic_runtime.errors import ConversionError, LimitError, UnsupportedError
from tostatic_runtime.execute import Compiled, run_program
from tostatic_runtime.ir import MalformedProgram, Program, Tracking, Value, verify
from tostatic_runtime.ops.conversion import detach
from tostatic_runtime.passes import remove_dead_code

from ..spec import InputSpec
from .boundary.float_errors import guard_error_state
from .boundary.guards import Path
from .boundary.hints import Hints, choices_behind
from .boundary.outside import Outside
from .boundary.rendering import Renderer
from .boundary.results import Describer, Template
from .control.branches import RAISED, trace_block
from .control.raising import for_the_user
from .python import operators
from .state.arrays import Traced, handle
from .state.forms import container_parts
from .state.journal import Contents
from .state.trace import Restart, Trace
from .state.values import Conflict


@dataclass(frozen=True)
class Call:
    """A call to capture. `labels` name its positional arguments."""

    fn: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    labels: Sequence[str]
    specs: dict[int, InputSpec]  # by the id of an argument
    ignores_devices: bool = False  # as if every Tensor were on the CPU


class Store(NamedTuple):
    """An input array that the call overwrites with `new`, if `happened`."""

    target: Value
    new: Template
    happened: Template
    tracked: bool  # whether the write is part of a gradient's history


class OuterWrite(NamedTuple):
    """Python state that each call changes."""

    label: str
    container: Path | None  # None for a variable or an attribute
    new: Template


@dataclass(frozen=True)
class Capture:
    """A program and how to call it. It holds none of the objects that it was traced on."""

    compiled: Compiled
    entry: Callable[[tuple[Any, ...], dict[str, Any]], Any]  # `(args, kwargs)` to the result, or to a `Miss`
    fetch: Callable[[tuple[Any, ...], dict[str, Any]], Any]  # the same, to the program's inputs
    variables: Callable[[tuple[Any, ...], dict[str, Any]], Any]  # the same, to what each `Path.variable` holds
    guards: Sequence[str]
    needs_gradient: tuple[bool, ...]
    paths: Sequence[Path]  # of the inputs
    arguments: Template  # `(args, kwargs)` as they came; an object that is not a container is "outer"
    result: Template
    stores: Sequence[Store]
    outer_writes: Sequence[OuterWrite]


def capture(call: Call, hints: Hints, backend: str) -> tuple[Capture, Hints]:
    """Run-time numbers and staged loops are tried first. Where the code needs constants, it is traced again."""
    hints, first_error, mode = hints.copy(), None, grad_enabled()
    while True:
        trace = Trace()
        trace.outside = Outside(trace, hints, call.specs)
        trace.outside.inputs.ignores_devices = call.ignores_devices
        try:
            with trace.active(), grad_mode(mode):
                return _Finisher(trace, backend).finish(call, *_run(trace, call)), hints
        except Restart:
            continue
        except RecursionError as error:
            too_deep = LimitError("Calls are nested too deeply to trace.", "write the recursion as a loop.")
            raise for_the_user(too_deep.with_traceback(error.__traceback__)) from None
        except ConversionError as error:
            first_error = first_error or error
            if not _pin_something(trace.outside, error):
                raise for_the_user(first_error if isinstance(error, LimitError) else error) from None


def _pin_something(outside: Outside, error: ConversionError) -> bool:
    numbers = {key for keys in outside.inputs.optional.values() for key in keys}
    blamed = choices_behind(error.values, {**outside.inputs.optional, **outside.trace.loops})
    for choices in (blamed & (numbers | outside.optional_loops), numbers, outside.optional_loops):
        if not choices <= outside.hints.pinned:
            outside.hints.pinned |= choices
            return True
    return False


def _run(trace: Trace, call: Call) -> tuple[Template, Any]:
    outside = trace.outside
    guards, names = outside.guards, tuple(call.kwargs)
    keywords = f"tuple(kwargs) == {guards.constant(names)}" if names else "not kwargs"
    shown = ", ".join([*call.labels, *(f"{name}=" for name in names)])
    guards.require(f"len(args) == {len(call.args)} and {keywords}", f"the arguments are ({shown})")
    guard_error_state(guards)
    args = [outside.resolved(outside.reach(f"args[{k}]", call.labels[k], arg)) for k, arg in enumerate(call.args)]
    kwargs = {
        key: outside.resolved(outside.reach(f"kwargs[{guards.constant(key)}]", key, v))
        for key, v in call.kwargs.items()
    }
    fn, arguments = outside.fixed(call.fn), _as_given(outside, (tuple(args), kwargs), set())
    return arguments, trace_block(trace, lambda: operators.call(fn)(*args, **kwargs))


def _as_given(outside: Outside, value: Any, above: set[int]) -> Template:
    if isinstance(value, Traced):
        return Template("value", value.value)
    if id(value) not in above and (parts := container_parts(value)):
        return Template("form", parts[0], [_as_given(outside, child, {*above, id(value)}) for child in parts[1]])
    path = outside.path_of(value)
    return Template("outer", path) if path or isinstance(value, MethodType) else Template("constant", value)


class _Finisher:
    def __init__(self, trace: Trace, backend: str) -> None:
        self.trace, self.outside, self.backend = trace, trace.outside, backend
        self.guards, self.describer = trace.outside.guards, Describer(trace)

    def finish(self, call: Call, arguments: Template, result: Any) -> Capture:
        guards, inputs, returns = self.guards, self.outside.inputs, result is not RAISED
        returned = self.describer.describe(result if returns else None)
        stores, writes = (self._stores(), self._outer_writes()) if returns else ([], [])
        self.describer.finish()
        arrays = [each.path.label for each in inputs.all if each.buffer and each.buffer.written is not False]
        self.outside.refuse_writes_seen_by_host([*arrays, *(write.label for write in writes)])
        inputs.guard_overlap()
        if self.outside.layout_matters:
            inputs.guard_layouts()
        self.outside.guard_distinct([write.owner for write in writes])

        paths = {each.value: each.path for each in inputs.all}
        fetch = guards.compile(["args", "kwargs"], f"return [{', '.join(path.variable for path in paths.values())}]")
        variables = guards.compile(["args", "kwargs"], "return globals() | locals()")
        renderer, run_at = Renderer(guards), len(guards.lines)
        guards.lines.append("")
        statements = [
            guards.call(
                _store_array, paths[target].variable, renderer.render(new), renderer.render(happened), str(tracked)
            )
            for target, new, happened, tracked in stores
        ]
        statements += [write.statement(renderer.render(write.new)) for write in writes]
        statements.append(f"return {renderer.render(returned)}")
        self.trace.block.yields = renderer.values
        compiled = self._compiled(call)
        guards.lines[run_at] = self._run_statement(compiled)
        return Capture(
            compiled,
            guards.compile(["args", "kwargs"], *statements),
            fetch,
            variables,
            guards.descriptions,
            tuple(self.outside.grad_enabled and not value.type.stop_gradient for value in paths),
            list(paths.values()),
            arguments,
            returned,
            stores,
            [OuterWrite(write.label, write.path, write.new) for write in writes],
        )

    def _compiled(self, call: Call) -> Compiled:
        program = Program(getattr(getattr(call.fn, "fn", call.fn), "__name__", "function"), self.trace.block)
        try:
            verify(program, after="capture")
        except MalformedProgram as fault:
            if "not in scope" not in str(fault):
                raise
            raise UnsupportedError(
                "A value that was computed inside a branch or a loop got out through code that is not converted.",
                "hand it out through a variable, an attribute, a list or a dict.",
            ) from None
        if uses_devices(program):
            check_devices(program)
        remove_dead_code(program.body)
        inputs = self.outside.inputs.all
        return Compiled(
            program,
            self.backend,
            {k for k, each in enumerate(inputs) if each.buffer and each.buffer.written is not False},
        )

    def _run_statement(self, compiled: Compiled) -> str:
        program, guards = compiled.program, self.guards
        variables = [each.path.variable for each in self.outside.inputs.all]
        targets = "".join(f"o{k}, " for k in range(len(program.outputs))) or "_"
        listed = f"[{', '.join(variables)}]"
        if any(value.type.tracking for value in [*program.inputs, *program.outputs]):
            return f"{targets} = {guards.call(run_program, guards.constant(compiled), listed)}"
        return f"{targets} = {guards.call(compiled.executable.run, *variables)}"

    def _stores(self) -> list[Store]:
        stores, describe = [], self.describer.describe
        for each in list(self.outside.inputs.all):
            if (buffer := each.buffer) and buffer.written is not False:
                if isinstance(buffer.state, Conflict):
                    buffer.state.fail()
                tracking = Tracking.TENSOR if each.value.type.device else Tracking.PLAIN  # or it would come to the CPU
                new = handle(buffer.state.value) if buffer.tracked_write else detach(buffer.state, tracking=tracking)
                stores.append(Store(each.value, describe(new), describe(buffer.written), buffer.tracked_write))
        return stores

    def _outer_writes(self) -> list[_OuterWrite]:
        writes = []
        self.describer.keeps_identity = True
        for shadow in list(self.outside.shadows.all.values()):
            if shadow.has_changed:
                refill = functools.partial(
                    self.guards.call, list.extend if shadow.is_tail else _refill, shadow.path.variable
                )
                contents = self.describer.contents(shadow.container)
                writes.append(_OuterWrite(shadow.path.label, shadow.container, refill, contents, shadow.path))
        for slot in list(self.outside.slots.values()):
            value = slot.cell.get()
            if value is not slot.first and not (slot.first.is_adopted and value is slot.first.adopted):
                writes.append(
                    _OuterWrite(slot.first.path.label, slot.owner, slot.store, self.describer.describe(value))
                )
        return writes


class _OuterWrite(NamedTuple):
    label: str
    owner: Any
    statement: Callable[[str], str]
    new: Template
    path: Path | None = None


def _store_array(target: Any, new: Any, was_written: bool, tracked: bool) -> None:
    if was_written and isinstance(target, Tensor):
        target._assign(new) if tracked else hand_over(target, new)
    elif was_written:
        np.copyto(target, np.asarray(new))


def _refill(container: Any, like: Any) -> None:
    Contents(container, 0).set(Contents(like, 0).get())
