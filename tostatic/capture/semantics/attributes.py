"""Loads and stores of attributes, as Python resolves them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tostatic_runtime.archive.loaded import LoadedModel
from tostatic_runtime.errors import UnsupportedError

from ...convert import is_converted
from ..boundary.environment import current_environment
from ..boundary.roles import is_library, is_library_class
from ..control.branches import cases
from ..state.forms import DICTS
from ..state.journal import CONTAINERS, Field
from ..state.storage import will_read, will_write
from ..state.trace import current
from ..state.values import MISSING
from . import calls
from .classes import class_attribute
from .provenance import adopted, borrowed, is_outer, will_use
from .replacements import attribute_loader, attribute_storer
from .variables import (
    InstanceDict,
    attribute_slot,
    if_set,
    load_slot,
    module_attribute,
    native_slot,
    require_known_names,
    store_slot,
)


def _bind(found: Any, instance: Any, cls: type) -> Any:
    if isinstance(found, FunctionType):
        return found if instance is None else MethodType(found, instance)
    if isinstance(found, staticmethod | classmethod):
        return found.__func__ if isinstance(found, staticmethod) else MethodType(found.__func__, cls)
    if isinstance(found, property) and instance is not None and found.fget:
        return calls.invoke(found.fget, instance)
    if isinstance(found, functools.cached_property) and instance is not None and found.attrname:
        store_plainly(instance, found.attrname, value := calls.invoke(found.func, instance))
        return value
    if get := calls.special_method(found, "__get__"):
        return get(instance, cls)
    return found.__get__(instance, cls) if hasattr(type(found), "__get__") else found


def load_attribute(owner: Any, name: str, *, peek: bool = False) -> Any:
    return cases(owner, lambda each: _load(each, name, peek))


def _load(owner: Any, name: str, peek: bool) -> Any:
    if (load := attribute_loader(owner)) and (found := load(owner, name)) is not NotImplemented:
        return found
    if isinstance(owner, super):
        return _from_super(owner, name)
    if inspect.ismodule(owner):
        return _module_attribute(owner, name, peek)
    if inspect.isclass(owner):
        return _attribute_of_class(owner, name)
    if name == "__annotations__" and isinstance(owner, FunctionType) and is_converted(owner.__code__):
        raise UnsupportedError(
            "A function that is defined in converted code keeps no annotations.", "define it outside."
        )
    if _is_stray(owner):
        current_environment().root(owner)
    if name == "__dict__":
        return InstanceDict(owner) if is_outer(owner) else _fresh_dict(owner)
    is_added = type(owner) in DICTS and hasattr(owner, "__dict__") and not hasattr(type(owner), name)
    if is_added and (path := current_environment().path_of(owner)):  # a shadow has the items only
        slot = native_slot(current_environment().real_object(owner), path, name, f"{path.label}.{name}")
        return if_set(load_slot(slot), lambda: getattr(owner, name))
    if name == "__class__" or (is_library_class(type(owner)) and not is_outer(owner)):
        found = adopted(if_set(getattr(owner, name), lambda: getattr(object(), name)))
        return borrowed(found, f"a {type(owner).__name__}") if id(owner) in current().births else found
    return _instance_attribute(owner, name, peek)


def _is_stray(owner: Any) -> bool:
    """Whether it is an outer instance that has no path yet, as a member of an enum has none."""
    is_users = not is_library_class(type(owner)) and not isinstance(owner, BaseException | tuple)
    return is_users and id(owner) not in current().storages


def _attribute_of_class(cls: type, name: str) -> Any:
    if is_library_class(cls):
        return getattr(cls, name)
    if name == "__dict__":
        return InstanceDict(cls)
    if name in ("__name__", "__qualname__", "__doc__", "__annotations__"):
        return if_set(
            load_slot(native_slot(cls, current_environment().root(cls), name, f"{cls.__name__}.{name}")),
            lambda: getattr(cls, name),
        )
    found = MISSING if name in vars(type) else class_attribute(cls, name)
    if found is not MISSING:
        return _bind(found, None, cls)
    found = MISSING if is_library_class(type(cls)) else class_attribute(type(cls), name)
    if found is not MISSING:
        return _bind(found, cls, type(cls))
    if (fallback := calls.special_method(cls, "__getattr__")) and name not in vars(type):
        return fallback(name)
    return getattr(cls, name)


def _fresh_dict(owner: Any) -> Any:
    require_known_names(vars(owner))
    for name in vars(owner):
        will_write(owner, name)  # it may be written through the dict, unseen
    return vars(owner)


def _instance_attribute(owner: Any, name: str, peek: bool) -> Any:
    cls = type(owner)
    in_class = class_attribute(cls, name)
    if calls.special_method(owner, "__getattribute__"):
        raise UnsupportedError(f"`{cls.__name__}` defines `__getattribute__`.", "use `__getattr__` or properties.")

    will_read(None if isinstance(owner, CONTAINERS) else owner)
    from_class = functools.partial(_inherited, owner, name, in_class)
    overrides_instance = hasattr(type(in_class), "__set__") and hasattr(type(in_class), "__get__")
    if overrides_instance and not calls.special_method(in_class, "__get__") and not _is_own_property(in_class):
        if not is_outer(owner):
            return if_set(getattr(owner, name, MISSING), from_class)
        path = current_environment().root(owner)
        if isinstance(in_class, property) and current_environment().has_written_to(owner):
            _refuse_if_computed(owner, name)
        return if_set(load_slot(native_slot(owner, path, name, f"{path.label}.{name}")), from_class, peek=peek)
    if overrides_instance or not hasattr(owner, "__dict__"):
        return from_class()
    held = load_slot(attribute_slot(owner, name)) if is_outer(owner) else vars(owner).get(name, MISSING)
    return if_set(held, from_class, peek=peek)


def _refuse_if_computed(owner: Any, name: str) -> None:
    """A library's property is read before the program runs, so what it computes would miss the program's writes."""
    first, second = getattr(owner, name, None), getattr(owner, name, None)
    is_view = isinstance(first, np.ndarray) and np.may_share_memory(first, second)
    if not (first is second or is_view or isinstance(first, int | tuple | str)):
        cause = f"`.{name}` is computed by a library from a {type(owner).__name__} that has been written to."
        raise UnsupportedError(cause, "read it before the write, or outside the converted function.")


def _inherited(owner: Any, name: str, in_class: Any) -> Any:
    """Look an attribute up in the class, then through `__getattr__`, also after a property's AttributeError."""
    cls, is_defined = type(owner), in_class is not MISSING and not inspect.ismemberdescriptor(in_class)
    fallback = MISSING if is_defined and not isinstance(in_class, property) else class_attribute(cls, "__getattr__")
    if fallback is MISSING and is_defined:
        return _bind(in_class, owner, cls)
    if fallback is MISSING:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if is_defined:
        with contextlib.suppress(AttributeError), current().catching(AttributeError):
            return _bind(in_class, owner, cls)
    return calls.invoke(fallback, owner, name)


