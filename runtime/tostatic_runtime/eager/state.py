"""Changes live Tensors all together: loads saved values into them, or moves them to a device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from ..devices import find_device
from ..ops.operands.queries import tracking_of
from .boxes import unboxed
from .mode import no_grad
from .tensor import Tensor


class Follower(Protocol):
    """An observer of moves. It keeps Tensors of its own beside someone else's, as an optimiser does."""

    def _follow(self) -> None: ...


_followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def follow(follower: Follower) -> None:
    """Notify `follower` after each `move`, for as long as it lives."""
    _followers.add(follower)


def move(tensors: Iterable[Tensor], name: Any) -> None:
    """Move these very Tensors to the device of this name, and with them what is kept beside them."""
    device = find_device(name)
    if moving := [tensor for tensor in tensors if tensor._device is not device]:
        for tensor in moving:
            tensor._move(device)
        for follower in list(_followers):
            follower._follow()


def load_state(targets: Mapping[str, Tensor], state: Mapping[str, Any], owner: str) -> None:
    """Overwrite each of `targets` with the array or Tensor of its name, unless any fails to fit."""
    # A NumPy value that is being differentiated refuses to become an ndarray, rather than lose its gradient.
    arrays = {name: np.array(x.detach() if tracking_of(unboxed(x)) else x) for name, x in state.items()}
    faults = [f"missing: {name}" for name in targets if name not in arrays]
    for name, array in arrays.items():
        if name not in targets:
            faults.append(f"unexpected: {name}")
        elif array.shape != targets[name].shape:
            faults.append(f"misshapen: {name} has shape {array.shape}, not {targets[name].shape}")
        elif not np.can_cast(array.dtype, targets[name].dtype, "same_kind"):
            faults.append(f"wrong dtype: {name} is {array.dtype}, not {targets[name].dtype}")
    if faults:
        raise ValueError("\n  ".join([f"the state does not fit this {owner}, which is unchanged:", *faults]))
    with no_grad():
        for name, target in targets.items():
            target[...] = arrays[name]
