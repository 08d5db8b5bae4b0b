"""In-place results. An op computes new values; the caller's own arrays take them only once all have been checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..devices import DeviceArray
from ..errors import GradientError
from ..ir import Kind
from ..ops.operands.operand import Operand, kind_of
from .tensor import Tensor, check_one_device
from .writes import check_writable


def check_targets(op_name: str, targets: Mapping[str, Any]) -> None:
    """Raise unless each of `targets`, by slot, is an array of its own that may be written to."""
    check_one_device(f"`{op_name}`", targets.values())
    slots: dict[int, str] = {}
    for slot, target in targets.items():
        where = f"`{op_name}` writes to `{slot}` in place"
        if not isinstance(target, Operand | np.ndarray) or kind_of(target) is not Kind.ARRAY:
            raise TypeError(f"{where}, so it must be an array or a Tensor, and not a scalar")
        if slots.setdefault(id(target), slot) != slot:
            raise ValueError(f"{where}, but that is the same array as `{slots[id(target)]}`")
        data = target._data if isinstance(target, Tensor) else target
        if isinstance(data, (np.ndarray, DeviceArray)) and not data.flags.writeable:
            raise ValueError(f"{where}, but it is read-only")
        if isinstance(target, Tensor):
            with naming(op_name, slot):
                check_writable(target)


@contextlib.contextmanager
def naming(op_name: str, slot: str) -> Iterator[None]:
    """Says which op and slot a refused write belongs to."""
    try:
        yield
    except GradientError as error:
        raise GradientError(f"`{op_name}` writes to `{slot}` in place. {error.args[0]}", error.cure) from None
