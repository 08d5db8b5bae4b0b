"""A model from a JSON index and its arrays, with everything in it checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..eager import Parameter, Tensor, wrap
from ..eager.custom_call import Call
from ..errors import Source
from ..ir import CONST, IF, OBJECT, REGISTRY, WHILE, Block, Kind, Node, Program, Value, describe
from ..ir.descriptor import WEAK_DTYPES
from ..ops.queries import tracking_of
from . import limits
from .contracts import CONTRACTS
from .data import DTYPES, decode
from .generators import decode_generator
from .model import TENSOR_ROLES, Entry, Input, Method, Model, Store, Tree, Variant
from .rebuilding import Invalid, expect, rebuild
from .tree_checks import check_trees

Json = dict[str, Any]
T = TypeVar("T")


def check_header(index: Any) -> None:
    """All that can be refused before any array is read."""
    expect(isinstance(index, dict) and index.get("format") == limits.FORMAT, "it is not a saved tostatic program")
    version = _typed(index["version"], int)
    expect(version <= limits.VERSION, f"its format version, {version}, is newer than this tostatic reads: upgrade it")
    expect(version >= 1, f"there is no format version {version}")
    waiting = [(variant["body"], 0) for method in index["methods"].values() for variant in method["variants"]]
    count = 0
    while waiting:
        block, depth = waiting.pop()
        count += len(block["nodes"]) + 1
        expect(count <= limits.MOST_OPS, f"it has more than {limits.MOST_OPS} ops, which is the limit")
        expect(depth <= limits.MOST_NESTING, f"its blocks are nested past the limit of {limits.MOST_NESTING}")
        waiting += [(inner, depth + 1) for node in block["nodes"] for inner in node.get("blocks", ())]
    for name, module in index["custom_ops"].items():
        try:
            Call(name, (), (), ()).op  # noqa: B018
        except LookupError:
            cure = "define it, as the script that saved it did," if module == "__main__" else f"import {module}"
            raise Invalid(f"it uses the custom op `{name}`, which is not registered: {cure} first") from None


def decode_model(index: Json, arrays: Sequence[np.ndarray[Any, Any]]) -> Model:
    return _Decoder(index, arrays).model()


def _typed(value: Any, cls: type[T]) -> T:
    expect(type(value) is cls, f"{value!r:.40} stands where the format has {cls.__name__}")
    return value  # type: ignore[no-any-return]


def _name(value: Any) -> str:
    expect(_typed(value, str).isprintable(), f"{value!r:.40} is not a name")
    return value  # type: ignore[no-any-return]


def _at(items: Sequence[T], position: Any) -> T:
    expect(0 <= _typed(position, int) < len(items), f"there is no item {position} among {len(items)}")
    return items[position]  # type: ignore[no-any-return]


def _source(file: Any, line: Any, function: Any) -> Source:
    expect(0 <= _typed(line, int) < 2**30, "a line number is out of range")
    return Source(f"<{_name(file)}>", line, _name(function))  # in brackets, no traceback opens a file of that name


def _tree(encoded: Any, depth: int = 0) -> Tree:
    expect(depth <= limits.MOST_NESTING, f"its containers are nested past the limit of {limits.MOST_NESTING}")
    sort, detail, *parts = _typed(encoded, list)
    return Tree(_typed(sort, str), decode(detail), tuple(_tree(part, depth + 1) for part in parts))


class _Decoder:
    def __init__(self, index: Json, arrays: Sequence[np.ndarray[Any, Any]]) -> None:
        self.index, self.arrays = index, arrays
        self.sources = [_source(*source) for source in index["sources"]]
        self.owned: set[int] = set()  # arrays that may be written to, and so have one user
        self.state = list(map(self._entry, index["state"]))
        self.visible: dict[int, Value] = {}
        self.count = 0

    def model(self) -> Model:
        methods = {
            _name(name): Method(list(map(_name, method["parameters"])), list(map(self._variant, method["variants"])))
            for name, method in self.index["methods"].items()
        }
        expect(methods and all(method.variants for method in methods.values()), "it holds no program")
        listed = self.index["state_dict"]
        names = [name for entry in self.state if entry.role in TENSOR_ROLES for name in entry.names]
        expect(sorted(_typed(listed, list)) == sorted(set(names)) == sorted(names), "its state_dict has other names")
        return Model(_name(self.index["name"]), methods, self.state, listed, _typed(self.index["training"], bool))

    def _data(self, encoded: Json) -> Any:
        if "array" not in encoded:
            return decode(encoded["value"])
        expect(encoded["array"] not in self.owned, "an array of the state has a second use")
        return _at(self.arrays, encoded["array"])

    def _entry(self, encoded: Json) -> Entry:
        names, role = list(map(_name, _typed(encoded["names"], list))), encoded["role"]
        expect(names and role in (*TENSOR_ROLES, "constant", "generator"), "an entry lacks a name or a role")
        if role == "generator":
            return Entry(names, role, decode_generator(encoded["generator"]))
        value = self._data(encoded)
        is_tensor = role != "constant" or "stop_gradient" in encoded
        is_number = type(value) in WEAK_DTYPES and not is_tensor
        expect(is_number or isinstance(value, np.ndarray | np.generic), f"`{names[0]}` is not an array")
        self.owned.add(encoded.get("array", -1))
        if is_tensor:
            data, value = value, Parameter(0.0, stop_gradient=True) if role == "parameter" else wrap(None)
            value._data = data  # the constructor would copy it
            value.stop_gradient = _typed(encoded["stop_gradient"], bool)
        return Entry(names, role, value)

    def _input(self, encoded: Json) -> Input:
        kind, state, shape = Kind(encoded["kind"]), encoded["state"], tuple(_typed(encoded["shape"], list))
        name, dtype = _name(encoded["name"]), OBJECT.dtype if kind is Kind.OBJECT else DTYPES[encoded["dtype"]]
        expect(kind is not Kind.LIST and all(dim is None or type(dim) in (int, str) for dim in shape), "a bad input")
        entry = None if state is None else _at(self.state, state)
        expect((kind is Kind.OBJECT) == bool(entry and entry.role == "generator"), "only a generator is an object")
        if entry and kind is not Kind.OBJECT:
            data = describe(entry.value._data if isinstance(entry.value, Tensor) else entry.value)
            expect((data.dtype, data.shape) == (dtype, shape), f"`{entry.names[0]}` is not the array that is read")
        return Input(name, kind, dtype, shape, _typed(encoded["differentiable"], bool), state)

    def _variant(self, encoded: Json) -> Variant:
        inputs, symbols = list(map(self._input, encoded["inputs"])), {}  # type: ignore[var-annotated]
        self.visible, self.count = {}, 0
        expect(encoded["body"]["args"] == len(inputs), "a program does not take its inputs")
        skeleton = Program(_name(encoded["name"]), self._block(encoded["body"]))
        for value, each in zip(skeleton.inputs, inputs, strict=True):
            value.name = each.name if each.name.isidentifier() else ""
        values = [None if each.state is None else self.state[each.state].value for each in inputs]
        types = [each.descriptor(tracking_of(value), symbols) for each, value in zip(inputs, values, strict=True)]
        training = encoded["training"]
        variant = Variant(
            rebuild(skeleton, types),
            inputs,
            _tree(encoded["arguments"]),
            _tree(encoded["result"]),
            [Store(_tree(a), _tree(b), _tree(c), _typed(tracked, bool)) for a, b, c, tracked in encoded["stores"]],
            training if training is None else _typed(training, bool),
            _typed(encoded["c_order"], bool),
            _typed(encoded["distinct"], bool),
        )
        check_trees(variant)
        return variant

    def _define(self, count: Any) -> list[Value]:
        """Values take their numbers in the order of their definitions."""
        expect(0 <= _typed(count, int) <= 4 * limits.MOST_OPS - self.count, "it defines too many values")
        values = [Value(OBJECT) for _ in range(count)]
        self.visible.update(enumerate(values, start=self.count))
        self.count += count
        return values

    def _read(self, numbers: Any) -> list[Value]:
        expect(all(_typed(number, int) in self.visible for number in numbers), "a value is read out of its scope")
        return [self.visible[number] for number in numbers]

    def _block(self, encoded: Json) -> Block:
        outer = len(self.visible)
        block = Block(self._define(encoded["args"]), list(map(self._node, encoded["nodes"])))
        block.yields = self._read(encoded["yields"])
        while len(self.visible) > outer:
            self.visible.popitem()
        return block

    def _node(self, encoded: Json) -> Node:
        name, inputs = encoded["op"], self._read(encoded["in"])
        expect(name in CONTRACTS or name in ("const", "if", "while"), f"there is no op {name!r:.40}")
        op = REGISTRY[name]
        blocks = list(map(self._block, encoded.get("blocks", ())))
        expected = {IF: [0, 0], WHILE: [len(inputs) - 1]}.get(op, [])
        expect([len(block.args) for block in blocks] == expected, f"`{name}` has the wrong blocks")
        expect(len(inputs) == {CONST: 0, IF: 1}.get(op, len(inputs)), f"`{name}` has the wrong number of operands")
        attrs = {key: decode(value) for key, value in encoded.get("attrs", {}).items()}
        source = _at(self.sources, encoded["source"]) if "source" in encoded else None
        node = Node(op, inputs, {"data": self._data(encoded)} if op is CONST else attrs, blocks, source)
        node.outputs = self._define(encoded["out"])
        return node
