"""The captured environment: all that a function reads from outside itself becomes an input or a guard.

The real objects are never written to while tracing. A container gets a shadow, and a global, a free variable or an
attribute gets a slot; what changed in these is written back after each call.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, MethodType, MethodWrapperType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tostatic_runtime.devices import device_holding
from tostatic_runtime.distributed.shards import NOT_CONVERTED
from tostatic_runtime.distributed.tensor import DistributedTensor
from tostatic_runtime.eager import Tensor
from tostatic_runtime.errors import AliasError, UnsupportedError
from tostatic_runtime.signature import Path, Store, Tree
from tostatic_runtime.signature import guards as tests
from tostatic_runtime.signature.overlap import data_of
from tostatic_runtime.signature.trees import outer

from ...spec import InputSpec
from ..state.arrays import Traced, TracedBuffer
from ..state.forms import PLAIN_CONTAINERS
from ..state.journal import CellVariable
from ..state.trace import Trace, current
from ..state.values import BEFORE_TRACING, MISSING, SHARED_INTS, Poison, identity, next_serial
from .accesses import AccessLog
from .guards import Guards, Unread
from .hints import Hints
from .inputs import Inputs
from .roles import Role, exact_value, is_library_class, role_of
from .shadows import Shadows

if TYPE_CHECKING:
    from .results import Describer

_SAME_VALUE = tests.Test(
    "same_value", "{0} is {expected}[0] or {exact}({0}) == {expected}[1]", tests.InFile.IMPLIED, {"exact": exact_value}
)
_IDENTICAL = tests.Test("identical", "({0} is {1}) is {expected}")
_LACKS = tests.Test("lacks", "{0}.isdisjoint({expected})")
_STILL_IS = tests.Test("still_is", "{0} is {expected}()")


@dataclass(frozen=True)
class Slot:
    """An outer variable or attribute. `write(holder, value)` sets it."""

    cell: CellVariable
    first: Unread
    holder: Path
    write: Callable[[Any, Any], None]
    owner: Any
    was_deleted: CellVariable  # a flag, since a name that is bound again goes to the end of its namespace

    @property
    def has_changed(self) -> bool:
        value = self.cell.get()
        is_same = value is self.first or (self.first.is_adopted and value is self.first.adopted)
        return not is_same or self.has_moved

    @property
    def has_moved(self) -> bool:
        """Whether, on some path, it may have been deleted and then bound again."""
        return self.was_deleted.get() is not False and self.cell.get() is not MISSING

    def removal(self, describer: Describer) -> Store:
        """The store that deletes the real attribute, on the paths where the code did."""
        happened = describer.describe(self.was_deleted.get())
        return Store(outer(self.holder), describer.describe(MISSING), happened, self.write)

    def store(self, describer: Describer, happened: Tree) -> Store:
        """The store that gives the real variable or attribute this one's value."""
        return Store(outer(self.holder), describer.describe(self.cell.get()), happened, self.write)


