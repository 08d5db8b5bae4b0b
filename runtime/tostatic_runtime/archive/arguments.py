"""Matches a call's arguments against those that a program was saved for."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..devices import DeviceArray
from ..eager import Tensor, grad_enabled
from ..eager.boxes import unboxed
from ..ir import Descriptor, Kind, conform, describe
from ..ir.descriptor import WEAK_DTYPES
from ..ops.operands.operand import kind_of
from ..ops.operands.queries import tracking_of
from ..signature import Container, Input, Tree
from ..signature.layouts import LayoutTable
from ..signature.overlap import data_of
from .data import NotPlain, encode
from .model import Variant
from .showing import show


class CallMismatch(Exception):
    """Why a call does not fit one variant. If it fits none, the one that reached the most guards is reported."""

    def __init__(self, error: type[Exception], cause: str, guards_reached: int = 0) -> None:
        self.error, self.cause, self.guards_reached = error, cause, guards_reached


class Binding:
    """The arguments of one call, matched to a variant's inputs and mutable containers. Raises `CallMismatch`."""

    def __init__(self, variant: Variant, arguments: Mapping[str, Any], state: Sequence[Any]) -> None:
        self.variant, self.signature, self.keywords = variant, variant.signature, arguments.keys()
        self.inputs: list[Any] = [None] * len(self.signature.inputs)
        self.operands: list[Any] = self.inputs.copy()  # the inputs as the program takes them
        self.containers: list[Any] = []
        self.sizes: dict[str, Any] = {}
        self.uses_devices = False
        names = self.signature.arguments.detail.keys
        if arguments.keys() != set(names):
            raise CallMismatch(TypeError, f"it takes ({', '.join(map(str, names))}), but got ({', '.join(arguments)})")
        for name, tree in zip(names, self.signature.arguments.parts, strict=True):
            self._match(tree, arguments[name], name)
        for position, each in enumerate(self.signature.inputs):
            if each.state is not None:
                self._bind(position, state[each.state], each.name)
            elif each.layout_of:
                array, table = each.layout_of
                self.inputs[position] = self.operands[position] = self.layout_position(self.inputs[array], table)
        for k in variant.written:
            if kind_of(self.inputs[k]) is not Kind.ARRAY:
                raise CallMismatch(
                    TypeError, f"`{self.signature.inputs[k].name}` is written to, so it must be an array"
                )
        if failed := self.failed_guard():
            position = [guard.description for guard in self.signature.guards].index(failed)
            raise CallMismatch(ValueError, f"it must be true that {failed}", position + 1)

    def _match(self, tree: Tree, value: Any, label: str) -> None:
        detail, parts = tree.detail, tree.parts
        if tree.sort == "input":
            return self._bind(detail, value, label)
        if tree.sort == "constant":
            if not _is_same(self.concrete(value), detail):
                raise CallMismatch(
                    ValueError, f"`{label}` must be {detail!r:.60}, as when it was saved, not {value!r:.60}"
                )
            return None
        if not _is_a(value, detail):
            raise CallMismatch(TypeError, f"`{label}` must be {show(tree, self.variant):.200}, not {_sketch(value)}")
        if detail.is_mutable:
            self.containers.append(value)
        items = value.values() if isinstance(value, dict) else () if isinstance(value, set) else value
        items = [value.start, value.stop, value.step] if isinstance(value, slice) else items
        if len(items) != len(parts):
            raise CallMismatch(ValueError, f"`{label}` must have {len(parts)} items, not {len(items)}")
        for key, part, item in zip(detail.keys or range(len(parts)), parts, items, strict=False):
            self._match(part, item, f"{label}[{key!r}]")

    def _bind(self, position: int, value: Any, label: str) -> None:
        wanted, earlier = self.signature.inputs[position], self.inputs[position]
        if earlier is not None and earlier is not value:
            raise CallMismatch(ValueError, f"`{label}` must be the same array as `{wanted.name}`, as when it was saved")
        self.inputs[position] = self.operands[position] = value
        if wanted.kind is not Kind.OBJECT:
            self._check(position, wanted, self.describe(value), label)

    def _check(self, position: int, wanted: Input, given: Descriptor | None, label: str) -> None:
        is_number = given is not None and given.kind is Kind.WEAK and given.dtype.kind == wanted.dtype.kind
        if given is None or given.dtype != wanted.dtype and not is_number:
            raise CallMismatch(TypeError, f"`{label}` must be {wanted}, not {_sketch(self.inputs[position])}")
        if given.shape != wanted.shape and not self._fits(given.shape, wanted.shape):
            known = "".join(f", where {dim} is {self.sizes[dim]}" for dim in wanted.shape if dim in self.sizes)
            raise CallMismatch(ValueError, f"`{label}` must be {wanted}{known}, but has shape {given.shape}")
        if not (given.stop_gradient or wanted.differentiable) and grad_enabled():
            raise CallMismatch(TypeError, f"`{label}` needs a gradient, which the saved program cannot give: detach it")
        if given.kind is not wanted.kind:
            self.operands[position] = self.converted(self.inputs[position], wanted)

    def _fits(self, shape: Sequence[Any], wanted: Sequence[Any]) -> bool:
        return len(shape) == len(wanted) and all(
            dim is None or self.may_equal(n, self.sizes.setdefault(dim, n) if type(dim) is str else dim)
            for n, dim in zip(shape, wanted, strict=True)
        )

    # A call from inside a converted function has other values, and overrides the rest.

    def describe(self, value: Any) -> Descriptor | None:
        value = unboxed(value)
        data = data_of(value)
        if type(data) in (np.ndarray, np.memmap):
            return Descriptor(Kind.ARRAY, data.dtype, data.shape, tracking_of(value))
        if isinstance(data, DeviceArray):
            self.uses_devices = True
            return data.type.but(tracking=tracking_of(value))
        is_scalar = type(data) in WEAK_DTYPES or isinstance(data, np.number | np.bool)
        return describe(data).but(tracking=tracking_of(value)) if is_scalar else None

    def concrete(self, value: Any) -> Any:
        return value

    def may_equal(self, size: Any, wanted: Any) -> bool:
        return size == wanted  # type: ignore[no-any-return]

    def converted(self, value: Any, wanted: Input) -> Any:
        """Convert between a Python number, a NumPy scalar and a 0-d array. `run_program` converts Tensors."""
        return value if isinstance(value, Tensor) else conform(np.array(value, wanted.dtype), wanted.kind)

    def layout_position(self, array: Any, table: LayoutTable) -> Any:
        return table(array)

    def failed_guard(self) -> str | None:
        miss = self.signature.checker(self.inputs, self.containers, self.keywords)
        return miss.guard if miss else None


def _is_same(value: Any, saved: Any) -> bool:
    try:
        return type(value) is type(saved) and json.dumps(encode(value)) == json.dumps(encode(saved))
    except NotPlain:
        return False


def _is_a(value: Any, container: Container) -> bool:
    if hasattr(container.cls, "_fields"):
        return getattr(value, "_fields", None) == container.cls._fields  # type: ignore[no-any-return]
    if not isinstance(value, container.cls):
        return False
    keys = tuple(value) if isinstance(value, dict | set) else ()
    return (keys, getattr(value, "maxlen", None)) == (container.keys, container.option)


def _sketch(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}{list(getattr(value, 'type', value).shape)} ({type(value).__name__})"
    return f"the {type(value).__name__} {reprlib.repr(value)}"
