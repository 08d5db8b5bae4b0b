"""`run_program`: a whole program as one op on the eager tape, and its grad node.

The tape knows only arrays, so each item of a tensor array is an input or an output of its own there.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..devices import DeviceArray
from ..eager import GradNode, Tensor, wrap
from ..eager.boxes import Box, boxed, open_transforms
from ..eager.mode import mode
from ..eager.races import WriteWatch
from ..eager.tape import Accumulator, Edge, Masks
from ..eager.writes import note_write
from ..errors import GradientError
from ..ir import BOOL, Descriptor, Kind, conform
from .compiled import Compiled, Differentiated
from .scope import StepScope
from .trackings import apply_flags

_ARRAYS = np.ndarray, np.generic, DeviceArray
_NUMBERS = (*_ARRAYS, float, complex)


def run_program(compiled: Compiled, inputs: Sequence[Any]) -> list[Any]:
    """Inputs, parameters among them, are Tensors or plain values. Each output is made from its descriptor."""
    data = [x._data if isinstance(x, Tensor) else x for x in inputs]
    for k, kind in compiled.inputs_to_convert:
        data[k] = _converted(data[k], kind)
    parts = None
    if mode.enabled:
        edges = [x._edge if isinstance(x, Tensor) and x._view is None else _edges(x) for x in inputs]
        parts = compiled.differentiated(tuple([found is not None for found in edges]))
    watches = _watch_whole_stores(compiled, parts.forward if parts else compiled, inputs) if compiled.written else {}
    if parts is None:
        return _finished(compiled, inputs, _wrapped(compiled, list(_run(compiled, inputs, data))), watches)

    results = _run(parts.forward, inputs, data)
    outputs = list(results[: len(compiled.program.body.yields)])
    for k in compiled.leaves:
        outputs[k] = leaf = wrap(outputs[k])
        leaf._edge = Accumulator(leaf), 0
        edges.append(leaf._edge)
    edges = [found for found in edges if found is not None] or [(GradNode((), 1), 0)]  # as in `split`
    node = RunProgramNode.over(parts, edges, from_saved=False)
    outputs = _wrapped(compiled, node.give_history(outputs, parts.split.from_outputs.seeds))
    node.scope = StepScope(parts.split, [*inputs, *outputs], [*data, *results])
    if open_transforms and any(isinstance(x, Box) for x in inputs):
        outputs = [_as_boxes(x, value.type) for x, value in zip(outputs, compiled.program.outputs, strict=True)]
    return _finished(compiled, inputs, outputs, watches)


def _watch_whole_stores(compiled: Compiled, running: Compiled, inputs: Sequence[Any]) -> dict[int, WriteWatch]:
    """A watch on each Tensor that is written but not donated, by the output that is its new value."""
    stored = {output: inputs[k] for k, output in compiled.written.items() if k not in running.donated}
    return {output: WriteWatch(x._buffer, x._data) for output, x in stored.items() if isinstance(x, Tensor)}


def _run(compiled: Compiled, inputs: Sequence[Any], data: Sequence[Any]) -> tuple[Any, ...]:
    try:
        return compiled.executable.run(*data)
    except BaseException:
        for position in compiled.donated:  # They may hold some of the call's writes.
            if isinstance(inputs[position], Tensor):
                note_write(inputs[position])
        raise


def _as_boxes(output: Any, type: Descriptor) -> Any:
    """An output that comes from no Tensor has a history only because a function transform is taking its gradient."""
    if type.tracking:
        return output
    if isinstance(output, _WithHistory):
        return _WithHistory(boxed(item, type.item_kind) for item in output)
    return boxed(output, type.kind)


class _WithHistory(list[Any]):
    """A tensor array whose items are Tensors that need gradients."""


def _edges(x: Any) -> Any:
    """Where the gradient of an input goes: an edge, a list of them, or None."""
    if isinstance(x, Tensor):
        return x._current_edge()
    return list(map(_edges, x)) if type(x) is _WithHistory else None


def _flattened(edges: Sequence[Any]) -> list[Any]:
    return [edge for x in edges for edge in (x if type(x) is list else [x])]


def _has_history(edge: Any) -> bool:
    """Whether an input, or an item of one, is more than a leaf."""
    return any(map(_has_history, edge)) if type(edge) is list else bool(edge and edge[0].edges)


def _converted(x: Any, kind: Kind) -> Any:
    if type(x) is _WithHistory:
        return [item._data if isinstance(item, Tensor) else item for item in x]
    return x if type(x) is DeviceArray else conform(x, kind)


def _wrapped(compiled: Compiled, outputs: list[Any]) -> list[Any]:
    for k in compiled.tensor_outputs:
        if isinstance(data := outputs[k], _ARRAYS):
            outputs[k] = wrap(data)
        elif not isinstance(data, Tensor | _WithHistory):
            outputs[k] = [item if item is None else wrap(item) for item in data]
    return outputs


def _finished(
    compiled: Compiled, inputs: Sequence[Any], outputs: list[Any], watches: dict[int, WriteWatch]
) -> list[Any]:
    if compiled.flagged:
        has_boxes = any(isinstance(x, Box) for x in inputs)
        apply_flags(outputs, compiled.program.outputs, compiled.flagged, has_boxes=has_boxes)
    for k, watch in watches.items():
        if isinstance(outputs[k], Tensor):
            outputs[k]._buffer.replaces = watch
    return outputs


class RunProgramNode(GradNode):
    """Replays a backward program: the one from the outputs, or for a higher order the one from the saved values.

    Once the caller looks at an output that others depend on, the pass goes in stages: this node stops at the cuts, and
    a `_Stage` goes on from each.
    """

    __slots__ = ("from_saved", "input_edges", "is_staged", "parts", "reached", "scope", "shapes", "spent", "stages")
    gives_fresh_arrays = True

    parts: Differentiated
    scope: StepScope
    from_saved: bool
    is_staged: bool  # then `input_edges` go on with an edge or None for each cut
    stages: list[Edge] | None  # for each cut
    input_edges: Sequence[Any]
    shapes: list[tuple[int, ...] | int]  # of each seed; for a tensor array, its length
    spent: frozenset[int]  # the groups of outputs whose graph has been freed
    reached: set[int] | None  # by the last pass; None if the outputs are all of one group

    @classmethod
    def over(cls, parts: Differentiated, edges: Sequence[Any], *, from_saved: bool) -> Self:
        """`edges` has an edge, or a list of them, for each input that needs a gradient."""
        node = cls.__new__(cls)
        node.parts, node.input_edges, node.from_saved, node.spent = parts, edges, from_saved, frozenset()
        node.is_staged, node.stages = False, None
        node.connect(_flattened(edges) if parts.forward.has_lists else edges, 0)
        return node

    @property
    def starts_history(self) -> bool:
        return not self.edges or self.parts.split.has_own_history

    def give_history(self, values: Sequence[Any], seeds: Sequence[int]) -> list[Any]:
        """`values`, with those at `seeds` made this node's outputs."""
        values, self.shapes = list(values), []
        for k in seeds:
            if isinstance(values[k], _NUMBERS):
                values[k] = output = self._next_output(values[k])
                self.shapes.append(output._data.shape)
            else:
                self.shapes.append(len(values[k]))
                values[k] = _WithHistory(map(self._next_output, values[k]))
        return values

    def _next_output(self, data: Any) -> Any:
        index, self.output_count = self.output_count, self.output_count + 1
        if isinstance(data, _ARRAYS):
            return wrap(data, (self, index))
        return None if data is None else wrap(conform(data, Kind.SCALAR), (self, index))

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        split, scope = self.parts.split, self.scope
        which = split.from_saved if self.from_saved else split.from_parts if used else split.from_outputs
        which = self.is_staged and split.between_cuts or which
        which = which.replaying() if create_graph and scope.has_dropped and which.replaying else which
        seeds = self._seeds(grads, which.types)
        self.reached = self._groups_reached(seeds[1::2]) if split.groups else None
        if which.takes_masks:
            seeds += self._masks(grads, used, which.types)
        asked = tuple([k for k in which.partial if _has_history(self.input_edges[k])])
        compiled = self.parts.backward(which, asked)
        scope.check_versions()
        if create_graph:
            results: Sequence[Any] = run_program(compiled, [*self._saved_with_history(), *seeds])
        else:
            results = compiled.executable.run(*scope.values, *seeds)
        count = len(results) - len(asked)
        found, lives = results[:count:2], results[1:count:2]
        if not all(lives):
            found = [gradient if live else None for gradient, live in zip(found, lives, strict=True)]
        if not asked:
            return self._item_by_item(found), None
        masks = dict(zip(asked, results[count:], strict=True))
        return self._item_by_item(found), self._item_by_item(list(map(masks.get, range(len(found)))))

    def _item_by_item(self, gradients: Sequence[Any]) -> Sequence[Any]:
        if self.edges is self.input_edges:
            return gradients
        found: list[Any] = []
        for edges, gradient in zip(self.input_edges, gradients, strict=True):
            if type(edges) is list:
                items = [] if gradient is None else list(gradient)[: len(edges)]
                found += items + [None] * (len(edges) - len(items))
            else:
                found.append(gradient)
        return found

    def _seeds(self, grads: Sequence[Any], types: Sequence[Descriptor]) -> list[Any]:
        """A gradient and a live bit for each seed. One that is dead holds zeros."""
        seeds: list[Any] = []
        remaining = iter(grads)
        for k, shape in enumerate(self.shapes):
            if isinstance(shape, int):
                items = list(itertools.islice(remaining, shape))
                listed = _WithHistory(items) if any(map(_edges, items)) else _converted(_WithHistory(items), Kind.LIST)
                seeds += listed, any(g is not None for g in items)
            elif (gradient := next(remaining, None)) is None:
                seeds += _converted(np.zeros(shape, types[k].dtype), types[k].kind), False
            else:
                is_converted = isinstance(gradient, (np.generic, Tensor))  # a seed without axes is a scalar
                seeds += gradient if is_converted else _converted(gradient, types[k].kind), True
        return seeds

    def _masks(self, grads: Sequence[Any], used: Masks, types: Sequence[Descriptor]) -> Sequence[Any]:
        """A mask for each seed. It has the form of a gradient."""
        given = zip(grads, used or [None] * len(grads), strict=True)
        masks = [np.ones(g.shape, bool)[()] if mask is None and g is not None else mask for g, mask in given]
        return self._seeds(masks, [type.but(dtype=BOOL) for type in types])[::2]

    def _saved_with_history(self) -> list[Any]:
        node = RunProgramNode.over(self.parts, self._edges_with_cuts(), from_saved=True)
        node.scope = self.scope
        return node.give_history(self.scope.values, self.parts.split.from_saved.seeds)

    def observe(self, index: int) -> tuple[Edge, list[Edge]]:
        if self.released and not self.stages:
            return (self, index), []
        seeds = self.parts.split.from_outputs.seeds
        counts = [shape if isinstance(shape, int) else 1 for shape in self.shapes[: len(seeds)]]
        owners = [seed for seed, count in enumerate(counts) for _ in range(count)]
        dependents = self.parts.split.dependents(seeds[owners[index]])
        others = [k for k, owner in enumerate(owners) if seeds[owner] in dependents and k != index]
        edge, *unseen = (self._total_of(k, owners[k]) for k in (index, *others))
        if isinstance(edge[0], _Stage):
            edge[0].unseen = unseen
        return edge, unseen

    def _total_of(self, index: int, seed: int) -> Edge:
        if (cut := self.parts.split.cuts[seed]) is None:
            return self, index
        if not self.is_staged:
            edges = self._edges_with_cuts()
            self.is_staged, self.input_edges, self.edges = True, edges, _flattened(edges)
            self.shapes = self._shapes_with_cuts()
        assert self.stages
        return self.stages[cut]

    def _shapes_with_cuts(self) -> list[tuple[int, ...] | int]:
        shapes = {cut: shape for cut, shape in zip(self.parts.split.cuts, self.shapes, strict=True) if cut is not None}
        return [*self.shapes, *(shapes[cut] for cut in sorted(shapes))]

    def _edges_with_cuts(self) -> Sequence[Any]:
        if self.is_staged or not self.parts.split.between_cuts:
            return self.input_edges
        if self.stages is None:
            shapes, self.stages = self._shapes_with_cuts(), []
            for _ in range(len(shapes) - len(self.shapes)):
                self.stages.append(_Stage.under(self, shapes, self.stages))
        return [*self.input_edges, *self.stages]

    def _groups_reached(self, lives: Sequence[bool]) -> set[int] | None:
        if self.from_saved or isinstance(self, _Stage):
            return None
        reached = {group for group, live in zip(self.parts.split.groups, lives, strict=False) if live}
        if reached & self.spent:
            raise GradientError(
                "A backward pass has already gone through this result of a converted function.",
                "pass `retain_graph=True` to the earlier backward() or ts.grad, or call the function again.",
            )
        return reached

    def release(self) -> None:
        """As on the tape, outputs that share no computation can each have a backward pass of their own."""
        if self.reached is not None:
            self.spent |= self.reached
            self.released = self.spent.issuperset(self.parts.split.groups)
        if self.released:
            del self.scope


class _Stage(RunProgramNode):
    """Goes from one cut to the inputs and to the earlier cuts."""

    __slots__ = ("cut", "unseen")

    unseen: list[Edge]  # as its node found, when it handed out this stage
    cut: int  # the position of its own among `input_edges`

    @classmethod
    def under(cls, node: RunProgramNode, shapes: list[tuple[int, ...] | int], earlier: Sequence[Edge]) -> Edge:
        count = len(shapes) - len(node.shapes)
        stage = cls.over(node.parts, [*node.input_edges, *earlier, *[None] * (count - len(earlier))], from_saved=False)
        stage.scope, stage.shapes, stage.is_staged = node.scope, shapes, True
        stage.cut, stage.output_count = len(node.input_edges) + len(earlier), node.output_count + len(earlier) + 1
        stage.serial = node.serial - 1 + (len(earlier) + 1) / (count + 1)  # older than `node`, newer than its inputs
        return stage, stage.output_count - 1

    def observe(self, index: int) -> tuple[Edge, list[Edge]]:
        return (self, index), self.unseen

    def _edges_with_cuts(self) -> Sequence[Any]:
        return [*self.input_edges[: self.cut], (self, self.output_count - 1), *self.input_edges[self.cut + 1 :]]
