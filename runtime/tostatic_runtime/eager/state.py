"""Loads saved values into live Tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .mode import no_grad
from .tensor import Tensor


def load_state(targets: Mapping[str, Tensor], state: Mapping[str, Any], owner: str) -> None:
    """Overwrite each of `targets` with the array or Tensor of its name, unless any fails to fit."""
    with no_grad():
        arrays = {name: np.array(value) for name, value in state.items()}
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
        for name, target in targets.items():
            target[...] = arrays[name]
