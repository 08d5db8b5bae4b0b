"""In-place results. An op computes new values; the caller's own arrays take them only once all have been checked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import GradientError
from ..ir import Kind
from ..ops.operand import Operand, kind_of
from .tensor import Tensor
from .writes import check_writable


def check_targets(op_name: str, targets: Mapping[str, Any]) -> None:
    """Raise unless each of `targets`, by slot, is an array of its own that may be written to."""
    slots: dict[int, str] = {}
    for slot, target in targets.items():
        where = f"`{op_name}` writes to `{slot}` in place"
        if not isinstance(target, Operand | np.ndarray) or kind_of(target) is not Kind.ARRAY:
            raise TypeError(f"{where}, so it must be an array or a Tensor, and not a scalar")
        if slots.setdefault(id(target), slot) != slot:
            raise ValueError(f"{where}, but that is the same array as `{slots[id(target)]}`")
        data = target._data if isinstance(target, Tensor) else target
        if isinstance(data, np.ndarray) and not data.flags.writeable:
            raise ValueError(f"{where}, but it is read-only")
        if isinstance(target, Tensor):
            try:
                check_writable(target)
            except GradientError as error:
                raise GradientError(f"{where}. {error.args[0]}", error.cure) from None


def store(target: Any, new: Any) -> None:
    if isinstance(target, Operand):
        target._assign(new)
    else:
        np.copyto(target, np.asarray(new))
