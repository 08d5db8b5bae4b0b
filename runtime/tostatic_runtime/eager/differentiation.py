"""One call of a function under a derivative: the steps that every transform shares, and how the tape takes them."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from ..errors import ConversionError, GradientError, without_library_frames
from ..ir import FLOAT, DType, Kind
from ..ops.operands.operand import Operand, kind_of
from ..ops.operands.queries import dtype_of
from ..ops.primitives.conversion import cast
from . import engine, refusals
from .boxes import Box, NumberBox, boxed, open_transforms, transforming, unboxed
from .mode import grad_mode, mode
from .tape import Edge, GradNode, Identity
from .tensor import Tensor, wrap


@dataclass(eq=False, repr=False)
class FunctionTransform:
    """A function under a transform, which takes the same arguments."""

    fn: Callable[..., Any]

    @property
    def name(self) -> str:
        """That of the transform."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"{self.name} needs a function, not {type(self.fn).__name__}")
        functools.update_wrapper(self, self.fn, updated=())  # type: ignore[arg-type]  # its name and parameters

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """In a class it is a method if its function would be one."""
        return self if instance is None or not self._binds() else types.MethodType(self, instance)  # type: ignore[arg-type]

    def _binds(self) -> bool:
        if isinstance(self.fn, FunctionTransform):
            return self.fn._binds()
        return hasattr(type(self.fn), "__get__") and not isinstance(self.fn, types.MethodType)

    def __repr__(self) -> str:
        inner = self.fn if isinstance(self.fn, FunctionTransform) else getattr(self.fn, "__qualname__", self.fn)
        return f"<{self.name} of {inner}>"


@dataclass(eq=False, repr=False)
class ValueAndGrad(FunctionTransform):
    """What `value_and_grad` returns, and what `grad` returns for a function."""

    argnums: int | tuple[int, ...]
    has_aux: bool
    transform: str

    @property
    def name(self) -> str:
        return self.transform

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return OnTheTape(self.name, self.fn, self.argnums, self.has_aux).gradient(args, kwargs)


