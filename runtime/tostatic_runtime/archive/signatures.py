"""A signature as JSON, and back."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from ..ir import OBJECT, REGISTRY, Kind
from ..signature import Container, Guard, Input, Signature, Store, Tree
from ..signature.guards import KEPT_TESTS
from ..signature.layouts import LayoutTable, StrideOrder
from ..signature.stores import overwrite, overwrite_with_history, refill
from . import limits
from .data import DTYPES, decode, dtype_name, encode
from .validity import at, expect, printable, typed

Json = dict[str, Any]

# By their name in a file. A subclass comes before its base.
_CLASSES: dict[str, type] = {
    "tuple": tuple,
    "list": list,
    "deque": collections.deque,
    "slice": slice,
    "set": set,
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
    "object": SimpleNamespace,
}
_WRITES = {"elements": overwrite, "history": overwrite_with_history, "items": refill}


def portable(container: Container) -> Container:
    """The container as it will be loaded, with a built-in class in the place of one of the user's."""
    return _container(*_spelling(container))


def _spelling(container: Container) -> tuple[str, Any]:
    cls = container.cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple", (cls.__name__, cls._fields)
    name = next((name for name, known in _CLASSES.items() if issubclass(cls, known)), "object")
    return name, container.option if name == "deque" else container.keys


def _container(name: str, detail: Any) -> Container:
    if name == "namedtuple":
        return Container(_named_tuple(*detail))
    return Container(collections.deque, option=detail) if name == "deque" else Container(_CLASSES[name], detail)


@functools.lru_cache(256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def encode_signature(signature: Signature) -> Json:
    tree = _TreeEncoder().tree
    exits = [_encode_stores(stores, _TreeEncoder().tree) for stores in signature.exits]
    return {
        "inputs": list(map(_encode_input, signature.inputs)),
        "arguments": _TreeEncoder().tree(signature.arguments),
        "guards": [
            [test.name, list(map(tree, subjects)), encode(expected), description]
            for test, subjects, expected, description in signature.guards
        ],
        "stores": _encode_stores(signature.stores, tree),
        "result": tree(signature.result),
        **({"exits": exits} if exits else {}),
    }


def _encode_stores(stores: Sequence[Store], tree: Callable[[Tree], Any]) -> list[Any]:
    names = {write: name for name, write in _WRITES.items()}
    return [[*map(tree, store[:3]), names[store.write]] for store in stores]


def _encode_input(each: Input) -> Json:
    encoded: Json = {
        "name": each.name,
        "kind": each.kind.value,
        "dtype": None if each.kind is Kind.OBJECT else dtype_name(each.dtype),
        "shape": list(each.shape),
        "differentiable": each.differentiable,
        "state": each.state,
    }
    if each.layout_of:
        position, table = each.layout_of
        encoded["layout_of"] = [position, [[order.is_dense, *order.ranks] for order in table.orders]]
    return encoded


class _TreeEncoder:
    def __init__(self) -> None:
        self.numbers: dict[Tree, int] = {}  # of the trees that have parts, in the order in which they end

    def tree(self, tree: Tree) -> list[Any]:
        if tree in self.numbers:
            return ["same", self.numbers[tree]]
        sort, detail, parts = tree.sort, tree.detail, list(map(self.tree, tree.parts))
        if sort == "container":
            sort, detail = _spelling(detail)
        elif sort == "view":
            detail = detail[0].name, tuple(detail[1].items())
        if parts or tree.sort == "container":
            self.numbers[tree] = len(self.numbers)
        return [sort, encode(detail), *parts]


def decode_signature(encoded: Json) -> Signature:
    tree = _TreeDecoder().tree
    guards = [
        Guard(KEPT_TESTS[test], tuple(map(tree, subjects)), decode(expected), typed(description, str))
        for test, subjects, expected, description in encoded["guards"]
    ]
    stores = _decode_stores(encoded["stores"], tree)
    exits = [_decode_stores(each, _TreeDecoder().tree) for each in typed(encoded.get("exits", []), list)]
    inputs, arguments = list(map(_decode_input, encoded["inputs"])), _TreeDecoder().tree(encoded["arguments"])
    return Signature(inputs, arguments, guards, stores, tree(encoded["result"]), exits)


def _decode_stores(encoded: Any, tree: Callable[[Any], Tree]) -> list[Store]:
    return [Store(tree(target), tree(new), tree(when), _WRITES[how]) for target, new, when, how in encoded]


def _decode_input(encoded: Json) -> Input:
    kind, shape = Kind(encoded["kind"]), tuple(typed(encoded["shape"], list))
    name, dtype = printable(encoded["name"]), OBJECT.dtype if kind is Kind.OBJECT else DTYPES[encoded["dtype"]]
    expect(kind is not Kind.LIST and all(dim is None or type(dim) in (int, str) for dim in shape), "a bad input")
    layout_of = _decode_layout_of(*encoded["layout_of"]) if "layout_of" in encoded else None
    return Input(name, kind, dtype, shape, typed(encoded["differentiable"], bool), encoded["state"], None, layout_of)


def _decode_layout_of(position: Any, entries: Any) -> tuple[int, LayoutTable]:
    orders = (
        StrideOrder(typed(is_dense, bool), tuple(None if rank is None else typed(rank, int) for rank in ranks))
        for is_dense, *ranks in typed(entries, list)
    )
    return typed(position, int), LayoutTable(tuple(orders))


class _TreeDecoder:
    def __init__(self) -> None:
        self.numbered: list[Tree] = []
        self.extents: dict[Tree, tuple[int, int]] = {}  # height and size, with each mention of a tree counted

    def tree(self, encoded: Any) -> Tree:
        sort, detail, *parts = typed(encoded, list)
        if sort == "same":
            return at(self.numbered, detail)
        detail = decode(detail)
        if typed(sort, str) in _CLASSES or sort == "namedtuple":
            sort, detail = "container", _container(sort, detail)
        elif sort == "view":
            detail = REGISTRY[detail[0]], dict(detail[1])
        tree = Tree(sort, detail, tuple(map(self.tree, parts)))
        self._measure(tree, [self.extents[part] for part in tree.parts])
        if parts or sort == "container":
            self.numbered.append(tree)
        return tree

    def _measure(self, tree: Tree, parts: Sequence[tuple[int, int]]) -> None:
        height, size = max((part[0] + 1 for part in parts), default=0), 1 + sum(part[1] for part in parts)
        expect(height <= limits.MOST_NESTING, f"its containers are nested past the limit of {limits.MOST_NESTING}")
        expect(size <= limits.MOST_PARTS, f"a value has more than {limits.MOST_PARTS} parts, which is the limit")
        self.extents[tree] = height, size
