"""The backward pass over the tape."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ..devices import Device, DeviceArray, device_of, placed
from ..errors import GradientError
from ..ir import Kind, conform
from ..ops.conversion import cast
from ..ops.gradients import Patch, add_gradient
from ..ops.operand import Operand
from . import recording, tensor
from .mode import grad_mode
from .tape import Accumulator, Edge, GradNode, ancestry

# Each is called with the root of a `backward`, once every `.grad` is filled.
after_backward: list[Callable[[GradNode], None]] = []


class BackwardPass:
    """Runs nodes from the newest to the oldest, each once all its consumers have had their say."""

    def __init__(self, retain_graph: bool, create_graph: bool) -> None:
        self.retain_graph, self.create_graph = retain_graph, create_graph
        self.totals: dict[GradNode, list[Any]] = {}
        self.queue: list[tuple[int, GradNode]] = []
        self.owned: set[Edge] = set()  # totals that nothing else can see, and that may be added to in place

    def add(self, edge: Edge, g: Any, is_fresh: bool = False) -> None:
        node, index = edge
        totals = self.totals.get(node)
        if totals is None:
            totals = self.totals[node] = [None] * node.output_count
            if node.edges:
                heapq.heappush(self.queue, (-node.serial, node))
        total = totals[index]
        if not isinstance(g, Patch):
            totals[index] = g if total is None else total + g
            if is_fresh:
                self.owned.add(edge)
        elif self.create_graph:
            totals[index] = add_gradient(total, g)
        elif edge in self.owned and isinstance(total, np.ndarray):
            g.add_in_place(total)
        else:
            totals[index] = add_gradient(total, g)
            self.owned.add(edge)

    def run(self, targets: Collection[Edge] = (), prune: bool = False) -> dict[GradNode, list[Any]]:
        """The gradients that reach leaves, and the nodes of `targets`. `prune` skips what leads to no target."""
        ends = {node for node, _ in targets}
        useful = _leading_to(targets, self.totals) if prune else None
        found, queue = {}, self.queue
        with grad_mode(self.create_graph), np.errstate(all="ignore"):
            while queue:
                node = heapq.heappop(queue)[1]
                grads = self.totals.pop(node)
                if node.hooks:
                    self._run_hooks(node, grads)
                if node in ends:
                    found[node] = grads
                if useful is None:
                    wanted = [edge is not None for edge in node.edges]
                else:
                    wanted = [edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges]
                if True in wanted:
                    self._run_node(node, grads, wanted)
            for node, grads in self.totals.items():  # the leaves
                if node.hooks:
                    self._run_hooks(node, grads)
        return found | self.totals

    def _run_node(self, node: GradNode, grads: list[Any], wanted: list[bool]) -> None:
        if node.released:
            raise GradientError(
                "A backward pass has already gone through this part of the graph, and freed the values that it needs.",
                "pass `retain_graph=True` to the earlier backward() or ts.grad, or compute the result again.",
            )
        is_fresh = node.gives_fresh_arrays
        for position, g in enumerate(node.backward(grads, wanted, self.create_graph)):
            if g is not None and wanted[position] and (edge := node.edges[position]):
                self.add(edge, g._data if type(g) is tensor.Tensor and not self.create_graph else g, is_fresh)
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

    def _checked(self, g: Any, like: tensor.Tensor, role: str) -> Any:
        """The user's `g`, as a gradient for `like`."""
        recording.check_one_device(role, [g, like])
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
            raise GradientError(
                "This Tensor has no gradient history: nothing that it was computed from needs a gradient.",
                "make the inputs with `stop_gradient=False`, and compute it outside `no_grad`.",
            )
        if g is None and edge[0] not in self.totals and type(output._data) is not DeviceArray:
            self.add(edge, np.ones(output.shape, output.dtype) if output.ndim else output.dtype.type(1))
            return
        with grad_mode(self.create_graph):
            self.add(edge, self._checked(np.ones(output.shape) if g is None else g, output, "The given gradient"))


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
        leaf = node.leaf() if isinstance(node, Accumulator) else None
        if leaf is None or leaf._edge != (node, 0):
            continue
        if leaf._grad is None and leaf._edge in run.owned and type(total) is np.ndarray is type(leaf._data):
            leaf._grad = tensor.wrap(total)
        else:
            leaf._grad = own(
                total if leaf._grad is None else leaf._grad._as_gradient() + total, leaf.kind, leaf._device
            )
    for finish in after_backward:
        finish(output._edge[0])  # type: ignore[index]


def gradients(run: BackwardPass, edges: Sequence[Edge], prune: bool = True) -> list[Any]:
    """What reaches each of `edges` in a pass that has been seeded, or None."""
    found = run.run(set(edges), prune)
    return [found[node][index] if node in found else None for node, index in edges]