def _is_own_property(found: Any) -> bool:
    return isinstance(found, property) and not is_library(getattr(found.fget, "__module__", "builtins"))


def _from_super(owner: Any, name: str) -> Any:
    instance, cls = owner.__self__, owner.__self_class__
    found = class_attribute(cls, name, after=owner.__thisclass__)
    if found is object.__setattr__:
        return functools.partial(found, instance)
    return getattr(owner, name) if found is MISSING else _bind(found, None if instance is cls else instance, cls)


def _module_attribute(module: Any, name: str, peek: bool) -> Any:
    if is_library(module.__name__):
        found = getattr(module, name, MISSING)  # which may import it
        return module_attribute(module, name, lambda: getattr(module, name) if found is MISSING else found, peek=peek)

    def computed() -> Any:
        fallback = if_set(load_slot(attribute_slot(module, "__getattr__")), lambda: None)
        return calls.invoke(fallback, name) if fallback else object.__getattribute__(module, name)

    return module_attribute(module, name, computed, peek=peek)


def store_attribute(owner: Any, name: str, value: Any) -> None:
    """`owner.name = value`, or `del owner.name` if `value` is MISSING."""
    cases(owner, lambda each: _store(each, name, value))


def _store(owner: Any, name: str, value: Any) -> None:
    if store := attribute_storer(owner):
        store(owner, name, value)
        return
    if isinstance(owner, LoadedModel):  # its `__setattr__` is a library's, and so is not called below
        calls.invoke(owner._check_assignable, name)
    values = [] if value is MISSING else [value]
    if custom := calls.special_method(owner, "__setattr__" if values else "__delattr__"):
        custom(name, *values)
    elif isinstance(owner, dict) and (
        getattr(owner, "__dict__", 0) is owner or type(owner).__setattr__ is dict.__setitem__
    ):
        if not values:
            load_attribute(owner, name)  # raises if it is not there
        calls.invoke(operator.setitem, owner, name, value)
    elif _is_frozen(owner, name):
        setattr(owner, name, value) if values else delattr(owner, name)  # raises
    else:
        store_past_hook(owner, name, value)


