"""The step scope: what one call keeps for its backward program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..eager import Tensor
from ..errors import GradientError
from .split import Split


class StepScope:
    """Belongs to one grad node. When that lets go, the memory goes back to the back end's pool."""

    __slots__ = ("_watched", "values")

    def __init__(self, split: Split, inputs: Sequence[Any], outputs: Sequence[Any], data: Sequence[Any]) -> None:
        """`inputs` and `outputs` are what the caller holds; `data` is the forward program's inputs and outputs."""
        self.values = [data[position] for position in split.saved]
        self._watched = []
        for k, position in split.shared:
            held = inputs[position] if position < len(inputs) else outputs[position - len(inputs)]
            if isinstance(held, Tensor):
                self._watched.append((held._buffer, held._buffer.version))  # not the Tensor: it may hold the node
            elif isinstance(held, np.ndarray):
                self.values[k] = held.copy()  # it has no version to watch

    def check_versions(self) -> None:
        for buffer, version in self._watched:
            if buffer.version != version:
                raise GradientError(
                    "The gradient of a converted function needs an input or a result that was modified in place "
                    "after the call.",
                    "write to a copy, or call backward() before the write.",
                )
