"""Turns a finished trace into a program and its signature."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tostatic_runtime.devices.programs import check_devices, uses_devices
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.execute import Compiled, run_program
from tostatic_runtime.execute.exits import store_after_error
from tostatic_runtime.ir import Kind, Program, Size, Verifier
from tostatic_runtime.ir.exits import has_pads
from tostatic_runtime.passes import narrow_signatures, remove_dead_code
from tostatic_runtime.passes.exits import drop_idle_safepoints, simplify_exits
from tostatic_runtime.signature import Entry, Input, Miss, Signature, Tree
from tostatic_runtime.transforms.tracking_flags import add_flags

from .boundary.environment import environment_of
from .boundary.flushing import reuse_stored
from .boundary.identities import IdentityDescriber
from .boundary.made_tensors import refuse_joined_tensors
from .boundary.stores import PendingStores
from .boundary.tracer import covering_of
from .control.branches import RAISED
from .libraries.memoised import restore_cache_order
from .state.trace import Trace
from .state.trackings import uncertain_trackings


@dataclass(frozen=True)
class Capture:
    """A program and how to call it. It holds none of the objects that it was traced on."""

    compiled: Compiled
    signature: Signature
    positional: int  # how many of the arguments came by position
    needs_gradient: tuple[bool, ...]
    takes_boxes: bool  # which are Tensors, although the program sees NumPy values
    gradient_notes: Sequence[str]  # what the gradients that it takes itself keep and recompute

    def entry(self) -> Entry:
        program = self.compiled.program
        has_tensors = self.takes_boxes or any(value.type.tracking for value in [*program.inputs, *program.outputs])
        run = functools.partial(run_program, self.compiled) if has_tensors else self.compiled.executable.run
        on_error = functools.partial(store_after_error, self.signature) if has_pads(program.body) else None
        count = len(program.outputs) - len(self.compiled.flagged)
        # Ctrl-C cannot split one plain store, or those that the program makes by itself.
        most_safe = 0 if has_tensors else max(len(self.compiled.donated), 1)
        holds = len(self.signature.stores) > most_safe or any(self.signature.exits)
        return self.signature.entry(run, count, takes_list=has_tensors, on_error=on_error, holds_signals=holds)

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        """The first guard that this call fails."""
        return self.signature.find([], args, kwargs) or None  # type: ignore[return-value]


class Finisher:
    def __init__(self, trace: Trace, name: str, backend: str) -> None:
        self.trace, self.env, self.name, self.backend = trace, environment_of(trace), name, backend
        self.describer = IdentityDescriber(trace)
        self.pending = PendingStores(self.describer)

    def finish(self, positional: int, arguments: Tree, result: Any) -> Capture:
        self.trace.is_covering, returns = False, result is not RAISED
        if returns and self.env.accesses.has_barrier:
            reuse_stored(self.describer, result)
        returned = self.describer.describe(result if returns else None)
        stores = [*self.pending.to_arrays(), *self.pending.to_objects(), *self.pending.of_hooks()] if returns else []
        refuse_joined_tensors(self.trace)
        stores, (result,), self.trace.block.yields = self.pending.placed(stores, [returned])
        self._guard_writes()
        restore_cache_order(self.trace)
        found = Signature(self._inputs(), arguments, self.env.guards.all, stores, result)
        needs_gradient = tuple(self.env.inputs.grad_enabled and each.differentiable for each in found.inputs)
        program = self._program()
        flagged = add_flags(uncertain_trackings(self.trace), found.written.values())
        remove_dead_code(program.body)
        narrow_signatures(program)
        if self.trace.barriers:
            self.trace.barriers.finish(program)
            found = replace(found, inputs=self._inputs())
        simplify_exits(program.body)
        drop_idle_safepoints(program)
        found = replace(found, exits=covering_of(self.trace).exits.used_in(program.body))
        leaves = [program.outputs.index(leaf) for leaf in self.describer.leaves]
        compiled = Compiled(program, self.backend, found.written, flagged, leaves, self.env.hints.gradient_memory)
        notes = self.trace.gradient_notes
        return Capture(compiled, found, positional, needs_gradient, bool(self.trace.differentiated), notes)

    def _inputs(self) -> Sequence[Input]:
        """The inputs of the signature. A run-time size keeps its declared name, or gets one if two axes share it."""
        inputs, found = self.env.inputs, []
        uses = Counter(dim for each in inputs.all for dim in each.value.type.shape if isinstance(dim, Size))
        names = dict(zip((dim for dim in uses if uses[dim] > 1), map("n{}".format, itertools.count()), strict=False))
        for each in inputs.all:
            type, label = each.value.type, each.path.label
            spec = inputs.specs.get(id(each.example)) if type.kind is Kind.ARRAY else None
            shape = spec.shape if spec else tuple(dim if isinstance(dim, int) else names.get(dim) for dim in type.shape)
            name = spec and spec.name or label
            found.append(Input(name, type.kind, type.dtype, shape, not type.stop_gradient, path=each.path))
        return found

    def _guard_writes(self) -> None:
        """Guard that no write is visible through an object that the trace took to be distinct from its target."""
        inputs = self.env.inputs
        self.env.refuse_unseen_writes()
        inputs.guard_overlap()
        inputs.guard_layouts()
        self.env.guard_distinct(self.pending.owners())

    def _program(self) -> Program:
        program = Program(self.name, self.trace.block)
        if program.body.free_values():
            raise UnsupportedError(
                "A value that was computed inside a branch or a loop got out through code that is not converted.",
                "hand it out through a variable, an attribute, a list or a dict.",
            )
        # A schema says what a file may hold, and code that cannot be saved must still run.
        Verifier(schemas=False).verify(program, after="capture")
        if uses_devices(program):
            check_devices(program)
        return program
