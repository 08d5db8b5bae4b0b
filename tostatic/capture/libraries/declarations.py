"""Library functions that make, decorate or inspect the user's classes and functions.

They run unconverted, so what they read of an outer class or function is guarded here, or the call is refused.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.tracebacks import user_frame

from ..boundary.environment import current_environment
from ..semantics import attributes, calls
from ..semantics.classes import class_attribute
from ..semantics.provenance import adopted, is_convertible, is_outer
from ..semantics.replacements import replaces

_CURE = "do that outside the converted function."
_DECORATORS = {"dataclass", "total_ordering", "unique", "final", "override", "runtime_checkable", "abstractmethod"}
_DECORATORS |= {"no_type_check", "update_abstractmethods", "coroutine"}


def refuse_decorating_outer(name: str, target: Any = None, *_: Any) -> None:
    """Refuse a decorator that changes an outer class or function in place, which it would do only once."""
    if name in _DECORATORS and is_outer(target):
        raise UnsupportedError(f"`{name}` would change a class or a function from outside.", _CURE)


def base_class(cls: Any) -> Any:
    """Check a base or the metaclass of a new class. Python would run their hooks once, unconverted."""
    if isinstance(cls, type):
        metaclass = cls if issubclass(cls, type) else type(cls)
        for name in ("__init_subclass__", "__new__", "__init__", "__prepare__"):
            owner = cls if name == "__init_subclass__" else metaclass
            hook = class_attribute(owner, name)
            if is_convertible(getattr(hook, "__func__", hook)):
                raise UnsupportedError(f"Making this class would run `{owner.__name__}.{name}`.", _CURE)
    return cls


def make_class(make: Callable[..., Any], bases: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`make(*args, **kwargs)`, a new class with these bases, as if the user's own line had called it."""
    for base in bases:
        base_class(base)
    made, frame = make(*args, **kwargs), user_frame()
    if made.__module__ == __name__ and frame:
        made.__module__ = frame.f_globals.get("__name__", "__main__")
    return made


@replaces(dataclasses.make_dataclass)
def _make_dataclass(*args: Any, bases: Any = (), **kwargs: Any) -> Any:
    return make_class(dataclasses.make_dataclass, bases, *args, bases=bases, **kwargs)


@replaces(types.new_class)
def _new_class(name: str, bases: Any = (), kwds: Any = None, exec_body: Any = None) -> Any:
    body = exec_body and functools.partial(calls.invoke, exec_body)
    return make_class(types.new_class, [*bases, (kwds or {}).get("metaclass")], name, bases, kwds, body)


@replaces(typing.get_type_hints)
def _get_type_hints(obj: Any, *namespaces: Any, include_extras: bool = False, **named: Any) -> Any:
    """`get_type_hints` evaluates strings in a module's namespace, so each call of the program asks it again."""
    env = current_environment()
    is_from_outside = is_outer(obj) or (inspect.isclass(obj) and "<locals>" not in obj.__qualname__)
    rebinds = any(slot.has_changed for slot in env.slots.values() if isinstance(slot.owner, type | None))
    if namespaces or named or rebinds or not is_from_outside:
        raise UnsupportedError("`get_type_hints` would read annotations or globals that cannot be guarded.", _CURE)
    ask, path = functools.partial(typing.get_type_hints, include_extras=include_extras), env.root(obj)
    return env.read("call", ask, path, label=f"get_type_hints({path.label})", found=ask(obj))


@replaces(functools.update_wrapper)
def _update_wrapper(wrapper: Any, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    if is_outer(wrapper):
        raise UnsupportedError("`functools.wraps` would change a function from outside.", _CURE)
    functools.update_wrapper(wrapper, wrapped, *args, **kwargs)
    if is_outer(wrapped) and is_convertible(wrapped):
        for name in ("__name__", "__qualname__", "__doc__"):
            attributes.load_attribute(wrapped, name)  # which guards it
        copied = (name for name in attributes.load_attribute(wrapped, "__dict__") if name in vars(wrapper))
        vars(wrapper).update({name: attributes.load_attribute(wrapped, name) for name in copied}, __wrapped__=wrapped)
    return adopted(wrapper)
