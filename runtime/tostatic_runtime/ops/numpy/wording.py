"""NumPy's own wording for the errors that a composition raises at once, found by replaying the call on stand-ins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import Kind, conform, sizes
from ..operands.operand import Flat, Operand, ValueOperand
from ..operands.trials import trial_call


class _NotReplayable(Exception):
    pass


def in_numpys_words(error: Exception, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Exception:
    """The error that `fn` itself raises on arguments of these shapes, if it is of the same class. Else `error`."""
    try:
        given, named = _stand_in(list(args)), {name: _stand_in(value) for name, value in kwargs.items()}
        if getattr(fn, "__objclass__", None) is np.ndarray:  # the receiver may be a scalar
            fn = getattr(given.pop(0), fn.__name__)
        trial_call(fn, *given, **named)
    except Exception as real:
        if isinstance(real, type(error)):
            return real.with_traceback(None)
    return error


def _stand_in(x: Any) -> Any:
    """A copy, or zeros for data that is not known. There is none if the message could show an unknown number."""
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(_stand_in, x))
    if isinstance(x, slice):
        return slice(*map(_stand_in, (x.start, x.stop, x.step)))
    if isinstance(x, Flat):
        return _stand_in(x.base).flat
    if isinstance(x, ValueOperand):
        known = x.type.known if x.type.is_integer else 0
        if x.kind is Kind.LIST or not sizes.is_static(x.type.shape) or not isinstance(known, int):
            raise _NotReplayable
        return conform(np.full((), known, x.dtype) if known else np.zeros(x.shape, x.dtype), x.kind)
    data = getattr(x, "_data", x) if isinstance(x, Operand) else x
    if isinstance(data, np.ndarray | np.generic):
        return data.copy()
    if (
        data is None
        or data is ...
        or isinstance(data, int | float | complex | str | range | type | np.dtype | np.ufunc)
    ):
        return data
    raise _NotReplayable
