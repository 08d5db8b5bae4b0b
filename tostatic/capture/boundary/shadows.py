"""Outer containers. Converted code works on a shadow of each, and what changed is written back after each call."""

from __future__ import annotations

import collections
import marshal
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tostatic_runtime.eager import Tensor
from tostatic_runtime.signature import Path, Store, Tree
from tostatic_runtime.signature import guards as tests
from tostatic_runtime.signature.stores import refill
from tostatic_runtime.signature.trees import outer

from ..state.forms import ContainerForm, container_parts
from ..state.journal import Contents
from ..state.storage import ObjectStorage
from ..state.trace import Restart
from ..state.values import BEFORE_TRACING
from .guards import Unread
from .roles import exact_value

if TYPE_CHECKING:
    from .environment import Environment
    from .results import Describer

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

    @property
    def owner(self) -> Any:
        return self.container

    def store(self, describer: Describer, happened: Tree) -> Store:
        """The store that gives the real container these contents."""
        write = list.extend if self.is_tail else refill
        return Store(outer(self.path), describer.contents(self.container), happened, write)


class Shadows:
    def __init__(self, env: Environment) -> None:
        self.env, self.guards, self.hints = env, env.guards, env.hints
        self.all: dict[int, Shadow] = {}  # by the id of the real container
        self._peeked: dict[int, str] = {}  # the labels of those that were only appended to, or looked into for that
        self._factories: dict[int, Unread] = {}  # of outer defaultdicts, by the id of the real callable

    def adopt(self, path: Path, real: Any) -> Any:
        if not (parts := container_parts(real)):
            return self._adopt_subclass(path, real)
        shadow = self._adopt_container(path, real, *parts)
        if isinstance(real, tuple) and shadow is not real:
            self._adopt_attributes(path, real, shadow)
        return shadow

    def _add(self, real: Any, shadow: Shadow) -> None:
        self.all[id(real)] = shadow
        self.env.accesses.add_shadow(shadow)

    def _adopt_attributes(self, path: Path, real: Any, shadow: Any) -> None:
        if hasattr(real, "__dict__"):
            attributes = self.env.read("call", vars, path, label=f"vars({path.label})", found=vars(real))
            object.__setattr__(shadow, "__dict__", attributes)

    def _adopt_container(self, path: Path, real: Any, form: ContainerForm, children: Any) -> Any:
        if id(real) in self._peeked:
            self.hints.read_whole.add(self._peeked[id(real)])
            raise Restart
        shadow = None
        if form.is_mutable:  # made first, since it may hold itself
            shadow = self.env.note(path, real, ContainerForm(form.cls, (), form.option).make([]))
            ObjectStorage(shadow, born=BEFORE_TRACING)
        if (
            form.cls in (list, tuple, dict)
            and len(real) > _BULK
            and {*map(type, (*form.keys, *children))} <= _BULK_TYPES
        ):
            says = f"{path.label} holds the same {len(real)} items"
            self.guards.require(_SAME_ITEMS, path, expected=_bulk(real), says=says)
        else:
            form, children = self._adopt_children(path, real, form, children)
        if shadow is None:
            return self.env.note(path, real, form.make(children)) if children else real
        contents = Contents(shadow, BEFORE_TRACING)
        contents.set(Contents(form.make(children), BEFORE_TRACING).get())
        if form.cls is set:
            self.env.trace.journal.note_order(shadow, form.keys)
        self._add(real, Shadow(path, shadow, contents.get()))
        return shadow

    def _adopt_subclass(self, path: Path, real: Any) -> Any:
        """The shadow for a subclass of dict or list, such as a configuration whose keys are attributes."""
        base: Any = dict if isinstance(real, dict) else list
        shadow = self.env.note(path, real, base.__new__(type(real)))
        ObjectStorage(shadow, born=BEFORE_TRACING)
        if isinstance(real, collections.defaultdict):
            self._guard_options(path, real)
            object.__setattr__(shadow, "default_factory", real.default_factory)
        plain = self.env.read("call", base.copy, path, label=path.label, found=base.copy(real))
        contents = Contents(shadow, BEFORE_TRACING)
        contents.set(Contents(plain, BEFORE_TRACING).get())
        self._add(real, Shadow(path, shadow, contents.get()))
        self._adopt_attributes(path, real, shadow)
        return shadow

    def _adopt_children(
        self, path: Path, real: Any, form: ContainerForm, children: Any
    ) -> tuple[ContainerForm, list[Any]]:
        guards, read, keys = self.guards, self.env.read, form.keys
        if form.cls is slice:
            parts = zip(("start", "stop", "step"), children, strict=True)
            return form, [read("attribute", name, path, label=f"{path.label}.{name}", found=x) for name, x in parts]
        guards.require(tests.LENGTH, path, expected=len(real), says=f"{path.label} has {len(real)} items")
        self._guard_options(path, real)
        items, labels = path, [f"{path.label}[{k}]" for k in range(len(children))]
        if isinstance(real, dict | set):
            keys, labels = self._adopt_keys(path, keys), [f"{path.label}[{key!r:.30}]" for key in keys]
            items = guards.follow("values", None, path)
        adopted = [read("item", k, items, label=labels[k], found=child) for k, child in enumerate(children)]
        return ContainerForm(form.cls, keys, form.option), adopted

    def _guard_options(self, path: Path, real: Any) -> None:
        if not isinstance(real, collections.deque | collections.defaultdict):
            return
        name = "maxlen" if isinstance(real, collections.deque) else "default_factory"
        option = self.env.reach("attribute", name, path, label=f"{path.label}.{name}", found=getattr(real, name))
        self.guards.require(tests.EQUALS, option.path, expected=option.real, says=f"{option.path.label} is as it was")
        if callable(option.real):
            self._factories.setdefault(id(option.real), option)

    def factory_of(self, mapping: collections.defaultdict[Any, Any]) -> Any:
        """The default factory as converted code calls it. An outer one may be a method of other outer state."""
        return self.env.resolved(self._factories.get(id(mapping.default_factory), mapping.default_factory))

    def _adopt_keys(self, path: Path, keys: tuple[Any, ...]) -> tuple[Any, ...]:
        listed, says = self.guards.follow("keys", None, path), f"{path.label} has the same keys"
        if any(isinstance(key, Tensor) for key in keys):
            read = self.env.read
            return tuple(read("item", k, listed, label=f"key {k} of {path.label}", found=x) for k, x in enumerate(keys))
        self.guards.require(tests.EQUALS, listed, expected=keys, says=says)
        if not all(type(key) is str for key in keys):  # 1 == 1.0 == True
            self.guards.require(_SAME_TEXT, listed, expected=repr(keys), says=says)
            self._note_objects(listed, keys)
        return keys

    def _note_objects(self, path: Path, keys: tuple[Any, ...]) -> None:
        """Adopt the instances among keys, so that their attributes are guarded where they are read."""
        for k, key in enumerate(keys):
            if exact_value(key) is None:
                found = self.env.reach("item", k, path, label=f"key {k} of {path.label}", found=key)
                self._note_objects(found.path, key) if isinstance(key, tuple) else self.env.resolved(found)

    def tail_of(self, unread: Unread) -> Any:
        """The list to append to for an outer one. While nothing else is done to that, its items are not guarded."""
        real, path = unread.real, unread.path
        if type(real) is not list or self.env.has_seen(real) or path.label in self.hints.read_whole:
            return self.env.resolved(unread)
        if id(real) not in self.all:
            self.env.guard_type(path)
            self._peeked[id(real)] = path.label
            self._add(real, Shadow(path, ObjectStorage([], born=BEFORE_TRACING).held, (), is_tail=True))
        else:
            self.env.guard_same(path, self.all[id(real)].path)
        return self.all[id(real)].container

    def peek_item(self, unread: Any, key: Any) -> Unread | None:
        """An item of an outer dict on the way to such a list, or None if the dict has to be read whole."""
        if not (isinstance(unread, Unread) and type(unread.real) is dict and type(key) in (str, int)):
            return None
        real, path = unread.real, unread.path
        if self.env.has_seen(real) or path.label in self.hints.read_whole or type(real.get(key)) not in (list, dict):
            return None
        self.env.guard_type(path)
        self._peeked[id(real)] = path.label
        item = self.env.reach("lookup", (key,), path, label=f"{path.label}[{key!r}]", found=real[key])
        self.env.accesses.read_peeked(item.path)
        return item


def _bulk(container: Any) -> bytes | None:
    try:
        return marshal.dumps(container, 2)  # this version tells 1 from 1.0 and 0.0 from -0.0, and shares nothing
    except ValueError:
        return None


_SAME_ITEMS = tests.Test("same_items", "{bulk}({0}) == {expected}", tests.InFile.IMPLIED, {"bulk": _bulk})
_SAME_TEXT = tests.Test("same_text", "repr({0}) == {expected}", tests.InFile.IMPLIED)
