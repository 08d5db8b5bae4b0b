"""Calls of code that is never converted. Each is staged, or is run now on constants, or is refused."""

from __future__ import annotations

import functools
import inspect
import io
import itertools
import logging
import operator
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType, MethodType, MethodWrapperType
from typing import Any

import optree

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import INT, weak
from tostatic_runtime.ops.primitives.purity import impure
from tostatic_runtime.tracebacks import caller_at

from ..boundary.environment import current_environment
from ..boundary.roles import Role, is_library_class, role_of
from ..control.barriers import Changes
from ..control.branches import each_case
from ..control.host_calls import call_observer
from ..prelude.basics import add_note
from ..semantics import calls, items, operands, printing, sequences
from ..semantics.exposure import NUMERIC_METHODS, TEXT_METHODS, will_read
from ..semantics.iteration import list_of
from ..semantics.provenance import adopted, is_outer, is_outer_data, module_of, refuse_if_outer, will_use
from ..state.arrays import Traced, handle
from ..state.constants import require_constant
from ..state.journal import CONTAINERS
from ..state.text import Text
from ..state.trace import current
from . import numpy_calls
from .declarations import refuse_decorating_outer

LOG_METHODS = ("debug", "info", "warning", "error", "exception", "critical", "log")

# The modules whose functions only compute from their arguments. Some only rearrange the items that they are given.
_REARRANGING = {"itertools", "functools", "collections", "dataclasses", "typing", "abc", "types", "optree"}
_PURE_MODULES = _REARRANGING | {"builtins", "operator", "enum", "string", "re", "textwrap"}
_PURE_MODULES |= {"fractions", "decimal", "statistics"}
# These declare classes and fields. They do not call the classes and functions that they are given.
_DECLARING = {"dataclasses", "typing", "abc", "types", "enum"}
# The exceptions in those, and in our own package.
_IMPURE = {"open", "input", "exec", "eval", "compile", "globals", "locals", "breakpoint", "__import__", "dir"}
_IMPURE |= {"__subclasses__", "setcontext", "getcontext", "localcontext", "samples", "kde_random", "register"}
_IMPURE |= {"reveal_type", "get_overloads", "clear_overloads", "get_cache_token", "evaluate_forward_ref"}
_IMPURE |= {"cache_clear", "cache_info", "save", "load", "export_onnx", "enable_to_static", "explain"}
# These only keep what they are given.
_KEEPERS = (functools.wraps, property, staticmethod, classmethod, MethodType, itertools.repeat)
_BUILT_IN_CONTAINERS = (*CONTAINERS, tuple, MappingProxyType)


