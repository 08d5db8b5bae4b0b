"""The tracer that a capture runs: a trace of ops on traced arrays, with the environment that they come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tostatic_runtime.ir import Attrs, Op

from ...spec import InputSpec
from ..state.arrays import apply_to_handles
from ..state.dry_runs import with_numpys_layout
from ..state.trace import Trace
from ..state.values import next_serial
from .environment import Environment
from .hints import Hints


class CaptureTrace(Trace):
    environment: Environment

    def __init__(self, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self._is_composing = False
        super().__init__(Environment(self, hints, specs), hints.specialised)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return apply_to_handles(self, op, operands, attrs)

    def call(self, compose: Callable[..., Any], fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_composing:
            return compose(fn, args, kwargs)
        self._is_composing, start = True, next_serial()
        try:
            result = compose(fn, args, kwargs)
        finally:
            self._is_composing = False
        return with_numpys_layout(result, start, fn, args, kwargs)
