"""The slots that stand for outer globals, free variables and attributes: how each is read and written back."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MappingProxyType
from typing import Any

from ..boundary.guards import Unread
from ..control.branches import cases
from ..state.journal import Field, Variable
from ..state.trace import current
from ..state.values import MISSING, Conflict, Either, Marker


def _dict_slot(namespace: Mapping[str, Any], name: str, label: str, owner: Any, reach: Callable[[], str]) -> Variable:
    """`reach()` is the expression for `namespace`."""
    outside = current().outside
    guards, is_class = outside.guards, inspect.isclass(owner)

    def first() -> Unread:
        found = f"{reach()}.get({guards.constant(name)}, {guards.constant(MISSING)})"
        return outside.reach(found, label, namespace.get(name, MISSING))

    def store(value: str) -> str:
        return guards.call(
            _write_back, outside.root(owner).variable if is_class else reach(), guards.constant(name), value
        )

    return outside.slot((id(owner if is_class else namespace), name), owner, first, store)


def native_slot(owner: Any, variable: str, name: str, label: str) -> Variable:
    """Of an attribute that is not kept in a `__dict__`."""
    outside = current().outside
    guards = outside.guards

    def first() -> Unread:
        found = guards.call(getattr, variable, guards.constant(name), guards.constant(MISSING))
        return outside.reach(found, label, getattr(owner, name, MISSING))

    return outside.slot(
        (id(owner), name), owner, first, lambda v: guards.call(_write_back, variable, guards.constant(name), v)
    )


def attribute_slot(owner: Any, name: str) -> Variable:
    """Of what an instance, a class or a module itself holds under `name`."""
    path = current().outside.root(owner)
    label = f"{path.label}.{name}"
    if hasattr(owner, "__dict__") and not inspect.ismemberdescriptor(inspect.getattr_static(type(owner), name, None)):
        return _dict_slot(vars(owner), name, label, owner, lambda: f"{path.variable}.__dict__")
    return native_slot(owner, path.variable, name, label)


def _write_back(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder.pop(name, None) if value is MISSING else holder.__setitem__(name, value)
    elif inspect.isclass(holder):
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)
    else:
        Field(holder, name, 0).set(value)


def instance_dict(owner: Any) -> Mapping[str, Any]:
    """`vars` of an outer instance, to read."""
    outside = current().outside
    path, guards = outside.root(owner), outside.guards
    same = f"tuple({path.variable}.__dict__) == {guards.constant(tuple(vars(owner)))}"
    guards.require(same, f"{path.label} has the same attributes")
    added = [key[1] for key, slot in outside.slots.items() if slot.owner is owner and isinstance(key, tuple)]
    values = {name: outside.resolved(attribute_slot(owner, name).get()) for name in [*vars(owner), *added]}
    return MappingProxyType({name: value for name, value in values.items() if value is not MISSING})


def free_variable(function: FunctionType, position: int) -> CellType:
    """The cell that stands for one of an outer function's."""
    outside, real = current().outside, (function.__closure__ or ())[position]
    guards, name = outside.guards, function.__code__.co_freevars[position]
    reached = guards.follow(f"{outside.root(function).variable}.__closure__[{position}]", name, real)
    cell = outside.slot(
        id(real),
        real,
        lambda: outside.reach(guards.call(_contents, reached.variable), name, _contents(real)),
        lambda value: guards.call(_write_back, reached.variable, guards.constant("cell_contents"), value),
    ).cell
    first = outside.real_cells.setdefault(id(cell), reached)
    if first is not reached:
        guards.require(f"{reached.variable} is {first.variable}", f"`{name}` is one variable")
    return cell


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def if_set(value: Any, otherwise: Callable[[], Any], *, peek: bool = False) -> Any:
    """What a slot or variable holds, on the paths where it is set. With `peek`, an outer list or dict stays unread."""
    if peek and isinstance(value, Unread) and not value.is_adopted and type(value.real) in (list, dict):
        return value
    value = current().outside.resolved(value)
    options = value.options if isinstance(value, Either) else [value]
    if any(option is MISSING or isinstance(option, Conflict) for option in options):
        return cases(value, lambda option: otherwise() if option is MISSING else option)
    return value


def read(value: Any, name: str, peek: bool = False) -> Any:
    """A local or free variable that a block may have left unbound."""

    def unbound() -> Any:
        raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")

    return if_set(value, unbound, peek=peek)


class Globals:
    """A module's namespace as converted code sees it: each global is an attribute."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        object.__setattr__(self, "namespace", namespace)

    def __getattribute__(self, name: str) -> Any:
        return load_global(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        current().journal.write(_global_slot(object.__getattribute__(self, "namespace"), name), value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, MISSING)


def _global_slot(namespace: dict[str, Any], name: str) -> Variable:
    return _dict_slot(namespace, name, name, None, lambda: current().outside.guards.constant(namespace))


def load_global(holder: Globals, name: str, *, peek: bool = False) -> Any:
    namespace = object.__getattribute__(holder, "namespace")
    if str(namespace.get("__name__")).startswith("tostatic."):  # our own functions are not rebound
        found = namespace.get(name, getattr(builtins, name, None))
        if callable(found) or inspect.ismodule(found) or isinstance(found, Marker):
            return found

    def builtin() -> Any:
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise NameError(f"name {name!r} is not defined")

    return if_set(_global_slot(namespace, name).get(), builtin, peek=peek)
