"""The table that says what each object is to capture. What it does not recognise is opaque, and is refused."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import operator
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.custom import CustomOp
from tostatic_runtime.devices import device_holding, is_device_object
from tostatic_runtime.eager import FunctionTransform, Tensor
from tostatic_runtime.ops.primitives.draws import GENERATORS

from ...spec import InputSpec
from ..state.forms import PLAIN_CONTAINERS
from ..state.values import identity, is_native_tuple, is_primitive
from ..static_callable import StaticCallable


class Role(enum.Enum):
    INPUT = "an array or a Tensor, guarded by its type, sizes, layout and overlap"
    VALUE = "a constant, guarded by its exact value; a number that has varied becomes an input"
    SINGLETON = "a constant, guarded by identity"
    CONTAINER = "modelled by a shadow, whose items are guarded"
    ROUTINE = "modelled: a call is converted, and what it reads is guarded"
    INSTANCE = "modelled: each attribute that is read is guarded, as is each absence"
    OPAQUE = "its attributes can be read, and a host call can have it; any other use is refused"

    @property
    def is_constant(self) -> bool:
        return self in (Role.VALUE, Role.SINGLETON)


GETTERS = operator.itemgetter, operator.attrgetter, operator.methodcaller
MEMOISED: Any = type(functools.cache(len))
_BOUND = types.MethodType, types.BuiltinMethodType, types.MethodWrapperType
_WRAPPERS = functools.partial, FunctionTransform, StaticCallable, MEMOISED, *GETTERS
_DESCRIPTORS = (property, classmethod, staticmethod, functools.cached_property, functools.partialmethod)
_DESCRIPTORS += (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)  # type: ignore[assignment]

# Ours, but plain NumPy code.
_CONVERTED_PARTS = ("tostatic.nn", "tostatic.optim", "tostatic.distributed", "tostatic.capture.prelude")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Their hashable objects are immutable, and `==` and `repr` together tell them apart.
_VALUE_MODULES = {"pathlib", "fractions", "decimal", "datetime", "zoneinfo", "re", "typing", "uuid"}


def is_library(module_name: str | None) -> bool:
    """Whether this module's code is known to us, and so is staged, run as it is or refused, but never converted."""
    name = module_name or ""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # a module of the user's may have such a name too
        return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)
    return package in ("numpy", "scipy", "optree", "tostatic", "tostatic_runtime") and not name.startswith(
        _CONVERTED_PARTS
    )


def is_library_class(cls: type) -> bool:
    """`make_dataclass`, `new_class` and `ABCMeta` put their own module's name on the classes that the user makes."""
    module = cls.__module__
    return is_library(module) and (module not in ("types", "abc") or _is_exported(cls, cls))


def is_library_function(fn: types.FunctionType) -> bool:
    module = str(fn.__globals__.get("__name__"))
    is_namesake = module in sys.stdlib_module_names and not fn.__code__.co_filename.startswith((_STANDARD_LIBRARY, "<"))
    return is_library(module) and not is_namesake


def exact_value(value: Any) -> tuple[Any, ...] | None:
    """A key that is equal for two values only if no code can tell them apart. None for a mutable value."""
    cls = type(value)
    if is_primitive(value):
        return cls, identity(value), repr(value) if isinstance(value, np.dtype) else None
    if isinstance(value, enum.Enum | type):
        return id(value), value
    if cls in (tuple, frozenset) or is_native_tuple(value):
        items = tuple(map(exact_value, value))
        return None if None in items else (cls, items)
    is_value = cls.__module__.partition(".")[0] in _VALUE_MODULES and is_library(cls.__module__) and cls.__hash__
    if is_value or cls in (InputSpec, types.UnionType, types.GenericAlias) or is_device_object(value):
        zone = getattr(value, "tzinfo", None) if cls.__module__ == "datetime" else None
        return None if zone and not exact_value(zone) else (cls, value, repr(value))
    return None


