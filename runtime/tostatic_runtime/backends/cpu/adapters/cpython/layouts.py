"""Arguments that are not dense. A program is compiled for C order, and again for each other layout that it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .....ir import WHILE, Descriptor, Kind, Program, tracing
from .....locking import compiler_lock
from .....ops.primitives.stores import expose, first_writes, overlaps_itself, references
from ....interpreter import interpret
from ....interrupts import with_signals_held
from ....loops.bufferize.host import ContiguousOver, StridePattern
from .sweeps import swept_inputs

_MOST_VARIANTS = 6  # One more takes any strides.
_COPIED_BYTES = 2**14  # To copy this much takes microseconds, and saves compiling a variant.

Layouts: TypeAlias = tuple[tuple[int, StridePattern], ...]  # by position, of the inputs that are not dense
Runner: TypeAlias = Callable[..., tuple[Any, ...]]
_Array: TypeAlias = np.ndarray[Any, Any]


@functools.lru_cache(maxsize=1024)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> StridePattern | None:
    """None if a stride is not a whole number of elements, as in a field of packed records."""
    steps = {axis: stride for axis, stride in enumerate(strides) if shape[axis] > 1}
    if any(stride % itemsize for stride in steps.values()):
        return None
    known: dict[int, int | ContiguousOver] = {
        stride * shape[axis]: ContiguousOver(axis) for axis, stride in steps.items()
    }
    known |= {0: 0, itemsize: 1, -itemsize: -1}
    return tuple(known.get(steps.get(axis, 0)) for axis in range(len(shape)))


def array_inputs(program: Program) -> dict[int, Descriptor]:
    """Those whose memory native code works on."""
    donated, inputs = references(program.body), enumerate(program.inputs)
    return {k: x.type for k, x in inputs if x in donated or (x.type.kind is Kind.ARRAY and x.type.shape)}


def require_type(array: _Array, type: Descriptor) -> None:
    if array.ndim != type.ndim or (type.kind is Kind.ARRAY and array.dtype != type.dtype):
        raise TypeError(f"the program expects {type}, but got {array.dtype} of shape {array.shape}")


class Variants:
    """Takes the calls whose arrays are not all plain, dense and, if stored to, writable."""

    def __init__(self, program: Program, compile: Callable[[Layouts], Runner]) -> None:
        self.program, self.compile = program, compile
        self.arrays, self.written = array_inputs(program), first_writes(program.body)
        self.donated = set(map(program.inputs.index, references(program.body).values()))
        ops = {node.op for node in program.body.walk()}
        self.may_copy = WHILE in ops and expose not in ops  # a host call must find a donated input up to date
        self.runs: dict[Layouts, Runner] = {}

    @functools.cached_property
    def swept(self) -> set[int]:
        return swept_inputs(self.program)

    @functools.cached_property
    def interpreted(self) -> Runner:
        return interpret(self.program)

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        inputs, layouts = list(given), []
        for k, type in self.arrays.items():
            array = inputs[k] = np.asarray(inputs[k])
            require_type(array, type)
            flags, is_donated = array.flags, k in self.donated
            if k in self.written and (not flags.writeable or overlaps_itself(array)):
                return self.interpreted(*given)  # which raises the right error
            if flags.c_contiguous and flags.aligned:
                continue
            if array.nbytes <= _COPIED_BYTES and not is_donated:
                inputs[k] = array.copy()
            elif self.may_copy and k in self.swept:
                return self._on_a_copy(inputs, k)
            elif (layout := layout_of(array.shape, array.strides, array.itemsize)) is not None:
                layouts.append((k, layout))
            else:
                return self._on_a_copy(inputs, k) if self.may_copy else self.interpreted(*given)
        return (self.runs.get(key := tuple(layouts)) or self._variant(key))(*inputs)

    def _variant(self, layouts: Layouts) -> Runner:
        with compiler_lock, tracing(None):
            if layouts not in self.runs and len(self.runs) > _MOST_VARIANTS:
                return self._for_any_strides
            if layouts not in self.runs:
                self.runs[layouts] = self.compile(layouts)
            return self.runs[layouts]

    @functools.cached_property
    def _for_any_strides(self) -> Runner:
        return self.compile(tuple((k, (None,) * type.ndim) for k, type in self.arrays.items()))

    def _on_a_copy(self, inputs: list[Any], position: int) -> tuple[Any, ...]:
        """Of a donated input, only the elements that have changed go back: other threads may be writing the rest."""
        array, copy = inputs[position], inputs[position].copy()
        before, inputs[position] = copy.copy() if position in self.written else None, copy
        if before is None:
            return self(*inputs)

        def run_and_store() -> tuple[Any, ...]:
            try:
                return tuple(array if result is copy else result for result in self(*inputs))
            finally:
                bits = f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}"
                np.copyto(array, copy, where=copy.view(bits) != before.view(bits))

        return with_signals_held(run_and_store)()
