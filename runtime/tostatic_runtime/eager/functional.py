"""Gradients as results: `grad` and `value_and_grad`, and `stop_gradient`."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import optree

from ..errors import ConversionError, GradientError, without_library_frames
from ..ir import FLOAT, Kind
from ..ops.numpy.basics import without_gradient
from ..ops.operands.operand import Operand, kind_of
from ..ops.operands.queries import dtype_of
from ..ops.primitives.conversion import cast
from . import engine, refusals
from .boxes import Box, FloatBox, boxed, open_transforms, transforming, unboxed
from .mode import grad_mode, mode
from .tape import Edge, GradNode, Identity
from .tensor import Tensor, wrap

Tree = TypeVar("Tree")


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensors(values: Any, role: str) -> list[Tensor]:
    for value in listed(values):
        if not _is_users_tensor(value):
            found = type(unboxed(value)).__name__
            raise TypeError(f"the {role} of ts.grad must be Tensors, not {found}; see ts.to_tensor")
    return listed(values)


def _observed(x: Tensor, position: int) -> tuple[Edge, list[Edge]]:
    edge = x._current_edge()
    if edge is None:
        raise refusals.constant_input(position)
    x._edge, unseen = edge[0].observe(edge[1])
    return x._edge, unseen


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
    observed = [_observed(x, position) for position, x in enumerate(inputs)]
    run = engine.BackwardPass(create_graph if retain_graph is None else retain_graph, create_graph)
    for output, seed in zip(outputs, seeds, strict=True):
        run.seed(output, seed)
    found = engine.gradients(run, [*(edge for edge, _ in observed), *(e for _, unseen in observed for e in unseen)])
    while len(found) > len(inputs):
        refusals.refuse_unseen_dependence(found.pop())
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
        with transforming(entry):
            inputs = [_float_copy(leaf, (entry, index)) for index, leaf in enumerate(leaves)]
            replaced = dict(zip(positions, structure.unflatten(inputs), strict=True))
            with grad_mode(True), _curing():
                result = self.fn(*(replaced.get(k, arg) for k, arg in enumerate(args)), **kwargs)

            others = _with_other_history(result, entry)
            has_history = any(entry.edges) or bool(others)
            grads: Any = _gradients(self.value_of(result), entry, inputs, has_history)
            as_tensors = any(map(_is_users_tensor, [*leaves, *others]))
            finish = functools.partial(_finished, as_tensors=as_tensors, has_history=has_history, entry=entry)
            result, grads = optree.tree_map(finish, (result, structure.unflatten(grads)))  # type: ignore[arg-type]
        return self.map_value(as_numpy_float, result), self.as_asked(grads)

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

    def map_value(self, function: Callable[[Any], Any], result: Any) -> Any:
        """What `fn` returned, with `function` applied to its value."""
        return (function(result[0]), result[1]) if self.has_aux else function(result)

    def value_of(self, result: Any) -> Any:
        """The scalar to differentiate, out of what `fn` returned."""
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux=True the function must return (value, aux), not a {type(result).__name__}")
        value = result[0] if self.has_aux else result
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            found = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"value_and_grad needs a function that returns a scalar, but it returned {found}")
        return value


def as_numpy_float(value: Any) -> Any:
    """A transform's value is a NumPy scalar, even where its function gives a Python float."""
    is_python_float = kind_of(unboxed(value)) is Kind.WEAK and dtype_of(value) == FLOAT
    return cast(value, dtype=FLOAT, kind=Kind.SCALAR) if is_python_float else value


@contextlib.contextmanager
def _curing() -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        refusals.without_host_call(error)
        raise
    except ValueError as error:
        if isinstance(error.__cause__, GradientError):
            refusal = error.__cause__
            raise refusals.WrittenToPlainArray(refusal.args[0], refusal.cure, source=refusal.source) from None
        raise


def _is_users_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Box)


