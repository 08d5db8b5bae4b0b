"""`copy.copy`, `copy.deepcopy`, and the copies that `dataclasses` makes."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
import operator
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from tostatic_runtime.errors import UnsupportedError

from ..boundary.environment import current_environment
from ..boundary.roles import exact_value, is_library_class
from ..control.branches import each_case
from ..joining.patterns import ListSegment
from ..prelude import basics
from ..semantics import attributes, calls
from ..semantics.provenance import adopted, refuse_if_outer
from ..semantics.variables import InstanceDict, grad_of, tensor_slot
from ..state.aliases import TRACKED_ALIASES
from ..state.arrays import Traced
from ..state.forms import ContainerForm, container_parts
from ..state.journal import CONTAINERS
from ..state.storage import attribute_names, new
from ..state.text import Text
from ..state.trace import current
from ..static_callable import StaticForward

_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def replace(instance: Any, changes: Mapping[str, Any]) -> Any:
    names = [field.name for field in dataclasses.fields(instance) if field.init]
    return calls.invoke(basics.replace, instance, names, changes)


def as_plain(instance: Any, factory: Any, function: str) -> Any:
    """`dataclasses.asdict` or `astuple`, by the name in `function`."""

    @each_case
    def plain(value: Any) -> Any:
        if is_dataclass(value) and not inspect.isclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            pairs = [(name, plain(attributes.load_attribute(value, name))) for name in names]
            return calls.invoke(factory, new(pairs if function == "asdict" else [item for _, item in pairs]))
        if parts := container_parts(value):
            return adopted(parts[0].make(list(map(plain, parts[1]))))
        return copy_of(value, {})

    if not is_dataclass(instance):
        raise TypeError(f"{function}() should be called on dataclass instances")
    return plain(instance)


@each_case
def is_dataclass(value: Any) -> bool:
    return not isinstance(value, Text) and dataclasses.is_dataclass(value)


def deep_copy(value: Any, memo: Any) -> Any:
    """`copy.deepcopy`. The code may pass on the memo that a `__deepcopy__` got, so that shared parts stay shared."""
    if memo is not None and (current_environment().holds(memo) or (memo and id(memo) not in memo)):
        raise UnsupportedError("`deepcopy` is given a memo of your own.", "leave it out, and put shared parts back.")
    return copy_of(value, {} if memo is None else memo)


@each_case
def copy_of(value: Any, memo: dict[int, Any] | None) -> Any:
    """A shallow copy, or with `memo` a deep one."""
    if memo and id(value) in memo:
        return memo[id(value)]
    if memo and current_environment().holds(value):  # on another call it may be one that has been copied already
        current_environment().identity_matters = True
    if memo is not None:
        memo.setdefault(id(memo), []).append(value)  # kept alive, or another object could get its id
    if method := calls.special_method(value, "__copy__" if memo is None else "__deepcopy__"):
        made = method() if memo is None else method(memo)
    else:
        made = _copy(value, memo)
    if memo is not None:
        memo[id(value)] = made
    return made


def _copy(value: Any, memo: dict[int, Any] | None) -> Any:
    if isinstance(value, Text) or _is_builtin_method(value) or (type(value) is tuple and memo is None):
        return value
    if isinstance(value, ListSegment):
        return ListSegment(value.item, value.length, value.columns, ())
    if isinstance(value, Traced) and memo is not None:
        return _with_grad_of(value, copy.deepcopy(value), memo)
    if isinstance(value, InstanceDict):
        return value.copy() if memo is None else copy_of(value.copy(), memo)
    if isinstance(value, MethodType) and memo is not None:
        return MethodType(value.__func__, copy_of(value.__self__, memo))
    if isinstance(value, Traced) or not (parts := _parts(value)):
        refuse_if_outer(value, "copied")
        return adopted(copy.copy(value) if memo is None else copy.deepcopy(value))
    form, children = parts
    if memo is not None:
        return _deep_copy_of_parts(value, form, children, memo)
    made = value.copy() if form.cls is set else form.make(children)  # a set of its members has another order
    return new(made) if form.is_mutable else made


def _deep_copy_of_parts(value: Any, form: ContainerForm, children: Sequence[Any], memo: dict[int, Any]) -> Any:
    if form.is_mutable and not isinstance(value, CONTAINERS):  # made first, since its parts may lead back to it
        made = memo[id(value)] = new(ContainerForm(form.cls).make([]))
        for name, child in zip(form.keys, children, strict=True):
            attributes.store_plainly(made, name, copy_of(child, memo))
        return made
    keys = tuple(key if exact_value(key) else copy_of(key, memo) for key in form.keys)
    copies = [x for child in children for x in _deep_copies(child, memo)]
    if form.cls is tuple and len(copies) == len(children) and all(map(operator.is_, copies, children)):
        return value
    made = dataclasses.replace(form, keys=keys).make(copies)
    return new(made) if form.is_mutable else made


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
    if isinstance(value, (*CONTAINERS, int, float, complex, str, bytes)):
        base = next(cls.__name__ for cls in type(value).__mro__ if is_library_class(cls))
        cause = f"A {type(value).__name__} is copied, which subclasses `{base}`."
        raise UnsupportedError(cause, f"copy a plain `{base}` of it, or make the copy outside.")
    names = list(attributes.load_attribute(value, "__dict__")) if hasattr(value, "__dict__") else []
    names += [name for name in attribute_names(value) if name not in getattr(value, "__dict__", ())]
    held = {name: attributes.load_attribute(value, name) for name in names}
    if (
        isinstance(forward := held.get("forward"), StaticForward)
        and attributes.load_attribute(forward, "layer") is value
    ):
        del held["forward"]  # the copy runs its class's
    return ContainerForm(type(value), tuple(held)), list(held.values())
