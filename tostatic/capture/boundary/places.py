"""Places: the pieces of outer state that the access log follows, each of which one store writes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from tostatic_runtime.signature import Path, Store, Tree
from tostatic_runtime.signature.rendering import Renderer
from tostatic_runtime.signature.stores import set_item
from tostatic_runtime.signature.trees import outer

from ..joining.patterns import ListSegment
from ..state.forms import container_parts
from ..state.journal import Contents
from ..state.storage import ObjectStorage
from ..state.trace import current
from ..state.values import BEFORE_TRACING, MISSING

if TYPE_CHECKING:
    from .environment import Slot
    from .results import Describer
    from .shadows import Shadow

NEVER = -1
_LONGEST_ROUTE = 4
Route = tuple[Hashable, ...]  # the keys that lead into nested dicts and tuples


class Place:
    """A piece of outer state that one store writes."""

    def __init__(self, path: Path, owner: Any) -> None:
        self.path, self.label = path, path.label  # of what it holds
        self.owner = owner  # which must not be another traced object, if the place is written
        self.is_pending: Any = False
        self.is_written = False  # on any path
        self.last_read = NEVER
        self.last_repeated = NEVER  # when it was last made pending with no write of the code's
        self.tails: dict[Route, TailPlace] = {}  # of the lists in it that the function has made

    def found_again(self) -> Tree:
        """A tree that reads the real place, at the time when the tree is built."""
        code, names = Renderer(), [f"p{k}" for k in range(len(self.path.parents))]
        return Tree("call", code.compile(names, code.step(self.path, names)), tuple(map(outer, self.path.parents)))

    @property
    def is_appended_to(self) -> bool:
        """Whether its store only extends it."""
        return False

    @property
    def value(self) -> Any:
        raise NotImplementedError

    def store(self, describer: Describer) -> Store:
        raise NotImplementedError


class SlotPlace(Place):
    def __init__(self, slot: Slot) -> None:
        super().__init__(slot.first.path, slot.owner)
        self.slot = slot

    @property
    def value(self) -> Any:
        return self.slot.cell.get()

    def store(self, describer: Describer) -> Store:
        return self.slot.store(describer, describer.describe(self.is_pending))


class ItemPlace(Place):
    """The item of an outer dict or list at a constant key."""

    def __init__(self, shadow: Shadow, key: Hashable) -> None:
        label, find = f"{shadow.path.label}[{key!r}]", functools.partial(_item_of, key)
        is_plain = shadow.path.type is dict
        step, detail = ("lookup", (key, MISSING)) if is_plain else ("call", find)
        super().__init__(Path(step, detail, (shadow.path,), label), shadow.container)
        self.shadow, self.key = shadow, key

    @property
    def value(self) -> Any:
        return _item_of(self.key, self.shadow.container)

    def store(self, describer: Describer) -> Store:
        pair, happened = describer.describe((self.key, self.value)), describer.describe(self.is_pending)
        return Store(outer(self.shadow.path), pair, happened, set_item)


def _item_of(key: Any, container: Any) -> Any:
    """The item at `key`, or MISSING. It calls no method of a subclass."""
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return list.__getitem__(container, key) if key < len(container) else MISSING


class ContainerPlace(Place):
    """An outer container. Unless it `is_rewritten`, its stores are those of its `items`, or an extension by `tail`."""

    is_rewritten = False
    is_copied = False  # the code reads it through a copy, which would miss a number that is read again

    def __init__(self, shadow: Shadow) -> None:
        super().__init__(shadow.path, shadow.container)
        self.shadow = shadow
        self.items: dict[Hashable, ItemPlace] = {}
        self.tail: list[Any] = ObjectStorage([], born=BEFORE_TRACING).held

    @property
    def value(self) -> Any:
        contents = Contents(self.shadow.container, BEFORE_TRACING).get()
        return container_parts(contents)[1]  # type: ignore[index]

    @property
    def is_appended_to(self) -> bool:
        return not self.is_rewritten

    def item(self, key: Hashable) -> ItemPlace:
        return self.items.get(key) or self.items.setdefault(key, ItemPlace(self.shadow, key))

    def store(self, describer: Describer) -> Store:
        happened = describer.describe(self.is_pending)
        if self.is_rewritten:
            return self.shadow.store(describer, happened)
        return Store(outer(self.shadow.path), describer.contents(self.tail), happened, list.extend)


class TailPlace(Place):
    """What has been appended to a list that the function has made, since `holder` was stored with it."""

    def __init__(self, holder: Place, route: Route) -> None:
        super().__init__(holder.path, holder.owner)
        self.holder, self.route = holder, route
        self.tail: list[Any] = ObjectStorage([], born=BEFORE_TRACING).held

    @property
    def is_appended_to(self) -> bool:
        return True

    @property
    def value(self) -> Any:
        return tuple(self.tail)

    def store(self, describer: Describer) -> Store:
        target = Tree("call", functools.partial(follow, self.route), (self.holder.found_again(),))
        flags = describer.describe(self.is_pending), describer.describe(self.holder.is_pending)
        return Store(target, describer.contents(self.tail), Tree("call", operator.gt, flags), list.extend)


def routes(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """`value`, and what it holds through tuples and through the dicts that the function has made."""
    yield route, value
    if is_routed(value) and len(route) < _LONGEST_ROUTE:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from routes(item, (*route, key))


def is_routed(value: Any) -> bool:
    if type(value) is dict:
        return not current().environment.holds(value) and all(type(key) in (str, int) for key in value)
    return type(value) is tuple and not any(isinstance(item, ListSegment) for item in value)


def follow(route: Route, value: Any) -> Any:
    """The part of `value` at `route`, or None if there is none."""
    try:
        return functools.reduce(operator.getitem, route, value)
    except (LookupError, TypeError):
        return None