def _is_frozen(owner: Any, name: str) -> bool:
    """Whether a frozen dataclass refuses the name. A plain subclass of one may set all but the fields."""
    cls: Any = type(owner)
    is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return is_frozen and ("__dataclass_params__" in vars(cls) or name in cls.__dataclass_fields__)


def store_past_hook(owner: Any, name: str, value: Any) -> None:
    """Store an attribute as `object.__setattr__` does: through a descriptor, but not the class's `__setattr__`."""
    in_class = MISSING if inspect.isclass(owner) else class_attribute(type(owner), name)
    values = [] if value is MISSING else [value]
    if isinstance(in_class, property):
        if (accessor := in_class.fset if values else in_class.fdel) is None:
            lacking = "setter" if values else "deleter"
            raise AttributeError(f"property {name!r} of {type(owner).__name__!r} object has no {lacking}")
        calls.invoke(accessor, owner, *values)
    elif setter := calls.special_method(in_class, "__set__" if values else "__delete__"):
        setter(owner, *values)
    elif isinstance(owner, tuple):
        setattr(owner, name, value)  # raises
    elif _has_native_setter(owner, name, in_class):
        cause = f"`.{name}` of a {type(owner).__name__} from outside is set by code that is not converted."
        raise UnsupportedError(cause, "return the value, and set it outside.")
    else:
        if not values:
            _require_own(owner, name)
        store_plainly(owner, name, value)


def _has_native_setter(owner: Any, name: str, in_class: Any) -> bool:
    """Whether an outer object keeps the attribute in C, where a store to its `__dict__` would not reach."""
    is_native = hasattr(type(in_class), "__set__") and not inspect.ismemberdescriptor(in_class)
    return is_native and name not in ("__class__", "__dict__") and is_outer(owner) and hasattr(owner, "__dict__")


def _require_own(owner: Any, name: str) -> None:
    """Raise AttributeError unless the object itself holds the attribute, as `del` does."""

    def absent() -> None:
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")

    is_inner = id(owner) in current().storages or isinstance(owner, BaseException)
    if_set(Field(owner, name, 0).get() if is_inner else load_slot(attribute_slot(owner, name)), absent)


def store_plainly(owner: Any, name: str, value: Any) -> None:
    """Store an attribute in the object itself, without hooks or descriptors."""
    if owner is sys and name.startswith("std"):
        raise UnsupportedError(f"`sys.{name}` is redirected.", "do that outside, or give `print` a `file`.")
    is_factory = name == "default_factory" and isinstance(owner, dict)
    if name in ("__class__", "__bases__") or is_factory or (name == "__dict__" and is_outer(owner)):
        raise UnsupportedError(f"`{name}` is set.", "do that outside the converted function.")
    if _is_stray(owner) and not inspect.isclass(owner):
        current_environment().root(owner)
    if is_outer(owner) or inspect.isclass(owner) or inspect.ismodule(owner):
        store_slot(attribute_slot(owner, name), value)
    elif current_environment().holds(owner):
        raise UnsupportedError(
            f"An attribute of a {type(owner).__name__} from outside is set.", "set one of its items."
        )
    else:
        if id(owner) not in current().storages:  # or else the journal sees the write
            will_use(owner)
        will_write(owner, name)
        Field(owner, name, 0).set(value)
        if name == "__dict__":
            current_environment().assigned_namespaces[id(value)] = value
