"""Checks that the trees of a file's program mention only what exists, so that a call never meets a malformed one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir import REGISTRY, Descriptor, Kind
from .contracts import CONTRACTS, is_text_template
from .model import Tree, Variant
from .rebuilding import expect
from .trees import CONTAINERS, KEYED, MUTABLE, named_tuple

_SEQUENCES = ("tuple", "list", "deque")
_AMONG_ARGUMENTS = {*CONTAINERS, "namedtuple", "input", "constant"}


def check_trees(variant: Variant) -> None:
    arguments = list(variant.arguments.walk())
    expect(variant.arguments.sort == "dict" and {tree.sort for tree in arguments} <= _AMONG_ARGUMENTS, "bad arguments")
    checker = _Checker(variant, sum(issubclass(CONTAINERS.get(tree.sort, tuple), MUTABLE) for tree in arguments[1:]))
    for tree in [variant.arguments, variant.result, *(tree for store in variant.stores for tree in store[:3])]:
        checker.check(tree)
    given = {tree.detail for tree in arguments if tree.sort == "input"}
    expect(given == {k for k, each in enumerate(variant.inputs) if each.state is None}, "an input has no argument")
    expect(all(store.target.sort in ("input", "container") for store in variant.stores), "a store has no target")


class _Checker:
    def __init__(self, variant: Variant, containers: int) -> None:
        self.outputs = [value.type for value in variant.program.outputs]
        self.counts = {"input": len(variant.inputs), "output": len(self.outputs), "container": containers, "column": 0}

    def check(self, tree: Tree, above: str = "") -> None:
        expect(self._is_valid(*tree) and (tree.sort != "run" or above in _SEQUENCES), f"a bad `{tree.sort:.20}` tree")
        outer = self.counts["column"]
        self.counts["column"] = len(tree.parts) - 2 if tree.sort == "run" else outer
        expect(tree.sort != "output" or self._type(tree).kind is not Kind.LIST, "a tensor array is outside a run")
        for part in tree.parts[:2] if tree.sort == "run" else tree.parts:
            self.check(part, tree.sort)
        self.counts["column"] = outer

    def _is_valid(self, sort: str, detail: Any, parts: Sequence[Tree]) -> bool:
        stand_ins: Any = parts  # the rules of attributes count operands, and look no further
        if sort in self.counts:
            return type(detail) is int and 0 <= detail < self.counts[sort] and not parts
        if sort in KEYED:
            return type(detail) is tuple and len(set(detail)) == len(parts) == len(detail)
        if sort == "namedtuple":
            return len(named_tuple(*detail)._fields) == len(parts)
        if sort == "deque":
            return detail is None or type(detail) is int and detail >= 0
        if sort in CONTAINERS:
            return type(detail) is tuple and not (parts if sort == "set" else detail)
        if sort == "text":
            return is_text_template(detail, stand_ins)
        if sort == "view":
            name, attrs = detail
            is_view = name == "detach" or name in CONTRACTS and REGISTRY[name].write_back
            return bool(is_view and parts and dict(attrs) is not None)
        if sort == "choice":
            return len(parts) > 1 and (parts[0].sort == "column" or self._type(parts[0]).dtype.kind in "biu")
        if sort == "run":
            return self._type(parts[1]).is_integer and all(self._type(part).kind is Kind.LIST for part in parts[2:])
        return sort == "constant" and not parts

    def _type(self, tree: Tree) -> Descriptor:
        expect(tree.sort == "output" and self._is_valid(*tree), "a tree needs an output")
        return self.outputs[tree.detail]  # type: ignore[no-any-return]