def _is_singleton(value: Any) -> bool:
    """Whether it has no state, or only state that is guarded where it is read, as a class's attributes are."""
    if isinstance(value, types.FunctionType):  # a closure that a library has made may hold anything
        is_ours = str(value.__globals__.get("__name__")).startswith("tostatic")
        return is_library_function(value) and (is_ours or not value.__closure__ or _is_exported(value, value))
    if inspect.isbuiltin(value) or type(value).__name__ == "cython_function_or_method":
        owner = getattr(value, "__self__", None)
        return owner is None or inspect.ismodule(owner)
    if isinstance(value, np.ufunc):  # one from `np.frompyfunc` calls the user's code
        return not value.__name__.endswith("(vectorized)")
    if callable(value) and str(getattr(value, "__module__", "")).startswith("scipy.fft") and _is_exported(value, value):
        return True  # its transforms are objects that dispatch to a back end
    lasting = (type, types.ModuleType, type(np.sum), CustomOp, type(NotImplemented), *_DESCRIPTORS)
    if isinstance(value, lasting) or inspect.isdatadescriptor(value) and is_library(type(value).__module__):
        return True
    is_fixture = (
        type(value).__module__.startswith(("numpy.", "scipy.", "dataclasses")) and type(value) not in GENERATORS
    )
    return is_fixture and _is_exported(value, type(value))  # such as `np.r_` and `scipy.stats.norm`


def _is_exported(value: Any, home: Any) -> bool:
    """Whether the library's module that `home` names holds this very object."""
    module = sys.modules.get(home.__module__) if is_library(home.__module__) else None
    return module is not None and any(member is value for member in vars(module).values())


def _is_routine(value: Any) -> bool:
    if isinstance(value, types.FunctionType):  # these two make closures that are converted
        return not is_library_function(value) or value.__globals__["__name__"] in ("contextlib", "functools")
    return isinstance(value, (*_BOUND, *_WRAPPERS))


def _is_container(value: Any) -> bool:
    is_subclass = isinstance(value, dict | list | tuple) and not is_native_tuple(value)
    return type(value) in (*PLAIN_CONTAINERS, slice) or is_subclass


def _is_instance(value: Any) -> bool:
    is_users = not is_library_class(type(value)) and not isinstance(value, set | frozenset | collections.deque)
    return is_users or type(value) is types.SimpleNamespace


_TABLE: list[tuple[Callable[[Any], Any], Role]] = [
    (lambda value: isinstance(value, enum.Enum | type), Role.SINGLETON),
    (_is_container, Role.CONTAINER),
    (exact_value, Role.VALUE),
    (lambda value: isinstance(value, Tensor | np.ndarray) or device_holding(value), Role.INPUT),
    (_is_singleton, Role.SINGLETON),
    (_is_routine, Role.ROUTINE),
    (_is_instance, Role.INSTANCE),
]


def role_of(value: Any) -> Role:
    return next((role for applies, role in _TABLE if applies(value)), Role.OPAQUE)


def may_reach_state(fn: Any, entered: tuple[Any, ...] = ()) -> bool:
    """Whether a call could meet the user's variables or objects. It cannot if it names only libraries."""
    if inspect.ismodule(fn) or inspect.isclass(fn):
        return not (is_library(fn.__name__) if inspect.ismodule(fn) else is_library_class(fn))
    if not isinstance(fn, types.FunctionType) or is_library_function(fn):
        return role_of(fn) is not Role.SINGLETON or isinstance(fn, CustomOp)
    if fn.__closure__ or vars(fn):
        return True
    defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    named = (fn.__globals__[name] for name in _names_in(fn.__code__) if name in fn.__globals__)
    reached = (x for x in [*named, *(x for x in defaults if not is_primitive(x))] if all(x is not f for f in entered))
    return any(may_reach_state(each, (*entered, fn)) for each in reached)


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)))
