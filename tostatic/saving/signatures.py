"""The arguments that a saved program will take, and stand-ins to capture it on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tostatic_runtime.eager import Tensor, wrap
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Size, Tracking, Value, conform

from ..capture.boundary.results import Template
from ..capture.state.forms import container_parts
from ..spec import InputSpec

ARGUMENT_CURE = "a saved program takes arrays, numbers, strings, None and containers of them: close over the rest."


@dataclass(frozen=True, eq=False)
class Leaf:
    """An array or a run-time number among the arguments."""

    spec: InputSpec
    kind: Kind = Kind.ARRAY
    tracking: Tracking = Tracking.PLAIN

    def stand_in(self, serial: int, differentiable: bool, strided: bool) -> Any:
        dtype = self.spec.dtype
        if self.kind is Kind.WEAK:  # specs go by id, so no constant of the user's may be this very object
            return dtype.type(7_919_000 + serial).item()
        zeros = np.zeros([dim if type(dim) is int else 2 for dim in self.spec.shape], dtype)
        data = conform(np.flip(zeros) if strided and zeros.ndim else zeros, self.kind)
        if not self.tracking and not (differentiable and dtype.kind == "f"):
            return data
        tensor = wrap(data)
        tensor.stop_gradient = self.tracking < Tracking.GRADIENT and not (differentiable and dtype.kind == "f")
        return tensor


@dataclass(frozen=True)
class StandIns:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: dict[int, InputSpec]


@dataclass(frozen=True)
class Signature:
    """Arguments with a `Leaf` in the place of each array."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def leaves(self) -> list[Leaf]:
        return [x for x in preorder((self.args, self.kwargs)) if isinstance(x, Leaf)]

    @property
    def is_fixed(self) -> bool:
        return all(type(dim) is int for leaf in self.leaves for dim in leaf.spec.shape)

    def generalised(self) -> list[Signature]:
        """An array that was passed twice need not be, next time."""
        if len(set(self.leaves)) == len(self.leaves):
            return [self]
        return [Signature(*_mapped(lambda x: replace(x) if isinstance(x, Leaf) else x, (self.args, self.kwargs))), self]

    def stand_ins(self, *, differentiable: bool = False, strided: bool = False, merged: bool = False) -> StandIns:
        """`strided` arrays are not in C order. With `merged`, leaves that are alike get one stand-in."""
        made = {leaf: leaf.stand_in(serial, differentiable, strided) for serial, leaf in enumerate(self.leaves)}
        if merged:
            alike = {(leaf.spec, leaf.kind, leaf.tracking): stand_in for leaf, stand_in in made.items()}
            made = {leaf: alike[leaf.spec, leaf.kind, leaf.tracking] for leaf in made}
        args, kwargs = _mapped(lambda x: made[x] if isinstance(x, Leaf) else x, (tuple(self.args), dict(self.kwargs)))
        return StandIns(args, kwargs, {id(stand_in): leaf.spec for leaf, stand_in in made.items()})


def preorder(value: Any) -> Iterator[Any]:
    yield value
    for child in (container_parts(value) or (None, ()))[1]:
        yield from preorder(child)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    parts = container_parts(value)
    return parts[0].make([_mapped(change, child) for child in parts[1]]) if parts else change(value)


def declared_signature(input_spec: Any) -> Signature:
    """An example array stands for its own shape and dtype, and any other value for itself."""
    if not isinstance(input_spec, list | tuple):
        raise TypeError(f"input_spec is a list with an entry for each argument, not a {type(input_spec).__name__}")

    def leaf(entry: Any) -> Any:
        if isinstance(entry, np.ndarray | Tensor):
            return Leaf(InputSpec(entry.shape, entry.dtype), tracking=Tracking(isinstance(entry, Tensor)))
        return Leaf(entry) if isinstance(entry, InputSpec) else entry

    return Signature(_mapped(leaf, input_spec), {})


def captured_signature(arguments: Template, skipped: int) -> Signature:
    """That of an earlier capture, less its first `skipped` arguments."""
    positional, named = arguments.parts
    templates = [*positional.parts[skipped:], *named.parts]
    values = dict.fromkeys(value for template in templates for value in _values(template))
    uses = Counter(dim for value in values for dim in value.type.shape if isinstance(dim, Size))
    shared = dict(zip((dim for dim in uses if uses[dim] > 1), map("n{}".format, itertools.count()), strict=False))

    def leaf(value: Value) -> Leaf:
        shape = [dim if isinstance(dim, int) else shared.get(dim) for dim in value.type.shape]
        return Leaf(InputSpec(shape, value.type.dtype), value.type.kind, value.type.tracking)

    leaves = {value: leaf(value) for value in values}

    def rebuilt(template: Template) -> Any:
        if template.sort == "outer":
            what = f"`{template.detail.label}`, a {template.detail.type.__name__}," if template.detail else "A method"
            raise UnsupportedError(f"{what} is an argument that cannot be saved.", ARGUMENT_CURE)
        if template.sort == "form":
            return template.detail.make(list(map(rebuilt, template.parts)))
        return leaves[template.detail] if template.sort == "value" else template.detail

    return Signature(list(map(rebuilt, positional.parts[skipped:])), rebuilt(named))


def _values(template: Template) -> Iterator[Value]:
    if template.sort == "value":
        yield template.detail
    for part in template.parts:
        yield from _values(part)
