"""The step scope: what one call keeps for its backward program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..eager import Tensor
from ..errors import GradientError


class StepScope:
    """Belongs to one grad node. When that lets go, the memory goes back to the back end's pool."""

    __slots__ = ("_watched", "values")

    def __init__(self, positions: Sequence[int], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.values: list[Any] = []
        self._watched: list[tuple[Any, int]] = []
        for position in positions:
            if position < len(inputs):
                self.values.append(self._keep_input(inputs[position]))
            else:
                self.values.append(self._keep(outputs[position - len(inputs)]))

    def _keep_input(self, value: Any) -> Any:
        # The caller's own ndarray has no version to watch.
        return value.copy() if isinstance(value, np.ndarray) else self._keep(value)

    def _keep(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._watched.append((value._buffer, value._version))  # not the Tensor: it may point back to the node
        return value._data

    def check_versions(self) -> None:
        for buffer, version in self._watched:
            if buffer.version != version:
                raise GradientError(
                    "The gradient of a converted function needs an input or a result that was modified in place "
                    "after the call.",
                    "write to a copy, or call backward() before the write.",
                )
