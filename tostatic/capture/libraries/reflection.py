"""The builtins that ask what an object is, or reach its attributes by name. They answer as they would eagerly."""

from __future__ import annotations

import contextlib
import functools
import operator
import typing
from types import FunctionType
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.operands.operand import Flat

from ..boundary.environment import current_environment
from ..boundary.roles import Role, is_library_class, role_of
from ..control.branches import as_condition, cases, each_case, if_
from ..prelude import basics
from ..semantics import attributes, calls, errors
from ..semantics.array_types import by_class
from ..semantics.iteration import Cursor, StagedGenerator, StagedRange
from ..semantics.provenance import is_outer_data
from ..semantics.replacements import Function, loads_attributes, replaces
from ..semantics.scalar_identity import is_new_number, is_run_time_number
from ..semantics.variables import InstanceDict, guard_code, local_id
from ..state.arrays import Traced, eager_type
from ..state.exceptions import CaughtError
from ..state.text import Text, characters
from ..state.trace import current
from ..state.values import MISSING, Opaque
from .declarations import make_class

_DISPATCHING = functools.singledispatch(print).__code__  # type: ignore[attr-defined]
_STANDS_FOR = {Text: str, StagedRange: range, InstanceDict: dict, Flat: np.flatiter}
_METHODS: dict[str, Any] = {"__len__": len, "__getitem__": operator.getitem}
_METHODS |= {"index": basics.index, "count": basics.count}
_BOUNDS = ("start", "stop", "step")


@replaces(type)
@each_case
def _type(value: Any, *rest: Any) -> Any:
    if rest:
        return make_class(type, rest[0], value, *rest)
    if isinstance(value, BaseException):
        return errors.class_of(value)
    if isinstance(value, Opaque | Cursor | StagedGenerator):
        return value.cls
    if isinstance(value, Traced):
        return by_class(value, lambda cls: cls)
    return _STANDS_FOR.get(type(value), type(value))


@loads_attributes(Cursor, StagedGenerator, StagedRange)
def _iterable_attribute(owner: Any, name: str) -> Any:
    """An iterator or a range has the attributes of Python's own, and none of ours."""
    cls = _type(owner)
    if name == "__class__":
        return cls
    if not hasattr(cls, name):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if name in _METHODS:
        return functools.partial(_METHODS[name], owner)
    if isinstance(owner, StagedRange) and name in _BOUNDS:
        return owner.bounds[_BOUNDS.index(name)]
    if isinstance(owner, StagedGenerator) and owner.start:
        return getattr(owner.pulled(), name)
    if hasattr(owner, name):
        return NotImplemented
    raise UnsupportedError(f"`.{name}` of a {cls.__name__} cannot be converted.", "make it a list first.")


@replaces(isinstance)
@each_case
def _isinstance(value: Any, classes: Any) -> Any:
    if isinstance(value, CaughtError):
        return errors.is_instance(value, classes)
    if isinstance(classes, tuple) and any(calls.special_method(cls, "__instancecheck__") for cls in classes):
        return any(_isinstance(value, cls) for cls in classes)
    if check := calls.special_method(classes, "__instancecheck__"):
        return check(value)
    if isinstance(value, Traced):
        return by_class(value, lambda cls: _guarded_issubclass(cls, classes))
    if is_outer_data(value) and _may_change(classes):
        env = current_environment()
        path, fixed = env.root(value), env.guards.follow("object", classes, label="classes")
        return env.read("call", isinstance, path, fixed, label=path.label, found=isinstance(value, classes))
    if _type(value) is not type(value):
        return _guarded_issubclass(_type(value), classes)
    with contextlib.suppress(TypeError):  # as from a protocol with data members
        _guarded_issubclass(type(value), classes)
    return isinstance(value, classes)


@replaces(issubclass)
@each_case
def _issubclass(cls: Any, classes: Any) -> Any:
    if isinstance(cls, errors.ErrorClass):
        return errors.is_instance(cls.error, classes)
    if isinstance(classes, tuple):
        return any(_issubclass(cls, each) for each in classes)
    if check := calls.special_method(classes, "__subclasscheck__"):
        return as_condition(check(cls))
    return _guarded_issubclass(cls, classes)


