"""The arguments that a saved program will take, and stand-ins for them: the example values that it is captured on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tostatic_runtime.eager import Tensor, wrap
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Tracking, conform, python_type
from tostatic_runtime.signature import Tree

from ..capture.entry import Capture
from ..capture.state.forms import container_parts
from ..spec import InputSpec

ARGUMENT_CURE = "a saved program takes arrays, numbers, strings, None and containers of them: close over the rest."


@dataclass(frozen=True, eq=False)
class ArgumentLeaf:
    """An array or a run-time number among the arguments."""

    spec: InputSpec
    kind: Kind = Kind.ARRAY
    tracking: Tracking = Tracking.PLAIN
    keeps_tracking: bool = False  # even where the other leaves are made differentiable

    @property
    def is_number(self) -> bool:
        """Whether a call may give a Python number for it."""
        return not self.spec.shape

    @property
    def is_bool_scalar(self) -> bool:
        """Whether it is a bool, whose stand-in is a 0-d array: specs go by id, and equal bools are one object."""
        return self.spec.dtype.kind == "b" and (self.kind is Kind.WEAK or (self.is_number and not self.tracking))

    def stand_in(self, serial: int, differentiable: bool, is_fortran: bool) -> Any:
        dtype = self.spec.dtype
        if self.is_bool_scalar:
            return np.array(False)
        if self.kind is Kind.WEAK:  # specs go by id, so no constant of the user's may be this very object
            return python_type(dtype)(7_919_000 + serial)
        zeros = np.zeros([dim if type(dim) is int else 2 for dim in self.spec.shape], dtype, "F" if is_fortran else "C")
        data = conform(zeros, self.kind)
        differentiable = differentiable and dtype.kind in "fc" and not self.keeps_tracking
        if not (self.tracking or differentiable):
            return data
        tensor = wrap(data)
        tensor.stop_gradient = self.tracking < Tracking.GRADIENT and not differentiable
        return tensor


@dataclass(frozen=True)
class StandIns:
    """The example arguments of one capture."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: Mapping[ArgumentLeaf, Any]

    @property
    def specs(self) -> dict[int, InputSpec]:
        return {id(stand_in): leaf.spec for leaf, stand_in in self.leaves.items()}

    @property
    def kinds(self) -> dict[int, Kind]:
        """By id, the kinds of the scalars that 0-d arrays stand in for."""
        return {id(stand_in): leaf.kind for leaf, stand_in in self.leaves.items() if leaf.is_bool_scalar}


