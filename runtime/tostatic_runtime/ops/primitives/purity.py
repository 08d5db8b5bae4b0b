"""Which functions of NumPy and SciPy only compute.

The generic op calls those that `resolve` finds, and a saved program can name no other. On constants, capture calls
any function at once, unless it `reaches_outside`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import HostCallCure, UnsupportedError

HOST_CALL = HostCallCure("call it through `ts.host_call(fn, *args, returns=...)`, which runs any Python on each call.")

# Of `numpy` itself, those that dispatch on their arguments, and these.
_UNDISPATCHED = re.compile(
    "arange|(as)?array|empty|full|zeros|ones|bartlett|blackman|hamming|hanning|kaiser|tri[lu]_indices"
)
_MODULES = [
    "math",
    "cmath",
    "numpy",
    *(f"numpy.{name}" for name in ("linalg", "fft", "lib.scimath")),
    *(f"numpy.polynomial.{n}" for n in ("polynomial", "chebyshev", "legendre", "hermite", "hermite_e", "laguerre")),
    *(f"scipy.{name}" for name in ("special", "linalg", "fft", "signal", "signal.windows", "ndimage", "stats")),
    *(f"scipy.{name}" for name in ("spatial", "spatial.distance", "integrate", "interpolate", "optimize")),
]
_WRITES_OR_INSPECTS = re.compile(
    r"_.*|save.*|copyto|put.*|place|fill_diagonal|.*shares?_memory|test|[sg]eterr|show_.*|.*_backend|.*_workers"
)
_UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer")
_DISTRIBUTION_METHODS = re.compile("(log)?(pdf|pmf|cdf|sf)|ppf|isf|entropy|mean|var|std|interval")
_KEEPS_STATE = re.compile(
    r"(load|save|set_|seterr|setbuf|open).*|genfromtxt|from(file|regex|pyfunc)|memmap|rvs|datetime64|printoptions"
    r"|vectorize|nditer|tofile|dumps?|get_(printoptions|workers)|geterr.*|getbufsize"
)
_STATEFUL_MODULES = ("scipy.io", "scipy.datasets", "scipy.stats._qmc", "numpy.random", "numpy.testing", "numpy.ma")


def impure(function: str) -> UnsupportedError:
    return UnsupportedError(f"`{function}` may do more than compute a result from its arguments.", HOST_CALL)


def reaches_outside(fn: Any) -> bool:
    """Whether it uses files, settings, the clock or random numbers."""
    is_stateful = str(getattr(fn, "__module__", "")).startswith(_STATEFUL_MODULES)
    return is_stateful or bool(_KEEPS_STATE.fullmatch(getattr(fn, "__name__", ""))) or _may_draw(fn)


def _may_draw(fn: Any) -> bool:
    return inspect.isfunction(getattr(fn, "__func__", fn)) and not {"rng", "random_state", "seed"}.isdisjoint(
        inspect.signature(fn).parameters
    )


def _is_pure(module: str, name: str, fn: Any) -> bool:
    if isinstance(fn, np.ufunc):
        return True
    if _WRITES_OR_INSPECTS.fullmatch(name) or isinstance(fn, type) or not callable(fn):
        return False
    if module == "numpy":
        return type(fn) is type(np.sum) or bool(_UNDISPATCHED.fullmatch(name))
    if module.startswith("scipy") and inspect.isfunction(fn):
        return not _may_draw(fn)
    return module != "scipy.stats"


def _is_pure_method(module: str, owner: Any, method: str) -> bool:
    if isinstance(owner, np.ufunc):
        return method in _UFUNC_METHODS
    if owner is np.ndarray:
        return method not in ("sort", "partition") and _is_pure("numpy", method, getattr(np, method, None))
    return module == "scipy.stats" and not isinstance(owner, type) and bool(_DISTRIBUTION_METHODS.fullmatch(method))


@functools.cache
def resolve(function: str) -> Any:
    """The pure function with this dotted name."""
    for module in _MODULES:
        name, _, method = function.removeprefix(f"{module}.").partition(".")
        if not function.startswith(f"{module}.") or name.startswith("_"):
            continue
        found = vars(importlib.import_module(module)).get(name)
        if _is_pure_method(module, found, method) and hasattr(found, method):
            return getattr(found, method)
        if not method and _is_pure(module, name, found):
            return found
    raise impure(function)


def public_name(fn: Any, kwargs: Mapping[str, Any]) -> str:
    """The dotted name under which `resolve` finds this function or bound method."""
    owner, name = getattr(fn, "__self__", None), getattr(fn, "__name__", repr(fn))
    if isinstance(owner, np.ndarray | np.generic) or getattr(fn, "__objclass__", None) is np.ndarray:
        function = f"numpy.ndarray.{name}"
    elif owner is None or inspect.ismodule(owner):
        function = _exported_as(fn) or name
    else:
        function = f"{_exported_as(owner) or type(owner).__name__}.{name}"
    resolve(function)
    for key, value in kwargs.items():
        if (key in ("out", "output") and value is not None) or (key.startswith("overwrite") and value):
            raise UnsupportedError(f"`{function}` cannot be given `{key}=` here.", "assign its result instead.")
    return function


def _exported_as(fn: Any) -> str | None:
    for module in _MODULES:
        for name, found in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if found is fn and not name.startswith("_"):
                return f"{module}.{name}"
    return None


def sizes_follow_from_shapes(function: str) -> bool:
    """Whether the sizes of its results never depend on the elements of a float array."""
    families = ("numpy.fft.", "scipy.fft.", "numpy.linalg.", "scipy.spatial.distance.", "scipy.special.")
    is_distribution = function.startswith("scipy.stats.") and function.count(".") == 3
    return is_distribution or (function.startswith(families) and function != "numpy.linalg.lstsq")
