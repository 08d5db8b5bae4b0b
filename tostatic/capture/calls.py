"""Decides what a call means: convert the callee, stage it, run it as it is, or refuse."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from tostatic_runtime.eager import ValueAndGrad
from tostatic_runtime.errors import LimitError, UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.purity import HOST_CALL

from ..convert import GLOBALS, OPERATORS, NoSource, convert, is_converted
from . import attributes, gradients, items, library, numpy_calls, unconverted
from .arrays import Traced, handle
from .branches import cases
from .draws import random_call
from .forms import PLAIN_CONTAINERS, container_parts
from .host import call_on_host
from .journal import CONTAINERS
from .storage import new, will_write
from .trace import OWN_FOLDERS, current
from .values import Conflict, Either, is_primitive, next_serial

MOST_STAGED_RECURSION = 32
Args, Kwargs = Sequence[Any], Mapping[str, Any]

# Modules whose functions only compute from their arguments, and builtins that do not.
_PURE_MODULES = {"builtins", "operator", "_operator", "itertools", "functools", "_functools", "collections", "copy"}
_PURE_MODULES |= {
    "_collections",
    "dataclasses",
    "typing",
    "enum",
    "string",
    "re",
    "textwrap",
    "numbers",
    "abc",
    "types",
}
_PURE_MODULES |= {"fractions", "decimal", "statistics", "heapq", "_heapq", "bisect", "_bisect", "optree", "warnings"}
_IMPURE_BUILTINS = {"open", "input", "exec", "eval", "compile", "globals", "locals", "breakpoint", "__import__", "dir"}
_WRITING_MODULES = {"heapq", "_heapq", "bisect", "_bisect"}


def invoke(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(fn, Either | Conflict):
        return cases(fn, lambda option: invoke(option, *args, **kwargs))
    if isinstance(fn, FunctionType) and is_converted(fn.__code__):
        return _call_converted(fn, args, kwargs)
    if replacement := library.replacement_for(fn) or random_call(fn):
        return replacement(*args, **kwargs)
    if isinstance(fn, FunctionType) and _is_convertible(fn):
        return _call_converted(_converted(fn), args, kwargs)
    if isinstance(fn, MethodType) and isinstance(fn.__func__, FunctionType) and _is_convertible(fn.__func__):
        return invoke(fn.__func__, fn.__self__, *args, **kwargs)
    if inspect.isclass(fn) and not attributes.is_library(fn.__module__) or fn is _GENERATOR_CONTEXT:
        return _construct(fn, args, kwargs)
    if (wrapped := _unwrapped(fn)) is not None:
        return wrapped(*args, **kwargs)
    if method := special_method(fn, "__call__"):
        return method(*args, **kwargs)
    return _call_library(fn, args, kwargs)


_GENERATOR_CONTEXT = sys.modules["contextlib"]._GeneratorContextManager


def special_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method such as `__len__` that the user's own class defines, ready to call."""
    cls = type(owner)
    if attributes.is_library(cls.__module__) and cls is not _GENERATOR_CONTEXT:
        return None
    found = attributes.class_attribute(cls, name)
    if isinstance(found, FunctionType) and not _is_convertible(found) or _is_generated(found):
        return None
    return (
        functools.partial(invoke, found, owner)
        if isinstance(found, FunctionType) or hasattr(found, "_captures")
        else None
    )


def _is_generated(fn: Any) -> bool:
    """A method that `dataclass` or `namedtuple` wrote."""
    code = getattr(inspect.unwrap(fn), "__code__", None) if isinstance(fn, FunctionType) else None
    return code is not None and code.co_filename == "<string>" and "__create_fn__" in code.co_qualname


def _is_convertible(fn: FunctionType) -> bool:
    module = fn.__globals__.get("__name__")
    is_our_decorator = (
        fn.__code__.co_filename.startswith(OWN_FOLDERS)
        and "<locals>" in fn.__code__.co_qualname
        and hasattr(fn, "__wrapped__")
        and str(module).startswith("tostatic_runtime")
    )
    return (not attributes.is_library(module) and not _is_generated(fn)) or module == "contextlib" or is_our_decorator


