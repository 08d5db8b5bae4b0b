"""A program together with the executables made from it, each compiled once, when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..backends import Executable, compile_program
from ..backends.on_devices import compile_for_devices
from ..devices.programs import uses_devices
from ..ir import Kind, Program, tracing
from ..locking import compiler_lock
from ..ops.primitives.memory import OverBudget
from ..passes import optimize
from ..passes.donation import donate
from ..passes.optimism import assume_within_budget
from ..signals import interruptible
from ..transforms.leaves import outputs_with_history
from ..transforms.split import BackwardProgram, Split, split
from ..transforms.tracking_flags import Flagged


@dataclass(frozen=True)
class Differentiated:
    split: Split
    forward: Compiled
    _backwards: dict[tuple[BackwardProgram, tuple[int, ...]], Compiled] = field(default_factory=dict)

    def backward(self, which: BackwardProgram, asked: tuple[int, ...] = ()) -> Compiled:
        """One of the split's backward programs, which also gives the masks of the inputs at `asked`."""
        if (which, asked) not in self._backwards:
            program = which.program(self.forward.program.name, asked)
            self._backwards.setdefault((which, asked), Compiled(program, self.forward.backend, budget=math.inf))
        return self._backwards[which, asked]


class Compiled:
    def __init__(
        self,
        program: Program,
        backend: str,
        written: Mapping[int, int] | None = None,
        flagged: Flagged = (),
        leaves: Sequence[int] = (),
        budget: float | None = None,
    ) -> None:
        """`written` maps each input that the code writes to, to the output that is its final value.

        The caller stores that after each call, unless the input is `donated`: then the output is the input itself.
        The outputs at `leaves` stand for leaves that the program makes and the caller is to hold.
        `budget` is the `gradient_memory` of each call that a backward pass may go through.
        """
        self.program, self.backend, self.written, self.flagged = program, backend, written or {}, flagged
        self.leaves, self.budget = leaves, budget
        self.donated = {k: output for k, output in self.written.items() if self._can_donate(k, output)}
        # The inputs that may come as another kind of number than the program takes, or as lists of Tensors.
        self.inputs_to_convert = [
            (k, v.type.kind) for k, v in enumerate(program.inputs) if v.type.kind is Kind.LIST or not v.type.shape
        ]
        self.has_lists = any(kind is Kind.LIST for _, kind in self.inputs_to_convert)
        self.tensor_outputs = [k for k, v in enumerate(program.outputs) if v.type.is_tensor]
        self._executable: Executable | None = None
        self._differentiated: dict[tuple[bool, ...], Differentiated | None] = {}

    def _can_donate(self, position: int, output: int) -> bool:
        old, new = self.program.inputs[position].type, self.program.outputs[output].type
        is_alike = old.kind is Kind.ARRAY and (old.kind, old.dtype, old.ndim) == (new.kind, new.dtype, new.ndim)
        return is_alike and old.device is None

    @property
    def executable(self) -> Executable:
        if self._executable is None:
            self._executable = self._compile_once()
        return self._executable

    @interruptible
    def _compile_once(self) -> Executable:
        with compiler_lock, tracing(None):
            self._executable = self._executable or self._compile()
        return self._executable

    def _compile(self) -> Executable:
        program = donate(self.program, self.donated)
        if self.uses_devices:
            return compile_for_devices(optimize(program), [value.type for value in self.program.outputs])
        if self.backend == "native" and (usual := assume_within_budget(program)):
            return _with_fallback(compile_program(optimize(usual), self.backend), program)
        return compile_program(optimize(program), self.backend)

    @property
    def uses_devices(self) -> bool:
        """Then `backend` plays no part."""
        return uses_devices(self.program)

    def differentiated(self, needs_gradient: tuple[bool, ...]) -> Differentiated | None:
        """None if no output has a history, given the inputs that need a gradient."""
        if needs_gradient not in self._differentiated:
            with compiler_lock:
                if needs_gradient not in self._differentiated:
                    self._differentiated[needs_gradient] = self._differentiate(needs_gradient)
        return self._differentiated[needs_gradient]

    @interruptible
    def _differentiate(self, needs_gradient: tuple[bool, ...]) -> Differentiated | None:
        against = [value for value, needed in zip(self.program.inputs, needs_gradient, strict=True) if needed]
        if not outputs_with_history(self.program.body, against):
            return None
        parts = split(self.program, needs_gradient, self.written, self.leaves, self.budget)
        # A write that has a gradient is left to the tape, which must record it whole or not at all.
        donated = {k: output for k, output in self.donated.items() if output not in parts.from_outputs.seeds}
        return Differentiated(parts, Compiled(parts.forward, self.backend, donated))


def _with_fallback(usual: Executable, whole: Program) -> Executable:
    """Runs `usual` until it first gives up. Only then is the whole program compiled, to take its place."""
    fallback: list[Executable] = []

    @interruptible
    def compile_whole() -> None:
        with compiler_lock, tracing(None):
            fallback[:] = fallback or [compile_program(optimize(whole), "native")]

    def run(*inputs: Any) -> tuple[Any, ...]:
        if not fallback:
            try:
                return usual.run(*inputs)
            except OverBudget:
                pass
            compile_whole()
        return fallback[0].run(*inputs)

    return replace(usual, run=run)
