"""Provenance: whether an object is the user's, a library's, made by this trace, or an outer one that needs guards."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import MappingView
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind
from tostatic_runtime.ops.primitives.purity import HOST_CALL

from ..boundary.environment import current_environment, environment_of
from ..boundary.roles import MEMOISED, Role, is_library_class, is_library_function, role_of
from ..state.arrays import Traced, TracedBuffer, layouts_of
from ..state.forms import PLAIN_CONTAINERS, container_parts, parts_of
from ..state.storage import Borrowed, new, storage_of
from ..state.trace import current
from ..state.values import BEFORE_TRACING, has_own_equality, is_primitive, next_serial

# Library code that calls the user's, or reads state that the user can change, and must be converted to see that.
_CONVERTED_MODULES = ("contextlib", "tostatic_runtime.eager.mode")
_CONVERTED_METHODS = re.compile(
    r"Loaded(Model|Layer)\.(\w*parameters|state_dict|train\w*|eval|_inherit_mode|_walk|__getattr__|_was_sublayer)"
)


def is_convertible(fn: Any) -> bool:
    if not isinstance(fn, FunctionType) or _is_written_by_dataclass(fn):
        return False
    is_exception = fn.__globals__.get("__name__") in _CONVERTED_MODULES or _CONVERTED_METHODS.fullmatch(fn.__qualname__)
    return bool(is_exception) or not is_library_function(fn)


def _is_written_by_dataclass(fn: FunctionType) -> bool:
    code = getattr(inspect.unwrap(fn), "__code__", fn.__code__)
    return code.co_filename == "<string>" and code.co_qualname.startswith("__create_fn__")


def module_of(fn: Any) -> str:
    """The top-level package that a library's function, method or callable object belongs to."""
    owner = getattr(fn, "__self__", None)
    named = fn if owner is None or inspect.ismodule(owner) or hasattr(fn, "__objclass__") else owner
    module = getattr(named, "__module__", None) or getattr(named, "__objclass__", type(named)).__module__
    return "__main__" if module == "__main__" else str(module).partition(".")[0].lstrip("_")


def is_outer(value: Any) -> bool:
    """Whether it is the very object that exists outside the function, rather than a stand-in for one."""
    trace = current()
    return (
        environment_of(trace).holds(value)
        and id(value) not in trace.storages
        and not isinstance(value, tuple | slice | Traced)
    )


def is_outer_data(value: Any) -> bool:
    return is_outer(value) and role_of(value) in (Role.INSTANCE, Role.OPAQUE)


def refuse_if_outer(value: Any, use: str) -> None:
    """Refuse to hand an outer object to unconverted code, which would read it without guards."""
    if is_outer_data(value):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.").removeprefix("__main__.")
        subject = f"`{current_environment().root(value).label}`, a {kind},"
        cure = "make it an ndarray first, with `np.asarray`." if hasattr(type(value), "__array__") else HOST_CALL
        raise UnsupportedError(f"{subject} is {use}, and what that reads of it cannot be guarded.", cure)


def adopted(result: Any) -> Any:
    """Bring a result of unconverted code into the trace: arrays become traced, and new objects are registered."""
    trace = current()
    if type(result) is np.ndarray and result.dtype.kind in "biufc":
        return Traced(TracedBuffer(trace.lift(result), layouts=layouts_of(result)))
    if (
        is_primitive(result)
        or isinstance(result, Traced)
        or id(result) in trace.storages
        or environment_of(trace).holds(result)
    ):
        return result
    if parts := container_parts(result):
        form, children = parts
        inner = list(map(adopted, children))
        if any(a is not b for a, b in zip(inner, children, strict=True)):
            result = form.make(inner)
        return new(result) if type(result) in PLAIN_CONTAINERS else result
    if role_of(result) is Role.INSTANCE:
        new(result)
    elif has_hidden_state(result):
        trace.births.setdefault(id(result), (next_serial(), result))
    return result


def borrowed(value: Any, owner: str) -> Any:
    """Mark the arrays and containers in `value` as copies of `owner`'s, which may be read but not written or kept."""
    trace, parts = current(), None if current_environment().holds(value) else parts_of(value)
    for child in parts[1] if parts else ():
        borrowed(child, owner)
    is_array = isinstance(value, Traced) and value.kind is Kind.ARRAY and not value.buffer.path
    if is_array or (parts and parts[0].is_mutable):
        storage = value.buffer if is_array else storage_of(value)
        storage.roots |= {Borrowed(owner)}
        trace.sharing.append(storage)
    return value


def has_hidden_state(value: Any) -> bool:
    """Whether it is a library's object that may change where the journal cannot see, as an iterator does."""
    if hasattr(value, "__next__") or isinstance(value, MEMOISED | np.ndarray):
        return True
    is_inert = type(value).__module__.startswith(("tostatic", "re", "typing", "dataclasses", "types"))
    is_known = isinstance(value, BaseException | MappingView | MappingProxyType)
    return not (is_inert or is_known) and role_of(value) is Role.OPAQUE


def advance(born: int) -> None:
    """Note an irreversible change to an object that was made at `born`. Inside a younger staged block it is refused."""
    for transaction in reversed(current().transactions):
        if born < transaction.start:
            if transaction.staged:
                raise UnsupportedError(
                    "An iterator or a library's container is used in a branch or a loop that it was not made in.",
                    "make it a list, a dict or an array first.",
                )
            transaction.irreversible = True


def will_use(value: Any) -> None:
    """Call before code that is not converted gets hold of `value`."""
    if has_hidden_state(value):
        advance(getattr(value, "born", None) or current().births.get(id(value), (BEFORE_TRACING,))[0])


def holds_instance(value: Any) -> bool:
    """Whether comparing it would run the user's own `__eq__`."""
    if parts := container_parts(value):
        return any(map(holds_instance, parts[1]))
    return not is_library_class(type(value)) and has_own_equality(value) and not isinstance(value, enum.Enum)
