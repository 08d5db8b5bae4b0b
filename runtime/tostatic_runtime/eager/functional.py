"""Gradients as results: `grad`, `value_and_grad` and `vjp`, and `stop_gradient`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import optree

from ..errors import without_library_frames
from ..ops.numpy.basics import without_gradient
from ..ops.operands.operand import Operand
from . import engine, refusals
from .boxes import unboxed
from .differentiation import OnTheTape, ValueAndGrad
from .mode import grad_mode
from .tape import Edge
from .tensor import Tensor

Tree = TypeVar("Tree")


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def grad_arguments(
    outputs: Any, inputs: Any, grad_outputs: Any, class_of: Callable[[Any], type]
) -> tuple[list[Any], list[Any], list[Any]]:
    """The checked arguments of an eager or a staged `ts.grad`, as lists. `class_of` gives the class that users see."""
    outputs, inputs = _listed(outputs), _listed(inputs)
    for role, values in (("outputs", outputs), ("inputs", inputs)):
        for cls in map(class_of, values):
            if not issubclass(cls, Tensor):
                raise TypeError(f"the {role} of ts.grad must be Tensors, not {cls.__name__}; see ts.to_tensor")
    seeds = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    if len(seeds) != len(outputs):
        raise ValueError(f"ts.grad got {len(seeds)} grad_outputs for {len(outputs)} outputs")
    for position, x in enumerate(inputs):
        if x.stop_gradient:
            raise refusals.constant_input(position)
    return outputs, inputs, seeds


def _observed(x: Tensor) -> tuple[Edge, list[Edge]]:
    edge = x._current_edge()
    assert edge
    x._edge, unseen = edge[0].observe(edge[1])
    return x._edge, unseen


@overload
def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> ValueAndGrad: ...


@overload
def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]: ...


@without_library_frames
def grad(*args: Any, **kwargs: Any) -> Any:
    """`grad(fn, argnums=0, has_aux=False)` is `value_and_grad` without the value: it gives `grads` or `(grads, aux)`.

    `grad(outputs, inputs, grad_outputs=None, *, retain_graph=None, create_graph=False, allow_unused=False)` takes
    Tensors. It gives the gradient of the sum of `outputs`, each weighted by its `grad_outputs` (ones for None), for
    each input. No `.grad` changes. With `create_graph` the results have a history, and can be differentiated in turn.
    With `allow_unused`, an input that the outputs do not depend on gets None.
    """
    return (grad_of_function if is_given_function(args, kwargs) else _grad_of_tensors)(*args, **kwargs)


def is_given_function(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return callable(args[0]) if args else "fn" in kwargs


def grad_of_function(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> ValueAndGrad:
    return ValueAndGrad(fn, as_argnums(argnums), has_aux, "grad")


def as_argnums(argnums: Any) -> Any:
    """One position, or a tuple of them."""
    return tuple(argnums) if isinstance(argnums, list | tuple | range) else argnums


def _grad_of_tensors(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    outputs, inputs, seeds = grad_arguments(outputs, inputs, grad_outputs, lambda x: type(unboxed(x)))
    observed = list(map(_observed, inputs))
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
    return ValueAndGrad(fn, as_argnums(argnums), has_aux, "value_and_grad")


@without_library_frames
def vjp(fn: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Reverse mode: `(fn(*primals), pullback)`, or with `has_aux` `(value, pullback, aux)`.

    `pullback(cotangent)` takes something shaped like the value, and gives a tuple with a gradient for each primal. It
    may be called many times, and `fn` runs once.
    """
    return OnTheTape("vjp", fn, tuple(range(len(primals))), has_aux).vjp(primals)
