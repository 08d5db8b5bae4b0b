"""A model from a JSON index and its arrays, with everything in it checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..custom.calls import CustomCall
from ..errors import Source
from ..ir import (
    CALL,
    CONST,
    OBJECT,
    REGISTRY,
    TRY,
    Attrs,
    Block,
    Descriptor,
    Dim,
    Function,
    Kind,
    Node,
    Op,
    Program,
    Tracking,
    Try,
    Value,
    describe,
    view_of,
)
from ..ir.schema import is_dtype, is_kind, is_shape, of_type, one_of, or_none, row
from ..ir.sizes import RAGGED
from ..ops.operands.queries import tracking_of
from ..signature import Input
from ..signature.overlap import data_of
from . import limits
from .data import decode
from .exits import check_pads
from .model import MODES, TENSOR_ROLES, Method, Model, Variant
from .objects import check_objects
from .rebuilding import rebuild
from .signature_checks import check_signature
from .signatures import decode_signature
from .state import StateDecoder
from .validity import Invalid, at, expect, printable, typed

Json = dict[str, Any]
_is_declaration = row(one_of(*Kind), or_none(is_kind), or_none(is_dtype), is_shape, of_type(Tracking))


def check_header(index: Any) -> None:
    """All that can be refused before any array is read."""
    expect(isinstance(index, dict) and index.get("format") == limits.FORMAT, "it is not a saved tostatic program")
    version = typed(index["version"], int)
    expect(version <= limits.VERSION, f"its format version, {version}, is newer than this tostatic reads: upgrade it")
    expect(version >= 1, f"there is no format version {version}")
    variants = [variant for method in index["methods"].values() for variant in method["variants"]]
    most = limits.MOST_FUNCTIONS
    expect(all(len(x.get("functions", ())) <= most for x in variants), f"a program has more than {most} functions")
    waiting = [(part["body"], 0) for variant in variants for part in (variant, *variant.get("functions", ()))]
    count = 0
    while waiting:
        block, depth = waiting.pop()
        count += len(block["nodes"]) + 1
        expect(count <= limits.MOST_OPS, f"it has more than {limits.MOST_OPS} ops, which is the limit")
        expect(depth <= limits.MOST_NESTING, f"its blocks are nested past the limit of {limits.MOST_NESTING}")
        waiting += [(inner, depth + 1) for node in block["nodes"] for inner in node.get("blocks", ())]
    for name, module in index["custom_ops"].items():
        try:
            CustomCall(name, (), (), ()).op  # noqa: B018
        except LookupError:
            cure = "define it, as the script that saved it did," if module == "__main__" else f"import {module}"
            raise Invalid(f"it uses the custom op `{name}`, which is not registered: {cure} first") from None


def decode_model(index: Json, arrays: Sequence[np.ndarray[Any, Any]]) -> Model:
    return _Decoder(index, arrays).model()


def _source(file: Any, line: Any, function: Any) -> Source:
    expect(0 <= typed(line, int) < 2**30, "a line number is out of range")
    return Source(f"<{printable(file)}>", line, printable(function))  # no traceback opens a file in brackets


def _mode(mode: Any) -> str:
    expect(mode in MODES, f"there is no mode {mode!r:.40}")
    return mode  # type: ignore[no-any-return]


def _declared(encoded: Any) -> Descriptor:
    """A parameter or a result. `rebuild` checks it against the values that it describes."""
    expect(_is_declaration(parts := decode(encoded), ()), "a declaration is not valid")
    kind, item_kind, dtype, shape, tracking = parts
    fits = (kind is Kind.LIST) == bool(item_kind) and (kind is Kind.OBJECT) == (dtype is None)
    expect(fits and len(shape) <= limits.MOST_AXES, "a declaration is not valid")
    dims = tuple(RAGGED if n is None else n for n in shape)
    return OBJECT if kind is Kind.OBJECT else Descriptor(kind, dtype, dims, tracking, item_kind)


def _declare_parameters(block: Block, parameters: Sequence[Any]) -> None:
    expect(len(block.args) == len(parameters), "a block does not take its parameters")
    for arg, parameter in zip(block.args, parameters, strict=True):
        arg.type = _declared(parameter)


class _Decoder:
    def __init__(self, index: Json, arrays: Sequence[np.ndarray[Any, Any]]) -> None:
        self.index, self.state = index, StateDecoder(arrays)
        self.sources = [_source(*source) for source in index["sources"]]
        for entry in index["state"]:
            self.state.add(entry)
        self.visible: dict[int, Value] = {}
        self.count = 0
        self.functions: list[Function] = []

    def model(self) -> Model:
        index, state = self.index, self.state.entries
        methods = {printable(name): self._method(method) for name, method in index["methods"].items()}
        expect(methods and all(method.variants for method in methods.values()), "it holds no program")
        listed = index["state_dict"]
        names = [name for entry in state if entry.role in TENSOR_ROLES for name in entry.names]
        expect(sorted(typed(listed, list)) == sorted(set(names)) == sorted(names), "its state_dict has other names")
        return Model(
            printable(index["name"]),
            methods,
            state,
            listed,
            typed(index["training"], bool),
            _mode(index["mode"]),
            [typed(name, str) for name in typed(index.get("sublayers", []), list)],
            typed(index.get("overrides_modes", False), bool),
        )

    def _method(self, encoded: Json) -> Method:
        return Method(list(map(printable, encoded["parameters"])), list(map(self._variant, encoded["variants"])))

    def _state_behind(self, each: Input) -> Any:
        entry = None if each.state is None else at(self.state.entries, each.state)
        expect((each.kind is Kind.OBJECT) == bool(entry and entry.role == "generator"), "only a generator is an object")
        if entry and each.kind is not Kind.OBJECT:
            data = describe(data_of(entry.value))
            fits = (data.dtype, data.shape) == (each.dtype, each.shape)
            expect(fits, f"`{entry.names[0]}` is not the array that is read")
        return entry and entry.value

    def _variant(self, encoded: Json) -> Variant:
        signature, symbols = decode_signature(encoded), dict[str, Dim]()
        self._decode_functions(encoded.get("functions", []))
        expect(encoded["body"]["args"] == len(signature.inputs), "a program does not take its inputs")
        skeleton = Program(printable(encoded["name"]), self._body(encoded["body"]))
        for value, each in zip(skeleton.inputs, signature.inputs, strict=True):
            value.name = each.name if each.name.isidentifier() else ""
        types = [each.descriptor(tracking_of(self._state_behind(each)), symbols) for each in signature.inputs]
        variant = Variant(rebuild(skeleton, types), signature, tuple(map(_mode, encoded["modes"])))
        check_signature(variant)
        check_pads(variant)
        check_objects(variant.program)
        return variant

    def _decode_functions(self, entries: list[Json]) -> None:
        """All are declared before any body is read, since they may call each other."""
        self.functions = [Function(printable(x["name"]), Block(), list(map(_declared, x["results"]))) for x in entries]
        for function, entry in zip(self.functions, entries, strict=True):
            function.body = self._body(entry["body"])
            _declare_parameters(function.body, entry["parameters"])

    def _body(self, encoded: Json) -> Block:
        self.visible, self.count = {}, 0
        return self._block(encoded)

    def _define(self, count: Any) -> list[Value]:
        """Values take their numbers in the order of their definitions."""
        expect(0 <= typed(count, int) <= 4 * limits.MOST_OPS - self.count, "it defines too many values")
        values = [Value(OBJECT) for _ in range(count)]
        self.visible.update(enumerate(values, start=self.count))
        self.count += count
        return values

    def _read(self, numbers: Any) -> list[Value]:
        expect(all(typed(number, int) in self.visible for number in numbers), "a value is read out of its scope")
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
        op = CALL if name == "call" else REGISTRY.get(name)
        if op is None or not (op.schema or op is CALL):
            raise Invalid(f"there is no op {name!r:.40}")
        blocks = list(map(self._block, encoded.get("blocks", ())))
        source = at(self.sources, encoded["source"]) if "source" in encoded else None
        node = Node(op, inputs, self._attrs(op, encoded), blocks, source)
        node.recomputed = typed(encoded.get("recomputed", False), bool)
        node.reassoc, node.outputs = typed(encoded.get("reassoc", False), bool), self._define(encoded["out"])
        fault = view_of(node).count_fault() if op.regions else blocks and "has the wrong blocks"
        expect(not fault, f"`{name}` {fault}")
        if op is TRY and not Try(node).pads:
            _declare_parameters(Try(node).handler, encoded["parameters"])
        return node

    def _attrs(self, op: Op, encoded: Json) -> Attrs:
        if op is CONST:
            return {"data": self.state.data(encoded)}
        if op is CALL:
            return {"callee": at(self.functions, encoded["callee"])}
        functions = {key: at(self.functions, number) for key, number in encoded.get("functions", {}).items()}
        return {key: decode(value) for key, value in encoded.get("attrs", {}).items()} | functions
