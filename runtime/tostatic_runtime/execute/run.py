"""`run_program`: a whole program as one op on the eager tape, and its grad node.

The tape knows only arrays, so each item of a tensor array is an input or an output of its own there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..eager import GradNode, Tensor, grad_enabled, wrap
from ..errors import GradientError
from ..ir import Descriptor, Kind, Tracking, Value, conform
from .compiled import Compiled, Differentiated
from .scope import StepScope


def run_program(compiled: Compiled, inputs: Sequence[Any]) -> list[Any]:
    """Inputs, parameters among them, are Tensors or plain values. Each output is made from its descriptor."""
    program = compiled.program
    data = [_data(x, value.type) for x, value in zip(inputs, program.inputs, strict=True)]
    needs_gradient = tuple(map(_needs_gradient, inputs)) if grad_enabled() else ()
    parts = compiled.differentiated(needs_gradient) if True in needs_gradient else None
    if parts is None:
        return list(map(_without_history, compiled.executable.run(*data), program.outputs))

    results = parts.forward.executable.run(*data)
    wanted = [x for x, needed in zip(inputs, needs_gradient, strict=True) if needed]
    node = RunProgramNode([item for x in wanted for item in _items(x)], 0)
    node.parts, node.from_saved, node.spent = parts, False, set()
    node.input_lengths = [len(x) if isinstance(x, list) else None for x in wanted]
    seeds = parts.split.from_outputs.seeds
    outputs = node.give_history(results, seeds)
    for k, value in enumerate(program.outputs):
        if k not in seeds:
            outputs[k] = _without_history(outputs[k], value)
    node.scope = StepScope(parts.split.saved, inputs, outputs)
    return outputs[: len(program.outputs)]


def _items(x: Any) -> Sequence[Any]:
    return x if isinstance(x, list) else (x,)


def _needs_gradient(x: Any) -> bool:
    if isinstance(x, Tensor):
        return not x.stop_gradient
    return isinstance(x, _WithHistory)


class _WithHistory(list[Any]):
    """A tensor array whose items are Tensors that need gradients."""


def _data(x: Any, type: Descriptor) -> Any:
    if isinstance(x, Tensor):
        x = x._data
    elif isinstance(x, _WithHistory):
        return [item._data if isinstance(item, Tensor) else item for item in x]
    return conform(x, type.kind)


def _strong(data: Any) -> Any:
    return data if isinstance(data, np.ndarray | np.generic) else np.asarray(data)[()]


def _without_history(data: Any, value: Value) -> Any:
    if value.type.tracking is Tracking.PLAIN or Kind.WEAK in (value.type.kind, value.type.item_kind):
        return data
    return [item if item is None else wrap(item) for item in data] if value.type.kind is Kind.LIST else wrap(data)


class RunProgramNode(GradNode):
    """Replays a backward program: the one from the outputs, or for a higher order the one from the saved values."""

    __slots__ = ("from_saved", "input_lengths", "parts", "reached", "scope", "shapes", "spent")

    parts: Differentiated
    scope: StepScope
    from_saved: bool
    input_lengths: list[int | None]  # None for an array
    shapes: list[tuple[int, ...] | int]  # of each seed; for a tensor array, its length
    spent: set[int]  # the groups of outputs whose graph has been freed
    reached: set[int]

    def give_history(self, values: Sequence[Any], seeds: Sequence[int]) -> list[Any]:
        """`values`, with those at `seeds` made this node's outputs."""
        values, self.shapes = list(values), []
        for k in seeds:
            if isinstance(values[k], Sequence):
                self.shapes.append(len(values[k]))
                values[k] = _WithHistory(map(self._next_output, values[k]))
            else:
                values[k] = self._next_output(values[k])
                self.shapes.append(values[k].shape)
        return values

    def _next_output(self, data: Any) -> Tensor | None:
        self.output_count += 1
        return None if data is None else self.output(self.output_count - 1, _strong(data))

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool], create_graph: bool) -> Sequence[Any]:
        compiled = self.parts.from_saved if self.from_saved else self.parts.from_outputs
        saved, types = self.scope.values, compiled.program.inputs
        seeds = self._seeds(grads, types[len(saved) :: 2])
        self._note_reached(seeds[1::2])
        self.scope.check_versions()
        if create_graph:
            results: Sequence[Any] = run_program(compiled, [*self._saved_with_history(), *seeds])
        else:
            results = compiled.executable.run(*(_data(x, v.type) for x, v in zip([*saved, *seeds], types, strict=True)))
        found: list[Any] = []
        for length, gradient, live in zip(self.input_lengths, results[::2], results[1::2], strict=True):
            if length is None:
                found.append(gradient if live else None)
            else:
                items = list(gradient)[:length] if live else []
                found += items + [None] * (length - len(items))
        return found

    def _seeds(self, grads: Sequence[Any], types: Sequence[Value]) -> list[Any]:
        """A gradient and a live bit for each seed. One that is dead holds zeros."""
        seeds: list[Any] = []
        at = 0
        for shape, value in zip(self.shapes, types, strict=True):
            if isinstance(shape, int):
                items, at = grads[at : at + shape], at + shape
                if any(map(_needs_gradient, items)):
                    gradient: Any = _WithHistory(items)
                else:
                    gradient = [g._data if isinstance(g, Tensor) else g for g in items]
                seeds += [gradient, any(g is not None for g in items)]
            else:
                gradient, at = grads[at], at + 1
                seeds += [np.zeros(shape, value.type.dtype) if gradient is None else gradient, gradient is not None]
        return seeds

    def _saved_with_history(self) -> list[Any]:
        node = self.sibling(RunProgramNode, 0)
        node.parts, node.scope, node.input_lengths = self.parts, self.scope, self.input_lengths
        node.from_saved, node.spent = True, set()
        return node.give_history(self.scope.values, self.parts.split.from_saved.seeds)

    def _note_reached(self, lives: Sequence[bool]) -> None:
        groups = () if self.from_saved else self.parts.split.groups
        self.reached = {group for group, live in zip(groups, lives, strict=False) if live}
        if self.reached & self.spent:
            raise GradientError(
                "A backward pass has already gone through this result of a converted function.",
                "pass `retain_graph=True` to the earlier backward() or ts.grad, or call the function again.",
            )

    def release(self) -> None:
        """As on the tape, outputs that share no computation can each have a backward pass of their own."""
        self.spent |= self.reached
        if self.from_saved or self.spent.issuperset(self.parts.split.groups):
            del self.scope
        else:
            self.released = False
