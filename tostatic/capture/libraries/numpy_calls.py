"""Calls of NumPy, SciPy and `math` from converted code."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.primitives.purity import impure, reaches_outside

from ..boundary.float_errors import refuse_reporting
from ..boundary.host import staged_results
from ..boundary.roles import MEMOISED, is_library
from ..control.branches import cases
from ..control.host_calls import call_observer
from ..semantics.calls import special_method
from ..semantics.empties import unless_empty
from ..semantics.exposure import NUMERIC_METHODS, will_read
from ..semantics.operands import as_array, call_on_operands, holds_traced, promoted_where_unseen
from ..semantics.provenance import adopted, has_hidden_state, is_outer, module_of, will_use
from ..semantics.rehearsal import rehearse
from ..state.aliases import WritableBroadcast
from ..state.arrays import Traced
from ..state.text import Text
from .library_output import replayed_output
from .spectra import call_real_or_complex, is_real_or_complex

MODULES = ("numpy", "scipy", "math", "cmath")
# Staged even on constants: as formulas they fuse, where a constant array would be stored.
_FILLS = (np.zeros, np.ones, np.empty, np.full)
_CLOCK_WORDS = {"now", "today", b"now", b"today"}
_TO_NDARRAY = (np.array, np.asarray, np.ascontiguousarray, np.asfortranarray)  # they drop a subclass


def call_numeric(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if holds_traced(args) and is_real_or_complex(fn, args, kwargs):
        found = cases(args[0], lambda matrix: call_real_or_complex(fn, as_array(matrix)))
        if found is not None:
            return found
    if str(getattr(fn, "__module__", "")).startswith("numpy.testing") and fn.__name__.startswith("assert_"):
        call_observer(fn, args, kwargs)
        return staged_results([]) or None
    if holds_traced([args, kwargs]) or (any(fn is fill for fill in _FILLS) and _is_numeric_fill(fn, args, kwargs)):
        args, kwargs = promoted_where_unseen(fn, args, kwargs)
        return call_on_operands(_bincount if fn is np.bincount else functools.partial(_staged, fn), args, kwargs)
    return _call_now(fn, [str(arg) if isinstance(arg, Text) else arg for arg in args], kwargs)


def _call_now(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a function on constants during capture. It may change nothing but the object that it is a method of."""
    name, owner = getattr(fn, "__name__", type(fn).__name__), getattr(fn, "__self__", None)
    given: Any = [list(args), dict(kwargs)]
    if reaches_outside(fn) or any(map(_calls_back, optree.tree_leaves(given))):
        raise impure(name)
    if fn is np.errstate:
        refuse_reporting(kwargs.values())
    methods = [] if name in ("isscalar", "iterable") else [name, *NUMERIC_METHODS]  # `np.mean` calls `mean`
    will_read(given, f"passed to `{name}`", *methods)
    _refuse_wrapped_arrays(name, args if methods else ())
    before, stream = _state_of(owner), None if inspect.isbuiltin(fn) else pickle.dumps(np.random.get_state())
    is_silent = isinstance(fn, np.ufunc) or module_of(fn) in ("math", "cmath")
    with contextlib.nullcontext() if is_silent else replayed_output(), tracing(None), np.errstate(all="ignore"):
        result = fn(*args, **kwargs)
    if stream and stream != pickle.dumps(np.random.get_state()):
        np.random.set_state(pickle.loads(stream))
        raise impure(name)
    if _reads_clock(name, [given, owner], result):
        raise impure(name)
    if before != _state_of(owner):
        will_use(owner)
    return adopted(result)


def _refuse_wrapped_arrays(name: str, args: Sequence[Any]) -> None:
    """NumPy would call an instance's `__array__`, and get what stands for an array."""
    hooks = (name, "__array_function__", "__array_ufunc__")
    for arg in args:
        is_asked = special_method(arg, "__array__") and not any(special_method(arg, hook) for hook in hooks)
        if is_asked and any(isinstance(x, Traced) and x.ndim for x in getattr(arg, "__dict__", {}).values()):
            cause = f"`{name}` is given a {type(arg).__name__}, whose `__array__` it would call unconverted."
            raise UnsupportedError(cause, "pass the array that it holds.")


def _reads_clock(name: str, given: Any, result: Any) -> bool:
    """Whether NumPy may have read the text "now" or "today" as a date."""
    leaves = optree.tree_leaves(given)
    arrays = (x for x in [*leaves, *optree.tree_leaves(result)] if isinstance(x, np.ndarray | np.generic))
    if "busday" not in name and not any(x.dtype.kind == "M" for x in arrays):
        return False
    texts = (x.ravel().tolist() if isinstance(x, np.ndarray) and x.dtype.kind in "OSTU" else [x] for x in leaves)
    return any(isinstance(x, str | bytes) and x.lower() in _CLOCK_WORDS for each in texts for x in each)


def _calls_back(value: Any) -> bool:
    """Whether calling it might run the user's code."""
    if isinstance(value, functools.partial):
        return is_outer(value) or any(map(_calls_back, [value.func, *value.args, *value.keywords.values()]))
    return callable(value) and (isinstance(value, MEMOISED) or not is_library(module_of(value)))


def _state_of(owner: Any) -> object:
    if not has_hidden_state(owner):
        return None
    try:
        return pickle.dumps(owner)
    except Exception:
        return object()  # unknown, and so unequal to any other


def _staged(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rehearse(fn, args, kwargs)
    result = ops.call_numpy(fn, args, kwargs)
    if isinstance(result, Traced) and result.is_memmap and fn in _TO_NDARRAY and not kwargs.get("subok"):
        result = result[...]
        result.is_memmap = False
    if fn is np.broadcast_arrays or fn is np.meshgrid:
        _mark_writable(result, args)
    return result


def _mark_writable(views: Sequence[Any], arrays: Sequence[Any]) -> None:
    for view, array in zip(views, arrays, strict=True):
        is_new = isinstance(view, Traced) and view.is_read_only and not getattr(array, "is_read_only", False)
        if is_new and not view.tracking:
            view.steps = (*view.steps[:-1], WritableBroadcast(*view.steps[-1]))


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """`np.bincount`, whose result is int64 for an empty input, even with weights."""
    counted = functools.partial(_staged, np.bincount, x, weights, minlength)
    if weights is None or not isinstance(x, Traced):
        return counted()
    return unless_empty(ops.call_numpy(np.size, (x,), {}), counted, lambda: counted().astype(np.int64))


def _is_numeric_fill(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    dtype = kwargs.get("dtype", args[-1] if len(args) > 1 + (fn is np.full) else None)
    return np.dtype(dtype).kind in "biufc"
