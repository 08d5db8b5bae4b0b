"""Matches a call's arguments against those that a program was saved for."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..devices import DeviceArray, shares_memory
from ..eager import Tensor, grad_enabled
from ..ir import Descriptor, Kind, conform, describe
from ..ir.descriptor import WEAK_DTYPES
from ..ops.queries import tracking_of
from .data import NotPlain, encode
from .model import Input, Tree, Variant
from .trees import CONTAINERS, KEYED, MUTABLE


class Misfit(Exception):
    """Why a call does not fit one program: the class of the error to raise if none fits, and its message."""


class Binding:
    """A program's inputs, as they came, and the mutable containers among the arguments."""

    def __init__(self, variant: Variant, arguments: Mapping[str, Any], state: Sequence[Any]) -> None:
        self.variant = variant
        self.inputs: list[Any] = [None] * len(variant.inputs)
        self.operands: list[Any] = self.inputs.copy()  # the inputs as the program takes them
        self.containers: list[Any] = []
        self.sizes: dict[str, Any] = {}
        self.uses_devices = False
        _, names, trees = variant.arguments
        if arguments.keys() != set(names):
            raise Misfit(TypeError, f"it takes ({', '.join(map(str, names))}), but got ({', '.join(arguments)})")
        for name, tree in zip(names, trees, strict=True):
            self._match(tree, arguments[name], name)
        for position, each in enumerate(variant.inputs):
            if each.state is not None:
                self._bind(position, state[each.state], each.name)
        if variant.distinct and len(set(map(id, self.inputs))) < len(self.inputs):
            raise Misfit(ValueError, "it asks whether two arguments are one array, and was saved for different ones")
        if variant.stores or variant.c_order:
            self.check_memory()

    def _match(self, tree: Tree, value: Any, label: str) -> None:
        sort, detail, parts = tree
        if sort == "input":
            return self._bind(detail, value, label)
        if sort == "constant":
            if not _is_same(self.concrete(value), detail):
                raise Misfit(ValueError, f"`{label}` must be {detail!r:.60}, as when it was saved, not {value!r:.60}")
            return None
        if not (getattr(value, "_fields", None) == detail[1] if sort == "namedtuple" else _is_a(value, sort, detail)):
            raise Misfit(TypeError, f"`{label}` must be {show(tree, self.variant):.200}, not {_sketch(value)}")
        if isinstance(value, MUTABLE):
            self.containers.append(value)
        items = [value.start, value.stop, value.step] if sort == "slice" else value.values() if sort in KEYED else value
        if sort != "set" and len(items) != len(parts):
            raise Misfit(ValueError, f"`{label}` must have {len(parts)} items, not {len(items)}")
        for key, part, item in zip(detail if sort in KEYED else range(len(parts)), parts, items, strict=False):
            self._match(part, item, f"{label}[{key!r}]")

    def _bind(self, position: int, value: Any, label: str) -> None:
        wanted, earlier = self.variant.inputs[position], self.inputs[position]
        if earlier is not None and earlier is not value:
            raise Misfit(ValueError, f"`{label}` must be the same array as `{wanted.name}`, as when it was saved")
        self.inputs[position] = self.operands[position] = value
        if wanted.kind is not Kind.OBJECT:
            self._check(position, wanted, self.describe(value), label)

    def _check(self, position: int, wanted: Input, given: Descriptor | None, label: str) -> None:
        is_number = given is not None and given.kind is Kind.WEAK and given.dtype.kind == wanted.dtype.kind
        if given is None or given.dtype != wanted.dtype and not is_number:
            raise Misfit(TypeError, f"`{label}` must be {wanted}, not {_sketch(self.inputs[position])}")
        if given.shape != wanted.shape and not self._fits(given.shape, wanted.shape):
            known = "".join(f", where {dim} is {self.sizes[dim]}" for dim in wanted.shape if dim in self.sizes)
            raise Misfit(ValueError, f"`{label}` must be {wanted}{known}, but has shape {given.shape}")
        if not (given.stop_gradient or wanted.differentiable) and grad_enabled():
            raise Misfit(TypeError, f"`{label}` needs a gradient, which the saved program cannot give: detach it")
        if given.kind is not wanted.kind:
            self.operands[position] = self.converted(self.inputs[position], wanted)

    def _fits(self, shape: Sequence[Any], wanted: Sequence[Any]) -> bool:
        return len(shape) == len(wanted) and all(
            dim is None or self.may_equal(n, self.sizes.setdefault(dim, n) if type(dim) is str else dim)
            for n, dim in zip(shape, wanted, strict=True)
        )

    # A call from inside a converted function has other values, and overrides the rest.

    def describe(self, value: Any) -> Descriptor | None:
        data = value._data if isinstance(value, Tensor) else value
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
        """A number, a NumPy scalar or a 0-d array as another of those. `run_program` sees to Tensors."""
        return value if isinstance(value, Tensor) else conform(np.array(value, wanted.dtype), wanted.kind)

    def check_memory(self) -> None:
        inputs = self.variant.inputs
        data = [x._data if isinstance(x, Tensor) else x for x in self.inputs]
        arrays = [k for k, x in enumerate(data) if isinstance(x, (np.ndarray, DeviceArray))]
        given = [k for k in arrays if inputs[k].state is None]
        if self.variant.c_order and (others := [k for k in given if not data[k].flags.c_contiguous]):
            raise Misfit(ValueError, f"`{inputs[others[0]].name}` must be in C order: pass a copy")
        for sort, k, _ in (store.target for store in self.variant.stores):
            if sort == "container":
                if sum(container is self.containers[k] for container in self.containers) > 1:
                    raise Misfit(ValueError, "a container that is written to is passed twice")
            elif k not in arrays:
                raise Misfit(TypeError, f"`{inputs[k].name}` is written to, so it must be an array")
            elif any(j != k and shares_memory(data[j], data[k]) for j in (arrays if k in given else given)):
                raise Misfit(ValueError, f"`{inputs[k].name}` is written to, and overlaps another array: pass a copy")


