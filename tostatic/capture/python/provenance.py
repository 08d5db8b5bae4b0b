"""Whose an object is: the user's, a library's, this trace's own, or something outside that needs guards."""

from __future__ import annotations

import enum
import inspect
import sys
import sysconfig
from collections.abc import MappingView
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.purity import HOST_CALL

from ..state.arrays import Traced, handle
from ..state.forms import PLAIN_CONTAINERS, container_parts
from ..state.journal import CONTAINERS
from ..state.storage import new
from ..state.trace import current
from ..state.values import BEFORE_TRACING, has_own_equality, is_primitive, next_serial

# Ours, but plain NumPy code.
_CONVERTED_PARTS = ("tostatic.nn", "tostatic.optim", "tostatic.distributed", "tostatic.capture.python.prelude")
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
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.").removeprefix("__main__.")
        subject = f"`{current().outside.root(value).label}`, a {kind},"
        cure = "make it an ndarray first, with `np.asarray`." if hasattr(type(value), "__array__") else HOST_CALL
        raise UnsupportedError(f"{subject} is {use}, and what that reads of it cannot be guarded.", cure)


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
    if isinstance(result, SimpleNamespace):
        new(result)
    elif has_hidden_state(result):
        trace.births.setdefault(id(result), (next_serial(), result))
    return result


def has_hidden_state(value: Any) -> bool:
    """Whether it is a library's object that may change where the journal cannot see, as an iterator does."""
    cls = type(value)
    is_value = is_primitive(value) or (cls.__hash__ is not None and has_own_equality(value)) or callable(value)
    is_known = isinstance(value, (*CONTAINERS, BaseException, MappingView, MappingProxyType, SimpleNamespace, slice))
    is_inert = cls.__module__.startswith(
        ("tostatic", "numpy", "re", "typing", "dataclasses", "types")
    ) or inspect.ismodule(value)
    return hasattr(value, "__next__") or not (is_value or is_known or is_inert or not is_library(cls.__module__))


def advance(born: int) -> None:
    """Something with hidden state is about to change, which the journal cannot undo."""
    for section in reversed(current().sections):
        if born < section.start:
            if section.staged:
                raise UnsupportedError(
                    "An iterator or a library's container is used in a branch or a loop that it was not made in.",
                    "make it a list, a dict or an array first.",
                )
            section.irreversible = True


def will_use(value: Any) -> None:
    """Call before code that is not converted gets hold of `value`."""
    if has_hidden_state(value):
        advance(getattr(value, "born", None) or current().births.get(id(value), (BEFORE_TRACING,))[0])


def holds_instance(value: Any) -> bool:
    """Whether comparing it would run the user's own `__eq__`."""
    if parts := container_parts(value):
        return any(map(holds_instance, parts[1]))
    return not is_library(type(value).__module__) and has_own_equality(value) and not isinstance(value, enum.Enum)
