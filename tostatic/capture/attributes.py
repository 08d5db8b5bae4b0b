"""Loads and stores of attributes and globals, as Python resolves them, with a slot for each that is outside."""

from __future__ import annotations

import builtins
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

from tostatic_runtime.eager import Tensor
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Tracking

from .arrays import Traced, eager_type
from .branches import cases
from .draws import GENERATORS, Draw
from .journal import Field, Variable
from .outside import Unread
from .results import Opaque
from .storage import will_write
from .text import Text
from .trace import current
from .values import MISSING, is_primitive

_LIBRARIES = {"numpy", "scipy", "tostatic_runtime", *sys.stdlib_module_names}


def is_library(module_name: str | None) -> bool:
    """Whether code of this module is known to us, and is called as it is or refused, rather than converted."""
    package = (module_name or "").partition(".")[0]
    if package == "tostatic":
        return not (module_name or "").startswith(("tostatic.nn", "tostatic.optim", "tostatic.capture.prelude"))
    # A user's own module may have the name of one of Python's.
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    return (
        package in _LIBRARIES
        and (package not in sys.stdlib_module_names or file.startswith(sys.base_prefix))
        and package != "__main__"
    )


def entry(namespace: Mapping[str, Any], reach: Callable[[], str], name: str, label: str, owner: Any) -> Variable:
    """The slot of one name in the `__dict__` of an outer object. `reach()` is the expression for that dict."""
    outside = current().outside
    guards = outside.guards
    key = id(owner if inspect.isclass(owner) else namespace), name

    def first() -> Unread:
        found = f"{reach()}.get({guards.constant(name)}, {guards.constant(MISSING)})"
        return outside.reach(found, label, namespace.get(name, MISSING))

    holder = (lambda: outside.root(owner).variable) if inspect.isclass(owner) else reach
    return outside.slot(
        key, owner, first, lambda value: guards.call(_write_back, holder(), guards.constant(name), value)
    )


def _write_back(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder.pop(name, None) if value is MISSING else holder.__setitem__(name, value)
    elif inspect.isclass(holder):
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)
    else:
        Field(holder, name, 0).set(value)


def _own_entry(owner: Any, name: str) -> Variable:
    outside = current().outside
    path, guards = outside.root(owner), outside.guards
    label = f"{path.label}.{name}"
    if not inspect.ismemberdescriptor(inspect.getattr_static(type(owner), name, None)) and hasattr(owner, "__dict__"):
        return entry(vars(owner), lambda: f"{path.variable}.__dict__", name, label, owner)
    return native_entry(owner, path.variable, name, label)


def native_entry(owner: Any, variable: str, name: str, label: str) -> Variable:
    """The slot of an attribute that is not kept in a `__dict__`."""
    outside = current().outside
    guards = outside.guards

    def first() -> Unread:
        found = guards.call(getattr, variable, guards.constant(name), guards.constant(MISSING))
        return outside.reach(found, label, getattr(owner, name, MISSING))

    return outside.slot(
        (id(owner), name), owner, first, lambda v: guards.call(_write_back, variable, guards.constant(name), v)
    )


