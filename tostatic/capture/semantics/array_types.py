"""Type tests on a traced array. Whether it is a Tensor may depend on the path, and is then a branch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.eager import Parameter, Tensor
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Tracking, Value
from tostatic_runtime.signature.guards import IS_TENSOR

from ..boundary.environment import current_environment
from ..control.branches import if_
from ..state.arrays import Traced, TracedBuffer, eager_type, handle, plain_type
from ..state.trace import current
from ..state.trackings import has_tracking
from ..state.values import TensorUse


def by_tracking(array: Traced, level: Tracking, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then()` on the paths where `array` reaches `level`."""
    holds = has_tracking(current(), array.value, level)
    return if_(handle(holds) if isinstance(holds, Value) else holds, then, otherwise)


def by_class(array: Traced, answer: Callable[[type], Any]) -> Any:
    """`answer(cls)`, for the class that the undecorated function would see on each path."""
    as_tensor, as_plain = answer(eager_type(array)), answer(plain_type(array))
    if _may_be_memmap(array) and answer(np.memmap) is not as_plain:
        cure = "test the type of the array that it comes from."
        raise UnsupportedError("This array may be a memmap, which a program cannot tell.", cure)
    if array.kind is not Kind.WEAK and answer(Tensor) is not as_plain:
        current_environment().inputs.tracking_matters(array.value, IS_TENSOR)
    if array.tracking and answer(Parameter) is not answer(Tensor):
        array.note_use(TensorUse.ASKS_CLASS)
    if as_tensor is as_plain:
        return as_tensor
    return by_tracking(array, Tracking.TENSOR, lambda: as_tensor, lambda: as_plain)


def _may_be_memmap(array: Traced) -> bool:
    paths = (root.path for root in array.buffer.roots if isinstance(root, TracedBuffer) and root is not array.buffer)
    return any(path and path.type is np.memmap for path in paths)
