"""Outer variables: globals, free variables and attributes.

Each has a slot that is read, journalled and written back.
"""

from __future__ import annotations

import builtins
import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Self

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.signature import Path
from tostatic_runtime.signature.guards import EQUALS, IS

from ..boundary.environment import current_environment
from ..boundary.guards import Unread
from ..boundary.roles import Role, is_library, role_of
from ..control.branches import cases
from ..state.arrays import Traced
from ..state.journal import CellVariable, Field
from ..state.storage import new
from ..state.trace import current
from ..state.values import MISSING, Marker, Poison, TaggedUnion, TensorUse


@dataclass(frozen=True)
class WriteBack:
    """The store of a slot's final value: to a namespace, a class, an instance or a cell."""

    name: str
    label: str

    def __call__(self, holder: Any, value: Any) -> None:
        if type(holder) is dict:
            holder.pop(self.name, None) if value is MISSING else holder.__setitem__(self.name, value)
        elif inspect.isclass(holder):
            delattr(holder, self.name) if value is MISSING else setattr(holder, self.name, value)
        else:
            Field(holder, self.name, 0).set(value)


def load_slot(slot: CellVariable) -> Any:
    current_environment().accesses.read_slot(slot)
    return slot.get()


def store_slot(slot: CellVariable, value: Any) -> None:
    current().journal.write(slot, value)
    current_environment().note_store(slot, value)
    current_environment().accesses.write_slot(slot)


def _dict_slot(namespace: Mapping[str, Any], path: Path, name: str, label: str, owner: Any) -> CellVariable:
    """The slot of one item of `namespace`, which `path` leads to."""
    env, is_class = current_environment(), inspect.isclass(owner)
    first = env.reach("lookup", (name, MISSING), path, label=label, found=namespace.get(name, MISSING))
    key, holder = (id(owner if is_class else namespace), name), env.root(owner) if is_class else path
    return env.slot(key, owner, first, holder, WriteBack(name, label))


def native_slot(owner: Any, path: Path, name: str, label: str) -> CellVariable:
    """The slot of an attribute that is not kept in a `__dict__`."""
    env = current_environment()
    operands = path, *(env.guards.follow("object", x, label=label) for x in (name, MISSING))
    first = env.reach("call", getattr, *operands, label=label, found=getattr(owner, name, MISSING))
    return env.slot((id(owner), name), owner, first, path, WriteBack(name, label))


def attribute_slot(owner: Any, name: str) -> CellVariable:
    """The slot of an attribute that an instance, a class or a module itself holds."""
    env = current_environment()
    path = env.root(owner)
    label = f"{path.label}.{name}"
    if hasattr(owner, "__dict__") and not inspect.ismemberdescriptor(inspect.getattr_static(type(owner), name, None)):
        return _dict_slot(vars(owner), env.namespace_of(owner), name, label, owner)
    return native_slot(owner, path, name, label)


def module_attribute(module: Any, name: str, otherwise: Callable[[], Any], *, peek: bool = False) -> Any:
    env, found = current_environment(), vars(module).get(name, MISSING)
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and found is not MISSING
    is_code = is_plain and is_library(module.__name__) and role_of(found) in (Role.VALUE, Role.SINGLETON, Role.ROUTINE)
    if is_code and (id(vars(module)), name) not in env.slots:  # `module.name` is the quickest test that Python has
        path = env.guards.attribute(env.guards.follow("object", module, label=module.__name__), name)
        env.guards.require(IS, path, expected=found, says=f"{module.__name__} is not patched")
        if type(found).__module__.startswith("scipy.stats"):  # a distribution, whose methods may be patched too
            env.root(found)
        return found
    return if_set(load_slot(attribute_slot(module, name)), otherwise, peek=peek)


class InstanceDict(MutableMapping[str, Any]):
    """`vars` of an outer instance or class, whose items are its slots."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        def absent() -> None:
            raise KeyError(name)

        return if_set(load_slot(self._slot(name)), absent)

    def __setitem__(self, name: str, value: Any) -> None:
        if inspect.isclass(self.owner):
            raise TypeError("'mappingproxy' object does not support item assignment")
        store_slot(self._slot(name), value)

    def __delitem__(self, name: str) -> None:
        self[name]
        self[name] = MISSING

    def __iter__(self) -> Iterator[str]:
        env, real = current_environment(), vars(self.owner)
        keys = env.guards.follow("keys", None, env.namespace_of(self.owner))
        says = f"{env.root(self.owner).label} has the same attributes"
        env.guards.require(EQUALS, keys, expected=tuple(real), says=says)
        env.accesses.read_names(keys)
        own = (slot for slot in env.slots_as_bound() if slot.owner is self.owner)
        slots = {slot.write.name: slot for slot in own if isinstance(slot.write, WriteBack)}
        moved = {name for name, slot in slots.items() if slot.has_moved and slot.was_deleted.get()}
        held = {name: self._held(name) for name in [*(name for name in real if name not in moved), *slots]}
        require_known_names(held)
        return iter([name for name, value in held.items() if value is not MISSING])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        raise UnsupportedError("The `__dict__` of an outer object is made into text.", "take a `dict` of it first.")

    def copy(self) -> dict[str, Any]:
        return new(dict(self))  # type: ignore[no-any-return]

    def popitem(self) -> tuple[str, Any]:
        if not (names := list(self)):
            raise KeyError("popitem(): dictionary is empty")
        return names[-1], self.pop(names[-1])

    def __or__(self, other: Any) -> Any:
        return dict(self) | (dict(other) if isinstance(other, InstanceDict) else other)

    def __ror__(self, other: Any) -> Any:
        return other | dict(self)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def _held(self, name: str) -> Any:
        return current_environment().resolved(load_slot(self._slot(name)))

    def _slot(self, name: str) -> CellVariable:
        env = current_environment()
        label = f"{env.root(self.owner).label}.{name}"
        return _dict_slot(vars(self.owner), env.namespace_of(self.owner), name, label, self.owner)


def require_known_names(attributes: Mapping[str, Any]) -> None:
    """Refuse to list an object's attributes if it has one of them on some paths only."""
    for name, value in attributes.items():
        if isinstance(value, TaggedUnion) and any(option is MISSING for option in value.options):
            cause = f"`vars` is taken of an object that has the attribute `{name}` on some paths only."
            raise UnsupportedError(cause, "set it on every path, or test for it with `hasattr`.", values=(value.which,))


