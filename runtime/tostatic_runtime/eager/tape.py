"""The nodes of the tape. A node only ever points to older ones, so its serial number gives a topological order."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..devices import Device, placed
from .mode import mode

if TYPE_CHECKING:
    from .tensor import Tensor

Edge = tuple["GradNode", int]  # a node, and which of its outputs
Hook = Callable[[Any], Any]
Masks = Sequence[Any] | None  # which elements are used (see `ops.masks`), for each gradient; None if all of all are
serials = itertools.count()


class TensorStorage:
    """The version counter that all the Tensors on one piece of memory share."""

    version = 0
    first_reader: float | None = None  # the serial of the oldest node that saved this version
    scope: int | None = None  # the tracer's, if it was made while tracing
    watches: Sequence[Any] = ()  # weak references to each `races.WriteWatch` on it
    replaces: Any = None  # for the new value of a Tensor that a converted call stores whole: the watch on that


class OnTape:
    """What the tape needs of a Tensor."""

    __slots__ = ()

    def _current_edge(self) -> Edge | None:
        raise NotImplementedError

    def _on(self, device: Device | None) -> Tensor:
        raise NotImplementedError


class GradNode:
    """One step of a backward pass: it maps the gradients of its outputs to those of its inputs."""

    __slots__ = ("__weakref__", "edges", "hooks", "output_count", "released", "serial")

    gives_fresh_arrays = False  # whether nothing else holds what `backward` returns, so that a leaf can keep it

    def __init__(self, inputs: Iterable[Any], output_count: int) -> None:
        self.connect([x._current_edge() if isinstance(x, OnTape) else None for x in inputs], output_count)

    def connect(self, edges: Sequence[Edge | None], output_count: int) -> None:
        self.edges = edges
        self.output_count = output_count
        self.serial: float = next(serials)
        self.hooks: dict[int, dict[object, Hook]] | None = None  # by output
        self.released = False

    @property
    def starts_history(self) -> bool:
        """Whether it is a leaf, or holds one."""
        return not self.edges

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool], create_graph: bool) -> Sequence[Any]:
        """A gradient or None for each input. `grads` has None for an unused output, and must not be written to."""
        raise NotImplementedError

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        """As `backward`, with the masks of the outputs and of the inputs. By default every element counts as used."""
        return self.backward(grads, wanted, create_graph), None

    def masks_needed(self, wanted: Sequence[bool]) -> list[bool]:
        """For each input, whether anything lies behind it that could use a mask."""
        return [bool(on and edge and edge[0].edges) for on, edge in zip(wanted, self.edges, strict=True)]

    def observe(self, index: int) -> tuple[Edge, list[Edge]]:
        """Where the whole gradient of an output arrives, and the edges whose share of it cannot be seen there."""
        return (self, index), []

    def release(self) -> None:
        """Let go of what `backward` reads. `released` is already set; a node that can run again clears it."""

    def preserve(self, buffer: TensorStorage) -> None:
        """Copy what was saved from `buffer`, which is about to be overwritten by a value computed from this node."""


class Accumulator(GradNode):
    """The node of a leaf, where its gradient is summed."""

    __slots__ = ("leaf",)

    def __init__(self, leaf: Tensor) -> None:
        self.connect((), 1)
        self.leaf = weakref.ref(leaf)


class Identity(GradNode):
    """A node that passes gradients through, so that each input has an edge of its own to collect them at."""

    __slots__ = ()

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        return grads, used


class Transfer(GradNode):
    """A copy on another device. Its gradient goes back to where the source is."""

    __slots__ = ("source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__([source], 1)
        self.source = source._device

    def masked_backward(
        self, grads: Sequence[Any], used: Masks, wanted: Sequence[bool], create_graph: bool
    ) -> tuple[Sequence[Any], Masks]:
        (g,) = grads
        moved = g._on(self.source) if isinstance(g, OnTape) else placed(g, self.source)
        return [moved], used and [placed(used[0], self.source)]

    def release(self) -> None:
        self.released = False  # as a view does, it serves any number of passes


def needs_gradient(x: Any) -> bool:
    """Whether an op on `x` would be recorded now."""
    return mode.enabled and isinstance(x, OnTape) and x._current_edge() is not None


def ancestry(roots: Iterable[GradNode], oldest: float) -> set[GradNode]:
    """`roots` and the nodes that they lead to, as far back as the serial `oldest`."""
    found: set[GradNode] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node.serial >= oldest and node not in found:
            found.add(node)
            waiting += [edge[0] for edge in node.edges if edge]
    return found


def spent(result: Tensor) -> Tensor:
    """`result`, as a Tensor whose history a backward pass has already freed."""
    node = GradNode((), 1)
    node.edges, node.released = [(GradNode((), 1), 0)], True
    result._edge = node, 0
    return result