class Environment:
    def __init__(self, trace: Trace, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self.trace, self.hints, self.guards = trace, hints, Guards()
        self.inputs = Inputs(trace, self.guards, hints, specs)
        self.slots: dict[Hashable, Slot] = {}
        self.bound_at: dict[Hashable, int] = {}  # by the key of a slot's cell: the serial of the write that bound it
        self.shadows = Shadows(self)
        self.accesses = AccessLog(self)
        self.identity_matters = False
        self.memoised: dict[Hashable, Any] = {}  # the answers of caches that each call asks before it runs
        self.caches_on_host: set[int] = set()  # the ids of the caches that the program asks as it runs
        self.remade: dict[
            int, tuple[Path, Any]
        ] = {}  # by id: each outer method bound again or record copied, with its path
        self.memoised_uses: list[Hashable] = []  # their keys, each time that the code is sure to use one
        self.local_ids: dict[int, Any] = {}  # what `id` gave for objects that are others on each call, kept alive
        self.assigned_namespaces: dict[int, Any] = {}  # by id, the dicts that the code has made a `__dict__`
        self.table_views: dict[int, tuple[Any, Any, str]] = {}  # by id: a list for a dict's view, the dict, the method
        self.converted: dict[int, Any] = {}
        self.real_cells: dict[int, Path] = {}  # by the id of a slot's cell: the path of the real one
        self._seen: dict[int, tuple[Path, Any, Any]] = {}  # by the id of the real object: its path, it, its stand-in
        self._paths: dict[int, Path] = {}  # by the id of a stand-in
        self._value_paths: dict[int, list[Path]] = {}  # by the id of a constant that is guarded by its value
        self._literals: dict[int, Path] = {}  # by id: the path that is always that very constant
        self._identified: dict[int, type] = {}  # by id: the types of the objects whose identity is guarded
        self._namespaces: dict[int, Path] = {}  # by the id of a class or a module
        self._absent: dict[type, set[str]] = {}
        self._print_options = np.get_printoptions()

    def path_of(self, value: Any) -> Path | None:
        return self._paths.get(id(value))

    def real_object(self, stand_in: Any) -> Any:
        return next(real for _, real, each in self._seen.values() if each is stand_in)

    def holds(self, value: Any) -> bool:
        return isinstance(value, Unread) or id(value) in self._paths

    def resolved(self, value: Any) -> Any:
        if not isinstance(value, Unread):
            return value
        if not value.is_adopted:
            value.adopted, value.is_adopted = self.adopt(value.path, value.real), True
        return value.adopted

    def root(self, real: Any) -> Path:
        """The path of an outer object. One that has none yet is taken to be fixed, as a class or a module is."""
        if id(real) not in self._paths:
            self.note(self.guards.follow("object", real, label=_name_of(real), found=real), real, real)
        return self._paths[id(real)]

    def fixed(self, real: Any) -> Any:
        """Register the converted function itself, which is the same object on each call."""
        if isinstance(real, MethodType):
            return MethodType(self.fixed(real.__func__), self.fixed(real.__self__))
        self.root(real)
        return real

    def reach(self, step: str, detail: Any, *parents: Path, label: str, found: Any) -> Unread:
        return Unread(self.guards.follow(step, detail, *parents, label=label, found=found), found)

    def read(self, step: str, detail: Any, *parents: Path, label: str, found: Any) -> Any:
        """Follow a step and adopt what is there."""
        return self.resolved(self.reach(step, detail, *parents, label=label, found=found))

    def part(self, real: Any, attribute: str) -> Any:
        """A read-only attribute of an outer object of a built-in type. `attribute` is ours, not the user's."""
        path = self.root(real)
        return self.read(
            "attribute", attribute, path, label=f"{path.label}.{attribute}", found=getattr(real, attribute)
        )

    def slot(self, key: Hashable, owner: Any, first: Unread, holder: Path, write: Callable[..., None]) -> CellVariable:
        if key not in self.slots:
            cell = CellVariable(CellType(first), first.path.label, BEFORE_TRACING)
            was_deleted = CellVariable(CellType(False), first.path.label, BEFORE_TRACING)
            self.slots[key] = Slot(cell, first, holder, write, owner, was_deleted)
            self.accesses.add_slot(self.slots[key], is_variable=isinstance(owner, CellType))
        elif _is_of_instance(self.slots[key]):  # another instance may share its `__dict__`
            self.guard_same(holder, self.slots[key].holder)
        return self.slots[key].cell

    def note_store(self, cell: CellVariable, value: Any) -> None:
        """Follow the order in which names are bound, which is their order in a namespace."""
        if value is not MISSING:
            self.bound_at.setdefault(cell.key, next_serial())
            return
        self.bound_at.pop(cell.key, None)
        for slot in self.slots.values():
            if slot.cell is cell and slot.first.path.step == "lookup" and not isinstance(slot.owner, type | None):
                self.trace.journal.write(slot.was_deleted, True)

    def slots_as_bound(self) -> list[Slot]:
        return sorted(self.slots.values(), key=lambda slot: self.bound_at.get(slot.cell.key, BEFORE_TRACING))

    def has_written_to(self, owner: Any) -> bool:
        """Whether an attribute of an outer object has been set, or an array that was reached through it written."""
        path = self.root(owner)
        is_set = any(slot.owner is owner and slot.has_changed for slot in self.slots.values())
        return is_set or any(path in each.path.ancestry() for each in self.inputs.written())

    def has_seen(self, real: Any) -> bool:
        return id(real) in self._seen

    def note(self, path: Path, real: Any, stand_in: Any) -> Any:
        self._seen[id(real)], self._paths[id(stand_in)] = (path, real, stand_in), path
        return stand_in

    def adopt(self, path: Path, real: Any) -> Any:
        """Guard an outer object according to its role, and return what converted code holds in its place."""
        if isinstance(real, Traced) or (id(real) in self.trace.storages and id(real) not in self._seen):
            return real  # made while tracing, and put here by code that was not converted
        if type(real) in weakref.ProxyTypes:
            self.guard_type(path)
            return self.read("call", _referent, path, label=path.label, found=_referent(real))
        role = role_of(real)
        if role is Role.VALUE and is_library_class(type(real)):
            return self._adopt_value(path, real)
        if id(real) in self._seen:
            first, _, stand_in = self._seen[id(real)]
            self.guard_same(path, first)
            return stand_in
        if role is Role.INPUT:
            return self.note(path, real, self._adopt_array(path, real))
        if role is Role.SINGLETON:
            self.guard_is(path, real)
            return self.note(path, real, real)
        self.guard_type(path)
        if role is Role.VALUE:  # of the user's subclass, so it may have attributes too
            self._adopt_value(path, real)
        elif role is Role.CONTAINER:
            return self.shadows.adopt(path, real)
        elif isinstance(real, set | frozenset | collections.deque):
            cause = f"`{path.label}` is a {path.type.__name__}, whose items cannot be guarded."
            return Poison(UnsupportedError, cause, "use a plain set or deque.", self.trace.where())
        self.note(path, real, real)
        if role is Role.ROUTINE and (method := self._rebound(path, real)) is not real:
            self.remade[id(method)], self._seen[id(real)] = (path, method), (path, real, method)
            return method
        return real

    def _rebound(self, path: Path, routine: Any) -> Any:
        """A method, bound to the stand-in for its instance."""
        if isinstance(routine, MethodType):
            return MethodType(self.part(routine, "__func__"), self.part(routine, "__self__"))
        if not isinstance(routine, BuiltinMethodType | MethodWrapperType):
            return routine
        name, says = self.guards.attribute(path, "__name__"), f"{path.label} is as it was"
        self.guards.require(tests.EQUALS, name, expected=routine.__name__, says=says)
        return getattr(self.part(routine, "__self__"), routine.__name__)

    def namespace_of(self, owner: Any) -> Path:
        """The path of `vars(owner)`. That of a class or a module is the same on each call."""
        if not (inspect.isclass(owner) or inspect.ismodule(owner)):
            return self.guards.attribute(self.root(owner), "__dict__")
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = self.guards.follow("object", vars(owner), label=owner.__name__)
        return self._namespaces[id(owner)]

    def guard_bases(self, cls: type) -> None:
        order = self.guards.attribute(self.guards.follow("object", cls, label=cls.__name__), "__mro__")
        self.guards.require(tests.IS, order, expected=cls.__mro__, says=f"{cls.__name__} has the same bases")

    def guard_absent(self, cls: type, name: str) -> None:
        """Guard that a class lacks an attribute. One guard for each class holds all such names."""
        if cls not in self._absent:
            keys = self.guards.follow("object", vars(cls).keys(), label=cls.__name__)
            says = f"{cls.__name__} has gained no attribute"
            self.guards.require(_LACKS, keys, expected=self._absent.setdefault(cls, set()), says=says)
        self._absent[cls].add(name)
        self.accesses.read_absence(cls, name)

    def reversed_axes(self, buffer: TracedBuffer) -> str:
        """The sign of each stride of an input, guarded."""
        assert buffer.path
        found, label = _reversed_axes(self.inputs.example_of(buffer)), f"the reversed axes of {buffer.path.label}"
        return str(self.read("call", _reversed_axes, buffer.path, label=label, found=found))

    def guard_decimal_context(self) -> None:
        found = self.guards.follow("call", _decimal_context, label="the decimal context")
        self.guards.require(tests.EQUALS, found, expected=_decimal_context(), says="the decimal context is as it was")

    def guard_print_options(self) -> None:
        """Call it where a NumPy value becomes text during capture."""
        found = self.guards.follow("call", np.get_printoptions, label="the print options")
        self.guards.require(
            tests.EQUALS, found, expected=self._print_options, says="the print options are as they were"
        )

    def guard_type(self, path: Path) -> None:
        self.guards.require(tests.TYPE, path, expected=path.type, says=f"type({path.label}) is {path.type.__name__}")

    def guard_same(self, path: Path, first: Path) -> None:
        if path is not first:
            self.guards.require(tests.SAME_OBJECT, path, first, says=f"{path.label} is {first.label}")

    def guard_is(self, path: Path, real: Any) -> None:
        shown = "not set" if real is MISSING else getattr(real, "__name__", None) or f"{real!r:.60}"
        self.guards.require(tests.IS, path, expected=real, says=f"{path.label} is {shown}")

    def _adopt_value(self, path: Path, real: Any) -> Any:
        is_number = type(real) in (int, float, complex) or isinstance(real, np.number | np.bool)
        if is_number and (traced := self.inputs.number(path, real, identity(real))) is not None:
            return traced
        if real is None or type(real) is bool:
            self.guard_is(path, real)
            return real
        self._value_paths.setdefault(id(real), []).append(path)
        require, says = self.guards.require, f"{path.label} is {real!r:.60}"
        if type(real) in (int, str, bytes) or (type(real) is float and real and real == real):  # `==` is exact
            require(tests.TYPE, path, expected=type(real), says=says)
            require(tests.EQUALS, path, expected=real, says=says)
            return real
        if type(real).__module__ == "decimal":
            self.guard_decimal_context()
        is_record = isinstance(real, np.void)  # which is a view of its array
        require(_SAME_VALUE, path, expected=(MISSING if is_record else real, exact_value(real)), says=says)
        if is_record:
            real = real.copy()
            self.remade[id(real)] = path, real
        return real

    def _adopt_array(self, path: Path, real: Any) -> Any:
        if isinstance(real, DistributedTensor):
            self.guard_type(path)
            return Poison(UnsupportedError, *NOT_CONVERTED, self.trace.where())
        plain = isinstance(real, Tensor) or type(real) in (np.ndarray, np.memmap)
        if plain and real.dtype.kind in "biufc" and real.dtype.isnative:
            return self.inputs.array(path, real)
        self.guard_type(path)
        cause = (
            f"`{path.label}` is a {path.type.__name__} of {real.dtype}, and a program holds plain arrays of numbers."
        )
        cure = "`ts.to_tensor` of it" if device_holding(real) else "`np.asarray(..., dtype)` of it, or a list"
        return Poison(UnsupportedError, cause, f"pass {cure}.", self.trace.where())

    def guard_identity(self, value: Any) -> None:
        """Guard that an outer object is this very one, because the code compares or hashes it."""
        path = self.path_of(value)
        if path is None or isinstance(value, (Traced, tuple, *PLAIN_CONTAINERS)):
            self.identity_matters |= path is not None
        elif id(value) not in self._identified and not role_of(value).is_constant:
            self._identified[id(value)] = type(value)
            held = weakref.ref(value) if type(value).__weakrefoffset__ else functools.partial(lambda x: x, value)
            self.guards.require(_STILL_IS, path, expected=held, says=f"{path.label} is the same object")

    def are_identical(self, a: Any, b: Any) -> bool:
        """`a is b`, guarded. Each is a number that is an input, or a constant of which only the value is guarded."""
        (first, first_paths), (second, second_paths) = map(self._origins, (a, b))
        answer = first is second
        if not (answer and type(a) is type(b) is int and a in SHARED_INTS):
            for p, q in itertools.product(first_paths, second_paths):
                if p is not q and not {p, q}.issubset(self._literals.values()):
                    says = f"{p.label} is {'' if answer else 'not '}the object {q.label}"
                    self.guards.require(_IDENTICAL, p, q, expected=answer, says=says)
        return answer

    def _origins(self, value: Any) -> tuple[Any, list[Path]]:
        """The real object, and each place that the code may have got it from. A constant may also be a literal."""
        if isinstance(value, Traced):
            assert value.buffer.path
            return self.inputs.example_of(value.buffer), [value.buffer.path]
        if id(value) not in self._literals:  # in a tuple, since equal strings and ints would get one path
            holder = self.guards.follow("object", (value,), label=f"{value!r:.60}")
            self._literals[id(value)] = self.guards.follow("item", 0, holder)
        return value, [*self._value_paths.get(id(value), ()), self._literals[id(value)]]

    def refuse_local_id(self, value: Any) -> None:
        """Such an `id` tells objects apart during capture, but means nothing to a program or to its caller."""
        if type(value) is tuple and self.local_ids:
            for item in value:
                self.refuse_local_id(item)
        elif type(value) is int and value in self.local_ids:
            raise UnsupportedError(
                "The `id` of an object that each call makes anew is returned, stored or chosen at run time.",
                "take the `id` outside the converted function, or number the objects yourself.",
            )

    def footprint(self) -> frozenset[Hashable]:
        """A key for each variable, attribute, container and array that has been read."""
        arrays = (id(each.example) for each in self.inputs.all if each.buffer)
        return frozenset([*self.slots, *self.shadows.all, *arrays])

    def has_read_state(self) -> bool:
        """Whether any slot that was read holds data, and not just a function, a class or a module."""
        return any(role_of(slot.first.real) not in (Role.SINGLETON, Role.ROUTINE) for slot in self.slots.values())

    def written(self) -> dict[Hashable, str]:
        """The part of the footprint that has been written so far, with the labels."""
        arrays = {id(x.example): x.path.label for x in self.inputs.written()}
        containers = {key: shadow.path.label for key, shadow in self.shadows.all.items() if shadow.has_changed}
        return arrays | containers | {key: s.first.path.label for key, s in self.slots.items() if s.has_changed}

    def refuse_unseen_writes(self) -> None:
        """Refuse a write to a namespace that is also held as a dict."""
        written = self.written().keys()
        for key, slot in self.slots.items():
            if isinstance(key, tuple) and key[0] in self.shadows.all and not written.isdisjoint([key, key[0]]):
                cause = f"`{slot.first.path.label}` is also an item of `{self.shadows.all[key[0]].path.label}`."
                raise AliasError(f"{cause} One of the two is written to.", "reach it in one way only.")

    def guard_distinct(self, written: list[Any]) -> None:
        """Guard that objects which were traced as distinct still are, where one of them is written to or compared."""
        kinds = {*map(type, written), *self._identified.values()}
        groups: dict[type, list[Path]] = collections.defaultdict(list)
        tails: list[tuple[Path, Any]] = [(shadow.path, []) for shadow in self.shadows.all.values() if shadow.is_tail]
        for path, real in [*((path, real) for path, real, _ in self._seen.values()), *tails]:
            if (
                (type(real) in kinds or self.identity_matters)
                and not role_of(real).is_constant
                and not isinstance(real, tuple)
            ):
                groups[type(real)].append(path)
        namespaces = self._rival_namespaces()
        covered = {path.parents[0] for path in namespaces}  # whose `__dict__`s are two only if they are
        for paths in [namespaces, *(group for group in groups.values() if not covered.issuperset(group))]:
            if len(paths) > 1:
                listed = ", ".join([*(path.label for path in paths[:4]), *["..."] * (len(paths) > 4)])
                self.guards.require(tests.DISTINCT, *paths, says=f"no two of {listed} are one object")

    def _rival_namespaces(self) -> list[Path]:
        """The `__dict__`s of instances that have a slot of one name, where one of those slots is written."""
        by_name: dict[str, list[Slot]] = collections.defaultdict(list)
        for slot in filter(_is_of_instance, self.slots.values()):
            by_name[slot.first.path.detail[0]].append(slot)
        written = self.trace.journal.outer
        rivals = (some for some in by_name.values() if len(some) > 1 and any(x.cell.key in written for x in some))
        return list(dict.fromkeys(slot.holder for some in rivals for slot in some))


def _is_of_instance(slot: Slot) -> bool:
    """Whether it is an item of an instance's `__dict__`."""
    return slot.holder.step == "attribute" and slot.holder.detail == "__dict__" and slot.first.path.step == "lookup"


def environment_of(trace: Trace) -> Environment:
    """`trace.environment`, with all that the layers above `joining/` may ask of it."""
    return cast(Environment, trace.environment)


def current_environment() -> Environment:
    return environment_of(current())


def _reversed_axes(array: Any) -> str:
    return "".join("-" if stride < 0 else "+" for stride in data_of(array).strides)


def _name_of(real: Any) -> str:
    is_named = inspect.isroutine(real) or inspect.isclass(real) or inspect.ismodule(real)
    return str(getattr(real, "__name__", "self")) if is_named else "self"


def _referent(proxy: Any) -> Any:
    return proxy.__repr__.__self__


def _decimal_context() -> tuple[Any, ...]:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax, context.clamp, dict(context.traps)
