"""Builds the Python value that a tree describes, once its program has run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..ir import REGISTRY
from ..ops.effects import render
from .model import Tree
from .rebuilding import check_preconditions

# By the sort of their tree. A subclass comes before its base.
CONTAINERS: dict[str, type] = {
    "tuple": tuple,
    "list": list,
    "deque": collections.deque,
    "slice": slice,
    "set": set,
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
}
KEYED = ("counter", "ordered_dict", "dict", "object")
MUTABLE = (list, collections.deque, set, dict)


@functools.lru_cache(256)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


class Assembler:
    def __init__(self, inputs: Sequence[Any], containers: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.given = {"input": inputs, "container": containers, "output": outputs}

    def build(self, tree: Tree) -> Any:
        sort, detail, parts = tree
        if sort in self.given:
            return self.given[sort][detail]
        if sort == "constant":
            return detail
        if sort == "choice":
            return self.choice(self.build(parts[0]), parts[1:])
        built = [item for part in parts for item in (self.run(part) if part.sort == "run" else [self.build(part)])]
        if sort == "view":
            op, attrs = REGISTRY[detail[0]], dict(detail[1])
            check_preconditions(op, built, attrs)
            if op.name == "reshape" and isinstance(built[0], np.ndarray) and built[0].ndim > 1:
                built[0] = np.ascontiguousarray(built[0])  # it was saved as a view of an array in C order
            return built[0].detach() if op.name == "detach" else op(*built, **attrs)
        return self.text(detail, built) if sort == "text" else self.container(sort, detail, built)

    def container(self, sort: str, detail: Any, items: list[Any]) -> Any:
        if sort in KEYED:
            named = dict(zip(detail, items, strict=True))
            return SimpleNamespace(**named) if sort == "object" else CONTAINERS[sort](named)
        if sort == "namedtuple":
            return named_tuple(*detail)(*items)
        if sort == "deque":
            return collections.deque(items, detail)
        return slice(*items) if sort == "slice" else CONTAINERS[sort](detail or items)

    def choice(self, which: Any, options: Sequence[Tree]) -> Any:
        return self.build(options[which])

    def text(self, template: Any, operands: Sequence[Any]) -> Any:
        return render(template, operands)

    def run(self, tree: Tree) -> Iterator[Any]:
        item, length, *columns = tree.parts
        for _, *row in zip(range(self.build(length)), *map(self.build, columns), strict=False):
            yield self.item(item, row)

    def item(self, tree: Tree, row: Sequence[Any]) -> Any:
        self.given["column"] = row
        return self.build(tree)