def _converted(fn: FunctionType) -> Any:
    """`fn` as this trace runs it, with what it reads through its closure and its defaults guarded."""
    outside = current().outside
    if id(fn) in outside.converted:
        return outside.converted[id(fn)]
    path, guards = outside.root(fn), outside.guards
    is_ours = fn.__code__.co_filename.startswith(OWN_FOLDERS) and not fn.__closure__ and path.variable[0] == "c"
    if not is_ours:
        name = path.variable
        same = [f"{name}.__code__ is {guards.constant(fn.__code__)}"]
        same += [f"{name}.__globals__ is {guards.constant(fn.__globals__)}"] * (name[0] != "c")
        guards.require(" and ".join(same), f"{path.label} is the function {fn.__qualname__}")
    cells = {name: attributes.free_variable(fn, k) for k, name in enumerate(fn.__code__.co_freevars)}
    try:
        if getattr(fn, "__not_to_static__", False):
            raise NoSource("it is marked `not_to_static`")
        if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
            raise UnsupportedError(f"`{fn.__name__}` is asynchronous.", HOST_CALL)
        cells |= {
            OPERATORS: CellType(sys.modules[f"{__package__}.operators"]),
            GLOBALS: CellType(attributes.Globals(fn.__globals__)),
        }
        result = convert(fn).instantiate(fn, cells)
    except NoSource as reason:
        result = unconverted.Unconverted(fn, cells, str(reason))
    for field in ("__defaults__", "__kwdefaults__"):
        if getattr(fn, field):
            setattr(result, field, getattr(fn, field) if is_ours else outside.part(fn, field))
    outside.converted[id(fn)] = result
    return result


def _call_converted(fn: Any, args: Args, kwargs: Kwargs) -> Any:
    trace = current()
    staged = sum(section.staged for section in trace.sections)
    calls = trace.recursion.setdefault(id(fn.__code__), [])
    if len(set(calls)) > MOST_STAGED_RECURSION:
        raise LimitError(
            f"`{fn.__name__}` calls itself under a test on run-time values, more than {MOST_STAGED_RECURSION} levels deep.",
            "write it as a loop, with a list as its stack if need be.",
        )
    calls.append(staged)
    try:
        return adopted(fn(*args, **kwargs)) if fn.__code__.co_flags & inspect.CO_GENERATOR else fn(*args, **kwargs)
    finally:
        calls.pop()


