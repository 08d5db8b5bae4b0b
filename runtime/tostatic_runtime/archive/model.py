"""A model as plain data: what `save` writes, and `load` reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir import Descriptor, DType, Kind, Program, Tracking, sizes

MAIN = "forward"  # the method that calling the model runs
TENSOR_ROLES = ("parameter", "buffer")


class Tree(NamedTuple):
    """A Python value in terms of a program's inputs and outputs. `docs/format.md` lists the sorts."""

    sort: str
    detail: Any = None
    parts: tuple[Tree, ...] = ()

    def walk(self) -> Iterator[Tree]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(frozen=True)
class Input:
    """What one input of a program must be. None is any size, and equal strings are equal sizes."""

    name: str
    kind: Kind
    dtype: DType
    shape: tuple[int | str | None, ...]
    differentiable: bool  # whether it needed a gradient when the program was captured, and so may need one again
    state: int | None  # its position in the model's state; None for an argument

    def descriptor(self, tracking: Tracking, symbols: dict[str, sizes.Dim]) -> Descriptor:
        def size(dim: int | str | None) -> sizes.Dim:
            return sizes.fresh() if dim is None else symbols.setdefault(dim, sizes.fresh()) if type(dim) is str else dim  # type: ignore[return-value]

        return Descriptor(self.kind, self.dtype, tuple(map(size, self.shape)), tracking)

    def __str__(self) -> str:
        if self.kind is not Kind.ARRAY:
            return str(Descriptor(self.kind, self.dtype)) if self.kind is not Kind.SCALAR else self.dtype.name
        return f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


class Store(NamedTuple):
    """After the call, `target`, which is an input or a container among the arguments, holds `new`, if `happened`."""

    target: Tree
    new: Tree
    happened: Tree
    tracked: bool  # whether the write is part of a gradient's history


@dataclass(frozen=True)
class Variant:
    """One program of a method, and the calls that it serves."""

    program: Program
    inputs: Sequence[Input]
    arguments: Tree  # a dict, by parameter name
    result: Tree
    stores: Sequence[Store]
    training: bool | None = None  # None if it serves both modes
    c_order: bool = False  # whether it is right only for arrays in C order
    distinct: bool = False  # whether it is right only if no array is passed twice


@dataclass(frozen=True)
class Method:
    parameters: Sequence[str]  # the names of those that can be given by position
    variants: Sequence[Variant]  # a call runs the first that fits


@dataclass(frozen=True)
class Entry:
    """Something that the function read from outside: a Tensor, an ndarray, a number or a random generator."""

    names: Sequence[str]  # several if it is shared
    role: str  # "parameter", "buffer", "constant" or "generator"
    value: Any


@dataclass(frozen=True)
class Model:
    name: str
    methods: Mapping[str, Method]
    state: Sequence[Entry]
    state_dict: Sequence[str]  # the names of its parameters and buffers, in order
    training: bool


def argument_names(parameters: Sequence[str], count: int) -> list[str]:
    """The names of the first `count` positional arguments."""
    return [*parameters[:count], *(f"args[{k}]" for k in range(len(parameters), count))]
