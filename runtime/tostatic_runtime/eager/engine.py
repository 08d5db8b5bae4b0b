"""The backward pass over the tape."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ..devices import Device, DeviceArray, device_of, placed
from ..errors import GradientError
from ..ir import DType, Kind, conform
from ..ops.backward.gradients import SparseCotangent, add_gradient
from ..ops.operands.operand import Operand
from ..ops.primitives.conversion import cast
from . import refusals, tensor
from .masks import UsedElements
from .mode import grad_mode, mode
from .tape import Accumulator, Edge, GradNode, Masks, ancestry

# Each is called with the root of a `backward`, once every `.grad` is filled.
after_backward: set[Callable[[GradNode], None]] = set()


class BackwardPass:
    """One reverse sweep: runs nodes from the newest to the oldest, so that each runs after all its consumers."""

    def __init__(self, retain_graph: bool, create_graph: bool) -> None:
        self.retain_graph, self.create_graph = retain_graph, create_graph
        self.totals: dict[GradNode, list[Any]] = {}
        self.queue: list[tuple[float, GradNode]] = []
        self.owned: set[Edge] = set()  # totals that nothing else can see, and that may be added to in place
        self.masks = UsedElements()

    def add(self, edge: Edge, g: Any, used: Any = None) -> None:
        node, index = edge
        totals = self.totals.get(node)
        if totals is None:
            totals = self.totals[node] = [None] * node.output_count
            if node.edges:
                heapq.heappush(self.queue, (-node.serial, node))
        total = totals[index]
        if used is not None or node in self.masks:
            self.masks.add(edge, used, is_first=total is None)
        if type(g) is not SparseCotangent:
            totals[index] = g if total is None else total + g
        elif self.create_graph:
            totals[index] = add_gradient(total, g)
        elif edge in self.owned and isinstance(total, np.ndarray):
            g.add_in_place(total)
        else:
            totals[index] = add_gradient(total, g)
            self.owned.add(edge)

    @np.errstate(all="ignore")
    def run(self, targets: Collection[Edge] = (), prune: bool = False) -> dict[GradNode, list[Any]]:
        """The gradients that reach leaves, and the nodes of `targets`. `prune` skips what leads to no target."""
        outer, mode.enabled = mode.enabled, self.create_graph  # as `grad_mode` would, a microsecond sooner
        try:
            return self._run_queue(targets, _leading_to(targets, self.totals) if prune else None)
        finally:
            mode.enabled = outer

    def _run_queue(self, targets: Collection[Edge], useful: set[GradNode] | None) -> dict[GradNode, list[Any]]:
        ends, found, queue, totals = dict(targets), {}, self.queue, self.totals
        while queue:
            node = heapq.heappop(queue)[1]
            grads = totals.pop(node)
            if node.hooks:
                self._run_hooks(node, grads)
            if node in ends:
                found[node] = grads
            if useful is None:
                wanted = [edge is not None for edge in node.edges]
            else:
                wanted = [edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges]
            used = self.masks.take(node) if node in self.masks else None
            if True in wanted:
                self._run_node(node, grads, used, wanted)
        for node in totals:  # the leaves
            if node.hooks:
                self._run_hooks(node, totals[node])
        return found | totals if found else totals

    def _run_node(self, node: GradNode, grads: list[Any], used: Masks, wanted: list[bool]) -> None:
        if node.released:
            raise GradientError(
                "A backward pass has already gone through this part of the graph, and freed the values that it needs.",
                "pass `retain_graph=True` to the earlier backward() or ts.grad, or compute the result again.",
            )
        is_fresh, edges, totals = node.gives_fresh_arrays, node.edges, self.totals
        unwrapped = None if self.create_graph else tensor.Tensor
        found, masks = node.masked_backward(grads, used, wanted, self.create_graph)
        for position, g in enumerate(found):
            if g is None or not wanted[position] or not (edge := edges[position]):
                continue
            if type(edge[0]) is Accumulator and type(g) is np.ndarray and edge[0] not in totals:
                totals[edge[0]] = [g]  # what `add` comes to for a parameter, of which a program has many
            else:
                self.add(edge, g._data if type(g) is unwrapped else g, masks[position] if masks else None)
            if is_fresh:
                self.owned.add(edge)
        if not self.retain_graph:
            node.released = True
            node.release()

    def _run_hooks(self, node: GradNode, grads: list[Any]) -> None:
        for index, registered in list((node.hooks or {}).items()):
            self.owned.discard((node, index))
            for hook in list(registered.values()) if grads[index] is not None else ():
                g = grads[index]
                device = g._device if isinstance(g, tensor.Tensor) else device_of(g)
                given = own(g, Kind.ARRAY if np.ndim(g) else Kind.SCALAR, device)
                replaced = hook(given)
                grads[index] = self._checked(given if replaced is None else replaced, given, "A hook's result")
                if node in self.masks:  # a hook may give an unused element a gradient
                    self.masks.add((node, index), grads[index] != 0, is_first=False)

    def _checked(self, g: Any, like: tensor.Tensor, role: str) -> Any:
        """The user's `g`, as a gradient for `like`."""
        tensor.check_one_device(role, [g, like])
        if not (self.create_graph and isinstance(g, tensor.Tensor)):
            g = g._as_gradient() if isinstance(g, tensor.Tensor) else g
            g = placed(g if isinstance(g, Operand) else np.asarray(g), like._device)
        if g.shape != like.shape or not np.can_cast(g.dtype, like.dtype, "same_kind"):
            raise GradientError(
                f"{role} is {g.dtype} with shape {g.shape}, but its Tensor is {like.dtype} with shape {like.shape}."
            )
        return g if g.dtype == like.dtype else cast(g, dtype=like.dtype, kind=Kind.ARRAY)

    def seed(self, output: tensor.Tensor, g: Any) -> None:
        edge = output._current_edge()
        if edge is None:
            raise refusals.no_history()
        data = output._data
        if g is None and data.dtype.kind == "c":
            raise refusals.complex_loss()
        if g is None and edge[0] not in self.totals and type(data) is not DeviceArray:
            self.add(edge, np.ones(data.shape, data.dtype) if data.shape else _one(data.dtype))
            return
        with grad_mode(self.create_graph):
            self.add(
                edge,
                self._checked(np.ones(output.shape, output.dtype) if g is None else g, output, "The given gradient"),
            )


