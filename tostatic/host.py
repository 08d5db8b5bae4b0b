"""`host_call`: the way out to any Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tostatic_runtime.ir import active, computed, sizes

from .spec import InputSpec


def host_call(fn: Callable[..., Any], /, *args: Any, returns: InputSpec | Sequence[InputSpec] | None = None) -> Any:
    """Run `fn(*args)` in Python each time that the program gets here.

    It gets read-only copies of arrays. `returns` declares its result, or each of its results, which come back as
    NumPy values; without it the result is None. It has no gradient: one that would pass through it is an error.

    It sees every earlier write to outer state. Later code sees the numbers and the elements of arrays that it sets;
    any other change to what later code reads is an `UnsupportedError`.
    """
    specs = [] if returns is None else list(returns) if isinstance(returns, Iterable) else [returns]
    if not callable(fn) or not all(isinstance(spec, InputSpec) for spec in specs):
        raise TypeError("host_call takes a function, its arguments, and as `returns` an InputSpec or a list of them")
    types = [computed(s.dtype, tuple(n if isinstance(n, int) else sizes.RAGGED for n in s.shape)) for s in specs]

    def flatten(result: Any) -> Sequence[Any]:
        return [result] if isinstance(returns, InputSpec) else list(result) if specs else ()

    from .capture.boundary.host import call_eagerly
    from .capture.control.host_calls import call_staged

    results = (call_eagerly if active.tracer is None else call_staged)(fn, args, types, flatten)
    return results[0] if isinstance(returns, InputSpec) else results if specs else None
