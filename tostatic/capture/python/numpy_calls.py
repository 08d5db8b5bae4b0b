"""Calls of NumPy, SciPy and `math` from converted code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.purity import HOST_CALL, impure, reaches_outside

from ..boundary.float_errors import refuse_reporting
from ..boundary.host import call_on_host, staged_results
from ..control.branches import cases
from ..state.arrays import Traced
from . import calls
from .empties import unless_empty
from .operands import as_array, call_on_operands, holds_traced, promoted_where_unseen
from .provenance import adopted, is_library, is_outer, refuse_if_outer
from .rehearsal import rehearse
from .spectra import call_real_or_complex, is_real_or_complex

MODULES = ("numpy", "scipy", "math", "cmath")
# Staged even on constants: as formulas they fuse, where a constant array would be stored.
_FILLS = (np.zeros, np.ones, np.empty, np.full)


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
        found = cases(args[0], lambda matrix: call_real_or_complex(fn, as_array(matrix)))
        if found is not None:
            return found
    if str(getattr(fn, "__module__", "")).startswith("numpy.testing") and fn.__name__.startswith("assert_"):
        call_on_host(fn, args, kwargs)
        return staged_results([]) or None
    if holds_traced([args, kwargs]) or (any(fn is fill for fill in _FILLS) and _is_numeric_fill(fn, args, kwargs)):
        args, kwargs = promoted_where_unseen(fn, args, kwargs)
        return call_on_operands(_bincount if fn is np.bincount else functools.partial(_staged, fn), args, kwargs)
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


def _staged(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rehearse(fn, args, kwargs)
    return ops.call_numpy(fn, args, kwargs)


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """Of no numbers it is int64, even with weights."""
    counted = functools.partial(_staged, np.bincount, x, weights, minlength)
    if weights is None or not isinstance(x, Traced):
        return counted()
    return unless_empty(ops.call_numpy(np.size, (x,), {}), counted, lambda: counted().astype(np.int64))


def _is_numeric_fill(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    dtype = kwargs.get("dtype", args[-1] if len(args) > 1 + (fn is np.full) else None)
    return np.dtype(dtype).kind in "biufc"