def _is_same(value: Any, saved: Any) -> bool:
    try:
        return type(value) is type(saved) and json.dumps(encode(value)) == json.dumps(encode(saved))
    except NotPlain:
        return False


def _is_a(value: Any, sort: str, detail: Any) -> bool:
    if not isinstance(value, CONTAINERS[sort]):
        return False
    held: Any = value
    return held.maxlen == detail if sort == "deque" else sort in ("tuple", "list", "slice") or tuple(held) == detail


def _sketch(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}{list(getattr(value, 'type', value).shape)} ({type(value).__name__})"
    return f"the {type(value).__name__} {reprlib.repr(value)}"


def show(tree: Tree, variant: Variant) -> str:
    """A tree for people."""
    sort, detail, parts = tree
    if sort in ("input", "output"):
        return str(variant.inputs[detail] if sort == "input" else _as_input(variant.program.outputs[detail].type))
    if sort in ("constant", "set"):
        return repr(detail if sort == "constant" else set(detail))
    if sort == "run":
        return f"{show(parts[0], variant)}, ..."
    shown = [show(part, variant) for part in parts]
    if sort == "choice":
        return " | ".join(shown[1:])
    if sort in KEYED:
        return f"{{{', '.join(f'{key!r}: {item}' for key, item in zip(detail, shown, strict=True))}}}"
    brackets = {"tuple": "({})", "list": "[{}]", "text": "str", "column": "item", "container": "an argument"}
    name = detail[0] if sort in ("namedtuple", "view") else sort
    return brackets[sort].format(", ".join(shown)) if sort in brackets else f"{name}({', '.join(shown)})"


def _as_input(type: Descriptor) -> Input:
    return Input("", type.kind, type.dtype, tuple(n if isinstance(n, int) else None for n in type.shape), False, None)


def show_signature(name: str, variant: Variant) -> str:
    _, names, trees = variant.arguments
    arguments = ", ".join(f"{key}: {show(tree, variant)}" for key, tree in zip(names, trees, strict=True))
    mode = "" if variant.training is None else f"  # in {'train' if variant.training else 'eval'} mode"
    return f"{name}({arguments}) -> {show(variant.result, variant)}{mode}"