@functools.cache
def _one(dtype: DType) -> Any:
    return dtype.type(1)


def _leading_to(targets: Collection[Edge], roots: Iterable[GradNode]) -> set[GradNode]:
    """The nodes with a path of one edge or more to a target."""
    oldest = min((node.serial for node, _ in targets), default=None)
    useful: set[GradNode] = set()
    if oldest is not None:
        for node in sorted(ancestry(roots, oldest), key=lambda node: node.serial):
            for edge in node.edges:
                if edge and (edge[0] in useful or edge in targets):
                    useful.add(node)
                    break
    return useful


def own(g: Any, kind: Kind, device: Device | None = None) -> tensor.Tensor:
    """A gradient as a Tensor on this device, and on memory of its own."""
    if isinstance(g, tensor.Tensor):
        return cast(g._on(device), dtype=g.dtype, kind=kind)  # type: ignore[no-any-return]
    if device is not None:
        return tensor.wrap(cast(placed(g, device), dtype=g.dtype, kind=kind))
    return tensor.wrap(conform(np.array(g, order="C"), kind))


def backward(output: tensor.Tensor, g: Any, retain_graph: bool) -> None:
    """Add to the `.grad` of each leaf, once the whole pass has succeeded."""
    run = BackwardPass(retain_graph, create_graph=False)
    run.seed(output, g)
    for node, (total,) in run.run().items():
        leaf = node.leaf() if type(node) is Accumulator else None
        if leaf is None or (edge := leaf._edge) is None or edge[0] is not node:
            continue
        while True:  # again if another thread has added to it meanwhile
            if (before := leaf._grad) is not None:
                after = own(before._as_gradient() + total, leaf.kind, leaf._device)
            elif edge in run.owned and type(total) is type(leaf._data) is np.ndarray:
                after = tensor.wrap(total)
            else:
                after = own(total, leaf.kind, leaf._device)
            if leaf._grad is before:  # The GIL does not change hands between this test and the store.
                leaf._grad = after
                break
    for finish in after_backward:
        finish(output._edge[0])  # type: ignore[index]


def gradients(run: BackwardPass, edges: Sequence[Edge], prune: bool = True) -> list[Any]:
    """What reaches each of `edges` in a pass that has been seeded, or None."""
    found = run.run(set(edges), prune)
    return [found[node][index] if node in found else None for node, index in edges]


tensor.kernels.backward = backward
