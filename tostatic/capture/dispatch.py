"""Call dispatch for a callee that has no replacement: convert it, look through it, or treat it as a library's.

Importing this module also imports all those that fill the tables of `semantics/replacements.py`.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

from tostatic_runtime.custom import CustomOp
from tostatic_runtime.eager import ValueAndGrad
from tostatic_runtime.eager.differentiation import Pullback
from tostatic_runtime.ops import has_composition

from . import operators
from .boundary.environment import current_environment
from .boundary.roles import GETTERS, MEMOISED
from .control.host_calls import between_barriers
from .libraries import library_calls, memoised, reflection
from .libraries.draws import random_call
from .semantics import attributes, functions, operands
from .semantics.calls import call_converted, invoke, is_converted_class, special_method
from .semantics.provenance import is_convertible
from .semantics.replacements import ANY_OTHER, replaces
from .state.storage import will_read
from .static_callable import CaptureClosure, StagedTransform, StaticCallable
from .tensors import differentiation, implicit, jacobians, vmap  # noqa: F401


@replaces(ANY_OTHER)
def _dispatch(fn: Any) -> Callable[..., Any]:
    """What to call in the place of `fn`. The first rule that applies wins."""
    if modelled := random_call(fn) or reflection.dispatcher(fn):
        return modelled
    if is_convertible(fn):
        return functools.partial(call_converted, functions.converted(fn, operators))
    if isinstance(fn, MethodType) and (
        is_convertible(fn.__func__) or not inspect.isroutine(fn.__func__) or _wraps(fn.__func__)
    ):
        return functools.partial(invoke, fn.__func__, fn.__self__)
    if inspect.isclass(fn) and is_converted_class(fn):
        return _spread(functions.construct, fn)
    if isinstance(fn, CustomOp):
        return _spread(_call_custom_op, fn)
    return _wraps(fn) or special_method(fn, "__call__") or _spread(library_calls.call_library, fn)


def _call_custom_op(op: CustomOp, args: Any, kwargs: Any) -> Any:
    return between_barriers(op.name, [op.kernel], lambda: library_calls.call_library(op, args, kwargs))


def _call_partial(load: Callable[[str], Any], /, *args: Any, **kwargs: Any) -> Any:
    will_read(keywords := load("keywords"))
    return invoke(load("func"), *load("args"), *args, **{**keywords, **kwargs})


def _spread(call: Callable[..., Any], fn: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(fn, args, kwargs)


def _wraps(fn: Any) -> Callable[..., Any] | None:
    """The function that a call of a wrapper comes to, such as a partial or a cache. None for other objects."""
    load = functools.partial(attributes.load_attribute, fn)
    if isinstance(fn, functools.partial):
        return functools.partial(_call_partial, load)
    if isinstance(fn, ValueAndGrad):
        return functools.partial(differentiation.gradient, *map(load, ("transform", "fn", "argnums", "has_aux")))
    if isinstance(fn, CaptureClosure):
        return fn.run
    if isinstance(fn, Pullback):
        return functools.partial(differentiation.call_pullback, fn)
    if isinstance(fn, StagedTransform):
        return functools.partial(invoke, load("transform"), load("fn"), *load("options"))
    if isinstance(fn, StaticCallable):
        if (hints := current_environment().hints).gradient_memory is None:
            hints.gradient_memory = fn._gradient_memory
        return functools.partial(invoke, load("__wrapped__"))
    if isinstance(fn, MEMOISED) and not has_composition(fn):
        return functools.partial(operands.call_by_case, memoised.call_memoised, fn)
    return functools.partial(_call_getter, fn) if isinstance(fn, GETTERS) else None


def _reduced(getter: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that made an `itemgetter`, an `attrgetter` or a `methodcaller`."""
    maker, args = getter.__reduce__()
    return ((*maker.args, *args), maker.keywords) if isinstance(maker, functools.partial) else (args, {})


def _call_getter(getter: Any, target: Any) -> Any:
    env, made_from = current_environment(), _reduced(getter)
    if path := env.path_of(getter):
        made_from = env.read("call", _reduced, path, label=f"the arguments of {path.label}", found=made_from)
    args, kwargs = made_from
    if isinstance(getter, operator.methodcaller):
        return invoke(invoke(getattr, target, args[0]), *args[1:], **kwargs)
    if isinstance(getter, operator.itemgetter):
        found = [invoke(operator.getitem, target, key) for key in args]
    else:
        found = [functools.reduce(attributes.load_attribute, name.split("."), target) for name in args]
    return tuple(found) if len(found) > 1 else found[0]
