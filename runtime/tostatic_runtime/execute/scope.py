"""The step scope: what one call keeps for its backward program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices import DeviceArray
from ..eager import Tensor
from ..eager.tape import TensorStorage
from ..errors import GradientError
from ..transforms.split import Split


class StepScope:
    """Belongs to one grad node. When that lets go, the memory goes back to the back end's pool."""

    __slots__ = ("_watched", "has_dropped", "values")

    _watched: list[tuple[TensorStorage, int]]

    def __init__(self, split: Split, held: Sequence[Any], data: Sequence[Any]) -> None:
        """Both are the forward program's inputs and then its outputs: as the caller holds them, and as data."""
        self.values = values = [data[position] for position in split.saved]
        self._watched = watched = []
        for k, position in split.shared:
            if isinstance(x := held[position], Tensor):
                buffer = x._buffer  # not the Tensor: it may hold the node
                watched.append((buffer, buffer.version))
            elif isinstance(x, np.ndarray):
                values[k] = x.copy()  # it has no version to watch
        self.has_dropped = split.from_outputs.replaying is not None and data[-1]
        for k in split.for_replays if self.has_dropped else ():  # Eagerly, these may be written before `backward()`.
            values[k] = values[k].copy() if isinstance(values[k], np.ndarray | DeviceArray) else values[k]

    def check_versions(self) -> None:
        for buffer, version in self._watched:
            if buffer.version != version:
                raise GradientError(
                    "The gradient of a converted function needs an input or a result that was modified in place "
                    "after the call.",
                    "write to a copy, or call backward() before the write.",
                )
