"""Decides what a call means: convert the callee, stage it, run it as it is, or refuse."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

from tostatic_runtime.eager import ValueAndGrad
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.purity import HOST_CALL, impure

from ...convert import is_converted
from ...static_function import StaticFunction
from ..boundary.host import call_on_host
from ..control.branches import cases, each_case
from ..state.arrays import Traced
from ..state.constants import require_constant
from ..state.journal import CONTAINERS
from ..state.trace import current
from ..state.values import Conflict, Either, is_primitive
from . import attributes, functions, gradients, items, numpy_calls, operands, printing, reflection, sequences
from .draws import random_call
from .prelude.basics import add_note
from .provenance import adopted, is_convertible, is_library, is_outer_data, refuse_if_outer, will_use
from .replacements import replacement_for

# Modules whose functions only compute from their arguments, and the builtins that do more.
_PURE_MODULES = {"builtins", "operator", "itertools", "functools", "collections", "dataclasses", "typing", "enum"}
_PURE_MODULES |= {"string", "re", "textwrap", "abc", "types", "fractions", "decimal", "statistics"}
_PURE_MODULES |= {"optree", "warnings", "contextlib"}
_IMPURE_BUILTINS = {"open", "input", "exec", "eval", "compile", "globals", "locals", "breakpoint", "__import__", "dir"}
_KEEP_FUNCTIONS = {"builtins", "functools", "dataclasses", "typing", "abc", "types"}  # rather than call them
LOG_METHODS = ("debug", "info", "warning", "error", "critical", "log")
_BUILT_IN_CONTAINERS = (*CONTAINERS, tuple, MappingProxyType)
_GENERATOR_CONTEXT = type(contextlib.contextmanager(lambda: iter(()))())


def invoke(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(fn, Either | Conflict):
        return cases(fn, lambda option: invoke(option, *args, **kwargs))
    if isinstance(fn, FunctionType) and is_converted(fn.__code__):
        return functions.call_converted(fn, args, kwargs)
    if replacement := replacement_for(fn) or random_call(fn) or reflection.dispatcher(fn):
        return replacement(*args, **kwargs)
    if is_convertible(fn):
        return functions.call_converted(functions.converted(fn), args, kwargs)
    if isinstance(fn, MethodType) and (
        is_convertible(fn.__func__) or not inspect.isroutine(fn.__func__) or _wraps(fn.__func__)
    ):
        return invoke(fn.__func__, fn.__self__, *args, **kwargs)
    if inspect.isclass(fn) and _is_converted_class(fn):
        return functions.construct(fn, args, kwargs)
    if target := _wraps(fn) or special_method(fn, "__call__"):
        return target(*args, **kwargs)
    return _call_library(fn, args, kwargs)


def _is_converted_class(cls: type) -> bool:
    return cls is _GENERATOR_CONTEXT or not is_library(cls.__module__)


def special_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method such as `__len__` that the user's own class defines, ready to call."""
    found = attributes.class_attribute(type(owner), name) if _is_converted_class(type(owner)) else None
    return (
        functools.partial(invoke, found, owner) if is_convertible(found) or isinstance(found, StaticFunction) else None
    )


def _wraps(fn: Any) -> Callable[..., Any] | None:
    """For an object that wraps a function: what calling it comes to."""
    load = functools.partial(attributes.load_attribute, fn)
    if isinstance(fn, functools.partial):
        return lambda *args, **kwargs: invoke(load("func"), *load("args"), *args, **{**load("keywords"), **kwargs})
    if isinstance(fn, ValueAndGrad):
        return functools.partial(gradients.value_and_grad, ValueAndGrad(load("fn"), load("argnums"), load("has_aux")))
    if isinstance(fn, StaticFunction):
        return functools.partial(invoke, load("__wrapped__"))
    return functools.partial(_call_cached, fn) if hasattr(type(fn), "cache_info") else None


def _call_cached(fn: Any, *args: Any, **kwargs: Any) -> Any:
    """On plain arguments, ask the cache on each call, since what it returns is shared."""
    outside = current().outside
    if not all(map(is_primitive, [*args, *kwargs.values()])) or not outside.holds(fn):
        return invoke(fn.__wrapped__, *args, **kwargs)
    with tracing(None):
        result = fn(*args, **kwargs)
    ask = operator.methodcaller("__call__", *args, **kwargs)
    return outside.read("call", ask, outside.root(fn), label=f"{fn.__name__}{args}", found=result)


