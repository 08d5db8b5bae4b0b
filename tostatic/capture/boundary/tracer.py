"""The tracer that a capture runs: a trace of ops on traced arrays, with the environment that they come from."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import Attrs, Descriptor, DType, Kind, Node, Op, Value
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.parts import part_of
from tostatic_runtime.ops.primitives.warning import warn_as

from ...spec import InputSpec
from ..state.arrays import apply_to_handles
from ..state.dry_runs import with_numpys_layout
from ..state.journal import Field
from ..state.partial_writes import stage_partial_write
from ..state.trace import Trace
from ..state.values import BEFORE_TRACING, next_serial
from .covering import Covering
from .environment import Environment
from .hints import Hints

_DISCARDS = np.exceptions.ComplexWarning("Casting complex values to real discards the imaginary part")


def _drops_imaginary_part(given: Descriptor, dtype: DType) -> bool:
    return given.dtype.kind == "c" and given.kind is not Kind.WEAK and dtype.kind in "iuf"


class CaptureTrace(Trace):
    environment: Environment

    def __init__(self, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self._is_composing = False
        self._first_passes = types.SimpleNamespace()  # a flag for each line that has asked
        super().__init__(Environment(self, hints, specs), hints.specialised)
        self.covering = Covering(self)

    def cover(self, node: Node) -> None:
        with self.environment.accesses.paused():
            self.covering.cover(node)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return apply_to_handles(self, op, operands, attrs)

    def emit(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value]:
        if op is cast and _drops_imaginary_part(inputs[0].type, attrs["dtype"]):
            if self.checked:  # or else it is no cast of the user's
                with self.on_values():
                    warn_as(np.ndarray.astype, (np.zeros(0, complex), attrs["dtype"]), {}, like=_DISCARDS)
            inputs = super().emit(part_of, inputs, {"imaginary": False})
        return super().emit(op, inputs, attrs)

    def warning_filters(self) -> tuple[Any, ...]:
        return self.warning_scopes[0].all_filters() if self.warning_scopes else ()

    def is_first_pass(self) -> Any:
        if self.scope() is None:
            return True
        flag = Field(self._first_passes, str(self.where()), BEFORE_TRACING, "a warning")
        is_first = vars(self._first_passes).setdefault(flag.attribute, True)
        self.journal.write(flag, False)
        return is_first

    def lift(self, operand: Any) -> Value:
        self.environment.refuse_local_id(operand)
        return super().lift(operand)

    def call(self, compose: Callable[..., Any], fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_composing:
            return compose(fn, args, kwargs)
        self._is_composing, start = True, next_serial()
        try:
            result = None if stage_partial_write(fn, args, kwargs) else compose(fn, args, kwargs)
        finally:
            self._is_composing = False
        return with_numpys_layout(result, start, fn, args, kwargs)


def covering_of(trace: Trace) -> Covering:
    assert isinstance(trace, CaptureTrace)
    return trace.covering
