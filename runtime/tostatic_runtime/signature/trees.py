"""Python values as data: how to find one outside a program, and how to build one from a program's outputs."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType
from typing import Any


@dataclass(frozen=True, eq=False)
class Path:
    """How a call finds an object outside the function: one step from its `parents`.

    "argument": the one at position `detail`, or of that name. "object": `detail` itself.
    "attribute", "item": the parent's, by `detail`. "keys", "values": the parent's, as a tuple.
    "lookup": `parent.get(*detail)`. "call": `detail(*parents)`.
    """

    step: str
    detail: Any
    parents: tuple[Path, ...]
    label: str  # as the user would write it
    type: type = object  # of what was there at capture

    @property
    def is_fixed(self) -> bool:
        """Whether it leads to the same object on every call."""
        return self.step == "object"

    def ancestry(self) -> Iterator[Path]:
        yield self
        for parent in self.parents:
            yield from parent.ancestry()


@dataclass(frozen=True)
class Container:
    """A tuple, slice, list, deque, dict, set or instance, less its items."""

    cls: type
    keys: tuple[Any, ...] = ()  # of a dict or a set, or the names of attributes
    option: Any = None  # a deque's maxlen, a defaultdict's factory

    @property
    def is_mutable(self) -> bool:
        return not issubclass(self.cls, tuple | slice)

    def make(self, children: Sequence[Any]) -> Any:
        cls: Any = self.cls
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
        return self._instance(children)

    def _instance(self, children: Sequence[Any]) -> Any:
        """An instance with these attributes. It runs no `__new__` or setter of the user's, which have run already."""
        base: Any = self.cls
        while isinstance(base.__new__, FunctionType):
            base = base.__base__
        made = base.__new__(self.cls)
        for name, child in zip(self.keys, children, strict=True):
            if isinstance(getattr(self.cls, name, None), MemberDescriptorType):
                object.__setattr__(made, name, child)
            else:
                vars(made)[name] = child
        return made


@dataclass(frozen=True, eq=False)
class Tree:
    """A Python value in terms of a program's inputs and outputs. A tree that is mentioned twice is one object.

    "constant": `detail`. "input", "output": the program's, at position `detail`.
    "container": the `Container` in `detail`, holding `parts`. "view": the `(op, attrs)` in `detail`, on `parts`.
    "text": the template in `detail`, filled with `parts`. "choice": the first part picks one of the others,
    by position or by its key in `detail`; the last has none, and is the default.
    "shared": an integer and an array; all such trees with the same integer are the first of their arrays.
    "run": many items of a sequence; `parts` are the item, their number, and the tensor arrays that they come from.
    "column": inside a run's item, its element of the tensor array at position `detail`.
    "argument": the mutable container at position `detail` among the arguments, in preorder.

    A file cannot hold "outer", which is what the `Path` in `detail` leads to, or "call", which is `detail(*parts)`.
    """

    sort: str
    detail: Any = None
    parts: tuple[Tree, ...] = ()

    def walk(self) -> Iterator[Tree]:
        """In preorder."""
        yield self
        for part in self.parts:
            yield from part.walk()


def constant(value: Any) -> Tree:
    return Tree("constant", value)


def outer(path: Path) -> Tree:
    return Tree("outer", path)


def keys_of(choice: Tree) -> Sequence[int]:
    """Of each option but the last."""
    return choice.detail or range(len(choice.parts) - 2)


def rewriter(rule: Callable[[Tree], Tree | None]) -> Callable[[Tree], Tree]:
    """A function that replaces each subtree for which `rule` gives another. Trees that were one stay one."""
    done: dict[Tree, Tree] = {}

    def rewrite(tree: Tree) -> Tree:
        if tree not in done:
            parts = () if (found := rule(tree)) else tuple(map(rewrite, tree.parts))
            done[tree] = found or (tree if parts == tree.parts else Tree(tree.sort, tree.detail, parts))
        return done[tree]

    return rewrite
