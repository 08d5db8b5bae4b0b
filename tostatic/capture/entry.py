"""A finished trace as a program, and the Python entry that guards it, runs it and unpacks its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.devices.programs import check_devices, uses_devices
from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.writes import hand_over
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.execute import Compiled, run_program
from tostatic_runtime.ir import MalformedProgram, Program, Tracking, Value, verify
from tostatic_runtime.ops.conversion import detach
from tostatic_runtime.passes import remove_dead_code

from .boundary.guards import Path
from .boundary.rendering import Renderer
from .boundary.results import Describer, Template
from .control.branches import RAISED
from .state.arrays import handle
from .state.journal import Contents
from .state.trace import Trace
from .state.values import Conflict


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


class Finisher:
    def __init__(self, trace: Trace, name: str, backend: str) -> None:
        self.trace, self.outside, self.name, self.backend = trace, trace.outside, name, backend
        self.guards, self.describer = trace.outside.guards, Describer(trace)

    def finish(self, arguments: Template, result: Any) -> Capture:
        guards, returns = self.guards, result is not RAISED
        returned = self.describer.describe(result if returns else None)
        stores, writes = (self._stores(), self._outer_writes()) if returns else ([], [])
        self.describer.finish()
        self._guard_writes(writes)

        paths = {each.value: each.path for each in self.outside.inputs.all}
        fetch = guards.compile(["args", "kwargs"], f"return [{', '.join(path.variable for path in paths.values())}]")
        variables = guards.compile(["args", "kwargs"], "return globals() | locals()")
        renderer, run_at = Renderer(guards), len(guards.lines)
        guards.lines.append("")  # for the run, whose outputs are known once all that follows it is rendered
        statements = [
            guards.call(
                _store_array, paths[target].variable, renderer.render(new), renderer.render(happened), str(tracked)
            )
            for target, new, happened, tracked in stores
        ]
        statements += [write.statement(renderer.render(write.new)) for write in writes]
        statements.append(f"return {renderer.render(returned)}")
        self.trace.block.yields = renderer.values
        written = {list(paths).index(store.target): int(renderer.render(store.new)[1:]) for store in stores}
        compiled = self._compiled(written)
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

    def _guard_writes(self, writes: Sequence[_PendingWrite]) -> None:
        """A write must not be seen through anything that the trace took to be distinct from its target."""
        inputs = self.outside.inputs
        arrays = [each.path.label for each in inputs.all if each.buffer and each.buffer.written is not False]
        self.outside.refuse_writes_seen_by_host([*arrays, *(write.label for write in writes)])
        inputs.guard_overlap()
        if self.outside.layout_matters:
            inputs.guard_layouts()
        self.outside.guard_distinct([write.owner for write in writes])

    def _compiled(self, written: dict[int, int]) -> Compiled:
        program = Program(self.name, self.trace.block)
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
        return Compiled(program, self.backend, written)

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

    def _outer_writes(self) -> list[_PendingWrite]:
        writes = []
        self.describer.keeps_identity = True
        for shadow in list(self.outside.shadows.all.values()):
            if shadow.has_changed:
                refill = functools.partial(
                    self.guards.call, list.extend if shadow.is_tail else _refill, shadow.path.variable
                )
                contents = self.describer.contents(shadow.container)
                writes.append(_PendingWrite(shadow.path.label, shadow.container, refill, contents, shadow.path))
        for slot in list(self.outside.slots.values()):
            value = slot.cell.get()
            if value is not slot.first and not (slot.first.is_adopted and value is slot.first.adopted):
                writes.append(
                    _PendingWrite(slot.first.path.label, slot.owner, slot.store, self.describer.describe(value))
                )
        return writes


class _PendingWrite(NamedTuple):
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
