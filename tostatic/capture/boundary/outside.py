"""Everything that a function reads from outside itself becomes an input or a guard, so that nothing goes stale.

The real objects are never written to while tracing. A container gets a shadow, and a global, a free variable or an
attribute gets a slot; what changed in these is written back after each call.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import CellType, MethodType
from typing import Any

import numpy as np

from tostatic_runtime.devices import device_holding, is_device_object
from tostatic_runtime.distributed.shards import NOT_CONVERTED
from tostatic_runtime.distributed.tensor import DistributedTensor
from tostatic_runtime.eager import CustomOp, Tensor, grad_enabled
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.signature import Path
from tostatic_runtime.signature import guards as tests

from ...spec import InputSpec
from ..state.arrays import Traced
from ..state.forms import PLAIN_CONTAINERS, container_parts
from ..state.journal import Variable
from ..state.trace import Trace
from ..state.values import BEFORE_TRACING, MISSING, Conflict, has_own_equality, identity, is_primitive
from .guards import Guards, Unread
from .hints import Hints
from .inputs import Inputs
from .shadows import Shadows

_VALUE_MODULES = {"pathlib", "pathlib._local", "fractions", "decimal", "datetime", "re"}
_SAME_BITS = tests.Test("same_bits", "{identity}({0}) == {expected}", tests.InFile.IMPLIED, {"identity": identity})
_STILL_IS = tests.Test("still_is", "{0} is {expected}()")


@dataclass(frozen=True)
class Slot:
    """An outer variable or attribute. `write(holder, value)` sets it."""

    cell: Variable
    first: Unread
    holder: Path
    write: Callable[[Any, Any], None]
    owner: Any


class Outside:
    def __init__(self, trace: Trace, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self.trace, self.hints, self.guards = trace, hints, Guards()
        self.inputs = Inputs(trace, self.guards, hints, specs)
        self.grad_enabled = grad_enabled()
        self.slots: dict[Hashable, Slot] = {}
        self.shadows = Shadows(self)
        self.seen_by_host: set[str] = set()  # labels
        self.optional: set[Any] = set()  # choices that may be taken back: loops to stage, views to merge
        self.layout_matters = self.identity_matters = False
        self.converted: dict[int, Any] = {}
        self.real_cells: dict[int, Path] = {}  # by the id of a slot's cell: the path of the real one
        self._seen: dict[int, tuple[Path, Any, Any]] = {}  # by the id of the real object: its path, it, its stand-in
        self._paths: dict[int, Path] = {}  # by the id of a stand-in
        self._pinned: set[int] = set()

    def is_pinned(self, site: Any) -> bool:
        return site in self.hints.pinned

    def path_of(self, value: Any) -> Path | None:
        return self._paths.get(id(value))

    def holds(self, value: Any) -> bool:
        return isinstance(value, Unread) or id(value) in self._paths

    def resolved(self, value: Any) -> Any:
        if not isinstance(value, Unread):
            return value
        if not value.is_adopted:
            value.adopted, value.is_adopted = self.adopt(value.path, value.real), True
        return value.adopted

    def root(self, real: Any) -> Path:
        """The path of an object that is either known, or always this very one, as a class or a module is."""
        if id(real) not in self._paths:
            self.note(self.guards.follow("object", real, label=_name_of(real), found=real), real, real)
        return self._paths[id(real)]

    def fixed(self, real: Any) -> Any:
        """The function that was converted, which is the same one on each call."""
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

    def slot(self, key: Hashable, owner: Any, first: Unread, holder: Path, write: Callable[..., None]) -> Variable:
        if key not in self.slots:
            cell = Variable(CellType(first), first.path.label, BEFORE_TRACING)
            self.slots[key] = Slot(cell, first, holder, write, owner)
        return self.slots[key].cell

    def has_seen(self, real: Any) -> bool:
        return id(real) in self._seen

    def note(self, path: Path, real: Any, stand_in: Any) -> Any:
        self._seen[id(real)], self._paths[id(stand_in)] = (path, real, stand_in), path
        return stand_in

    def adopt(self, path: Path, real: Any) -> Any:
        """What converted code holds in the place of `real`."""
        if is_primitive(real) or _is_value(real):
            return self._adopt_value(path, real)
        if id(real) in self._seen:
            first, _, stand_in = self._seen[id(real)]
            self.guard_same(path, first)
            return stand_in
        if isinstance(real, Traced) or id(real) in self.trace.storages:
            return real  # made while tracing, and put here by code that was not converted
        if isinstance(real, Tensor | np.ndarray) or device_holding(real):
            return self.note(path, real, self._adopt_array(path, real))
        if _is_singleton(real):
            self._guard_is(path, real)
            return self.note(path, real, real)
        self.guard_type(path)
        if isinstance(real, MethodType):
            self.note(path, real, real)
            return MethodType(self.part(real, "__func__"), self.part(real, "__self__"))
        if inspect.isbuiltin(real):
            name = self.guards.attribute(path, "__name__")
            self.guards.require(tests.EQUALS, name, expected=real.__name__, says=f"{path.label} is as it was")
            self.note(path, real, real)
            return getattr(self.part(real, "__self__"), real.__name__)
        if parts := container_parts(real):
            return self.shadows.adopt_container(path, real, *parts)
        if isinstance(real, dict | list):
            return self.shadows.adopt_subclass(path, real)
        return self.note(path, real, real)

    def guard_type(self, path: Path) -> None:
        self.guards.require(tests.TYPE, path, expected=path.type, says=f"type({path.label}) is {path.type.__name__}")

    def guard_same(self, path: Path, first: Path) -> None:
        if path is not first:
            self.guards.require(tests.SAME_OBJECT, path, first, says=f"{path.label} is {first.label}")

    def _guard_is(self, path: Path, real: Any) -> None:
        shown = "not set" if real is MISSING else getattr(real, "__name__", None) or f"{real!r:.60}"
        self.guards.require(tests.IS, path, expected=real, says=f"{path.label} is {shown}")

    def _adopt_value(self, path: Path, real: Any) -> Any:
        require, says = self.guards.require, f"{path.label} is {real!r:.60}"
        is_number = type(real) in (int, float, complex) or isinstance(real, np.number | np.bool)
        if is_number and (traced := self.inputs.number(path, real, identity(real))) is not None:
            return traced
        if real is None or real is MISSING or type(real) is bool:
            self._guard_is(path, real)
        elif isinstance(real, float | complex | np.generic | range) and not (
            type(real) is float and real and real == real
        ):
            require(_SAME_BITS, path, expected=identity(real), says=says)
        else:
            require(tests.TYPE, path, expected=type(real), says=says)
            require(tests.EQUALS, path, expected=real, says=says)
        return real

    def _adopt_array(self, path: Path, real: Any) -> Any:
        if isinstance(real, DistributedTensor):
            self.guard_type(path)
            return Conflict(UnsupportedError, *NOT_CONVERTED, self.trace.where())
        plain = isinstance(real, Tensor) or type(real) in (np.ndarray, np.memmap)
        if plain and real.dtype.kind in "biufc" and real.dtype.isnative:
            return self.inputs.array(path, real)
        self.guard_type(path)
        cause = (
            f"`{path.label}` is a {path.type.__name__} of {real.dtype}, and a program holds plain arrays of numbers."
        )
        cure = "`ts.to_tensor` of it" if device_holding(real) else "`np.asarray(..., dtype)` of it, or a list"
        return Conflict(UnsupportedError, cause, f"pass {cure}.", self.trace.where())

    def pin_identity(self, value: Any) -> None:
        """The code compares an outer object with others, so another of its type will not do."""
        path = self.path_of(value)
        if path is None or isinstance(value, (Traced, tuple, *PLAIN_CONTAINERS)):
            self.identity_matters |= path is not None
        elif id(value) not in self._pinned and not _is_singleton(value):
            self._pinned.add(id(value))
            held = weakref.ref(value) if hasattr(value, "__weakref__") else functools.partial(lambda x: x, value)
            self.guards.require(_STILL_IS, path, expected=held, says=f"{path.label} is the same object")

    def refuse_writes_seen_by_host(self, written: Iterable[str]) -> None:
        """Outer state is written back after the call, so a host call would find it as it was before."""
        for label in written:
            if any(re.match(re.escape(seen) + r"($|[.[])", label) for seen in self.seen_by_host):
                raise UnsupportedError(
                    f"`{label}` is written by the converted function, and a host call or a print can reach it.",
                    "pass the values that are needed instead of the object, or do the write in `ts.host_call` too.",
                )

    def guard_distinct(self, written: list[Any]) -> None:
        """Two objects that were traced as different must be, if one of them is written to."""
        kinds = {type(real) for real in written}
        groups: dict[type, list[Path]] = collections.defaultdict(list)
        tails: list[tuple[Path, Any]] = [(shadow.path, []) for shadow in self.shadows.all.values() if shadow.is_tail]
        for path, real in [*((path, real) for path, real, _ in self._seen.values()), *tails]:
            if (
                (type(real) in kinds or self.identity_matters)
                and not _is_singleton(real)
                and not isinstance(real, tuple)
            ):
                groups[type(real)].append(path)
        for paths in groups.values():
            if len(paths) > 1:
                listed = ", ".join([*(path.label for path in paths[:4]), *["..."] * (len(paths) > 4)])
                self.guards.require(tests.DISTINCT, *paths, says=f"no two of {listed} are one object")


def _name_of(real: Any) -> str:
    return str(real.__name__) if inspect.isroutine(real) or inspect.isclass(real) or inspect.ismodule(real) else "self"


def _is_value(real: Any) -> bool:
    """An immutable object that `==` tells apart."""
    cls = type(real)
    return (
        cls is frozenset
        or is_device_object(real)
        or (cls.__module__ in _VALUE_MODULES and isinstance(real, Hashable) and has_own_equality(real))
    )


def _is_singleton(real: Any) -> bool:
    """An object that is guarded by identity."""
    if inspect.isbuiltin(real) or type(real).__name__ == "cython_function_or_method":
        owner = getattr(real, "__self__", None)
        return owner is None or inspect.ismodule(owner)
    lasting = (type, enum.Enum, np.ufunc, type(np.sum), property, classmethod, staticmethod, CustomOp)
    return isinstance(real, lasting) or inspect.ismodule(real) or inspect.ismemberdescriptor(real)
