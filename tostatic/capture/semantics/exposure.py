"""Unconverted code runs during capture only on what is guarded in full. These checks come before it gets a value."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.primitives.purity import HOST_CALL

from ...convert import is_converted
from ...convert.source import nested_code
from ..boundary.environment import current_environment
from ..boundary.roles import Role, is_library, is_library_class, role_of
from ..state.arrays import Traced
from ..state.forms import container_parts
from ..state.journal import CellVariable
from ..state.storage import attribute_names, storage_of
from ..state.values import MISSING, has_own_equality, is_nan, is_primitive
from . import attributes, variables
from .classes import class_attribute
from .provenance import advance, is_convertible, is_outer, refuse_if_outer, will_use

_EQUALITY = ("__hash__", "__eq__", "__ne__")
_OF_COLLECTIONS = ("__len__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__", "__missing__")
_OF_NUMBERS = ("__bool__", "__float__", "__int__", "__index__", "__complex__", "__add__", "__radd__", "__mul__")
_OF_ARRAYS = ("__array__", "__array_ufunc__", "__array_function__")
_PROTOCOLS = (*_EQUALITY, "__lt__", "__le__", "__gt__", "__ge__", *_OF_COLLECTIONS, *_OF_NUMBERS, *_OF_ARRAYS)
_ARITHMETIC = ("sub", "truediv", "floordiv", "mod", "divmod", "pow", "matmul", "and", "or", "xor")
NUMERIC_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
NUMERIC_METHODS += ["__rmul__", "__neg__", "__pos__", "__abs__", "__invert__", "__floor__", "__ceil__", "__trunc__"]
TEXT_METHODS = ["__str__", "__repr__", "__format__", "__bytes__"]
_MIXINS = ("collections", "numpy.lib.mixins")
_EFFECTS = {"print", "random", "open", "time", "environ"}


def will_read(value: Any, use: str, *methods: str) -> None:
    """Guard all of `value`, or refuse, before a library reads it and runs its instances' special methods, or these."""
    _Exposure(use, (*_PROTOCOLS, *methods)).visit(value)


def will_dispatch_on(value: Any, use: str) -> None:
    """The same before a library's method runs on `value`. One that it inherits, as from `Mapping`, calls its own."""
    refuse_if_outer(value, use)
    if _has_mixins(type(value)):
        _Exposure(use, (*_OF_COLLECTIONS, *_OF_ARRAYS)).guard_methods(type(value))


def will_change(value: Any) -> None:
    """Call before a library's method changes `value`. The journal sees none of it, as with a `UserDict`'s `data`."""
    will_use(value)
    if _has_mixins(type(value)):
        advance(storage_of(value).born)


def _has_mixins(cls: type) -> bool:
    return not is_library_class(cls) and any(base.__module__.startswith(_MIXINS) for base in cls.__mro__)


def will_compare(value: Any) -> None:
    """Guard what `hash` and `==` read of `value`, or refuse."""
    _Exposure("hashed or compared", _EQUALITY).visit(value)


