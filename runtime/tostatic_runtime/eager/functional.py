"""Gradients as results: `grad` and `value_and_grad`, and `stop_gradient`."""

from __future__ import annotations

import contextlib
import functools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import optree

from ..errors import ConversionError, GradientError, without_library_frames
from ..ir import FLOAT, DType, Kind
from ..ops.numpy.basics import without_gradient
from ..ops.operands.operand import Operand, kind_of
from ..ops.operands.queries import dtype_of
from ..ops.primitives.conversion import cast
from . import engine, refusals
from .boxes import Box, NumberBox, boxed, open_transforms, transforming, unboxed
from .mode import grad_mode, mode
from .tape import Edge, GradNode, Identity
from .tensor import Tensor, wrap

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


@dataclass(eq=False)
class FunctionTransform:
    """A function under a transform, which takes the same arguments."""

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.fn, updated=())  # its name, docstring and parameters


@dataclass(eq=False)
class ValueAndGrad(FunctionTransform):
    """What `value_and_grad` returns."""

    argnums: int | tuple[int, ...] = 0
    has_aux: bool = False

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return _OnTheTape(self).run(args, kwargs)


class Differentiation(ABC):
    """One call of a `ValueAndGrad`, as a template method. A subclass does each step on the tape, or in a trace."""

    as_tensors: bool  # whether the results are Tensors
    has_history: bool  # whether they need a gradient in their turn, outside `no_grad`

    def __init__(self, spec: ValueAndGrad) -> None:
        self.spec = spec

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        positions = self.positions(len(args))
        leaves, structure = optree.tree_flatten(tuple(args[k] for k in positions))  # type: ignore[arg-type,var-annotated]
        with self.inputs_for(leaves) as inputs:
            replaced = dict(zip(positions, self.rebuilt(structure, inputs), strict=True))
            result = self.call([replaced.get(k, arg) for k, arg in enumerate(args)], kwargs)
            value, others = self.scalar_of(result), self.other_history(result)
            self.as_tensors = any(map(self.is_tensor, [*leaves, *others]))
            self.has_history = bool(others) or any(map(self.needs_gradient, leaves))
            grads = self.rebuilt(structure, self.gradients(value, inputs))
            result = (self.as_numpy_float(result[0]), result[1]) if self.spec.has_aux else self.as_numpy_float(result)
            result, grads = self.finish(result, grads)
        return result, grads[0] if isinstance(self.spec.argnums, int) else grads

    def positions(self, count: int) -> list[int]:
        """Which of `count` positional arguments are differentiated."""
        argnums, numbers = self.spec.argnums, _listed(self.spec.argnums)
        if not all(-count <= k < count for k in numbers):
            raise TypeError(f"value_and_grad has argnums={argnums}, but got {count} positional arguments")
        if len({k % count for k in numbers}) < len(numbers):
            raise ValueError(f"argnums={argnums} names an argument twice")
        return [k % count for k in numbers]

    def scalar_of(self, result: Any) -> Any:
        """The scalar to differentiate, out of what the function returned."""
        if self.spec.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux=True the function must return (value, aux), not a {type(result).__name__}")
        value = result[0] if self.spec.has_aux else result
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            found = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"value_and_grad needs a function that returns a scalar, but it returned {found}")
        return value

    def rebuilt(self, structure: optree.PyTreeSpec, leaves: Sequence[Any]) -> Any:
        return structure.unflatten(leaves)

    def as_numpy_float(self, value: Any) -> Any:
        """The value is a NumPy scalar, even where the function gives a Python float."""
        is_python_float = kind_of(unboxed(value)) is Kind.WEAK and dtype_of(value) == FLOAT
        return cast(value, dtype=FLOAT, kind=Kind.SCALAR) if is_python_float else value

    @abstractmethod
    def inputs_for(self, leaves: list[Any]) -> contextlib.AbstractContextManager[list[Any]]:
        """Gives a copy of each leaf to differentiate by. The transform lasts as long as the block."""

    @abstractmethod
    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the function, and record its ops."""

    @abstractmethod
    def other_history(self, result: Any) -> list[Any]:
        """Values that show that `result` needs a gradient other than through the inputs. Empty if it does not."""

    @abstractmethod
    def is_tensor(self, x: Any) -> bool: ...

    @abstractmethod
    def needs_gradient(self, x: Any) -> bool: ...

    @abstractmethod
    def gradients(self, value: Any, inputs: list[Any]) -> list[Any]:
        """One for each input: zeros, if `value` does not depend on it."""

    @abstractmethod
    def finish(self, result: Any, grads: Any) -> tuple[Any, Any]:
        """Both, as Tensors or NumPy values, with or without a history."""


def require_float(dtype: DType, leaf: Any) -> None:
    if dtype.kind not in "fc":
        found = f"a {type(leaf).__name__}" if dtype.kind == "O" else dtype
        raise TypeError(
            f"value_and_grad differentiates floats, arrays of floats and lists, tuples and dicts of them, not {found}"
        )


class _OnTheTape(Differentiation):
    @contextlib.contextmanager
    def inputs_for(self, leaves: list[Any]) -> Iterator[list[Any]]:
        self.entry = Identity(leaves, len(leaves))
        with transforming(self.entry):
            yield [_float_copy(leaf, (self.entry, index)) for index, leaf in enumerate(leaves)]

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with grad_mode(True), _curing():
            return self.spec.fn(*args, **kwargs)

    def other_history(self, result: Any) -> list[Any]:
        tensors = [leaf for leaf in optree.tree_leaves(result) if isinstance(leaf, Tensor)]
        edges = [x._current_edge() for x in tensors]
        seen: set[GradNode] = {self.entry}
        for edge in edges:  # which grows
            if edge and (node := edge[0]) not in seen:
                if node.serial < self.entry.serial or node.starts_history:
                    return [x for x in tensors if not x.stop_gradient]
                seen.add(node)
                edges += node.edges
        return []

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not isinstance(x, Box)

    def needs_gradient(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not x.stop_gradient

    def gradients(self, value: Any, inputs: list[Any]) -> list[Any]:
        create_graph = self.has_history and mode.enabled
        run = engine.BackwardPass(create_graph, create_graph)
        if self.needs_gradient(value):
            run.seed(value, None)
        found = engine.gradients(run, [(self.entry, index) for index in range(len(inputs))], prune=self.has_history)
        pairs = zip(found, inputs, strict=True)
        return [engine.own(np.zeros_like(x) if g is None else g, x.kind, x._device) for g, x in pairs]

    def finish(self, result: Any, grads: Any) -> tuple[Any, Any]:
        return optree.tree_map(self._finished, (result, grads))  # type: ignore[arg-type,return-value]

    def _finished(self, x: Any) -> Any:
        """A result as the caller gets it: a Tensor, a box for the transform around this one, or a NumPy value."""
        if not isinstance(x, Tensor):
            return x
        keeps_history = self.has_history and mode.enabled
        if self.as_tensors and not isinstance(x, Box):
            return x if keeps_history else x.detach()
        if self.as_tensors or keeps_history:
            kept = wrap(x.numpy(), x._current_edge() if keeps_history else None)
            is_nested = min(open_transforms) < self.entry.serial
            return boxed(kept, kind_of(unboxed(x))) if is_nested and not self.as_tensors else kept
        return unboxed(x) if type(x) is NumberBox else x.numpy()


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


def _float_copy(leaf: Any, edge: Edge) -> Tensor:
    """A copy whose gradient goes to `edge`. That of a Tensor keeps its device or its shards."""
    leaf = unboxed(leaf)
    x: Any = leaf.detach().copy(order="K") if isinstance(leaf, Tensor) else np.array(leaf)
    require_float(x.dtype, leaf)
    copy: Tensor = (
        x if isinstance(x, Tensor) else boxed(wrap(x if isinstance(leaf, np.ndarray) else x[()]), kind_of(leaf))
    )
    copy._edge = edge
    return copy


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
