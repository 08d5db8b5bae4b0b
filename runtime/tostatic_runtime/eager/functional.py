"""Gradients as results: `grad` and `value_and_grad`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from ..errors import without_library_frames
from . import engine, refusals
from .mode import grad_mode, mode
from .tape import Edge, GradNode, Identity
from .tensor import Tensor, wrap


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensors(values: Any, role: str) -> list[Tensor]:
    for value in listed(values):
        if not isinstance(value, Tensor):
            raise TypeError(f"the {role} of ts.grad must be Tensors, not {type(value).__name__}; see ts.to_tensor")
    return listed(values)


def _input_edge(x: Tensor, position: int) -> Edge:
    edge = x._current_edge()
    if edge is None:
        raise refusals.constant_input(position)
    return edge


@without_library_frames
def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    """The gradient of the sum of `outputs`, each weighted by its `grad_outputs` (ones for None), for each input.

    No `.grad` changes. With `create_graph` the results have a history, and can be differentiated in turn.
    With `allow_unused`, an input that the outputs do not depend on gets None.
    """
    outputs, inputs = _tensors(outputs, "outputs"), _tensors(inputs, "inputs")
    seeds = [None] * len(outputs) if grad_outputs is None else listed(grad_outputs)
    if len(seeds) != len(outputs):
        raise ValueError(f"ts.grad got {len(seeds)} grad_outputs for {len(outputs)} outputs")
    edges = [_input_edge(x, position) for position, x in enumerate(inputs)]
    run = engine.BackwardPass(create_graph if retain_graph is None else retain_graph, create_graph)
    for output, seed in zip(outputs, seeds, strict=True):
        run.seed(output, seed)
    found = engine.gradients(run, edges)
    for position, g in enumerate(found):
        if g is None and not allow_unused:
            raise refusals.unused_input(position)
    with grad_mode(create_graph):
        return [None if g is None else engine.own(g, x.kind, x._device) for g, x in zip(found, inputs, strict=True)]


@dataclass(eq=False)
class ValueAndGrad:
    """What `value_and_grad` returns."""

    fn: Callable[..., Any]
    argnums: int | tuple[int, ...] = 0
    has_aux: bool = False

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.fn, updated=())  # its name, docstring and parameters

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = self.positions(len(args))
        leaves, structure = optree.tree_flatten(tuple(args[k] for k in positions))  # type: ignore[arg-type,var-annotated]
        entry = Identity(leaves, len(leaves))
        inputs = [_float_copy(leaf, (entry, index)) for index, leaf in enumerate(leaves)]
        replaced = dict(zip(positions, structure.unflatten(inputs), strict=True))
        with grad_mode(True):
            result = self.fn(*(replaced.get(k, arg) for k, arg in enumerate(args)), **kwargs)
        value = self.value_of(result)

        has_history = any(entry.edges) or _has_other_history(result, entry)
        create_graph = has_history and mode.enabled
        run = engine.BackwardPass(create_graph, create_graph)
        if isinstance(value, Tensor) and not value.stop_gradient:
            run.seed(value, None)
        found = engine.gradients(run, [(entry, index) for index in range(len(inputs))], prune=has_history)
        grads = structure.unflatten(
            engine.own(np.zeros_like(x) if g is None else g, x.kind, x._device)
            for g, x in zip(found, inputs, strict=True)
        )
        results = result, self.as_asked(grads)
        if create_graph:
            return results
        as_tensors = has_history or any(isinstance(x, Tensor) for x in leaves)
        finish = operator.methodcaller("detach" if as_tensors else "numpy")
        return optree.tree_map(lambda x: finish(x) if isinstance(x, Tensor) else x, results)  # type: ignore[arg-type,return-value]

    def positions(self, count: int) -> list[int]:
        """Which of `count` positional arguments are differentiated."""
        numbers = listed(self.argnums)
        if not all(-count <= k < count for k in numbers):
            raise TypeError(f"value_and_grad has argnums={self.argnums}, but got {count} positional arguments")
        if len({k % count for k in numbers}) < len(numbers):
            raise ValueError(f"argnums={self.argnums} names an argument twice")
        return [k % count for k in numbers]

    def as_asked(self, grads: Any) -> Any:
        """One gradient for an int in `argnums`, else all of them."""
        return grads[0] if isinstance(self.argnums, int) else grads

    def value_of(self, result: Any) -> Any:
        """The scalar to differentiate, out of what `fn` returned."""
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux=True the function must return (value, aux), not a {type(result).__name__}")
        value = result[0] if self.has_aux else result
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            found = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"value_and_grad needs a function that returns a scalar, but it returned {found}")
        return value


def _float_copy(leaf: Any, edge: Edge) -> Tensor:
    """A copy whose gradient goes to `edge`. That of a Tensor keeps its device or its shards."""
    x: Any = leaf.detach().copy(order="K") if isinstance(leaf, Tensor) else np.array(leaf)
    if x.dtype.kind not in "fc":
        found = f"a {type(leaf).__name__}" if x.dtype == object else x.dtype
        raise TypeError(
            f"value_and_grad differentiates floats, arrays of floats and lists, tuples and dicts of them, not {found}"
        )
    copy = x if isinstance(x, Tensor) else wrap(x if isinstance(leaf, np.ndarray) else x[()])
    copy._edge = edge
    return copy


def _has_other_history(result: Any, entry: Identity) -> bool:
    """Whether `result` depends on a Tensor that needs a gradient, other than through `entry`."""
    edges = [leaf._current_edge() for leaf in optree.tree_leaves(result) if isinstance(leaf, Tensor)]
    seen: set[GradNode] = {entry}
    for edge in edges:  # which grows
        if edge and (node := edge[0]) not in seen:
            if node.serial < entry.serial or not node.edges:
                return True
            seen.add(node)
            edges += node.edges
    return False


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> ValueAndGrad:
    """A function that returns `(value, grads)`, or with `has_aux` `((value, aux), grads)`.

    `fn` returns a scalar, or with `has_aux` `(scalar, anything)`. The arguments at `argnums` are floats, arrays,
    Tensors or nested containers of them; `grads` has their structure, and is a tuple if `argnums` is one.
    Results are NumPy values, unless such an argument is a Tensor or `fn` uses another that needs a gradient.
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad needs a function, not {type(fn).__name__}")
    return ValueAndGrad(fn, argnums if isinstance(argnums, int) else tuple(argnums), has_aux)
