"""The base classes by which capture and `Layer` know what `to_static` and the function transforms have made."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.eager import FunctionTransform


class StaticCallable:
    """Converted code inlines a call of one: it calls `__wrapped__` instead."""

    _gradient_memory: float | None = None  # which holds for its caller too, unless that has a budget already


class StaticForward(StaticCallable):
    """The `forward` that `to_static` puts on a Layer. It stands for that of the layer's class."""

    layer: Any

    def for_layer(self, layer: Any) -> StaticForward:
        """One with the same options, for a copy of its layer."""
        raise NotImplementedError


class Transform(enum.Enum):
    """The transforms that capture carries out. Each has a replacement, `(fn, *options, /, *args, **kwargs)`."""

    CHECKPOINT = "checkpoint"
    JVP = "jvp"
    JACOBIAN = "jacobian"
    VMAP = "vmap"
    IMPLICIT = "implicit"


@dataclass(eq=False, repr=False)
class StagedTransform(FunctionTransform):
    """A function under one of those."""

    transform: Transform
    options: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.transform.value


@dataclass(eq=False)
class CaptureClosure:
    """One of capture's own closures, for converted code to call as it is."""

    run: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class _Reduction:
    """What `copy.copy` would make an object from, if its class had no `__copy__`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.original.__reduce_ex__(protocol)


def copy_layer(layer: Any) -> Any:
    """The usual shallow copy, whose converted `forward` runs the copy and not the original."""
    made: Any = copy.copy(_Reduction(layer))
    if isinstance(forward := vars(made).get("forward"), StaticForward) and forward.layer is layer:
        made.forward = forward.for_layer(made)
    return made