def call_library(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not callable(fn):
        raise TypeError(f"{type(fn).__name__!r} object is not callable")
    owner, name, module = getattr(fn, "__self__", None), getattr(fn, "__name__", type(fn).__name__), module_of(fn)
    if owner is None and args and getattr(fn, "__objclass__", None) in _BUILT_IN_CONTAINERS:  # list.append(items, x)
        return calls.invoke(fn.__get__(args[0]), *args[1:], **kwargs)
    if isinstance(owner, _BUILT_IN_CONTAINERS) and inspect.isroutine(fn) and not isinstance(fn, MethodType):
        return _call_container_method(owner, name, args, kwargs)
    if isinstance(fn, MethodType) and name in ("_asdict", "_replace", "_make") and hasattr(owner, "_fields"):
        return adopted(fn(*args, **kwargs))  # a namedtuple's own methods only rearrange
    if name == "__call__" and isinstance(fn, MethodWrapperType):
        return calls.invoke(owner, *args, **kwargs)
    if isinstance(owner, BaseException) and name == "add_note":
        return calls.invoke(add_note, owner, *args, **kwargs)
    if isinstance(owner, str):
        return printing.call_string_method(owner, name, args, kwargs)
    if isinstance(owner, Traced):
        return operands.call_on_operands(fn, args, kwargs)
    if isinstance(owner, logging.Logger) and name in LOG_METHODS:
        return log(fn, *args, **kwargs)
    if is_outer_data(owner) and name in ("write", "flush"):
        return _write(fn, args, kwargs)
    current_environment().guard_identity(fn)
    if module in ("tostatic", "tostatic_runtime") and name not in _IMPURE:
        current_environment().guard_identity(owner)  # ours guard what they read of themselves
        return adopted(fn(*args, **kwargs)) if module == "tostatic" else operands.call_on_operands(fn, args, kwargs)
    if module not in (*numpy_calls.MODULES, *_PURE_MODULES) or (
        name in _IMPURE and (module, name) != ("re", "compile")
    ):
        raise impure(f"{module}.{name}")
    refuse_if_outer(fn, "called")
    refuse_if_outer(owner, f"asked for `{name}`")
    if module in numpy_calls.MODULES:
        return numpy_calls.call_numeric(fn, args, kwargs)
    will_use(owner)
    if name == "__init__" or (inspect.isclass(fn) and issubclass(fn, BaseException)):
        return fn(*args, **kwargs)  # it only keeps its arguments
    return _call_now(fn, name, module, *args, **kwargs)


def _write(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Stage a file's `write` or `flush`. The count that `write` gives is a run-time number."""
    if method.__name__ == "write" and isinstance(method.__self__, io.IOBase):
        given = call_observer(method, args, kwargs, [weak(INT)], lambda n: [n or 0], may_change=Changes.ELEMENTS)
        return handle(*given)
    call_observer(method, args, kwargs, may_change=Changes.ELEMENTS)
    return None


def log(method: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stage a logging call. It runs in a frame at the user's line, so that the record names that line."""
    if kwargs.get("stack_info"):
        raise UnsupportedError("A program has no stack to log.", "leave out `stack_info`.")
    if kwargs.get("exc_info", method.__name__ == "exception") is True:
        kwargs["exc_info"] = sys.exception() or True
    caller = caller_at(current().where())

    def run(method: Any, args: Any, kwargs: Any) -> None:
        caller(method, args, kwargs)

    run.__name__ = method.__name__
    call_observer(run, (method, args, kwargs), {}, may_change=Changes.ELEMENTS)


def _call_container_method(owner: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # What stands for the method would reach these overrides, which the call itself goes past.
    used = ("append", "extend", "pop", "clear") if isinstance(owner, list) and not name.startswith("__") else ()
    if any(calls.special_method(owner, each) for each in (name, *used)):
        cause = f"`{type(owner).__name__}` overrides methods of a built-in container."
        raise UnsupportedError(cause, "hold the container as an attribute.")
    if not name.startswith("__"):
        return items.call_method(owner, name, args, kwargs)
    if function := {"__len__": len, "__iter__": iter}.get(name) or getattr(operator, name, None):
        return calls.invoke(function, owner, *args)
    cause = f"This special method of a {type(owner).__name__} cannot be called by name."
    raise UnsupportedError(cause, "use its operator.")


@each_case
def _call_now(fn: Any, name: str, module: str, /, *args: Any, **kwargs: Any) -> Any:
    if module == "decimal":
        current_environment().guard_decimal_context()
    if any(fn is keeper for keeper in _KEEPERS):
        return adopted(fn(*args, **kwargs))
    refuse_decorating_outer(name, *args)
    if module not in _DECLARING and fn is not functools.total_ordering:
        kept = int(name == "__new__")  # it takes a class, and does not call it
        args = (*args[:kept], *(_callback(arg, module) for arg in args[kept:]))
        kwargs = {key: _callback(value, module) for key, value in kwargs.items()}
    if module == "itertools" or name == "fromkeys":  # which would iterate the shadow of a set in its own order
        count = len(args) if module == "itertools" else 1
        args = (*(tuple(list_of(arg)) if type(arg) is set else arg for arg in args[:count]), *args[count:])
    use, makes_text = f"passed to `{name}`", module == "string" or name in ("ascii", "bytes")
    methods = TEXT_METHODS if makes_text else NUMERIC_METHODS if module in ("operator", "statistics") else []
    for value in [*args, *kwargs.values()]:
        refuse_if_outer(value, use) if module in _REARRANGING else will_read(value, use, *methods)
        sequences.require_plain(value)
        will_use(value)
    try:
        return adopted(fn(*args, **kwargs))
    except (TypeError, AttributeError):  # it wants real numbers and strings
        given: Any = tuple(args), dict(kwargs)
        if not any(isinstance(leaf, Traced | Text) for leaf in optree.tree_leaves(given)):
            raise

    def real(value: Any) -> Any:
        if isinstance(value, Traced) and not (value.ndim and fn is hash):  # which does raise
            return require_constant(current(), value.value, f"for `{name}`")
        return str(value) if isinstance(value, Text) else value

    given = optree.tree_map(real, given)
    return adopted(fn(*given[0], **given[1]))


def _callback(value: Any, module: str) -> Any:
    """Wrap a callable that a library will call, so that it is still converted, staged or refused."""
    is_librarys = inspect.isclass(value) and is_library_class(value)
    if not callable(value) or is_librarys or (role_of(value) is Role.INSTANCE and not is_outer(value)):
        return value
    converted: Any = functools.partial(_for_characters if module == "re" else calls.invoke, value)
    converted.__name__ = getattr(value, "__name__", "function")
    return converted


def _for_characters(fn: Any, /, *args: Any) -> Any:
    found = calls.invoke(fn, *args)
    return str(found) if isinstance(found, Text) else found
