"""`copy.copy`, `copy.deepcopy`, and the copies that `dataclasses` makes."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from tostatic_runtime.errors import UnsupportedError

from ..boundary.environment import current_environment
from ..boundary.roles import is_library_class
from ..control.branches import each_case
from ..joining.patterns import ListSegment
from ..prelude import basics
from ..semantics import attributes, calls
from ..semantics.provenance import adopted, refuse_if_outer
from ..semantics.variables import grad_of, tensor_slot
from ..state.aliases import TRACKED_ALIASES
from ..state.arrays import Traced
from ..state.forms import ContainerForm, container_parts
from ..state.storage import attribute_names, new
from ..state.text import Text
from ..state.trace import current
from ..static_callable import StaticForward

_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def replace(instance: Any, changes: Mapping[str, Any]) -> Any:
    names = [field.name for field in dataclasses.fields(instance) if field.init]
    return calls.invoke(basics.replace, instance, names, changes)


def as_dict(instance: Any) -> Any:
    values = {field.name: attributes.load_attribute(instance, field.name) for field in dataclasses.fields(instance)}
    return new({name: _as_plain(v) for name, v in values.items()})


@each_case
def is_dataclass(value: Any) -> bool:
    return not isinstance(value, Text) and dataclasses.is_dataclass(value)


@each_case
def _as_plain(value: Any) -> Any:
    if is_dataclass(value):
        return as_dict(value)
    if parts := container_parts(value):
        return adopted(parts[0].make(list(map(_as_plain, parts[1]))))
    return copy_of(value, {})


@each_case
def copy_of(value: Any, memo: dict[int, Any] | None) -> Any:
    """A shallow copy, or with `memo` a deep one."""
    if memo and id(value) in memo:
        return memo[id(value)]
    if memo and current_environment().holds(value):  # on another call it may be one that has been copied already
        current_environment().identity_matters = True
    if method := calls.special_method(value, "__copy__" if memo is None else "__deepcopy__"):
        return method() if memo is None else method(memo)
    if isinstance(value, Text) or _is_builtin_method(value):
        return value
    made: Any
    if isinstance(value, ListSegment):
        made = ListSegment(value.item, value.length, value.columns, ())
    elif isinstance(value, Traced) and memo is not None:
        made = _with_grad_of(value, copy.deepcopy(value), memo)
    elif not isinstance(value, Traced) and (parts := _parts(value)):
        form, children = parts
        if form.cls is set and memo is None:
            return new(value.copy())  # whose order is not that of a set of its members
        made = form.make(children if memo is None else [x for child in children for x in _deep_copies(child, memo)])
        made = new(made) if form.is_mutable else made
    else:
        refuse_if_outer(value, "copied")
        made = adopted(copy.copy(value) if memo is None else copy.deepcopy(value))
    return made if memo is None else memo.setdefault(id(value), made)


def _is_builtin_method(value: Any) -> bool:
    """Whether it stands for a method of a NumPy value, which Python does not copy."""
    return isinstance(value, MethodType) and isinstance(value.__self__, Traced) and not value.__self__.tracking


def _with_grad_of(original: Traced, made: Traced, memo: dict[int, Any]) -> Traced:
    may_have_one = original.buffer.path or original.buffer in current().made_tensors
    if original.tracking and may_have_one and (grad := grad_of(original)) is not None:
        made.note_made()
        current().journal.write(tensor_slot(made, "_grad"), copy_of(grad, memo))
    return made


def _deep_copies(child: Any, memo: dict[int, Any]) -> list[Any]:
    """Deep copies of a child. A segment whose columns track aliases is copied item by item, to get new identities."""
    if isinstance(child, ListSegment) and TRACKED_ALIASES in current().specialised:
        return list(calls.invoke(basics.mapped, lambda item: copy_of(item, {}), new([child])))
    return [copy_of(child, memo)]


def _parts(value: Any) -> tuple[ContainerForm, Sequence[Any]] | None:
    if is_library_class(type(value)) or isinstance(value, tuple | enum.Enum) or inspect.isclass(value):
        return container_parts(value)
    if hook := next((name for name in _HOOKS if calls.special_method(value, name)), None):
        cure = "give the class a `__copy__` and a `__deepcopy__`, or make the copy outside."
        raise UnsupportedError(f"A {type(value).__name__} is copied through its own `{hook}`.", cure)
    names = list(attributes.load_attribute(value, "__dict__")) if hasattr(value, "__dict__") else attribute_names(value)
    held = {name: attributes.load_attribute(value, name) for name in names}
    if (
        isinstance(forward := held.get("forward"), StaticForward)
        and attributes.load_attribute(forward, "layer") is value
    ):
        del held["forward"]  # the copy runs its class's
    return ContainerForm(type(value), tuple(held)), list(held.values())