def free_variable(function: FunctionType, position: int) -> CellType:
    """The slot's cell for a free variable of an outer function."""
    env, real = current_environment(), (function.__closure__ or ())[position]
    guards, name = env.guards, function.__code__.co_freevars[position]
    reached = guards.follow("item", position, guards.attribute(env.root(function), "__closure__"), label=name)
    first = env.reach("call", _contents, reached, label=name, found=_contents(real))
    cell = env.slot(id(real), real, first, reached, WriteBack("cell_contents", name)).cell
    env.guard_same(reached, env.real_cells.setdefault(id(cell), reached))
    return cell


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def if_set(value: Any, otherwise: Callable[[], Any], *, peek: bool = False) -> Any:
    """`value` where it is bound, else `otherwise()`. With `peek`, an outer list or dict stays unread."""
    if peek and isinstance(value, Unread) and not value.is_adopted and type(value.real) in (list, dict):
        return value
    value = current_environment().resolved(value)
    options = value.options if isinstance(value, TaggedUnion) else [value]
    if any(option is MISSING or isinstance(option, Poison) for option in options):
        return cases(value, lambda option: otherwise() if option is MISSING else option)
    return value


def read(value: Any, name: str, peek: bool = False) -> Any:
    """Read a local variable that a block may have left unbound."""
    return _read(value, name, peek, UnboundLocalError, "local variable {!r} where it is not associated with a value")


def read_free(value: Any, name: str, peek: bool = False) -> Any:
    """The same for a variable of an enclosing function."""
    what = "free variable {!r} where it is not associated with a value in enclosing scope"
    return _read(value, name, peek, NameError, what)


def _read(value: Any, name: str, peek: bool, error: type[NameError], what: str) -> Any:
    def unbound() -> Any:
        raise error(f"cannot access {what.format(name)}")

    current_environment().accesses.read_variable(name)
    return if_set(value, unbound, peek=peek)


class Globals:
    """A module's namespace as converted code sees it: each global is an attribute."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        object.__setattr__(self, "namespace", namespace)

    def __getattribute__(self, name: str) -> Any:
        return load_global(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        store_slot(_global_slot(object.__getattribute__(self, "namespace"), name), value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, MISSING)


def _global_slot(namespace: dict[str, Any], name: str) -> CellVariable:
    return _dict_slot(
        namespace, current_environment().guards.follow("object", namespace, label="globals"), name, name, None
    )


def local_id(value: Any) -> int:
    """`id` for our own code, which only tells objects apart with it. Any instances then share a program."""
    current_environment().identity_matters = True
    return id(value)


def load_global(holder: Globals, name: str, *, peek: bool = False) -> Any:
    namespace = object.__getattribute__(holder, "namespace")
    if str(namespace.get("__name__")).startswith("tostatic."):  # our own functions are not rebound
        found = namespace.get(name, local_id if name == "id" else getattr(builtins, name, None))
        if callable(found) or inspect.ismodule(found) or isinstance(found, Marker):
            return found

    def builtin() -> Any:
        if hasattr(builtins, name):
            return module_attribute(builtins, name, lambda: getattr(builtins, name))
        raise NameError(f"name {name!r} is not defined")

    return if_set(load_slot(_global_slot(namespace, name)), builtin, peek=peek)


def tensor_slot(tensor: Traced, name: str) -> CellVariable:
    """The slot of a Tensor's `._grad`, or of an attribute of the user's."""
    buffer = tensor.buffer
    if buffer.path and not tensor.steps:
        example = current_environment().inputs.example_of(buffer)
        return native_slot(example, buffer.path, name, f"{buffer.path.label}.{name.lstrip('_')}")
    if name != "_grad" or tensor.steps or (len(buffer.roots) > 1 and buffer not in current().made_tensors):
        raise UnsupportedError(
            f"`.{name.lstrip('_')}` of this Tensor cannot be used here.", "use it on the leaf itself."
        )
    tensor.note_use(TensorUse.ASKS_LEAF)
    buffer.grad = buffer.grad or CellType(None)
    return CellVariable(buffer.grad, ".grad", buffer.born)


def grad_of(tensor: Traced) -> Any:
    """A Tensor's `.grad`. A view has none."""
    return None if tensor.steps else if_set(load_slot(tensor_slot(tensor, "_grad")), lambda: None)


def guard_code(fn: FunctionType) -> None:
    """Guard a function by its code and not its identity, so that a new lambda on each call causes no recapture."""
    env = current_environment()
    path, guards = env.root(fn), env.guards
    for part in ("__code__",) if path.is_fixed else ("__code__", "__globals__"):
        says = f"{path.label} is the function {fn.__qualname__}"
        guards.require(IS, guards.attribute(path, part), expected=getattr(fn, part), says=says)