def free_variable(function: FunctionType, position: int) -> CellType:
    """The cell that stands for one of an outer function's."""
    outside, real = current().outside, (function.__closure__ or ())[position]
    guards, name = outside.guards, function.__code__.co_freevars[position]
    reached = guards.follow(f"{outside.root(function).variable}.__closure__[{position}]", name, real)
    if (slot := outside.slots.get(id(real))) is not None:
        first = outside.root_cells[id(slot.cell.cell)]
        guards.require(f"{reached.variable} is {first.variable}", f"`{name}` is one variable")
        return slot.cell.cell
    variable = outside.slot(
        id(real),
        real,
        lambda: outside.reach(guards.call(_contents, reached.variable), name, _contents(real)),
        lambda value: guards.call(_write_back, reached.variable, guards.constant("cell_contents"), value),
    )
    outside.root_cells[id(variable.cell)] = reached
    return variable.cell


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Globals:
    """A module's namespace as converted code sees it: each global is an attribute."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        object.__setattr__(self, "namespace", namespace)

    def __getattribute__(self, name: str) -> Any:
        return load_global(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        current().journal.write(_global_entry(self, name), value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, MISSING)


def _namespace(holder: Globals) -> dict[str, Any]:
    return object.__getattribute__(holder, "namespace")  # type: ignore[no-any-return]


def _global_entry(holder: Globals, name: str) -> Variable:
    namespace = _namespace(holder)
    return entry(namespace, lambda: current().outside.guards.constant(namespace), name, name, None)


def load_global(holder: Globals, name: str, *, peek: bool = False) -> Any:
    namespace = _namespace(holder)
    if str(namespace.get("__name__")).startswith("tostatic."):  # our own functions are not rebound
        found = namespace.get(name, getattr(builtins, name, None))
        if callable(found) or inspect.ismodule(found):
            return found

    def otherwise() -> Any:
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise NameError(f"name {name!r} is not defined")

    return _bound(_global_entry(holder, name).get(), otherwise, peek)


def _bound(value: Any, otherwise: Callable[[], Any], peek: bool = False) -> Any:
    """`value`, on the paths where it is set."""
    if peek and isinstance(value, Unread) and not value.is_adopted and type(value.real) in (list, dict):
        return value
    value = current().outside.resolved(value)
    options = getattr(value, "options", ()) if type(value).__name__ == "Either" else ()
    if value is MISSING or any(option is MISSING for option in options) or type(value).__name__ == "Conflict":
        return cases(value, lambda option: otherwise() if option is MISSING else option)
    return value


def read_variable(value: Any) -> Any:
    """A local or free variable that a block may have left unbound."""

    def unbound() -> Any:
        raise UnboundLocalError("cannot access a local variable where it is not associated with a value")

    return _bound(value, unbound)


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    """What the class or a base defines, before any binding. With `after`, only later bases are searched."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    outside = current().outside
    for base in bases:
        written = outside.slots.get((id(base), name))
        if name in vars(base) or written:
            is_fixed = is_library(base.__module__) or (
                base.__module__.startswith("tostatic.") and callable(vars(base).get(name))
            )
            found = vars(base)[name] if is_fixed else outside.resolved(_own_entry(base, name).get())
            if found is not MISSING:
                return found
    return MISSING


def _bind(found: Any, instance: Any, cls: type) -> Any:
    from .calls import invoke, special_method

    if isinstance(found, FunctionType):
        return found if instance is None else MethodType(found, instance)
    if isinstance(found, staticmethod | classmethod):
        return found.__func__ if isinstance(found, staticmethod) else MethodType(found.__func__, cls)
    if isinstance(found, property) and instance is not None and found.fget:
        return invoke(found.fget, instance)
    if type(found).__name__ == "cached_property" and instance is not None:
        store_attribute(instance, found.attrname, value := invoke(found.func, instance))
        return value
    if get := special_method(found, "__get__"):
        return get(instance, cls)
    return found.__get__(instance, cls) if hasattr(type(found), "__get__") else found


def load_attribute(owner: Any, name: str, *, peek: bool = False) -> Any:
    return cases(owner, lambda each: _load(each, name, peek))


def _load(owner: Any, name: str, peek: bool) -> Any:
    outside = current().outside
    if isinstance(owner, Traced):
        return _array_attribute(owner, name)
    if isinstance(owner, (Opaque, *GENERATORS)) and inspect.isroutine(
        getattr(getattr(owner, "cls", type(owner)), name, None)
    ):
        return Draw(owner, name)
    if isinstance(owner, super):
        return _from_super(owner, name)
    if isinstance(owner, Text):
        return getattr(str(owner), name)
    if inspect.ismodule(owner):
        return _module_attribute(owner, name, peek)
    if inspect.isclass(owner):
        found = MISSING if is_library(owner.__module__) or name in vars(type) else class_attribute(owner, name)
        return getattr(owner, name) if found is MISSING else _bind(found, None, owner)
    is_outer = outside.holds(owner) and id(owner) not in current().storages and not isinstance(owner, tuple)
    if name == "__dict__" and is_outer:
        return instance_dict(owner)
    if is_library(type(owner).__module__) and not is_outer or name == "__class__":
        return _bound(getattr(owner, name), lambda: getattr(object(), name))
    return _instance_attribute(owner, name, is_outer, peek)


def _instance_attribute(owner: Any, name: str, is_outer: bool, peek: bool) -> Any:
    cls = type(owner)
    in_class = class_attribute(cls, name)

    def from_class() -> Any:
        from .calls import special_method

        if in_class is not MISSING and not inspect.ismemberdescriptor(in_class):
            return _bind(in_class, owner, cls)
        if fallback := special_method(owner, "__getattr__"):
            return fallback(name)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")

    is_native = (
        hasattr(type(in_class), "__set__")
        and is_library(type(in_class).__module__)
        and not isinstance(in_class, property)
    )
    if is_native and is_outer:
        path = current().outside.root(owner)
        return _bound(native_entry(owner, path.variable, name, f"{path.label}.{name}").get(), from_class, peek)
    if is_native:
        return _bound(getattr(owner, name, MISSING), from_class)
    if hasattr(type(in_class), "__set__") or not hasattr(owner, "__dict__"):
        return from_class()
    return _bound(_own_entry(owner, name).get() if is_outer else vars(owner).get(name, MISSING), from_class, peek)