@dataclass(frozen=True)
class CallSpec:
    """The arguments of a call, with an `ArgumentLeaf` in the place of each array."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def leaves(self) -> list[ArgumentLeaf]:
        return [x for x in preorder((self.args, self.kwargs)) if isinstance(x, ArgumentLeaf)]

    @property
    def numbers(self) -> list[ArgumentLeaf]:
        return [leaf for leaf in dict.fromkeys(self.leaves) if leaf.is_number]

    @property
    def is_fixed(self) -> bool:
        return all(type(dim) is int for leaf in self.leaves for dim in leaf.spec.shape)

    def generalised(self) -> list[CallSpec]:
        """This call and, if it passes one array twice, first a call that passes two."""
        return [self] if len(set(self.leaves)) == len(self.leaves) else [self._with_leaves(replace), self]

    def with_kinds(self, kinds: Sequence[Kind]) -> CallSpec:
        """This call with one of `kinds` for each of its numbers."""
        changed = {leaf: replace(leaf, kind=kind) for leaf, kind in zip(self.numbers, kinds, strict=True)}
        return self._with_leaves(lambda leaf: changed.get(leaf, leaf))

    def with_ints(self) -> Iterator[CallSpec]:
        """Calls with Python numbers, and ints for some of those declared as floats: the fewest ints first."""
        weak = self.with_kinds([Kind.WEAK] * len(self.numbers))
        floats = [
            new
            for old, new in zip(self.numbers, weak.numbers, strict=True)
            if old.kind is Kind.ARRAY and old.spec.dtype.kind == "f"
        ]
        for count in range(1, len(floats) + 1):
            for chosen in itertools.combinations(floats, count):
                ints = {leaf: replace(leaf, spec=InputSpec([], "int64", leaf.spec.name)) for leaf in chosen}
                yield weak._with_leaves(lambda leaf, ints=ints: ints.get(leaf, leaf))  # type: ignore[misc]

    def with_trackings(self, leaves: Sequence[ArgumentLeaf]) -> Iterator[CallSpec]:
        """Calls with each of `leaves` as an ndarray, a Tensor and, if it can be, a Tensor that needs a gradient."""
        options = [list(Tracking)[: 3 if leaf.spec.dtype.kind in "fc" else 2] for leaf in leaves]
        for trackings in itertools.product(*options):
            new = {x: replace(x, tracking=to, keeps_tracking=True) for x, to in zip(leaves, trackings, strict=True)}
            yield self._with_leaves(lambda leaf, new=new: new.get(leaf, leaf))  # type: ignore[misc]

    def stand_ins(self, *, differentiable: bool = False, fortran: Collection[ArgumentLeaf] = ()) -> StandIns:
        """New example values. The arrays of `fortran` are in Fortran order, and the others in C order."""
        made = {leaf: leaf.stand_in(serial, differentiable, leaf in fortran) for serial, leaf in enumerate(self.leaves)}
        filled = self._with_leaves(made.__getitem__)
        return StandIns(tuple(filled.args), dict(filled.kwargs), made)

    def _with_leaves(self, change: Callable[[ArgumentLeaf], Any]) -> CallSpec:
        given = tuple(self.args), dict(self.kwargs)
        return CallSpec(*_mapped(lambda x: change(x) if isinstance(x, ArgumentLeaf) else x, given))


def preorder(value: Any) -> Iterator[Any]:
    yield value
    for child in (container_parts(value) or (None, ()))[1]:
        yield from preorder(child)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    parts = container_parts(value)
    return parts[0].make([_mapped(change, child) for child in parts[1]]) if parts else change(value)


def _declared(entry: Any) -> Any:
    """The leaf for an `InputSpec` or an example array. Any other entry of an `input_spec` is a constant."""
    if isinstance(entry, np.ndarray | Tensor):
        return ArgumentLeaf(InputSpec(entry.shape, entry.dtype), tracking=Tracking(isinstance(entry, Tensor)))
    return ArgumentLeaf(entry) if isinstance(entry, InputSpec) else entry


def declared_arguments(input_spec: Any) -> CallSpec:
    if not isinstance(input_spec, list | tuple):
        raise TypeError(f"input_spec is a list with an entry for each argument, not a {type(input_spec).__name__}")
    return CallSpec(_mapped(_declared, input_spec), {})


def captured_arguments(found: Capture, skipped: int) -> CallSpec:
    """The arguments of an earlier capture, less the first `skipped`."""
    signature, leaves = found.signature, dict[int, ArgumentLeaf]()

    def rebuilt(tree: Tree) -> Any:
        if tree.sort == "outer":
            what = f"`{tree.detail.label}`, a {tree.detail.type.__name__},"
            raise UnsupportedError(f"{what} is an argument that cannot be saved.", ARGUMENT_CURE)
        if tree.sort == "container":
            return tree.detail.make(list(map(rebuilt, tree.parts)))
        if tree.sort == "constant":
            return _declared(tree.detail)
        each, tracking = signature.inputs[tree.detail], found.compiled.program.inputs[tree.detail].type.tracking
        return leaves.setdefault(tree.detail, ArgumentLeaf(InputSpec(each.shape, each.dtype), each.kind, tracking))

    names, trees, count = signature.arguments.detail.keys, signature.arguments.parts, found.positional
    named = dict(zip(names[count:], map(rebuilt, trees[count:]), strict=True))
    return CallSpec(list(map(rebuilt, trees[skipped:count])), named)
