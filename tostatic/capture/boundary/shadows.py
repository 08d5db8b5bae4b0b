"""Outer containers. Converted code works on a shadow of each, and what changed is written back after each call."""

from __future__ import annotations

import marshal
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tostatic_runtime.eager import Tensor

from ..state.forms import Form
from ..state.journal import Contents
from ..state.storage import ObjectStorage
from ..state.trace import Restart
from ..state.values import BEFORE_TRACING
from .guards import Path, Unread

if TYPE_CHECKING:
    from .outside import Outside

_BULK = 32  # a longer container of plain numbers or strings is guarded as a whole
_BULK_TYPES = {int, float, str, bool, type(None)}


@dataclass(frozen=True)
class Shadow:
    """The container that stands for an outer one. If `is_tail`, it holds only what is to be appended."""

    path: Path
    container: Any
    first: Any
    is_tail: bool = False

    @property
    def has_changed(self) -> bool:
        contents = Contents(self.container, BEFORE_TRACING)
        return not contents.unchanged(self.first, contents.get())


class Shadows:
    def __init__(self, outside: Outside) -> None:
        self.outside, self.guards, self.hints = outside, outside.guards, outside.hints
        self.all: dict[int, Shadow] = {}  # by the id of the real container
        self._peeked: dict[int, str] = {}  # the labels of those that were only appended to, or looked into for that

    def adopt_container(self, path: Path, real: Any, form: Form, children: Any) -> Any:
        guards, name = self.guards, path.variable
        if id(real) in self._peeked:
            self.hints.read_whole.add(self._peeked[id(real)])
            raise Restart
        shadow = None
        if form.is_mutable:  # made first, since it may hold itself
            shadow = self.outside.note(path, real, Form(form.cls, (), form.option).make([]))
            ObjectStorage(shadow, born=BEFORE_TRACING)
        if (
            form.cls in (list, tuple, dict)
            and len(real) > _BULK
            and {*map(type, (*form.keys, *children))} <= _BULK_TYPES
        ):
            same = f"{guards.call(_bulk, name)} == {guards.constant(_bulk(real))}"
            guards.require(same, f"{path.label} holds the same {len(real)} items")
        else:
            form, children = self._adopt_children(path, real, form, children)
        if shadow is None:
            return self.outside.note(path, real, form.make(children)) if children else real
        contents = Contents(shadow, BEFORE_TRACING)
        contents.set(Contents(form.make(children), BEFORE_TRACING).get())
        self.all[id(real)] = Shadow(path, shadow, contents.get())
        return shadow

    def adopt_subclass(self, path: Path, real: Any) -> Any:
        """Of dict or list, such as a configuration whose keys are attributes."""
        base: Any = dict if isinstance(real, dict) else list
        shadow = self.outside.note(path, real, base.__new__(type(real)))
        ObjectStorage(shadow, born=BEFORE_TRACING)
        plain = self.outside.reach(self.guards.call(base.copy, path.variable), path.label, base.copy(real))
        contents = Contents(shadow, BEFORE_TRACING)
        contents.set(Contents(self.outside.resolved(plain), BEFORE_TRACING).get())
        self.all[id(real)] = Shadow(path, shadow, contents.get())
        if hasattr(real, "__dict__"):
            attributes = self.outside.reach(self.guards.call(vars, path.variable), f"vars({path.label})", vars(real))
            object.__setattr__(shadow, "__dict__", self.outside.resolved(attributes))
        return shadow

    def _adopt_children(self, path: Path, real: Any, form: Form, children: Any) -> tuple[Form, list[Any]]:
        guards, name, keys = self.guards, path.variable, form.keys
        if form.cls is slice:
            name = guards.assign(f"({name}.start, {name}.stop, {name}.step)")
        else:
            guards.require(f"len({name}) == {len(real)}", f"{path.label} has {len(real)} items")
        for option in ("maxlen", "default_factory"):
            if hasattr(real, option):
                guards.require(
                    f"{name}.{option} == {guards.constant(form.option)}", f"{path.label}.{option} is as it was"
                )
        labels = [f"{path.label}[{k}]" for k in range(len(children))]
        if isinstance(real, dict | set):
            keys, labels = self._adopt_keys(path, keys), [f"{path.label}[{key!r:.30}]" for key in keys]
            name = guards.assign(f"tuple({name}.values())") if children else name
        unread = [self.outside.reach(f"{name}[{k}]", labels[k], child) for k, child in enumerate(children)]
        return Form(form.cls, keys, form.option), list(map(self.outside.resolved, unread))

    def _adopt_keys(self, path: Path, keys: tuple[Any, ...]) -> tuple[Any, ...]:
        listed = self.guards.assign(f"tuple({path.variable})")
        if not any(isinstance(key, Tensor) for key in keys):
            same = f"{listed} == {self.guards.constant(keys)}"
            if not all(type(key) is str for key in keys):  # 1 == 1.0 == True
                same += f" and repr({listed}) == {self.guards.constant(repr(keys))}"
            self.guards.require(same, f"{path.label} has the same keys")
            return keys
        return tuple(
            self.outside.resolved(self.outside.reach(f"{listed}[{k}]", f"key {k} of {path.label}", key))
            for k, key in enumerate(keys)
        )

    def tail_of(self, unread: Unread) -> Any:
        """The list to append to for an outer one. While nothing else is done to that, its items are not guarded."""
        real, path = unread.real, unread.path
        if type(real) is not list or self.outside.has_seen(real) or path.label in self.hints.read_whole:
            return self.outside.resolved(unread)
        if id(real) not in self.all:
            self.outside.guard_type(path)
            self._peeked[id(real)] = path.label
            self.all[id(real)] = Shadow(path, ObjectStorage([], born=BEFORE_TRACING).held, (), is_tail=True)
        elif (first := self.all[id(real)].path) is not path:
            self.guards.require(f"{path.variable} is {first.variable}", f"{path.label} is {first.label}")
        return self.all[id(real)].container

    def peek_item(self, unread: Any, key: Any) -> Unread | None:
        """An item of an outer dict on the way to such a list, or None if the dict has to be read whole."""
        if not (isinstance(unread, Unread) and type(unread.real) is dict and type(key) in (str, int)):
            return None
        real, path = unread.real, unread.path
        if (
            self.outside.has_seen(real)
            or path.label in self.hints.read_whole
            or type(real.get(key)) not in (list, dict)
        ):
            return None
        self.outside.guard_type(path)
        self._peeked[id(real)] = path.label
        return self.outside.reach(
            f"{path.variable}.get({self.guards.constant(key)})", f"{path.label}[{key!r}]", real[key]
        )


def _bulk(container: Any) -> bytes | None:
    try:
        return marshal.dumps(container, 2)  # this version tells 1 from 1.0 and 0.0 from -0.0, and shares nothing
    except ValueError:
        return None