def _construct(cls: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(cls).__call__ is not type.__call__ or issubclass(cls, tuple):  # an enum or a namedtuple
        return cls(*args, **kwargs)
    if issubclass(cls, (*CONTAINERS, np.ndarray)):
        raise UnsupportedError(
            f"`{cls.__name__}` is a subclass of a built-in container.", "hold the container as an attribute."
        )
    make = attributes.class_attribute(cls, "__new__")
    if isinstance(make, staticmethod):
        instance = new(invoke(make.__func__, cls, *args, **kwargs))
    else:
        instance = new(cls.__new__(cls, *(args if issubclass(cls, BaseException) else ())))
    if initialise := special_method(instance, "__init__"):
        initialise(*args, **kwargs)
    elif dataclasses.is_dataclass(cls):
        _initialise_dataclass(instance, args, kwargs)
    else:
        instance.__init__(*args, **kwargs)
    return instance


def _initialise_dataclass(instance: Any, args: Args, kwargs: Kwargs) -> None:
    """Its generated `__init__` has no source, so run that on a stand-in, and convert what it calls."""
    later: list[Any] = []
    stand_in = type("StandIn", (), {"__post_init__": lambda self, *values: later.append(values)})()
    given = inspect.signature(type(instance).__init__).bind(stand_in, *args, **kwargs)
    for field in dataclasses.fields(instance):
        if field.init and field.name not in given.arguments and field.default_factory is not dataclasses.MISSING:
            given.arguments[field.name] = invoke(field.default_factory)
    type(instance).__init__(*given.args, **given.kwargs)
    for name, value in vars(stand_in).items():
        object.__setattr__(instance, name, adopted(value))
    for values in later:
        invoke(attributes.load_attribute(instance, "__post_init__"), *values)


def _unwrapped(fn: Any) -> Callable[..., Any] | None:
    """For an object that wraps a function: what calling it comes to."""
    load = functools.partial(attributes.load_attribute, fn)
    if isinstance(fn, functools.partial):
        return lambda *args, **kwargs: invoke(load("func"), *load("args"), *args, **{**load("keywords"), **kwargs})
    if isinstance(fn, ValueAndGrad):
        return functools.partial(gradients.value_and_grad, ValueAndGrad(load("fn"), load("argnums"), load("has_aux")))
    if isinstance(fn, MethodType) and not isinstance(fn.__func__, FunctionType) and _unwrapped(fn.__func__):
        return functools.partial(invoke, fn.__func__, fn.__self__)
    if hasattr(type(fn), "_captures"):  # another converted function
        return functools.partial(invoke, load("__wrapped__"))
    if hasattr(type(fn), "cache_info"):
        return functools.partial(_call_cached, fn)
    return None


def _call_cached(fn: Any, *args: Any, **kwargs: Any) -> Any:
    """On plain arguments, ask the cache on each call, since what it returns is shared."""
    if kwargs or not all(map(is_primitive, args)):
        return invoke(fn.__wrapped__, *args, **kwargs)
    outside = current().outside
    with tracing(None):
        result = fn(*args)
    reached = f"{outside.root(fn).variable}(*{outside.guards.constant(args)})"
    return outside.resolved(outside.reach(reached, f"{fn.__name__}{args}", result))


def _call_library(fn: Any, args: Args, kwargs: Kwargs) -> Any:
    owner, name = getattr(fn, "__self__", None), getattr(fn, "__name__", type(fn).__name__)
    if not callable(fn):
        raise TypeError(f"{type(fn).__name__!r} object is not callable")
    if isinstance(owner, (*CONTAINERS, tuple)) and not name.startswith("_"):
        return items.call_method(owner, name, args, kwargs)
    if isinstance(owner, Traced):
        return adopted(
            fn(*map(numpy_calls.as_operand, args), **{k: numpy_calls.as_operand(v) for k, v in kwargs.items()})
        )
    if isinstance(owner, str):
        return library.call_string_method(owner, name, args, kwargs)
    if numpy_calls.is_numeric_library(fn) and not (owner is not None and _is_outer_instance(owner)):
        return numpy_calls.call_numeric(fn, args, kwargs)
    if (
        isinstance(owner, logging.Logger)
        and name in library.LOG_METHODS
        or name in ("write", "flush")
        and _is_outer_instance(owner)
    ):
        call_on_host(fn, args, kwargs)
        return None
    named = fn if owner is None or inspect.ismodule(owner) or inspect.isclass(owner) else owner
    module = str(
        getattr(named, "__module__", None)
        or getattr(getattr(named, "__objclass__", owner or type(named)), "__module__", "")
    )
    if module.startswith("tostatic"):
        return adopted(fn(*args, **kwargs))
    if module.partition(".")[0] not in _PURE_MODULES or (module in ("builtins", "io") and name in _IMPURE_BUILTINS):
        raise UnsupportedError(f"`{module}.{name}` may do more than compute a result from its arguments.", HOST_CALL)
    return _call_natively(fn, name, module, [owner], args, kwargs)


def _call_natively(fn: Any, name: str, module: str, unseen: Args, args: Args, kwargs: Kwargs) -> Any:
    keeps_arguments = inspect.isclass(fn) and issubclass(fn, BaseException) or name == "__init__"
    for value in () if keeps_arguments else [*unseen, *args, *kwargs.values()]:
        refuse_if_outer(value, f"passed to `{name}`")
        library.require_plain(value)
    if module in _WRITING_MODULES and args and isinstance(args[0], list) and not name.startswith(("bisect", "n")):
        will_write(args[0])
    if not keeps_arguments and not module.startswith(
        ("functools", "_functools", "dataclasses", "typing", "abc", "builtins")
    ):
        args, kwargs = list(map(_callback, args)), {key: _callback(value) for key, value in kwargs.items()}
    return adopted(fn(*args, **kwargs))


def _callback(value: Any) -> Any:
    """A function that library code will call is converted all the same."""
    return functools.partial(invoke, value) if isinstance(value, FunctionType | MethodType) else value


def _is_outer_instance(value: Any) -> bool:
    trace = current()
    is_inert = (
        callable(value)
        or inspect.ismodule(value)
        or isinstance(value, tuple | slice | Traced)
        or type(type(value)) is not type
        and hasattr(value, "_value_")
    )
    return trace.outside.holds(value) and id(value) not in trace.storages and not is_inert


def refuse_if_outer(value: Any, use: str) -> None:
    """Code that is not converted would read an outer object without guards."""
    if _is_outer_instance(value):
        label = current().outside.root(value).label
        raise UnsupportedError(
            f"`{label}`, a {type(value).__name__}, is {use}, and what that reads of it cannot be guarded.", HOST_CALL
        )


def adopted(result: Any) -> Any:
    """What native code returned, as converted code holds it: arrays are traced, and what is new is noted."""
    trace = current()
    if type(result) is np.ndarray and result.dtype.kind in "biufc":
        return handle(trace.lift(result))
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
    elif type(result).__name__ == "SimpleNamespace" or not (
        attributes.is_library(type(result).__module__) or callable(result) or hasattr(result, "_value_")
    ):
        new(result)
    return result