def _call_library(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not callable(fn):
        raise TypeError(f"{type(fn).__name__!r} object is not callable")
    owner, name, module = getattr(fn, "__self__", None), getattr(fn, "__name__", type(fn).__name__), module_of(fn)
    if owner is None and args and getattr(fn, "__objclass__", None) in _BUILT_IN_CONTAINERS:  # list.append(items, x)
        return invoke(fn.__get__(args[0]), *args[1:], **kwargs)
    if isinstance(owner, _BUILT_IN_CONTAINERS) and inspect.isroutine(fn) and not isinstance(fn, MethodType):
        if not name.startswith("__"):
            return items.call_method(owner, name, args, kwargs)
        if special_method(owner, name):  # the operator would reach the override, which this call goes past
            raise UnsupportedError(f"`{type(owner).__name__}` subclasses a built-in container.", HOST_CALL)
        return invoke(
            {"__len__": len, "__iter__": iter}.get(name) or getattr(operator, name, _refuse_special), owner, *args
        )
    if isinstance(fn, MethodType) and name in ("_asdict", "_replace", "_make") and hasattr(owner, "_fields"):
        return adopted(fn(*args, **kwargs))  # a namedtuple's own methods only rearrange
    if isinstance(owner, BaseException) and name == "add_note":
        return invoke(add_note, owner, *args, **kwargs)
    if isinstance(owner, str):
        return printing.call_string_method(owner, name, args, kwargs)
    if isinstance(owner, Traced) or module == "tostatic_runtime":
        return operands.call_on_operands(fn, args, kwargs)
    if module == "tostatic":
        return adopted(fn(*args, **kwargs))
    if module in numpy_calls.MODULES and not is_outer_data(owner):
        return numpy_calls.call_numeric(fn, args, kwargs)
    is_log = isinstance(owner, logging.Logger) and name in LOG_METHODS
    if is_log or (is_outer_data(owner) and name in ("write", "flush")):
        call_on_host(fn, args, kwargs)
        return None
    if module not in _PURE_MODULES or (module == "builtins" and name in _IMPURE_BUILTINS):
        raise impure(f"{module}.{name}")
    refuse_if_outer(owner, f"asked for `{name}`")
    will_use(owner)
    return _call_as_it_is(fn, name, module, *args, **kwargs)


def _refuse_special(owner: Any, *args: Any) -> Any:
    raise UnsupportedError(
        f"This special method of a {type(owner).__name__} cannot be called by name.", "use its operator."
    )


def module_of(fn: Any) -> str:
    """The top-level package that a library's function, method or callable object belongs to."""
    owner = getattr(fn, "__self__", None)
    named = fn if owner is None or inspect.ismodule(owner) or hasattr(fn, "__objclass__") else owner
    module = getattr(named, "__module__", None) or getattr(named, "__objclass__", type(named)).__module__
    return "__main__" if module == "__main__" else str(module).partition(".")[0].lstrip("_")


def _call_as_it_is(fn: Any, name: str, module: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "__init__" or (inspect.isclass(fn) and issubclass(fn, BaseException)):
        return fn(*args, **kwargs)  # it only keeps its arguments
    return _call_on_values(fn, name, module, *args, **kwargs)


@each_case
def _call_on_values(fn: Any, name: str, module: str, /, *args: Any, **kwargs: Any) -> Any:
    for value in [*args, *kwargs.values()]:
        refuse_if_outer(value, f"passed to `{name}`")
        sequences.require_plain(value)
        will_use(value)
    if module not in _KEEP_FUNCTIONS:
        args, kwargs = tuple(map(_callback, args)), {key: _callback(value) for key, value in kwargs.items()}
    try:
        return adopted(fn(*args, **kwargs))
    except TypeError:
        if not any(isinstance(arg, Traced) and not arg.ndim for arg in args):
            raise
    use = f"for `{name}`"  # it wants real numbers
    numbers = (require_constant(current(), x.value, use) if isinstance(x, Traced) and not x.ndim else x for x in args)
    return adopted(fn(*numbers, **kwargs))


def _callback(value: Any) -> Any:
    """A function that library code will call is converted all the same."""
    return functools.partial(invoke, value) if isinstance(value, FunctionType | MethodType) else value
