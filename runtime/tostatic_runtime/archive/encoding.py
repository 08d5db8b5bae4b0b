"""A model as a JSON index and a list of arrays."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..devices import on_host
from ..eager import Tensor
from ..eager.custom_call import Call
from ..errors import Source, UnsupportedError
from ..ir import CONST, IF, WHILE, Block, Kind, Node, Value
from . import limits
from .contracts import CONTRACTS
from .data import NotPlain, dtype_name, encode
from .generators import encode_generator
from .model import Entry, Input, Model, Tree, Variant

Json = dict[str, Any]


def encode_model(model: Model) -> tuple[Json, list[np.ndarray[Any, Any]]]:
    """The index lacks its table of arrays, which is made as they are written."""
    encoder = _Encoder()
    index = {
        "format": limits.FORMAT,
        "version": limits.VERSION,
        "name": model.name,
        "training": model.training,
        "state": list(map(encoder.entry, model.state)),
        "state_dict": list(model.state_dict),
        "methods": {
            name: {"parameters": list(method.parameters), "variants": list(map(encoder.variant, method.variants))}
            for name, method in model.methods.items()
        },
        "custom_ops": encoder.custom_ops,
        "sources": [[_file_name(s.file), s.line, s.function] for s in encoder.sources],
    }
    return index, encoder.arrays


def _file_name(path: str) -> str:
    """The format takes only printable names, and a file's may hold a no-break space or an undecodable byte."""
    return "".join(c if c.isprintable() else "?" for c in os.path.basename(path).strip("<>"))


def _refusal(what: object, where: str, source: Source | None = None) -> UnsupportedError:
    cure = "use bool, integers, float16 to float64 and complex numbers, and NumPy's or Python's own generators."
    return UnsupportedError(f"{where} holds {what}, which cannot be saved.", cure, source=source)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.custom_ops: dict[str, str] = {}
        self.sources: dict[Source, int] = {}
        self._positions: dict[Hashable, int] = {}
        self._numbers: dict[Value, int] = {}

    def _data(self, data: Any, key: Hashable) -> Json:
        if not isinstance(data, np.ndarray):
            return {"value": encode(data)}
        dtype_name(data.dtype)
        if key not in self._positions:
            self._positions[key] = len(self.arrays)
            self.arrays.append(data)
        return {"array": self._positions[key]}

    def entry(self, entry: Entry) -> Json:
        value, encoded = entry.value, {"names": list(entry.names), "role": entry.role}
        try:
            if entry.role == "generator":
                return encoded | {"generator": encode_generator(value)}
            if isinstance(value, Tensor):
                return encoded | self._data(on_host(value._data), id(value)) | {"stop_gradient": value.stop_gradient}
            return encoded | self._data(value, id(value))
        except NotPlain as what:
            raise _refusal(what, f"`{entry.names[0]}`") from None

    def variant(self, variant: Variant) -> Json:
        self._numbers = {}
        return {
            "training": variant.training,
            "c_order": variant.c_order,
            "distinct": variant.distinct,
            "inputs": list(map(_input, variant.inputs)),
            "arguments": _tree(variant.arguments),
            "result": _tree(variant.result),
            "stores": [[*map(_tree, store[:3]), store.tracked] for store in variant.stores],
            "name": variant.program.name,
            "body": self._block(variant.program.body),
        }

    def _define(self, values: Sequence[Value]) -> int:
        self._numbers.update({value: k for k, value in enumerate(values, start=len(self._numbers))})
        return len(values)

    def _block(self, block: Block) -> Json:
        return {
            "args": self._define(block.args),
            "nodes": list(map(self._node, block.nodes)),
            "yields": [self._numbers[value] for value in block.yields],
        }

    def _node(self, node: Node) -> Json:
        encoded: Json = {"op": node.op.name, "in": [self._numbers[value] for value in node.inputs]}
        try:
            encoded |= self._contents(node)
        except NotPlain as what:
            raise _refusal(what, "The program", node.source) from None
        if node.source:
            encoded["source"] = self.sources.setdefault(node.source, len(self.sources))
        return encoded | {"out": self._define(node.outputs)}

    def _contents(self, node: Node) -> Json:
        if node.op is CONST:
            data = np.asarray(node.attrs["data"])
            return self._data(node.attrs["data"], (data.dtype, data.shape, hashlib.sha256(data.tobytes()).digest()))
        if node.op in (IF, WHILE):
            return {"blocks": list(map(self._block, node.blocks))}
        if node.op.name not in CONTRACTS:
            raise NotPlain(f"the op `{node.op.name}`")
        if node.op.name == "custom":
            self.custom_ops[node.attrs["name"]] = str(getattr(Call(**node.attrs).op.kernel, "__module__", "__main__"))
        return {"attrs": {name: encode(value) for name, value in node.attrs.items()}} if node.attrs else {}


def _input(each: Input) -> Json:
    try:
        dtype = None if each.kind is Kind.OBJECT else dtype_name(each.dtype)
    except NotPlain as what:
        raise _refusal(what, f"`{each.name}`") from None
    return vars(each) | {"kind": each.kind.value, "dtype": dtype, "shape": list(each.shape)}


def _tree(tree: Tree) -> list[Any]:
    return [tree.sort, encode(tree.detail), *map(_tree, tree.parts)]
