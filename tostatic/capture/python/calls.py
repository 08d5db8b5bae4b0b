"""Decides what a call means: convert the callee, stage it, run it as it is, or refuse."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from tostatic_runtime.eager import ValueAndGrad

from ...convert import is_converted
from ...static_function import StaticFunction
from ..boundary.roles import GETTERS, MEMOISED, is_library_class
from ..control.branches import cases
from ..state.trace import current
from ..state.values import Conflict, Either
from . import attributes, functions, gradients, library_calls, memoised, operands, reflection
from .draws import random_call
from .provenance import is_convertible
from .replacements import replacement_for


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
    return library_calls.call_library(fn, args, kwargs)


def _is_converted_class(cls: type) -> bool:
    return cls.__module__ == "contextlib" or not is_library_class(cls)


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
    if isinstance(fn, MEMOISED):
        return functools.partial(operands.call_by_case, memoised.call_memoised, fn)
    return functools.partial(_call_getter, fn) if isinstance(fn, GETTERS) else None


def _reduced(getter: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that made an `itemgetter`, an `attrgetter` or a `methodcaller`."""
    maker, args = getter.__reduce__()
    return ((*maker.args, *args), maker.keywords) if isinstance(maker, functools.partial) else (args, {})


def _call_getter(getter: Any, target: Any) -> Any:
    outside, made_from = current().outside, _reduced(getter)
    if path := outside.path_of(getter):
        made_from = outside.read("call", _reduced, path, label=f"the arguments of {path.label}", found=made_from)
    args, kwargs = made_from
    if isinstance(getter, operator.methodcaller):
        return invoke(invoke(getattr, target, args[0]), *args[1:], **kwargs)
    if isinstance(getter, operator.itemgetter):
        found = [invoke(operator.getitem, target, key) for key in args]
    else:
        found = [functools.reduce(attributes.load_attribute, name.split("."), target) for name in args]
    return tuple(found) if len(found) > 1 else found[0]
