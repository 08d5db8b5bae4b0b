"""`run_program`: a whole program as one op on the eager tape, and its grad node.

The tape knows only arrays, so each item of a tensor array is an input or an output of its own there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices import DeviceArray
from ..eager import GradNode, Tensor, grad_enabled, wrap
from ..errors import GradientError
from ..ir import Kind, Value, conform
from .compiled import Compiled, Differentiated
from .scope import StepScope

_ARRAYS = np.ndarray, np.generic, DeviceArray
_NUMBERS = (*_ARRAYS, float, complex)


def run_program(compiled: Compiled, inputs: Sequence[Any]) -> list[Any]:
    """Inputs, parameters among them, are Tensors or plain values. Each output is made from its descriptor."""
    data = [x._data if isinstance(x, Tensor) else x for x in inputs]
    for k, kind in compiled.unsettled:
        data[k] = _settled(data[k], kind)
    edges = [_edges(x) for x in inputs] if grad_enabled() else []
    parts = (
        compiled.differentiated(tuple([found is not None for found in edges]))
        if edges.count(None) < len(edges)
        else None
    )
    if parts is None:
        return _with_tensors(compiled, list(compiled.executable.run(*data)))

    results = parts.forward.executable.run(*data)
    node = RunProgramNode.over(parts, [found for found in edges if found is not None], from_saved=False)
    outputs = node.give_history(results[: len(compiled.program.outputs)], parts.split.from_outputs.seeds)
    node.scope = StepScope(parts.split, inputs, outputs, (*data, *results))
    return _with_tensors(compiled, outputs)


class _WithHistory(list[Any]):
    """A tensor array whose items are Tensors that need gradients."""


def _edges(x: Any) -> Any:
    """Where the gradient of an input goes: an edge, a list of them, or None."""
    if isinstance(x, Tensor):
        return x._edge if x._view is None else x._current_edge()
    return list(map(_edges, x)) if type(x) is _WithHistory else None


def _settled(x: Any, kind: Kind) -> Any:
    if type(x) is _WithHistory:
        return [item._data if isinstance(item, Tensor) else item for item in x]
    return x if type(x) is DeviceArray else conform(x, kind)


def _with_tensors(compiled: Compiled, outputs: list[Any]) -> list[Any]:
    for k in compiled.tensor_outputs:
        if isinstance(data := outputs[k], _ARRAYS):
            outputs[k] = wrap(data)
        elif not isinstance(data, Tensor | _WithHistory):
            outputs[k] = [item if item is None else wrap(item) for item in data]
    return outputs


class RunProgramNode(GradNode):
    """Replays a backward program: the one from the outputs, or for a higher order the one from the saved values."""

    __slots__ = ("from_saved", "input_edges", "parts", "reached", "scope", "shapes", "spent")
    gives_fresh_arrays = True

    parts: Differentiated
    scope: StepScope
    from_saved: bool
    input_edges: Sequence[Any]
    shapes: list[tuple[int, ...] | int]  # of each seed; for a tensor array, its length
    spent: set[int]  # the groups of outputs whose graph has been freed
    reached: set[int]

    @classmethod
    def over(cls, parts: Differentiated, edges: Sequence[Any], *, from_saved: bool) -> RunProgramNode:
        """`edges` has an edge, or a list of them, for each input that needs a gradient."""
        node = cls.__new__(cls)
        node.parts, node.input_edges, node.from_saved, node.spent = parts, edges, from_saved, set()
        has_lists = list in map(type, edges)
        node.connect([edge for x in edges for edge in (x if type(x) is list else [x])] if has_lists else edges, 0)
        return node

    def give_history(self, values: Sequence[Any], seeds: Sequence[int]) -> list[Any]:
        """`values`, with those at `seeds` made this node's outputs."""
        values, self.shapes = list(values), []
        for k in seeds:
            if isinstance(values[k], _NUMBERS):
                values[k] = self._next_output(values[k])
                self.shapes.append(values[k].shape)
            else:
                self.shapes.append(len(values[k]))
                values[k] = _WithHistory(map(self._next_output, values[k]))
        return values

    def _next_output(self, data: Any) -> Tensor | None:
        self.output_count += 1
        if type(data) in (float, complex):
            data = conform(data, Kind.SCALAR)
        return None if data is None else self.output(self.output_count - 1, data)

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool], create_graph: bool) -> Sequence[Any]:
        compiled = self.parts.from_saved if self.from_saved else self.parts.from_outputs
        saved = self.scope.values
        seeds = self._seeds(grads, compiled.program.inputs[len(saved) :: 2])
        self._note_reached(seeds[1::2])
        self.scope.check_versions()
        if create_graph:
            results: Sequence[Any] = run_program(compiled, [*self._saved_with_history(), *seeds])
        else:
            results = compiled.executable.run(*saved, *seeds)
        found: list[Any] = []
        for edges, gradient, live in zip(self.input_edges, results[::2], results[1::2], strict=True):
            if type(edges) is list:
                items = list(gradient)[: len(edges)] if live else []
                found += items + [None] * (len(edges) - len(items))
            else:
                found.append(gradient if live else None)
        return found

    def _seeds(self, grads: Sequence[Any], types: Sequence[Value]) -> list[Any]:
        """A gradient and a live bit for each seed. One that is dead holds zeros."""
        seeds: list[Any] = []
        at = 0
        for shape, value in zip(self.shapes, types, strict=True):
            if isinstance(shape, int):
                items, at = grads[at : at + shape], at + shape
                if any(map(_edges, items)):
                    gradient: Any = _WithHistory(items)
                else:
                    gradient = [g._data if isinstance(g, Tensor) else g for g in items]
                seeds += [gradient, any(g is not None for g in items)]
            else:
                gradient, at = grads[at], at + 1
                data = np.zeros(shape, value.type.dtype) if gradient is None else gradient
                seeds += [data if isinstance(data, Tensor) else _settled(data, value.type.kind), gradient is not None]
        return seeds

    def _saved_with_history(self) -> list[Any]:
        node = self.over(self.parts, self.input_edges, from_saved=True)
        node.scope = self.scope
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
