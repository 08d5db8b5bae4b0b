"""Takes a container or an instance apart into a form and its children, and puts one together again."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tostatic_runtime.errors import RunTimeValueError
from tostatic_runtime.signature import Container

from .journal import SEQUENCES, Contents, Entries, Field, Location
from .storage import attribute_names, storage_of, will_read
from .trace import current
from .values import identity, is_native_tuple


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """The placeholder key of a dict or a set whose real keys are run-time values. It holds the `(key, value)` pairs."""

    pairs: tuple[Any, ...]

    def refuse(self, *_: Any) -> NoReturn:
        raise RunTimeValueError(
            "This dict or set has keys that are known only when the program runs, and is used in a way that needs "
            "them now.",
            "keep its keys and values in arrays.",
        )

    __eq__ = __repr__ = refuse
    __hash__ = object.__hash__


@dataclass(frozen=True)
class ContainerForm(Container):
    """The structure of a container without its children: its class, keys and options."""

    is_table: bool = False  # its children are `Rows.pairs`

    @property
    def is_sequence(self) -> bool:
        """Whether its length may vary."""
        return self.is_table or self.cls in (tuple, *SEQUENCES)

    def identity(self) -> Any:
        return (
            self.cls,
            tuple(key if type(key) is tuple else identity(key) for key in self.keys),
            identity(self.option),
            self.is_table,
        )

    def make(self, children: Sequence[Any]) -> Any:
        if self.is_table:
            return ContainerForm(self.cls, (Rows(tuple(children)),), self.option).make([None])
        return Entries(self.keys, tuple(children)) if self.cls is Entries else super().make(children)


DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
PLAIN_CONTAINERS = (*SEQUENCES, *DICTS, set)


def container_parts(value: Any, contents: Any = None) -> tuple[ContainerForm, Sequence[Any]] | None:
    """The form and children of a tuple, slice, list, deque, dict or set. `contents` overrides a mutable one's."""
    cls = type(value)
    if cls is Entries:
        return _keyed_parts(ContainerForm(cls), value)
    if isinstance(value, tuple) and not is_native_tuple(value):
        return ContainerForm(cls), value
    if cls is slice:
        return ContainerForm(cls), (value.start, value.stop, value.step)
    if cls not in PLAIN_CONTAINERS:
        return None
    will_read(value)
    contents = Contents(value, 0).get() if contents is None else contents
    if cls in SEQUENCES:
        return ContainerForm(cls, option=getattr(value, "maxlen", None)), contents
    return _keyed_parts(ContainerForm(cls, option=getattr(value, "default_factory", None)), contents)


def _keyed_parts(form: ContainerForm, entries: Entries) -> tuple[ContainerForm, Sequence[Any]]:
    if entries.keys and isinstance(entries.keys[0], Rows):
        return replace(form, is_table=True), entries.keys[0].pairs
    return replace(form, keys=entries.keys), entries.values


def table_parts(form: ContainerForm, children: Sequence[Any]) -> tuple[ContainerForm, Sequence[Any]]:
    """The parts of a dict or a set as rows, whether or not its keys are known."""
    if form.is_table:
        return form, children
    return replace(form, keys=(), is_table=True), tuple(itertools.zip_longest(form.keys, children))


def parts_of(
    value: Any, read: Callable[[Location], Any] = lambda at: at.get()
) -> tuple[ContainerForm, Sequence[Any]] | None:
    """The form and children of a container, or of an instance made while tracing. None for anything else."""
    if type(value) in PLAIN_CONTAINERS:
        return container_parts(value, read(Contents(value, storage_of(value).born)))
    if isinstance(value, tuple | slice):
        return container_parts(value)
    if id(value) not in current().storages or isinstance(value, (*PLAIN_CONTAINERS, BaseException)):
        return None
    names = attribute_names(value)
    return ContainerForm(type(value), tuple(names)), [read(Field(value, name, 0)) for name in names]