def instance_dict(owner: Any) -> Mapping[str, Any]:
    """`vars` of an outer instance, to read."""
    outside = current().outside
    path, guards = outside.root(owner), outside.guards
    guards.require(
        f"tuple({path.variable}.__dict__) == {guards.constant(tuple(vars(owner)))}",
        f"{path.label} has the same attributes",
    )
    added = [key[1] for key, slot in outside.slots.items() if slot.owner is owner and isinstance(key, tuple)]
    values = {name: outside.resolved(_own_entry(owner, name).get()) for name in [*vars(owner), *added]}
    return MappingProxyType({name: value for name, value in values.items() if value is not MISSING})


def _from_super(owner: Any, name: str) -> Any:
    instance, cls = owner.__self__, owner.__self_class__
    found = class_attribute(cls, name, after=owner.__thisclass__)
    return getattr(owner, name) if found is MISSING else _bind(found, None if instance is cls else instance, cls)


def _module_attribute(module: Any, name: str, peek: bool) -> Any:
    if is_library(module.__name__):
        found = getattr(module, name)
        if callable(found) or inspect.ismodule(found) or (is_primitive(found) and module.__name__ != "sys"):
            return found
    return _bound(_own_entry(module, name).get(), lambda: getattr(module, name), peek)


def _array_attribute(array: Traced, name: str) -> Any:
    from . import gradients

    cls = eager_type(array)
    if not hasattr(cls, name):
        if issubclass(cls, Tensor) and array.buffer.path and not array.steps:
            return _bound(gradients.tensor_entry(array, name).get(), lambda: getattr(Tensor, name))
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if name == "__class__":
        return cls
    if name in gradients.TENSOR_ATTRIBUTES:
        return gradients.TENSOR_ATTRIBUTES[name](array)
    if name == "tolist":
        return lambda: _to_list(array)
    if not hasattr(Traced, name):
        raise UnsupportedError(f"`.{name}` of a {cls.__name__} cannot be converted.", "use it inside `ts.host_call`.")
    return getattr(array, name)


def _to_list(array: Traced) -> Any:
    from .iteration import Generator, for_, list_of

    if not array.ndim:
        return array.item()
    return list_of(Generator(lambda rows, emit: for_(rows, lambda row: emit(_to_list(row))), array))


def store_attribute(owner: Any, name: str, value: Any) -> None:
    """MISSING deletes it."""
    cases(owner, lambda each: _store(each, name, value))


def _store(owner: Any, name: str, value: Any) -> None:
    from . import gradients
    from .calls import invoke, special_method

    if isinstance(owner, Traced):
        if name in ("flat", "real", "imag"):
            return setattr(owner, name, value)
        if owner.tracking is Tracking.PLAIN or owner.kind is Kind.WEAK:
            raise UnsupportedError(
                f"An array's `.{name}` cannot be set in a converted function.", "use `reshape` or `astype`."
            )
        return gradients.set_tensor_attribute(owner, name, value)
    in_class = MISSING if inspect.isclass(owner) else class_attribute(type(owner), name)
    if custom := special_method(owner, "__delattr__" if value is MISSING else "__setattr__"):
        custom(*([name] if value is MISSING else [name, value]))
    elif isinstance(in_class, property) and (accessor := in_class.fdel if value is MISSING else in_class.fset):
        invoke(accessor, *([owner] if value is MISSING else [owner, value]))
    elif setter := special_method(in_class, "__set__"):
        setter(owner, value)
    elif isinstance(in_class, property):
        raise AttributeError(f"property {name!r} of {type(owner).__name__!r} object has no setter")
    else:
        store_plainly(owner, name, value)


def store_plainly(owner: Any, name: str, value: Any) -> None:
    """As `object.__setattr__` does."""
    trace = current()
    is_outer = trace.outside.holds(owner) and id(owner) not in trace.storages
    if is_outer or inspect.isclass(owner) or inspect.ismodule(owner):
        trace.journal.write(_own_entry(owner, name), value)
    else:
        will_write(owner, name)
        Field(owner, name, 0).set(value)
