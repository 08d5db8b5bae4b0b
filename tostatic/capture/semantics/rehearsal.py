"""Argument validation by a dry run: NumPy itself checks types and ranks, which a composition may be laxer about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.ir import Kind, conform
from tostatic_runtime.ops.operands.trials import MOST_AXES, trial_call

from ..state.arrays import Traced
from ..state.constants import constant
from ..state.trace import current

_LARGEST = 64  # of the ints in a call that is rehearsed, since any may be a size


class _NoStandIn(Exception):
    pass


def rehearse(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise the TypeError or AxisError, if any, that `fn` raises on small arrays of the same dtypes and ranks."""
    if isinstance(fn, np.ufunc) or not ops.has_composition(fn):  # NumPy has already had its say on these
        return
    try:
        args, kwargs = list(map(_stand_in, args)), {name: _stand_in(value) for name, value in kwargs.items()}
        trial_call(fn, *args, **kwargs)
    except (TypeError, np.exceptions.AxisError):
        raise
    except Exception:  # any other error may be due to the stand-ins' sizes or values
        return


def _stand_in(value: Any) -> Any:
    """A small real value of the same type and rank. Sizes that are equal stay equal."""
    if isinstance(value, list | tuple):
        if len(value) > 2 and not all(isinstance(item, Traced) and item.ndim for item in value):
            raise _NoStandIn  # its length may have to agree with a size
        return (list if isinstance(value, list) else tuple)(map(_stand_in, value))
    if isinstance(value, Traced):
        if value.tracking or value.kind is Kind.LIST or value.ndim > MOST_AXES:  # Tensors take more than arrays do
            raise _NoStandIn
        known = constant(current(), value.value) if value.type.is_integer else None
        shape = [min(n, 2) if isinstance(n, int) else 2 for n in value.type.shape]
        if known is not None:
            return _stand_in(known)
        return conform(np.full(shape, not value.type.is_integer, value.dtype), value.kind)
    if type(value) is np.ndarray and 0 < value.ndim <= MOST_AXES:
        return np.ones([min(n, 2) for n in value.shape], value.dtype)
    if isinstance(value, int | float | np.integer | np.floating | np.ndarray) and np.all(np.abs(value) <= _LARGEST):
        return value.copy() if isinstance(value, np.ndarray) else value
    if value is None or isinstance(value, str | type | np.dtype | np.bool):
        return value
    raise _NoStandIn
