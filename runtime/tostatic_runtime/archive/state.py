"""A model's state as JSON and arrays. Entries that share memory, or are views of a Tensor, load that way again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices import on_host
from ..eager import Parameter, Tensor, wrap
from ..eager.mode import grad_mode
from ..eager.tape import TensorStorage
from ..ir import REGISTRY, describe
from ..ir.descriptor import WEAK_DTYPES
from ..signature import Signature
from ..signature.overlap import Array, data_of, overlapping_pairs
from .data import DTYPES, decode, dtype_name, encode
from .generators import decode_generator, encode_generator
from .model import TENSOR_ROLES, Model, StateEntry
from .signature_checks import view_type
from .validity import at, expect, printable, typed

Json = dict[str, Any]
_ALIGNMENT = 16


class StateEncoder:
    def __init__(self, model: Model, arrays: list[Array]) -> None:
        """`arrays` gains those that the entries refer to."""
        self.arrays = arrays
        self.positions = {id(entry.value): k for k, entry in enumerate(model.state)}
        self.windows: dict[int, Json] = {}  # by the id of an entry's value
        for group in _needing_windows(model):
            self._add_windows(group)

    def entry(self, entry: StateEntry) -> Json:
        value, encoded = entry.value, {"names": list(entry.names), "role": entry.role}
        if entry.role == "generator":
            return encoded | {"generator": encode_generator(value)}
        if not isinstance(value, Tensor):
            flags = {"read_only": True} if isinstance(value, np.ndarray) and not value.flags.writeable else {}
            return encoded | (self.windows.get(id(value)) or self._data(value)) | flags
        if view := value._view:
            steps = [(op.name, tuple(map(int, operands)), tuple(attrs.items())) for op, operands, attrs in view.path]
            return encoded | {"view_of": self.positions[id(view.base)], "steps": encode(tuple(steps))}
        data = self.windows.get(id(value)) or self._data(on_host(value._data))
        return encoded | data | {"stop_gradient": value.stop_gradient}

    def _data(self, data: Any) -> Json:
        if not isinstance(data, np.ndarray):
            return {"value": encode(data)}
        dtype_name(data.dtype)
        self.arrays.append(data)
        return {"array": len(self.arrays) - 1}

    def _add_windows(self, group: Sequence[Any]) -> None:
        """Save these entries as strided windows on one array of bytes. The gaps between their elements are zero."""
        starts, ends = zip(*(np.lib.array_utils.byte_bounds(data_of(value)) for value in group), strict=True)
        start = min(starts) // _ALIGNMENT * _ALIGNMENT
        memory = np.zeros(max(ends) - start, np.uint8)
        place = self._data(memory)
        for value in group:
            data = data_of(value)
            offset = data.__array_interface__["data"][0] - start
            np.ndarray(data.shape, data.dtype, memory, offset, data.strides)[...] = data
            window = [dtype_name(data.dtype), list(data.shape), offset, list(data.strides)]
            self.windows[id(value)] = place | {"window": window}


def _needing_windows(model: Model) -> list[list[Any]]:
    """The groups of entries whose strides must be kept. Any other is saved as a copy in C order.

    A caller sees the layout of a Tensor, and of an array that a program hands out. Those may change, as may an array
    that a program writes, so what overlaps them goes on doing so.
    """
    variants = [variant for method in model.methods.values() for variant in method.variants]
    written = {variant.signature.inputs[k].state for variant in variants for k in variant.written}
    visible = {k for variant in variants for k in _handed_out(variant.signature)}
    visible |= {k for k, entry in enumerate(model.state) if isinstance(entry.value, Tensor)}
    changing, others, strided = list[Any](), list[Any](), set[int]()
    for k, entry in enumerate(model.state):
        if isinstance(data_of(entry.value), np.ndarray) and not getattr(entry.value, "_view", None):
            (changing if k in written or k in visible else others).append(entry.value)
            if k in visible and not data_of(entry.value).flags.c_contiguous:
                strided.add(id(entry.value))
    values = [*changing, *others]
    groups = {k: {k} for k in range(len(values))}
    for first, second in overlapping_pairs(list(map(data_of, values)), len(changing)):
        merged = groups[first] | groups[second]
        groups.update(dict.fromkeys(merged, merged))
    found = ([values[k] for k in sorted(group)] for k, group in groups.items() if k == min(group))
    return [group for group in found if len(group) > 1 or id(group[0]) in strided]


def _handed_out(signature: Signature) -> set[int | None]:
    """The positions in the state of the arrays that a call returns or puts in a container, or makes views of."""
    trees = [signature.result, *(store.new for store in signature.stores), *signature.exit_trees()]
    return {signature.inputs[part.detail].state for tree in trees for part in tree.walk() if part.sort == "input"}


class StateDecoder:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self.entries: list[StateEntry] = []
        self.owned: dict[int, TensorStorage] = {}  # the arrays that may be written to, and so are no program's constant

    def data(self, encoded: Json) -> Any:
        if "array" not in encoded:
            return decode(encoded["value"])
        expect(encoded["array"] not in self.owned, "an array of the state has a second use")
        return at(self.arrays, encoded["array"])

    def add(self, encoded: Json) -> None:
        names, role = list(map(printable, typed(encoded["names"], list))), encoded["role"]
        expect(names and role in (*TENSOR_ROLES, "constant", "generator"), "an entry lacks a name or a role")
        if role == "generator":
            value = decode_generator(encoded["generator"])
        else:
            value = self._view(encoded) if "view_of" in encoded else self._numbers(encoded, names[0], role)
        self.entries.append(StateEntry(names, role, value))

    def _numbers(self, encoded: Json, name: str, role: str) -> Any:
        data = self._window(encoded["array"], *encoded["window"]) if "window" in encoded else self.data(encoded)
        is_tensor = role != "constant" or "stop_gradient" in encoded
        is_number = type(data) in WEAK_DTYPES and not is_tensor
        expect(is_number or isinstance(data, np.ndarray | np.generic), f"`{name}` is not an array")
        if "array" in encoded:
            self.owned.setdefault(encoded["array"], TensorStorage())
        if not is_tensor:
            if typed(encoded.get("read_only", False), bool):
                data.flags.writeable = False
            return data
        tensor = Parameter(0.0, stop_gradient=True) if role == "parameter" else wrap(None)
        tensor._data = data  # the constructor would copy it
        tensor._buffer = self.owned[encoded["array"]] if "window" in encoded else tensor._buffer
        tensor.stop_gradient = typed(encoded["stop_gradient"], bool)
        return tensor

    def _window(self, position: int, dtype: str, shape: list[int], offset: int, strides: list[int]) -> Array:
        expect(typed(offset, int) >= 0, "an entry starts before its memory")
        window = np.ndarray(shape, DTYPES[dtype], at(self.arrays, position), offset, strides)  # which checks its bounds
        start, end = np.lib.array_utils.byte_bounds(window)
        first, last = np.lib.array_utils.byte_bounds(self.arrays[position])
        expect(first <= start and end <= last and window.size <= 2**40, "an entry lies outside its memory")
        expect(dtype != "bool" or window.view(np.uint8).max(initial=0) <= 1, "an entry holds an invalid boolean")
        return window

    def _view(self, encoded: Json) -> Tensor:
        view = at(self.entries, encoded["view_of"]).value
        expect(isinstance(view, Tensor), "an entry is a view of what is no Tensor")
        for name, operands, attrs in decode(encoded["steps"]):
            view_type(REGISTRY[name], list(map(describe, [view._data, *operands])), dict(attrs))
            with grad_mode(True):
                view = REGISTRY[name](view, *operands, **dict(attrs))
        return view  # type: ignore[no-any-return]
