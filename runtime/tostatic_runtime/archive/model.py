"""A model as plain data: what `save` writes, and `load` reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir import CALLER, Program
from ..ir.exits import pads_to
from ..signature import Signature

MAIN = "forward"  # the method that calling the model runs
TENSOR_ROLES = ("parameter", "buffer")
# MIXED is the mode of a model that was saved with its layers in neither of the others, until it is switched.
# INHERITED, which no program serves, is that of a model whose own `train` or `eval` a parent layer has bypassed.
MODES = TRAIN, EVAL, MIXED, INHERITED = "train", "eval", "mixed", "inherited"


@dataclass(frozen=True)
class Variant:
    """One program of a method, and the calls that it serves."""

    program: Program
    signature: Signature
    modes: tuple[str, ...] = ()

    @functools.cached_property
    def written(self) -> set[int]:
        """The positions of the inputs that a call may write to, even if only on its way to an error."""
        return {*self.signature.written, *(k for pad in pads_to(CALLER, self.program.body) for k in pad.written)}


@dataclass(frozen=True)
class Method:
    parameters: Sequence[str]  # the names of those that can be given by position
    variants: Sequence[Variant]  # a call runs the first that fits


@dataclass(frozen=True)
class StateEntry:
    """Something that the function read from outside: a Tensor, an ndarray, a number or a random generator."""

    names: Sequence[str]  # several if it is shared
    role: str  # "parameter", "buffer", "constant" or "generator"
    value: Any


@dataclass(frozen=True)
class Model:
    name: str
    methods: Mapping[str, Method]
    state: Sequence[StateEntry]
    state_dict: Sequence[str]  # the names of its parameters and buffers, in order
    training: bool
    mode: str
    sublayers: Sequence[str]  # the names of the original's, which a loaded model lacks
    overrides_modes: bool  # whether the original has a `train` or `eval` of its own


def argument_names(parameters: Sequence[str], count: int) -> list[str]:
    """The names of the first `count` positional arguments."""
    return [*parameters[:count], *(f"args[{k}]" for k in range(len(parameters), count))]
