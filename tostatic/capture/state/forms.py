"""Takes a container or an instance apart into a form and its children, and puts one together again."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tostatic_runtime.errors import RunTimeValueError

from .journal import SEQUENCES, Contents, Entries, Field, Location
from .storage import attribute_names, storage_of
from .trace import current
from .values import identity


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """The one key of a dict or a set whose real keys are known only at run time: its `(key, value)` pairs."""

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
class Form:
    cls: type
    keys: tuple[Any, ...] = ()  # of a dict or a set, or the names of attributes
    option: Any = None  # a deque's maxlen, a defaultdict's factory
    is_table: bool = False  # its children are `Rows.pairs`

    @property
    def is_sequence(self) -> bool:
        """Whether its length may vary."""
        return self.is_table or self.cls in (tuple, *SEQUENCES)

    @property
    def is_mutable(self) -> bool:
        return not issubclass(self.cls, tuple | slice)

    def identity(self) -> Any:
        return (
            self.cls,
            tuple(key if type(key) is tuple else identity(key) for key in self.keys),
            identity(self.option),
            self.is_table,
        )

    def make(self, children: Sequence[Any]) -> Any:
        cls: Any = self.cls
        if self.is_table:
            return Form(cls, (Rows(tuple(children)),), self.option).make([None])
        if cls is Entries:
            return Entries(self.keys, tuple(children))
        if issubclass(cls, tuple):
            return tuple.__new__(cls, children)
        if cls is slice:
            return slice(*children)
        if cls is collections.deque:
            return cls(children, self.option)
        if cls in (list, set):
            return cls(self.keys or children)
        if issubclass(cls, dict):
            made = cls(self.option) if cls is collections.defaultdict else cls()
            for key, child in zip(self.keys, children, strict=True):
                made[key] = child
            return made
        made = cls.__new__(cls)
        for name, child in zip(self.keys, children, strict=True):
            object.__setattr__(made, name, child)
        return made


DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
PLAIN_CONTAINERS = (*SEQUENCES, *DICTS, set)


def container_parts(value: Any, contents: Any = None) -> tuple[Form, Sequence[Any]] | None:
    """Of a tuple, slice, list, deque, dict or set. `contents` replaces what a mutable one holds now."""
    cls = type(value)
    if cls is Entries:
        return _keyed_parts(Form(cls), value)
    if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        return Form(cls), value
    if cls is slice:
        return Form(cls), (value.start, value.stop, value.step)
    if cls not in PLAIN_CONTAINERS:
        return None
    contents = Contents(value, 0).get() if contents is None else contents
    if cls in SEQUENCES:
        return Form(cls, option=getattr(value, "maxlen", None)), contents
    return _keyed_parts(Form(cls, option=getattr(value, "default_factory", None)), contents)


def _keyed_parts(form: Form, entries: Entries) -> tuple[Form, Sequence[Any]]:
    if entries.keys and isinstance(entries.keys[0], Rows):
        return replace(form, is_table=True), entries.keys[0].pairs
    return replace(form, keys=entries.keys), entries.values


def table_parts(form: Form, children: Sequence[Any]) -> tuple[Form, Sequence[Any]]:
    """The parts of a dict or a set as rows, whether or not its keys are known."""
    if form.is_table:
        return form, children
    return replace(form, keys=(), is_table=True), tuple(itertools.zip_longest(form.keys, children))


def parts_of(value: Any, read: Callable[[Location], Any] = lambda at: at.get()) -> tuple[Form, Sequence[Any]] | None:
    """Of a container, or of an instance that was made while tracing. None for anything else."""
    if type(value) in PLAIN_CONTAINERS:
        return container_parts(value, read(Contents(value, storage_of(value).born)))
    if isinstance(value, tuple | slice):
        return container_parts(value)
    if id(value) not in current().storages or isinstance(value, (*PLAIN_CONTAINERS, BaseException)):
        return None
    names = attribute_names(value)
    return Form(type(value), tuple(names)), [read(Field(value, name, 0)) for name in names]