def _may_change(classes: Any) -> bool:
    """Whether one of them is an ABC or a protocol, which may come to have other subclasses."""
    parts = classes if isinstance(classes, tuple) else typing.get_args(classes)
    return any(map(_may_change, parts)) if parts else type(classes) not in (type, tuple)


def _guarded_issubclass(cls: Any, classes: Any) -> bool:
    env, found = current_environment(), issubclass(cls, classes)
    if not is_library_class(cls):
        env.guard_bases(cls)
    if _may_change(classes) and not found:  # nothing unregisters a class
        paths = (env.guards.follow("object", x, label="classes") for x in (cls, classes))
        env.read("call", issubclass, *paths, label=f"issubclass({cls.__name__}, {classes})", found=found)
    return found


def dispatcher(fn: Any) -> Function | None:
    """What to call instead of `fn`, if `functools.singledispatch` made it; else None."""
    if not isinstance(fn, FunctionType) or fn.__code__ is not _DISPATCHING:
        return None

    def chosen_for(cls: type) -> Any:
        env = current_environment()
        ask, label = operator.methodcaller("dispatch", cls), f"{fn.__name__}.dispatch({cls.__name__})"
        return env.read("call", ask, env.root(fn), label=label, found=ask(fn))

    def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        guard_code(fn)
        return cases(_type(first), lambda cls: calls.invoke(chosen_for(cls), first, *args, **kwargs))

    return lambda first, /, *args, **kwargs: cases(first, lambda each: call(each, *args, **kwargs))


@replaces(getattr)
def _getattr(owner: Any, name: Any, default: Any = MISSING) -> Any:
    if default is MISSING:
        return attributes.load_attribute(owner, characters(name))
    if isinstance(owner, Traced) and hasattr(eager_type(owner), characters(name)):
        return if_(as_condition(_hasattr(owner, characters(name))), lambda: _getattr(owner, name), lambda: default)
    try:
        with current().catching(AttributeError):
            return attributes.load_attribute(owner, characters(name))
    except AttributeError:
        return default


@replaces(hasattr)
@each_case
def _hasattr(owner: Any, name: str) -> Any:
    if isinstance(owner, Traced):
        return by_class(owner, lambda cls: hasattr(cls, name))
    return _getattr(owner, name, _hasattr) is not _hasattr


@replaces(id)
@each_case
def _id(value: Any) -> Any:
    if isinstance(value, Traced) and len(value.buffer.roots) > 1:
        raise UnsupportedError("This array is one object on some paths and another on others.", "compare with `is`.")
    env = current_environment()
    if path := env.path_of(value):
        return env.read("call", id, path, label=f"id({path.label})", found=id(env.real_object(value)))
    if is_run_time_number(value) and not (value.buffer.path or is_new_number(value.value)):
        raise UnsupportedError("A program does not know which object this number is.", "use its value or its position.")
    born = value.born if isinstance(value, Traced) else getattr(current().storages.get(id(value)), "born", None)
    if born is not None and any(each.staged and each.start < born for each in current().transactions):
        raise UnsupportedError(
            "`id` is taken of an object that is made in a run-time loop or branch.", "number the objects yourself."
        )
    if value is not None and role_of(value) is not Role.SINGLETON:
        env.local_ids[id(value)] = value
    return id(value)


@replaces(callable)
@each_case
def _callable(value: Any) -> bool:
    return bool(calls.special_method(value, "__call__")) or callable(value)


replaces(local_id)(local_id)
replaces(setattr)(lambda owner, name, value: attributes.store_attribute(owner, characters(name), value))
replaces(delattr)(lambda owner, name: attributes.store_attribute(owner, characters(name), MISSING))
replaces(object.__setattr__)(lambda owner, name, value: attributes.store_past_hook(owner, name, value))
replaces(vars)(lambda owner: attributes.load_attribute(owner, "__dict__"))
