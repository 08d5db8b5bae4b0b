"""Calls of NumPy, SciPy and `math` from converted code."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.operand import Flat
from tostatic_runtime.ops.purity import HOST_CALL

from . import calls, prelude, sequences
from .arrays import Traced
from .attributes import is_library
from .branches import cases
from .iteration import StagedRange
from .patterns import Run
from .storage import new
from .values import Conflict, Either

# Staged even on constants: as formulas they fuse, where a constant array would be stored.
_FILLS = {np.zeros, np.ones, np.empty, np.full}
_IMPURE = re.compile(
    r"(load|save|set|open).*|genfromtxt|from(file|regex)|memmap|rvs|datetime64|printoptions|vectorize|frompyfunc|nditer"
)
_IMPURE_MODULES = ("scipy.io", "scipy.datasets", "scipy.stats._qmc", "numpy.random", "numpy.testing", "numpy.ma")


def is_numeric_library(fn: Any) -> bool:
    owner = getattr(fn, "__self__", None)
    named = fn if owner is None or inspect.ismodule(owner) else owner
    module = getattr(named, "__module__", None) or type(named).__module__
    return isinstance(named, np.ufunc) or str(module).partition(".")[0] in ("numpy", "scipy", "math", "cmath")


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
        return cases(value, lambda option: as_operand(_not_none(option)))
    if isinstance(value, StagedRange):
        return ops.call_numpy(np.arange, value.bounds, {})
    if isinstance(value, slice):
        return slice(*map(as_operand, (value.start, value.stop, value.step)))
    if not sequences.is_sequence(value):
        return value
    sequences.check_readable(value)
    if not sequences.has_run(value):
        return (tuple if isinstance(value, tuple) else list)(map(as_operand, value))
    column = sequences.column_of(value)
    return as_operand(calls.invoke(prelude.mapped, _as_array, new(list(value)))) if column is None else column


def _as_array(item: Any) -> Any:
    return ops.call_numpy(np.array, (as_operand(item),), {})


def _not_none(option: Any) -> Any:
    if option is None:
        raise TypeError("a number or an array is needed here, not None")
    return option


def call_numeric(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if fn in _FILLS and _is_numeric_fill(fn, args, kwargs) or holds_traced([args, kwargs]):
        result = ops.call_numpy(fn, list(map(as_operand, args)), {key: as_operand(v) for key, v in kwargs.items()})
        return calls.adopted(result)
    name = getattr(fn, "__name__", "")
    has_callback = any(
        callable(arg) and not is_library(getattr(arg, "__module__", "numpy")) for arg in [*args, *kwargs.values()]
    )
    if (
        _IMPURE.fullmatch(name)
        and not ops.has_composition(fn)
        and not name.endswith("1d")
        or has_callback
        or _may_draw(fn)
    ):
        raise UnsupportedError(f"`{name}` may do more than compute a result from its arguments.", HOST_CALL)
    if fn is np.errstate and {"raise", "call", "print", "log"} & set(map(str, kwargs.values())):
        raise UnsupportedError(
            "A program does not report floating-point errors.", "test the result with `np.isfinite`."
        )
    for arg in [*args, *kwargs.values()]:
        calls.refuse_if_outer(arg, f"passed to `{name}`")
    with tracing(None):
        result = fn(*args, **kwargs)
    return calls.adopted(result)


def _is_numeric_fill(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    dtype = kwargs.get("dtype", args[-1] if len(args) > 1 + (fn is np.full) else None)
    return np.dtype(dtype).kind in "biufc"


def _may_draw(fn: Any) -> bool:
    if str(getattr(fn, "__module__", "")).startswith(_IMPURE_MODULES):
        return True
    return inspect.isfunction(fn) and bool({"rng", "seed", "random_state"} & inspect.signature(fn).parameters.keys())
