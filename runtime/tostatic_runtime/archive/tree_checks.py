"""Checks that the trees of a file's program mention only what exists, so that a call never meets a malformed one."""

from __future__ import annotations

from typing import Any

from ..ir import OBJECT, REGISTRY, Descriptor, Kind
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
        program, self.containers = variant.program, containers
        self.types = {
            "input": [v.type for v in program.inputs],
            "output": [v.type for v in program.outputs],
            "column": [],
        }

    def check(self, tree: Tree, above: str = "") -> None:
        sort, _, parts = tree
        expect(self._is_valid(tree) and (sort != "run" or above in _SEQUENCES), f"a `{sort:.20}` tree is malformed")
        outer = self.types["column"]
        if sort == "run":
            self.types["column"], parts = [self._type(column).item() for column in parts[2:]], parts[:1]
        for part in parts:
            self.check(part, sort)
        self.types["column"] = outer

    def _is_valid(self, tree: Tree) -> bool:
        sort, detail, parts = tree
        if sort in self.types or sort == "view":
            return self._type(tree).kind is not Kind.LIST
        if sort in KEYED:
            return type(detail) is tuple and len(set(detail)) == len(parts) == len(detail)
        if sort == "namedtuple":
            return len(named_tuple(*detail)._fields) == len(parts)
        if sort == "deque":
            return detail is None or type(detail) is int and detail >= 0
        if sort in CONTAINERS:
            return type(detail) is tuple and not (parts if sort == "set" else detail)
        if sort == "text":
            return is_text_template(detail, [OBJECT] * len(parts))
        if sort == "choice":
            return len(parts) > 1 and self._type(parts[0]).dtype.kind in "biu" and not self._type(parts[0]).shape
        if sort == "run":
            return self._type(parts[1]).is_integer and all(self._type(part).kind is Kind.LIST for part in parts[2:])
        return not parts and (sort == "constant" or sort == "container" and _is_position(detail, self.containers))

    def _type(self, tree: Tree) -> Descriptor:
        """Of a tree that stands for one value of the program. A view is held to its op's contract, as a node is."""
        sort, detail, parts = tree
        if sort != "view":
            expect(not parts and _is_position(detail, len(self.types.get(sort, ()))), "a tree names no value")
            return self.types[sort][detail]  # type: ignore[no-any-return]
        op, attrs, operands = REGISTRY[detail[0]], dict(detail[1]), list(map(self._type, parts))
        is_view = op.write_back or op.name == "detach"
        expect(is_view and not CONTRACTS[op.name].fault(operands, attrs), "a result is not a valid view")
        return op.results(operands, attrs)[0]


def _is_position(detail: Any, count: int) -> bool:
    return type(detail) is int and 0 <= detail < count