class Differentiation(ABC):
    """One call of a function under a derivative. A subclass takes each step on the tape, or in a trace."""

    leaves: list[Any]  # of the arguments that are differentiated
    inputs: list[Any]  # the copies of those that the function gets
    as_tensors: bool  # whether the results are Tensors
    has_history: bool  # whether they need a gradient in their turn, outside `no_grad`

    def __init__(self, name: str, fn: Callable[..., Any], argnums: Any, has_aux: bool) -> None:
        self.name, self.fn, self.argnums, self.has_aux = name, fn, argnums, has_aux

    def gradient(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of `value_and_grad` or of `grad`."""
        with self.evaluating(args, kwargs) as result:
            grads = self.for_arguments(self.gradients([(self.scalar_of(result), None)], is_last=True))
            value, *aux = self.parts(result)
            value, aux, grads = self.finish((self.as_numpy_float(value), aux, grads))
        if self.name == "grad":
            return (grads, *aux) if aux else grads
        return (value, *aux) if aux else value, grads

    def vjp(self, primals: Sequence[Any]) -> tuple[Any, ...]:
        with self.evaluating(primals, {}) as result:
            pullback = Pullback(self, *self.outputs_of(result))
            value, *aux = self.finish(self.copied(self.parts(result)))
        return value, pullback, *aux

    @contextlib.contextmanager
    def evaluating(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
        """Call the function, and give its result. The transform lasts as long as the block."""
        positions = self.positions(len(args))
        self.leaves, self.structure = optree.tree_flatten(tuple(args[k] for k in positions))  # type: ignore[arg-type]
        self.inputs = self.inputs_for(self.leaves)
        with self.opened():
            replaced = dict(zip(positions, self.rebuilt(self.structure, self.inputs), strict=True))
            result = self.call([replaced.get(k, arg) for k, arg in enumerate(args)], kwargs)
            others = self.other_history(result)
            self.as_tensors, self.has_history = any(map(self.is_tensor, others)), bool(others)
            self.also_read(self.leaves)
            yield result

    def also_read(self, values: Sequence[Any]) -> None:
        """Note more values that the results depend on."""
        self.as_tensors |= any(map(self.is_tensor, values))
        self.has_history |= any(map(self.needs_gradient, values))

    def positions(self, count: int) -> list[int]:
        """Which of `count` positional arguments are differentiated."""
        argnums = self.argnums
        numbers = list(map(operator.index, argnums if isinstance(argnums, tuple) else [argnums]))
        if not all(-count <= k < count for k in numbers):
            raise TypeError(f"{self.name} has argnums={argnums}, but got {count} positional arguments")
        if len({k % count for k in numbers}) < len(numbers):
            raise ValueError(f"argnums={argnums} names an argument twice")
        return [k % count for k in numbers]

    def for_arguments(self, leaves: Sequence[Any]) -> Any:
        """Something for each input, in the form of the argument, or of the tuple of them, that `argnums` names."""
        arguments = self.rebuilt(self.structure, leaves)
        return arguments if isinstance(self.argnums, tuple) else arguments[0]

    def parts(self, result: Any) -> tuple[Any, ...]:
        """What the function returned, as `(value,)` or `(value, aux)`."""
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux=True the function must return (value, aux), not a {type(result).__name__}")
        return tuple(result) if self.has_aux else (result,)

    def scalar_of(self, result: Any) -> Any:
        """The scalar to differentiate, out of what the function returned."""
        value = self.parts(result)[0]
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            found = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"{self.name} needs a function that returns a scalar, but it returned {found}")
        return value

    def outputs_of(self, result: Any) -> tuple[list[Any], optree.PyTreeSpec]:
        """The leaves of the value to differentiate, as `gradients` takes them, and its structure."""
        leaves, structure = optree.tree_flatten(self.parts(result)[0])
        self.require_numbers(leaves)
        return leaves, structure

    def require_numbers(self, leaves: Sequence[Any]) -> None:
        for leaf in leaves:
            if not isinstance(leaf, Operand | np.ndarray | np.generic | int | float | complex):
                raise TypeError(
                    f"{self.name} needs a function that returns numbers, arrays and containers of them, not a "
                    f"{type(leaf).__name__}. Return anything else as the second of a pair, with has_aux=True"
                )

    def seeds_from(self, cotangents: Sequence[Any]) -> list[Any]:
        """The gradients of `outputs_of`, from what a pullback was given for each."""
        return list(cotangents)

    def require_float(self, dtype: DType, leaf: Any) -> None:
        if dtype.kind not in "fc":
            found = f"a {type(leaf).__name__}" if dtype.kind == "O" else dtype
            raise TypeError(
                f"{self.name} differentiates floats, arrays of floats and lists, tuples and dicts of them, not {found}"
            )

    def rebuilt(self, structure: optree.PyTreeSpec, leaves: Sequence[Any]) -> Any:
        return structure.unflatten(leaves)

    def as_numpy_float(self, value: Any) -> Any:
        """The value is a NumPy scalar, even where the function gives a Python float."""
        is_python_float = kind_of(unboxed(value)) is Kind.WEAK and dtype_of(value) == FLOAT
        return cast(value, dtype=FLOAT, kind=Kind.SCALAR) if is_python_float else value

    @abstractmethod
    def inputs_for(self, leaves: list[Any]) -> list[Any]:
        """A copy of each leaf to differentiate by."""

    def opened(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the inputs, and what was computed from them, have their history."""
        return contextlib.nullcontext()

    def copied(self, tree: Any) -> Any:
        """With arrays that the caller may write to, and so not change what the pullback reads."""
        return tree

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
    def gradients(self, seeds: Sequence[tuple[Any, Any]], *, is_last: bool) -> list[Any]:
        """One for each input, given outputs with their gradients (None for 1). Zeros, if none reaches it."""

    @abstractmethod
    def finish(self, results: Any) -> Any:
        """Nested results, as Tensors or NumPy values, with or without a history."""


@dataclass(eq=False, repr=False)
class Pullback:
    """What `vjp` returns: maps a gradient of the function's value to a tuple with one for each primal."""

    call: Differentiation
    outputs: list[Any]
    structure: optree.PyTreeSpec

    @without_library_frames
    def __call__(self, cotangent: Any, /) -> Any:
        call = copy.copy(self.call)
        seeds = call.seeds_from(leaves_like(self.structure, cotangent, "cotangent", "value"))
        with call.opened():
            call.also_read(seeds)
            pairs = [(y, g) for y, g in zip(self.outputs, seeds, strict=True) if g is not None]
            return call.finish(call.for_arguments(call.gradients(pairs, is_last=False)))


def leaves_like(structure: optree.PyTreeSpec, tree: Any, name: str, like: str) -> list[Any]:
    """The leaves of a tangent or a cotangent, which is nested like its value. One that is None stands for zeros."""
    if not structure.is_prefix(found := optree.tree_structure(tree)):
        raise TypeError(f"the {name} must be nested as the {like} is, {structure}, but is {found}")
    return list(structure.flatten_up_to(tree))


class OnTheTape(Differentiation):
    meets_older_nodes = False  # even with no other history, it may meet those of a pullback, and must leave them alone

    def inputs_for(self, leaves: list[Any]) -> list[Any]:
        self.entry = Identity(leaves, len(leaves))
        return [self._float_copy(leaf, (self.entry, index)) for index, leaf in enumerate(leaves)]

    def _float_copy(self, leaf: Any, edge: Edge) -> Tensor:
        """A copy whose gradient goes to `edge`. That of a Tensor keeps its device or its shards."""
        leaf = unboxed(leaf)
        x: Any = leaf.detach().copy(order="K") if isinstance(leaf, Tensor) else np.array(leaf)
        self.require_float(x.dtype, leaf)
        if not isinstance(x, Tensor):
            x = boxed(wrap(x if isinstance(leaf, np.ndarray) else x[()]), kind_of(leaf))
        x._edge = edge
        return x  # type: ignore[no-any-return]

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return transforming(self.entry)

    def outputs_of(self, result: Any) -> tuple[list[Any], optree.PyTreeSpec]:
        leaves, structure = super().outputs_of(result)
        with grad_mode(True):  # Later writes to a leaf must not reach its history.
            return [_with_history(leaf) for leaf in leaves], structure

    def copied(self, tree: Any) -> Any:
        return optree.tree_map(_writable_copy, tree)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with grad_mode(True), _curing():
            return self.fn(*args, **kwargs)

    def other_history(self, result: Any) -> list[Any]:
        tensors = [leaf for leaf in optree.tree_leaves(result) if isinstance(leaf, Tensor)]
        edges = [x._current_edge() for x in tensors]
        seen: set[GradNode] = {self.entry}
        for edge in edges:  # which grows
            if edge and (node := edge[0]) not in seen:
                self.meets_older_nodes |= node.serial < self.entry.serial
                if node.starts_history or node.serial in open_transforms:
                    return [x for x in tensors if not x.stop_gradient]
                seen.add(node)
                edges += node.edges
        return []

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not isinstance(x, Box)

    def needs_gradient(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not x.stop_gradient

    def gradients(self, seeds: Sequence[tuple[Any, Any]], *, is_last: bool) -> list[Any]:
        create_graph, inputs = self.has_history and mode.enabled, self.inputs
        run = engine.BackwardPass(create_graph or not is_last, create_graph)
        for output, seed in seeds:
            if self.needs_gradient(output):
                run.seed(output, seed)
        ends = [(self.entry, index) for index in range(len(inputs))]
        found = engine.gradients(run, ends, prune=self.has_history or self.meets_older_nodes)
        pairs = zip(found, inputs, strict=True)
        return [engine.own(np.zeros_like(x) if g is None else g, x.kind, x._device) for g, x in pairs]

    def finish(self, results: Any) -> Any:
        return optree.tree_map(self._finished, results)

    def _finished(self, x: Any) -> Any:
        """A result as the caller gets it: a Tensor, a box for the transform around this one, or a NumPy value."""
        if not isinstance(x, Tensor):
            return x
        keeps_history = self.has_history and mode.enabled
        if self.as_tensors and not isinstance(x, Box):
            return x if keeps_history else x.detach()
        if self.as_tensors or keeps_history:
            kept = wrap(x.numpy(), x._current_edge() if keeps_history else None)
            is_nested = len(open_transforms) > 1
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


def _writable_copy(x: Any) -> Any:
    if isinstance(x, Box):
        return copy.copy(x) if type(x) is Box else x
    return x.copy(order="K") if isinstance(x, Tensor) else x


def _with_history(x: Any) -> Any:
    """A value as it is now: a Tensor of its own if it is one, or a box."""
    if isinstance(x, Box):
        return wrap(np.asarray(x._data), x._current_edge())
    return x.copy() if isinstance(x, Tensor) else np.asarray(x)
