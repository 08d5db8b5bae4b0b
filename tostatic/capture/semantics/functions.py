"""Calls of the user's own functions and classes."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.primitives.purity import HOST_CALL

from ...convert import GLOBALS, OPERATORS, NoSource, convert
from ..boundary.environment import current_environment
from ..control.branches import cases
from ..state.journal import CONTAINERS
from ..state.storage import new, will_read
from ..state.trace import OWN_FOLDERS
from ..state.values import MISSING, is_primitive
from . import attributes, calls, unconverted, variables
from .classes import class_attribute
from .exposure import will_dispatch_on
from .provenance import adopted, is_convertible
from .variables import guard_code


def converted(fn: FunctionType, operators: ModuleType) -> Any:
    """`fn` as this trace runs it, with what it reads through its closure and its defaults guarded."""
    env = current_environment()
    if id(fn) not in env.converted:
        path = env.root(fn)
        is_ours = path.is_fixed and fn.__code__.co_filename.startswith(OWN_FOLDERS) and not fn.__closure__
        if not is_ours:
            guard_code(fn)
        env.converted[id(fn)] = result = _instantiate(fn, operators)
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, field):
                setattr(result, field, getattr(fn, field) if is_ours else env.part(fn, field))
    will_read(getattr(env.converted[id(fn)], "__kwdefaults__", None))  # which Python itself is about to do
    return env.converted[id(fn)]


def _instantiate(fn: FunctionType, operators: ModuleType) -> Any:
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise UnsupportedError(f"`{fn.__name__}` is asynchronous.", HOST_CALL)
    cells = {name: variables.free_variable(fn, k) for k, name in enumerate(fn.__code__.co_freevars)}
    if getattr(fn, "__not_to_static__", False):
        return unconverted.Unconverted(fn, cells, "it is marked `not_to_static`")
    if unconverted.is_made_by_unconverted(fn):
        return unconverted.Unconverted(fn, cells, "the function that defines it is not converted")
    try:
        rewritten = convert(fn)
    except NoSource as reason:
        return unconverted.Unconverted(fn, cells, str(reason))
    given = {OPERATORS: operators, GLOBALS: variables.Globals(fn.__globals__)}
    return rewritten.instantiate(fn, cells | {name: CellType(value) for name, value in given.items()})


def construct(cls: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    make = class_attribute(cls, "__new__")
    if calls.special_method(cls, "__call__"):
        raise UnsupportedError(
            f"`{cls.__name__}` has a metaclass that defines `__call__`.", "make the instance outside."
        )
    if class_attribute(cls, "__del__") is not MISSING:
        raise UnsupportedError(
            f"`{cls.__name__}` defines `__del__`, which a program would not run.", "make the instance outside."
        )
    if issubclass(cls, enum.Enum):
        return _member(cls, *args, **kwargs)
    if issubclass(cls, tuple) and _is_namedtuple_new(make):
        given = _bound(make.__func__, cls, args, kwargs)
        _add_defaults(given)
        return cls(*given.args[1:], **given.kwargs)
    if issubclass(cls, tuple):
        raise UnsupportedError(
            f"`{cls.__name__}` is a tuple with its own `__new__`.", "use a plain namedtuple or a dataclass."
        )
    if issubclass(cls, (*CONTAINERS, np.ndarray)):
        raise UnsupportedError(
            f"`{cls.__name__}` subclasses a built-in container.", "hold the container as an attribute."
        )
    if any(map(_is_built_in_value, cls.__mro__[:-1])):
        raise UnsupportedError(
            f"`{cls.__name__}` subclasses a built-in value.", "make it outside, or hold the value as an attribute."
        )
    if isinstance(make, staticmethod):
        instance = adopted(calls.invoke(make.__func__, cls, *args, **kwargs))
    else:
        instance = new(cls.__new__(cls, *(args if issubclass(cls, BaseException) else ())))
    cases(instance, lambda each: _initialise(each, args, kwargs) if cls in type(each).__mro__ else None)
    return instance


def _initialise(instance: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    owner = next(base for base in type(instance).__mro__ if "__init__" in vars(base))
    if initialise := calls.special_method(instance, "__init__"):
        initialise(*args, **kwargs)
    elif dataclasses.is_dataclass(owner):
        _initialise_dataclass(owner, instance, args, kwargs)
    elif owner is not object:
        will_dispatch_on(instance, "initialised")
        instance.__init__(*args, **kwargs)
    elif (args or kwargs) and class_attribute(type(instance), "__new__") is object.__new__:
        raise TypeError(f"{type(instance).__name__}() takes no arguments")


def _is_built_in_value(cls: type) -> bool:
    """Whether its instances hold a value outside their attributes, as those of `float`, `str` and `Decimal` do."""
    return inspect.isbuiltin(vars(cls).get("__new__")) and bool(vars(cls).get("__hash__"))


def _outer(value: Any, label: str) -> Any:
    """Adopt an outer object that no attribute leads to, such as the default of a field."""
    return value if is_primitive(value) else current_environment().read("object", value, label=label, found=value)


def _bound(fn: Any, first: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    with contextlib.suppress(TypeError):
        return inspect.signature(fn).bind(first, *args, **kwargs)
    raise fn(first, *args, **kwargs)  # which fails in Python's own words, before its body runs


def _add_defaults(given: inspect.BoundArguments) -> None:
    for name, parameter in given.signature.parameters.items():
        if name not in given.arguments and parameter.default is not parameter.empty:
            given.arguments[name] = _outer(parameter.default, name)


def _member(cls: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    missing = attributes.load_attribute(cls, "_missing_")
    if args or kwargs or not is_convertible(missing.__func__) or any(member.value == value for member in cls):
        return cls(value, *args, **kwargs)
    if (member := calls.invoke(missing, value)) is None:
        raise ValueError(f"{value!r} is not a valid {cls.__qualname__}")
    return member


def _is_namedtuple_new(make: Any) -> bool:
    return isinstance(make, staticmethod) and make.__func__.__globals__["__name__"].startswith("namedtuple_")


def _initialise_dataclass(cls: Any, instance: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Do what a dataclass's generated `__init__` does. It has no source, and calls the user's factories and setters."""
    given, fields = _bound(cls.__init__, instance, args, kwargs), {each.name: each for each in dataclasses.fields(cls)}
    passed = set(given.arguments)
    _add_defaults(given)
    for name, field in fields.items():
        if name not in passed and field.default_factory is not dataclasses.MISSING:
            value = calls.invoke(_outer(field.default_factory, name))
        elif field.init:
            value = given.arguments[name]
        elif field.default is not dataclasses.MISSING and "__slots__" in vars(cls):  # no class attribute holds it
            value = _outer(field.default, name)
        else:
            continue
        store = attributes.store_past_hook if cls.__dataclass_params__.frozen else attributes.store_attribute
        store(instance, name, value)
    if "__post_init__" in cls.__init__.__code__.co_names:
        extras = (name for name in cls.__dataclass_fields__ if name not in fields and name in given.arguments)
        calls.invoke(attributes.load_attribute(instance, "__post_init__"), *(given.arguments[name] for name in extras))