class _Exposure:
    def __init__(self, use: str, methods: Sequence[str]) -> None:
        self.use, self.methods = use, methods
        self.seen: dict[int, Any] = {}

    def _is_new(self, value: Any) -> bool:
        is_new, self.seen[id(value)] = id(value) not in self.seen, value
        return is_new

    def visit(self, value: Any) -> None:
        if self.methods is _EQUALITY and is_nan(value):  # it matches only itself
            current_environment().are_identical(value, value)
        if is_primitive(value) or not self._is_new(value):
            return
        if self.methods is _EQUALITY and (isinstance(value, Traced) or not has_own_equality(value)):
            current_environment().guard_identity(value)
        elif not isinstance(value, Traced):
            for part in self._parts(value):
                self.visit(part)

    def _parts(self, value: Any) -> Iterable[Any]:
        if parts := container_parts(value):
            return [*parts[0].keys, *parts[1]]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        is_plain = role_of(value) is Role.INSTANCE and all(not is_library_class(c) for c in type(value).__mro__[:-1])
        if not is_plain or type(value).__module__.startswith("tostatic.capture"):
            refuse_if_outer(value, self.use)
            if _has_mixins(type(value)):
                self.guard_methods(type(value))
            return [value.__self__] if inspect.isbuiltin(value) else []
        if is_outer(value) and self.methods is not _EQUALITY:
            refuse_if_outer(value, self.use)
        self.guard_methods(type(value))
        return self._attributes(value)

    def guard_methods(self, cls: type) -> None:
        for name in self.methods:
            self._guard_reads(class_attribute(cls, name), cls)

    def _attributes(self, instance: Any) -> list[Any]:
        """The attribute values of an instance. For an outer one, each must be a guarded constant."""
        if hasattr(instance, "__dict__"):
            list(attributes.load_attribute(instance, "__dict__"))  # which guards that it has no others
        names = attribute_names(instance)
        found = [attributes.load_attribute(instance, name) for name in names]
        for name, value in zip(names, found, strict=True) if is_outer(instance) else ():
            self._require_real(value, getattr(instance, name), name)
        return found

    def _require_real(self, value: Any, real: Any, name: str) -> None:
        if value is real:
            return
        parts, real_parts = container_parts(value), container_parts(real)
        if not (parts and real_parts and len(parts[1]) == len(real_parts[1])):
            cause = f"An object is {self.use} by code that is not converted, and that reads `{name}` unguarded."
            raise UnsupportedError(cause, HOST_CALL, values=(value.value,) if isinstance(value, Traced) else ())
        for part, real_part in zip(parts[1], real_parts[1], strict=True):
            self._require_real(part, real_part, name)

    def _guard_reads(self, fn: Any, cls: type) -> None:
        """Guard what a method names: its globals, its free variables, and attributes of its class or of modules."""
        fn = fn.fget if isinstance(fn, property) else getattr(fn, "__func__", fn)
        if not is_convertible(fn) or is_converted(fn.__code__) or not self._is_new(fn):
            return
        variables.guard_code(fn)
        steps = [step for code in [fn.__code__, *nested_code(fn.__code__)] for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        if not names.isdisjoint(_EFFECTS) or any(step.opname in ("STORE_GLOBAL", "STORE_DEREF") for step in steps):
            raise UnsupportedError(f"`{fn.__qualname__}` would run once, where it is {self.use}.", HOST_CALL)
        read = _variables(fn, {step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
        holders = [cls, *(real for _, _, real in read if inspect.ismodule(real) or inspect.isclass(real))]
        for holder in holders:
            if not is_library(holder.__name__ if inspect.ismodule(holder) else holder.__module__):
                found = functools.partial(inspect.getattr_static, holder, default=MISSING)
                read += [(n, _held(holder, n), found(n)) for n in sorted(names) if found(n) is not MISSING]
        for name, value, real in read:
            self._require_real(value, real, name)
            self._guard_reads(value, cls)
            if not callable(value):
                will_read(value, self.use)


def _variables(fn: FunctionType, names: set[str]) -> list[tuple[str, Any, Any]]:
    """The name, the traced value and the real value of each free variable of `fn`, and of these globals."""
    env, namespace = current_environment(), fn.__globals__
    found = [
        (n, variables.load_global(variables.Globals(namespace), n), namespace[n])
        for n in sorted(names & namespace.keys())
    ]
    for k, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)):
        value = env.resolved(CellVariable(variables.free_variable(fn, k), name, 0).get())
        found.append((name, value, CellVariable(cell, name, 0).get()))
    return found


def _held(holder: Any, name: str) -> Any:
    is_class = inspect.isclass(holder)
    return class_attribute(holder, name) if is_class else attributes.load_attribute(holder, name)