def _float_copy(leaf: Any, edge: Edge) -> Tensor:
    """A copy whose gradient goes to `edge`. That of a Tensor keeps its device or its shards."""
    leaf = unboxed(leaf)
    x: Any = leaf.detach().copy(order="K") if isinstance(leaf, Tensor) else np.array(leaf)
    if x.dtype.kind not in "fc":
        found = f"a {type(leaf).__name__}" if x.dtype == object else x.dtype
        raise TypeError(
            f"value_and_grad differentiates floats, arrays of floats and lists, tuples and dicts of them, not {found}"
        )
    copy: Tensor = (
        x if isinstance(x, Tensor) else boxed(wrap(x if isinstance(leaf, np.ndarray) else x[()]), kind_of(leaf))
    )
    copy._edge = edge
    return copy


def _gradients(value: Any, entry: Identity, inputs: Sequence[Tensor], has_history: bool) -> list[Tensor]:
    create_graph = has_history and mode.enabled
    run = engine.BackwardPass(create_graph, create_graph)
    if isinstance(value, Tensor) and not value.stop_gradient:
        run.seed(value, None)
    found = engine.gradients(run, [(entry, index) for index in range(len(inputs))], prune=has_history)
    return [
        engine.own(np.zeros_like(x) if g is None else g, x.kind, x._device) for g, x in zip(found, inputs, strict=True)
    ]


def _finished(x: Any, *, as_tensors: bool, has_history: bool, entry: Identity) -> Any:
    """A result as the caller gets it: a Tensor, a box for the transform around this one, or a NumPy value."""
    if not isinstance(x, Tensor):
        return x
    keeps_history = has_history and mode.enabled
    if as_tensors and not isinstance(x, Box):
        return x if keeps_history else x.detach()
    if as_tensors or keeps_history:
        kept, is_nested = (
            wrap(x.numpy(), x._current_edge() if keeps_history else None),
            min(open_transforms) < entry.serial,
        )
        return boxed(kept, kind_of(unboxed(x))) if is_nested and not as_tensors else kept
    return unboxed(x) if type(x) is FloatBox else x.numpy()


def _with_other_history(result: Any, entry: Identity) -> list[Tensor]:
    """The Tensors in `result` that need a gradient, if any needs one other than through `entry`."""
    tensors = [leaf for leaf in optree.tree_leaves(result) if isinstance(leaf, Tensor)]
    edges = [x._current_edge() for x in tensors]
    seen: set[GradNode] = {entry}
    for edge in edges:  # which grows
        if edge and (node := edge[0]) not in seen:
            if node.serial < entry.serial or not node.edges:
                return [x for x in tensors if not x.stop_gradient]
            seen.add(node)
            edges += node.edges
    return []


def stop_gradient(x: Tree) -> Tree:
    """A copy of `x` through which no gradient passes: a number, an array, a Tensor, or nested containers of them."""
    return optree.tree_map(_stopped, x)  # type: ignore[arg-type,return-value]


def _stopped(leaf: Any) -> Any:
    leaf = unboxed(leaf)
    if isinstance(leaf, Tensor | np.ndarray):
        return (leaf.detach() if isinstance(leaf, Tensor) else leaf).copy(order="K")
    if isinstance(leaf, Operand):  # in code that is traced without being converted
        return without_gradient(leaf)
    if not isinstance(leaf, numbers.Number | np.generic | str):
        raise TypeError(
            f"stop_gradient takes numbers, arrays, Tensors and containers of them, not a {type(leaf).__name__}"
        )
    return leaf


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> ValueAndGrad:
    """A function that returns `(value, grads)`, or with `has_aux` `((value, aux), grads)`.

    `fn` returns a scalar, or with `has_aux` `(scalar, anything)`. The arguments at `argnums` are floats, arrays,
    Tensors or nested containers of them; `grads` has their structure, and is a tuple if `argnums` is one.
    Results are NumPy values, unless such an argument is a Tensor or `fn` uses another that needs a gradient.
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad needs a function, not {type(fn).__name__}")
    return ValueAndGrad(fn, argnums if isinstance(argnums, int) else tuple(argnums), has_aux)
