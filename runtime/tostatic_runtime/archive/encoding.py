"""A model as a JSON index and a list of arrays."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..custom.calls import CustomCall, custom
from ..errors import Source, UnsupportedError
from ..ir import CALL, CONST, TRY, Block, Descriptor, Function, Kind, Node, Try, Value, callee_of
from ..ir.functions import functions_held
from ..ir.op import InternalOp
from . import limits
from .data import NotPlain, dtype_name, encode
from .model import Model, Variant
from .signatures import encode_signature
from .state import StateEncoder

Json = dict[str, Any]


def encode_model(model: Model) -> tuple[Json, list[np.ndarray[Any, Any]]]:
    """The index lacks its table of arrays, which is made as they are written."""
    encoder = _Encoder()
    index = {
        "format": limits.FORMAT,
        "version": limits.VERSION,
        "name": model.name,
        "training": model.training,
        "mode": model.mode,
        "sublayers": list(model.sublayers),
        "overrides_modes": model.overrides_modes,
        "state": encoder.state(model),
        "state_dict": list(model.state_dict),
        "methods": {
            name: {
                "parameters": list(method.parameters),
                "variants": list(map(encoder.variant, method.variants)),
            }
            for name, method in model.methods.items()
        },
        "custom_ops": encoder.custom_ops,
        "sources": [[_file_name(s.file), s.line, s.function] for s in encoder.sources],
    }
    return index, encoder.arrays


def _file_name(path: str) -> str:
    """The format takes only printable names, and a file's may hold a no-break space or an undecodable byte."""
    return "".join(c if c.isprintable() else "?" for c in os.path.basename(path).strip("<>"))


def _declared(type: Descriptor) -> Any:
    """A parameter or a result, with None for each size that is not fixed."""
    shape = tuple(n if isinstance(n, int) and type.kind is Kind.ARRAY else None for n in type.shape)
    return encode((type.kind, type.item_kind, None if type.kind is Kind.OBJECT else type.dtype, shape, type.tracking))


@contextlib.contextmanager
def _refusing(where: str, source: Source | None = None) -> Iterator[None]:
    try:
        yield
    except NotPlain as what:
        cure = "use bool, integers, float16 to float64 and complex numbers, and NumPy's or Python's own generators."
        raise UnsupportedError(f"{where} holds {what}, which cannot be saved.", cure, source=source) from None


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.custom_ops: dict[str, str] = {}
        self.sources: dict[Source, int] = {}
        self._positions: dict[Hashable, int] = {}
        self._numbers: dict[Value, int] = {}
        self._functions: dict[Function, int] = {}

    def _constant(self, data: Any) -> Json:
        if not isinstance(data, np.ndarray):
            return {"value": encode(data)}
        key = dtype_name(data.dtype), data.shape, hashlib.sha256(data.tobytes()).digest()
        if key not in self._positions:
            self._positions[key] = len(self.arrays)
            self.arrays.append(data)
        return {"array": self._positions[key]}

    def state(self, model: Model) -> list[Json]:
        with _refusing("The state"):
            encoder = StateEncoder(model, self.arrays)
        entries = []
        for entry in model.state:
            with _refusing(f"`{entry.names[0]}`"):
                entries.append(encoder.entry(entry))
        return entries

    def variant(self, variant: Variant) -> Json:
        self._functions = {function: k for k, function in enumerate(functions_held(variant.program.body))}
        with _refusing("An argument"):
            signature = encode_signature(variant.signature)
        program = {"name": variant.program.name, "body": self._body(variant.program.body)}
        functions = {"functions": list(map(self._function, self._functions))} if self._functions else {}
        return {"modes": list(variant.modes), **signature, **program, **functions}

    def _function(self, function: Function) -> Json:
        with _refusing(f"`{function}`"):
            parameters, results = ([*map(_declared, types)] for types in (function.parameters, function.results))
        return {"name": function.name, "parameters": parameters, "results": results, "body": self._body(function.body)}

    def _body(self, body: Block) -> Json:
        self._numbers = {}
        return self._block(body)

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
        with _refusing("The program", node.source):
            encoded |= self._contents(node)
        if node.reassoc:
            encoded["reassoc"] = True
        if node.recomputed:
            encoded["recomputed"] = True
        if node.source:
            encoded["source"] = self.sources.setdefault(node.source, len(self.sources))
        return encoded | {"out": self._define(node.outputs)}

    def _contents(self, node: Node) -> Json:
        if node.op is CONST:
            return self._constant(node.attrs["data"])
        if node.op is CALL:
            return {"callee": self._functions[callee_of(node)]}
        if node.op.schema is None or isinstance(node.op, InternalOp):
            raise NotPlain(f"the op `{node.op.name}`")
        if node.op is custom:
            self.custom_ops[node.attrs["name"]] = str(
                getattr(CustomCall(**node.attrs).op.kernel, "__module__", "__main__")
            )
        contents = {
            "attrs": {name: encode(x) for name, x in node.attrs.items() if type(x) is not Function},
            "functions": {name: self._functions[x] for name, x in node.attrs.items() if type(x) is Function},
            "blocks": list(map(self._block, node.blocks)),
        }
        contents = {key: part for key, part in contents.items() if part}
        if node.op is TRY and not Try(node).pads:  # so nothing else gives the types that its handler takes
            contents["parameters"] = [_declared(arg.type) for arg in Try(node).handler.args]
        return contents
