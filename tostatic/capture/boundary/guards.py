"""Writes the Python function that finds a program's inputs and checks that its assumptions still hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tostatic_runtime.devices import shares_memory
from tostatic_runtime.eager import Tensor
from tostatic_runtime.tracebacks import GENERATED

from ..state.values import MISSING


@dataclass(frozen=True, eq=False)
class Path:
    """How an object outside the function is reached on each call."""

    variable: str
    label: str  # as the user would write it
    type: type  # of what was there when it was traced
    is_fixed: bool = False  # it is always the same object


@dataclass(eq=False)
class Unread:
    """An outer object that has been reached but not looked at, and so is not guarded yet."""

    path: Path
    real: Any
    adopted: Any = MISSING
    is_adopted: bool = False


@dataclass(frozen=True)
class Miss:
    """What a program's entry returns instead of a result when a guard fails."""

    guard: str


class Code:
    """Generated Python. Nothing of the user's is written into its text: names and keys are constants."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.namespace[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def assign(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def compile(self, parameters: Sequence[str], *ending: str) -> Callable[..., Any]:
        text = "\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines, *ending])
        exec(compile(text, GENERATED, "exec"), self.namespace)
        return self.namespace.pop("generated")  # type: ignore[no-any-return]


class Guards(Code):
    def __init__(self) -> None:
        super().__init__()
        self.descriptions: list[str] = []
        self._conditions: set[str] = set()

    def follow(self, expression: str, label: str, found: Any) -> Path:
        return Path(self.assign(expression), label, type(found))

    def require(self, condition: str, description: str) -> None:
        if condition in self._conditions:
            return
        self._conditions.add(condition)
        self.descriptions.append(description)
        self.lines.append(f"if not ({condition}): return {self.constant(Miss(description))}")


def memory_of(array: Any) -> np.ndarray[Any, Any]:
    """The ndarray that owns an array's memory, as far as NumPy knows."""
    data: np.ndarray[Any, Any] = array._data if isinstance(array, Tensor) else array
    while isinstance(data.base, np.ndarray):
        data = data.base
    return data


def overlapping(written: int, *arrays: Any) -> tuple[int, int] | None:
    """A pair that shares memory, one of which is among the first `written`."""
    owners = [memory_of(array) for array in arrays]
    if len(set(map(id, owners))) == len(owners) and all(owner.base is None for owner in owners):
        return None
    data = [array._data if isinstance(array, Tensor) else array for array in arrays]
    spans = sorted((*np.lib.array_utils.byte_bounds(array), k) for k, array in enumerate(data) if array.size)
    for position, (_, end, first) in enumerate(spans):
        for start, _, second in spans[position + 1 :]:
            if start >= end:
                break
            if min(first, second) < written and np.shares_memory(data[first], data[second]):
                return first, second
    return None


def overlapping_anywhere(written: int, *arrays: Any) -> tuple[int, int] | None:
    """As `overlapping`, where some are Tensors on devices. Only views of one base can overlap there."""
    on_host: list[int] = []
    relatives: dict[object, list[int]] = {}
    for k, array in enumerate(arrays):
        if not (isinstance(array, Tensor) and array._device):
            on_host.append(k)
            continue
        for j in relatives.setdefault(array._buffer, []):
            if j < written and shares_memory(arrays[j]._data, array._data):
                return j, k
        relatives[array._buffer].append(k)
    pair = overlapping(sum(k < written for k in on_host), *(arrays[k] for k in on_host))
    return pair and (on_host[pair[0]], on_host[pair[1]])


def placement(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    """Where an array lies in the one that owns its memory."""
    owner = memory_of(array)
    offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return offset, array.shape, array.strides, array.dtype, owner.size, owner.dtype, owner.flags.forc
