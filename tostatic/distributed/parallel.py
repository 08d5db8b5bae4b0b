"""The part of `ts.distributed` that is plain Python, and is converted as the user's code is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tostatic_runtime.distributed import collectives
from tostatic_runtime.distributed.replicas import replicate
from tostatic_runtime.distributed.tensor import DistributedTensor
from tostatic_runtime.eager import Tensor

from ..nn import Layer


class DataParallel(Layer):
    """`layers` with rank 0's parameters and buffers, whose `.grad`s are averaged over the ranks by each `backward()`.

    comm_buffer_size: the megabytes of gradients that travel together.
    find_unused_parameters: changes nothing, since they are always found.
    """

    def __init__(self, layers: Layer, *, comm_buffer_size: float = 25, find_unused_parameters: bool = True) -> None:
        if not isinstance(layers, Layer):
            raise TypeError(f"DataParallel takes a Layer, not a {type(layers).__name__}")
        if any(isinstance(x, DistributedTensor) for x in layers.state_dict().values()):
            raise TypeError("DataParallel needs the whole layer on each rank, but this one holds a distributed tensor")
        if not comm_buffer_size > 0:
            raise ValueError(f"comm_buffer_size must be positive, not {comm_buffer_size}")
        self._layers, self.training = layers, layers.training
        self._replicas = replicate(layers.state_dict(), layers.parameters(), max(1, int(comm_buffer_size * 2**20)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _tied(self._layers(*args, **kwargs), self._replicas.anchor)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, gradients add up on each rank alone. The next `backward()` outside it averages them all."""
        before, self._replicas.averages = self._replicas.averages, False
        try:
            yield
        finally:
            self._replicas.averages = before

    def _walk(self, prefix: str = "", outer: tuple[Layer, ...] = ()) -> list[tuple[str, Any]]:
        """The names are those of the layer inside, so that one state fits both."""
        return [(prefix + "_layers", self._layers), *self._layers._walk(prefix, (*outer, self))]


def _tied(result: Any, anchor: Tensor) -> Any:
    if type(result) is tuple and result:
        return (_tied(result[0], anchor), *result[1:])
    if isinstance(result, (Tensor, np.ndarray, np.inexact)) and result.dtype.kind in "fc":
        return result - (anchor.to(result.device) if isinstance(result, Tensor) else anchor).astype(result.dtype)
    return result


def all_gather(x: Any, tensor: Any = None) -> Any:
    """Every rank's `x`, stacked along a new first axis: item `k` is rank `k`'s.

    As `all_gather(items, x)`, it also puts them in the list `items`, in the place of what that held.
    """
    if tensor is None:
        return collectives.all_gather(x)
    if not isinstance(x, list):
        raise TypeError(f"all_gather takes one array, or a list to fill and an array, not a {type(x).__name__} first")
    stacked = collectives.all_gather(tensor)
    x[:] = [stacked[k] for k in range(stacked.shape[0])]
    return stacked
