"""Calls of NumPy, SciPy and `math` from converted code."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.operand import Flat
from tostatic_runtime.ops.purity import HOST_CALL, impure, reaches_outside

from ..boundary.float_errors import refuse_reporting
from ..boundary.host import call_on_host, staged_results
from ..control.branches import cases, each_case
from ..joining.patterns import Run
from ..joining.views import merged
from ..state.arrays import Traced
from ..state.storage import new
from ..state.values import Conflict, Either
from . import calls, sequences
from .iteration import StagedRange
from .prelude import basics
from .provenance import adopted, is_library, is_outer, refuse_if_outer
from .spectra import call_real_or_complex, is_real_or_complex

MODULES = ("numpy", "scipy", "math", "cmath")
# Staged even on constants: as formulas they fuse, where a constant array would be stored.
_FILLS = (np.zeros, np.ones, np.empty, np.full)


def holds_traced(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.values())
    if sequences.is_sequence(value):
        return any(map(holds_traced, value))
    return isinstance(value, Traced | Run | Either | Conflict | StagedRange | Flat)


def as_operand(value: Any) -> Any:
    """`value` as ops take it: a list of run-time length is a tensor array, and nothing may be None."""
    if isinstance(value, Either | Conflict):
        found = cases(value, lambda option: as_operand(_not_none(option)))
        return cases(found, merged) if isinstance(found, Either) else found
    if isinstance(value, StagedRange):
        return ops.call_numpy(np.arange, value.bounds, {})
    if isinstance(value, slice):
        return slice(*map(as_operand, (value.start, value.stop, value.step)))
    if not sequences.is_sequence(value):
        refuse_if_outer(value, "used as an array")
        return value
    sequences.check_readable(value)
    if not sequences.has_run(value):
        return (tuple if isinstance(value, tuple) else list)(map(as_operand, value))
    column = sequences.column_of(value)
    return as_operand(calls.invoke(basics.mapped, _as_array, new(list(value)))) if column is None else column


def _as_array(item: Any) -> Any:
    return ops.call_numpy(np.array, (as_operand(item),), {})


def _not_none(option: Any) -> Any:
    if option is None:
        raise TypeError("a number or an array is needed here, not None")
    return option


@each_case
def _call_on_operands(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return adopted(fn(*map(as_operand, args), **{key: as_operand(value) for key, value in kwargs.items()}))


def call_on_operands(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call code that is written in ops."""
    for key, value in kwargs.items():
        if isinstance(value, Either):
            return cases(value, lambda option, key=key: call_on_operands(fn, args, {**kwargs, key: option}))  # type: ignore[misc]
    return _call_on_operands(fn, *args, **kwargs)


def call_numeric(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (
        is_outer(fn)
        and not inspect.isroutine(fn)
        and not inspect.isclass(fn)
        and not ops.has_composition(fn)
        and type(fn) not in (np.ufunc, type(np.sum))
    ):
        raise UnsupportedError(
            f"A {type(fn).__name__} from outside is called, and what it holds cannot be guarded.", HOST_CALL
        )
    if holds_traced(args) and is_real_or_complex(fn, args, kwargs):
        found = cases(args[0], lambda matrix: call_real_or_complex(fn, _as_array(matrix)))
        if found is not None:
            return found
    if str(getattr(fn, "__module__", "")).startswith("numpy.testing") and fn.__name__.startswith("assert_"):
        call_on_host(fn, args, kwargs)
        return staged_results([]) or None
    if holds_traced([args, kwargs]) or (any(fn is fill for fill in _FILLS) and _is_numeric_fill(fn, args, kwargs)):
        result = call_on_operands(lambda *args, **kwargs: ops.call_numpy(fn, args, kwargs), args, kwargs)
        if (fn is np.array or fn is np.asarray) and len(args) == 1 and not kwargs and sequences.has_run(args[0]):
            result.buffer.from_list = result if result.ndim == 1 and result.dtype != np.float64 else None
        return result
    name, given = getattr(fn, "__name__", ""), [*args, *kwargs.values()]
    has_callback = any(callable(arg) and not is_library(calls.module_of(arg)) for arg in given)
    if has_callback or reaches_outside(fn):
        raise impure(name)
    if fn is np.errstate:
        refuse_reporting(kwargs.values())
    for arg in given:
        refuse_if_outer(arg, f"passed to `{name}`")
    with tracing(None), np.errstate(all="ignore"):
        result = fn(*args, **kwargs)
    return adopted(result)


def _is_numeric_fill(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    dtype = kwargs.get("dtype", args[-1] if len(args) > 1 + (fn is np.full) else None)
    return np.dtype(dtype).kind in "biufc"
