"""Checks that the signature of a file's program mentions only what exists, so that no call meets a malformed one."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ..ir import INT, OBJECT, Attrs, Descriptor, Kind, Op
from ..ir.descriptor import join
from ..ops.primitives.conversion import detach, overwrite
from ..ops.primitives.effects import is_text_template
from ..signature import Container, Guard, Input, Store, Tree
from .model import Variant
from .validity import at, expect

_SEQUENCES = (tuple, list, collections.deque)


def check_signature(variant: Variant) -> None:
    signature = variant.signature
    arguments, root = list(signature.arguments.walk()), signature.arguments
    is_plain = {tree.sort for tree in arguments} <= {"container", "input", "constant"}
    expect(is_plain and root.sort == "container" and root.detail.cls is dict, "bad arguments")
    checker = _Checker(variant, [value.type for value in variant.program.outputs])
    for tree in [root, *signature.trees(), *(tree for guard in signature.guards for tree in guard.subjects)]:
        checker.check(tree)
    given = {tree.detail for tree in arguments if tree.sort == "input"}
    expect(given == {k for k, each in enumerate(signature.inputs) if each.is_argument}, "an input has no argument")
    expect(all(_has_a_valid_table(each, signature.inputs) for each in signature.inputs), "a bad table of layouts")
    for store in signature.stores:
        expect(store.target.sort == ("input" if store.is_to_array else "argument"), "a store has no target")
        expect(store.new.sort == "output" or not store.is_to_array, "an array takes what is no output")
    expect(all(map(_has_its_subjects, signature.guards)), "a guard has the wrong subjects")


def check_exit(variant: Variant, stores: Sequence[Store], values: Sequence[Descriptor]) -> None:
    """The "output" trees of an exit name the `values` that its pad yields."""
    checker = _Checker(variant, values)
    for store in stores:
        expect(store.target.sort == "argument" and not store.is_to_array, "a store of an exit has no target")
        for tree in store[:3]:
            checker.check(tree)


def _has_a_valid_table(each: Input, inputs: Sequence[Input]) -> bool:
    if not each.layout_of:
        return True
    position, table = each.layout_of
    array = at(inputs, position)
    is_integer = (each.kind, each.dtype, each.shape, each.state) == (Kind.WEAK, INT, (), None)
    fits = bool(array.shape) and all(len(order.ranks) == len(array.shape) for order in table.orders)
    return is_integer and array.is_argument and array.kind is Kind.ARRAY and fits


def _has_its_subjects(guard: Guard) -> bool:
    count, source = len(guard.subjects), guard.test.source
    are_given = all(tree.sort in ("input", "argument") for tree in guard.subjects)
    return are_given and (count > 0 if guard.test.is_variadic else count == ("{0}" in source))


def view_type(op: Op, operands: Sequence[Descriptor], attrs: Attrs) -> Descriptor:
    """A view is held to its op's schema, as a node is."""
    is_view = op.write_back or op in (detach, overwrite)
    expect(is_view and op.schema and not op.schema.fault(operands, attrs), "a view is not valid")
    return op.results(operands, attrs)[0]


class _Checker:
    def __init__(self, variant: Variant, outputs: Sequence[Descriptor]) -> None:
        self.containers = len(variant.signature.mutable_arguments())
        self.types = {"input": [value.type for value in variant.program.inputs], "output": outputs, "column": []}

    def check(self, tree: Tree, in_sequence: bool = False) -> None:
        sort, parts = tree.sort, tree.parts
        expect(self._is_valid(tree) and (sort != "run" or in_sequence), f"a `{sort:.20}` tree is malformed")
        outer = self.types["column"]
        if sort == "run":
            self.types["column"], parts = [self._type(column).item() for column in parts[2:]], parts[:1]
        for part in parts:
            self.check(part, sort == "container" and tree.detail.cls in _SEQUENCES)
        self.types["column"] = outer

    def _is_valid(self, tree: Tree) -> bool:
        sort, detail, parts = tree.sort, tree.detail, tree.parts
        if sort in self.types or sort in ("view", "shared") or (sort == "choice" and detail is not None):
            return self._type(tree).kind is not Kind.LIST
        if sort == "container":
            return isinstance(detail, Container) and _holds(detail, len(parts))
        if sort == "text":
            return is_text_template(detail, [OBJECT] * len(parts))
        if sort == "choice":
            return len(parts) > 1 and self._type(parts[0]).dtype.kind in "biu" and not self._type(parts[0]).shape
        if sort == "run":
            return self._type(parts[1]).is_integer and all(self._type(part).kind is Kind.LIST for part in parts[2:])
        return not parts and (sort == "constant" or sort == "argument" and _is_position(detail, self.containers))

    def _type(self, tree: Tree) -> Descriptor:
        """The type of a tree that stands for one value of the program."""
        if tree.sort == "view":
            return view_type(tree.detail[0], list(map(self._type, tree.parts)), tree.detail[1])
        if tree.sort == "shared" or (tree.sort == "choice" and tree.detail is not None):
            which, *arrays = map(self._type, tree.parts)
            keys = () if tree.sort == "shared" else tree.detail
            has_keys = type(keys) is tuple and len(keys) == len(arrays) - 1 and all(type(key) is int for key in keys)
            is_integer = which.kind is Kind.WEAK and which.is_integer
            expect(has_keys and is_integer and arrays[0].kind is Kind.ARRAY, f"a `{tree.sort}` tree is malformed")
            return functools.reduce(join, arrays)
        known = self.types.get(tree.sort, [])
        expect(not tree.parts and _is_position(tree.detail, len(known)), "a tree names no value")
        return known[tree.detail]  # type: ignore[no-any-return]


def _holds(container: Container, count: int) -> bool:
    """Whether `container` can be built from `count` items."""
    cls, keys = container.cls, container.keys
    if hasattr(cls, "_fields"):
        return len(cls._fields) == count
    if cls is collections.deque:
        return container.option is None or type(container.option) is int and container.option >= 0
    if issubclass(cls, dict | SimpleNamespace):
        return type(keys) is tuple and len(set(keys)) == count == len(keys)
    return type(keys) is tuple and not (count if cls is set else keys)


def _is_position(detail: Any, count: int) -> bool:
    return type(detail) is int and 0 <= detail < count
