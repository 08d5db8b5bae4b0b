"""Whose an object is: the user's, a library's, this trace's own, or something outside that needs guards."""

from __future__ import annotations

import enum
import inspect
import sys
import sysconfig
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.purity import HOST_CALL

from ..state.arrays import Traced, handle
from ..state.forms import PLAIN_CONTAINERS, container_parts
from ..state.storage import new
from ..state.trace import current
from ..state.values import is_primitive, next_serial

_CONVERTED_PARTS = ("tostatic.nn", "tostatic.optim", "tostatic.capture.python.prelude")  # ours, but plain NumPy code
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_library(module_name: str | None) -> bool:
    """Whether this module's code is known to us, and so is staged, run as it is or refused, but never converted."""
    name = module_name or ""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # a module of the user's may have such a name too
        return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)
    return package in ("numpy", "scipy", "optree", "tostatic", "tostatic_runtime") and not name.startswith(
        _CONVERTED_PARTS
    )


def is_convertible(fn: Any) -> bool:
    if not isinstance(fn, FunctionType) or _is_written_by_dataclass(fn):
        return False
    module = fn.__globals__.get("__name__")
    if str(module) in sys.stdlib_module_names and not fn.__code__.co_filename.startswith((_STANDARD_LIBRARY, "<")):
        return True
    # What `contextmanager` and `no_grad` make calls the user's function, and must itself be converted to see that.
    return not is_library(module) or module in ("contextlib", "tostatic_runtime.eager.mode")


def _is_written_by_dataclass(fn: FunctionType) -> bool:
    code = getattr(inspect.unwrap(fn), "__code__", fn.__code__)
    return code.co_filename == "<string>" and code.co_qualname.startswith("__create_fn__")


def is_outer(value: Any) -> bool:
    """Whether it is the very object that exists outside the function, rather than a stand-in for one."""
    trace = current()
    return (
        trace.outside.holds(value) and id(value) not in trace.storages and not isinstance(value, tuple | slice | Traced)
    )


def is_outer_data(value: Any) -> bool:
    return is_outer(value) and not (callable(value) or inspect.ismodule(value) or isinstance(value, enum.Enum))


def refuse_if_outer(value: Any, use: str) -> None:
    """Code that is not converted would read an outer object without guards."""
    if is_outer_data(value):
        subject = f"`{current().outside.root(value).label}`, a {type(value).__name__},"
        raise UnsupportedError(f"{subject} is {use}, and what that reads of it cannot be guarded.", HOST_CALL)


def adopted(result: Any) -> Any:
    """What native code returned, as converted code holds it: arrays are traced, and what is new is noted."""
    trace = current()
    if type(result) is np.ndarray and result.dtype.kind in "biufc":
        array = handle(trace.lift(result))
        array.ordered = array.contiguous = array.buffer.c_order = result.flags.c_contiguous
        return array
    if (
        is_primitive(result)
        or isinstance(result, Traced)
        or id(result) in trace.storages
        or trace.outside.holds(result)
    ):
        return result
    if parts := container_parts(result):
        form, children = parts
        inner = list(map(adopted, children))
        if any(a is not b for a, b in zip(inner, children, strict=True)):
            result = form.make(inner)
        return new(result) if type(result) in PLAIN_CONTAINERS else result
    if hasattr(result, "__next__"):
        trace.births.setdefault(id(result), (next_serial(), result))
    elif isinstance(result, SimpleNamespace):
        new(result)
    return result
