"""The call operator. `capture/dispatch.py` decides what each callee means."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ...convert import is_converted
from ..boundary.roles import is_library_class
from ..control.branches import cases
from ..control.recursion import call_function
from ..state.values import Poison, TaggedUnion
from ..static_callable import StaticCallable
from .classes import class_attribute
from .provenance import adopted, is_convertible
from .replacements import replacement_for


def invoke(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(fn, TaggedUnion | Poison):
        return cases(fn, lambda option: invoke(option, *args, **kwargs))
    if isinstance(fn, FunctionType) and is_converted(fn.__code__):
        return call_converted(fn, *args, **kwargs)
    return replacement_for(fn)(*args, **kwargs)


def is_converted_class(cls: type) -> bool:
    return cls.__module__ == "contextlib" or not is_library_class(cls)


def special_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method such as `__len__` that the user's own class defines, ready to call."""
    found = class_attribute(type(owner), name) if is_converted_class(type(owner)) else None
    if isinstance(found, staticmethod | classmethod | functools.partialmethod):
        return functools.partial(invoke, found.__get__(owner, type(owner)))
    return (
        functools.partial(invoke, found, owner) if is_convertible(found) or isinstance(found, StaticCallable) else None
    )


def call_converted(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call_function(fn, args, kwargs) if isinstance(fn, FunctionType) else fn(*args, **kwargs)
    return adopted(result) if inspect.isgenerator(result) else result
