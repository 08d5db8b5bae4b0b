"""Makes the arrays and numbers that a function reads from outside into the inputs of its program."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tostatic_runtime.devices import Device, DeviceArray
from tostatic_runtime.eager import Tensor, grad_enabled
from tostatic_runtime.errors import AliasError, RunTimeValueError
from tostatic_runtime.ir import MAX_INT, OBJECT, Descriptor, Dim, Kind, Tracking, Value, describe, sizes
from tostatic_runtime.ops.indexing import gather

from ...spec import InputSpec
from ..state.arrays import Buffer, Step, Traced, view
from ..state.trace import Restart, Trace
from ..state.values import BEFORE_TRACING
from .guards import Guards, Path, memory_of, overlapping, overlapping_anywhere, placement
from .hints import Hints, choices_behind


@dataclass(frozen=True)
class Input:
    path: Path
    example: Any
    value: Value
    buffer: Buffer | None


def _are_parts_of_one_array(arrays: list[Any]) -> bool:
    if any(type(array) is not np.ndarray for array in arrays):
        return False
    owner = memory_of(arrays[0])
    return owner.flags.forc and all(memory_of(array) is owner and array.dtype == owner.dtype for array in arrays)


class Inputs:
    def __init__(self, trace: Trace, guards: Guards, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self.trace, self.guards, self.hints, self.specs = trace, guards, hints, specs
        self.all: list[Input] = []
        self.optional: dict[Value, list[Hashable]] = {}  # for an input, the numbers or sizes that could be constants
        self.has_tensors = False
        self.is_for_saving = False
        self._symbols: dict[Hashable, tuple[Dim, str]] = {}
        self._bases: dict[int, Traced] = {}

    def _add(self, path: Path, example: Any, type: Descriptor, c_order: bool = True) -> Traced:
        value = self.trace.open[0].add_arg(type, path.label if path.label.isidentifier() else "")
        buffer = Buffer(value, c_order=c_order, born=BEFORE_TRACING)
        buffer.path = path
        self.all.append(Input(path, example, value, buffer))
        return Traced(buffer)

    def opaque(self, path: Path) -> Value:
        """Any object, for a host call."""
        if found := next((each for each in self.all if each.path is path and not each.buffer), None):
            return found.value
        self.all.append(Input(path, None, self.trace.open[0].add_arg(OBJECT), None))
        return self.all[-1].value

    def number(self, path: Path, number: Any, fingerprint: Hashable) -> Traced | None:
        """None if it is to be a constant: a Python number that has not varied, or any that the code needs so."""
        key, is_numpy = (path.label, type(number).__name__), isinstance(number, np.generic)
        if key in self.hints.pinned or type(number) is bool or (type(number) is int and abs(number) > MAX_INT):
            return None
        if not (is_numpy or id(number) in self.specs or self.hints.has_varied(key, fingerprint)):
            return None
        name, guards = path.variable, self.guards
        fits = f" and {-MAX_INT} <= {name} <= {MAX_INT}" if type(number) is int else ""
        guards.require(
            f"type({name}) is {guards.constant(type(number))}{fits}", f"{path.label} is any {path.type.__name__}"
        )
        traced = self._add(path, number, describe(number).but())
        self.optional[traced.value] = [key]
        return traced

    def array(self, path: Path, array: Any) -> Traced:
        """An ndarray or a Tensor."""
        guards, name, data, tracking = self.guards, path.variable, array, Tracking.PLAIN
        guards.require(f"type({name}) is {guards.constant(type(array))}", f"type({path.label}) is {path.type.__name__}")
        if isinstance(array, Tensor):
            self._guard_tensor(path, array)
            name, data = guards.assign(f"{name}._data"), array._data
            tracking = Tracking.TENSOR if array.stop_gradient else Tracking.GRADIENT
            self._guard_holding(path, name, array)
        elif path.label in self.hints.overlapping:
            return self._window(path, array)
        shape, keys, tests = self._shape(path, name, data.shape, self.specs.get(id(array)))
        found = data.type if isinstance(data, DeviceArray) else describe(data)
        type_ = found.but(shape=shape, tracking=tracking, device=self.device_of(array))
        condition = " and ".join([f"{name}.dtype == {guards.constant(data.dtype)}", *tests])
        sizes_shown = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in shape)
        guards.require(condition, f"{path.label} is {data.dtype}[{sizes_shown}]")
        traced = self._add(path, array, type_, data.flags.c_contiguous)
        self.optional[traced.value] = keys
        return traced

    def _guard_tensor(self, path: Path, tensor: Tensor) -> None:
        if not self.has_tensors:
            self.guard_grad_mode()
        self.has_tensors = True
        name, stops = path.variable, tensor.stop_gradient
        edge = f"({name}._edge if {name}._view is None else {name}._current_edge())"  # quicker than the property
        self.guards.require(f"{edge} is {'' if stops else 'not '}None", f"{path.label}.stop_gradient is {stops}")

    def _guard_holding(self, path: Path, data: str, tensor: Tensor) -> None:
        """Where a Tensor is, and whether it holds an array or a scalar. `data` is the variable for what it holds."""
        constant = self.guards.constant
        if tensor._device is None:
            holds = f"type({data}) is {constant(type(tensor._data))}"
        else:
            holds = f"{path.variable}._device is {constant(tensor._device)} and {data}.kind is {constant(tensor.kind)}"
        what = "" if tensor.ndim else f"holds {'an array' if tensor.kind is Kind.ARRAY else 'a scalar'} and "
        self.guards.require(holds, f"{path.label} {what}is on {tensor.device!r}")

    def device_of(self, array: Any) -> Device | None:
        return array._device if isinstance(array, Tensor) and not self.is_for_saving else None

    def possible_constants(self) -> set[Hashable]:
        """The keys of the numbers and sizes that have real values, which another capture could use."""
        real = (each for each in self.all if not (self.is_for_saving and id(each.example) in self.specs))
        return {key for each in real for key in self.optional.get(each.value, ())}

    def keep_constant(self, value: Value, *, unless_declared: bool = False) -> None:
        """If `value` is a run-time one only because a Python number has varied, capture again with that constant."""
        behind = choices_behind([value], self.optional)
        inputs = (each for each in self.all if not (unless_declared and id(each.example) in self.specs))
        if any(type(each.example) is int and behind.intersection(self.optional[each.value]) for each in inputs):
            raise RunTimeValueError("The type of this result depends on the value of an int.", values=(value,))

    def keep_nonnegative(self, values: list[Value], *, or_constant: bool) -> None:
        """Guard the sign of the Python numbers behind `values`. One that is negative now becomes a constant."""
        behind = choices_behind(values, self.optional)
        for each in self.all:
            if type(each.example) in (int, float) and behind.intersection(self.optional[each.value]):
                if or_constant or not each.example >= 0:
                    raise RunTimeValueError("The type of this power depends on its operands.", values=(each.value,))
                self.guards.require(f"{each.path.variable} >= 0", f"{each.path.label} is not negative")

    def example_of(self, buffer: Buffer) -> Any:
        return next(each.example for each in self.all if each.buffer is buffer)

    def is_leaf(self, buffer: Buffer) -> bool:
        """Whether an input is a Tensor without history."""
        path, example = buffer.path, self.example_of(buffer)
        if path is None or not isinstance(example, Tensor):
            return False
        self.guards.require(
            f"{path.variable}.is_leaf is {example.is_leaf}", f"{path.label}.is_leaf is {example.is_leaf}"
        )
        return example.is_leaf

    def require_writable(self, buffer: Buffer) -> None:
        path, example = buffer.path, self.example_of(buffer)
        if path and isinstance(example, np.ndarray):
            writable = example.flags.writeable
            self.guards.require(
                f"{path.variable}.flags.writeable is {writable}",
                f"{path.label} is {'writable' if writable else 'read-only'}",
            )
            if not writable:
                raise ValueError("assignment destination is read-only")

    def guard_grad_mode(self) -> None:
        enabled = self.trace.outside.grad_enabled
        self.guards.require(
            f"{self.guards.call(grad_enabled)} is {enabled}", f"no_grad is {'off' if enabled else 'on'}"
        )

    def _shape(
        self, path: Path, name: str, actual: tuple[int, ...], spec: InputSpec | None
    ) -> tuple[sizes.Shape, list[Hashable], list[str]]:
        """Its sizes, the keys of those that need not be run-time ones, and the tests that guard them."""
        shape, keys, tests = [], [], [f"{name}.ndim == {len(actual)}"]
        for axis, size in enumerate(actual):
            key, measured = (path.label, len(actual), axis), f"{name}.shape[{axis}]"
            symbol: Hashable = None
            if spec and not isinstance(spec.shape[axis], int):
                symbol = spec.shape[axis] or key
            elif not spec and self.hints.has_varied(key, size) and key not in self.hints.pinned:
                symbol = size, self.hints.first_seen[key]  # sizes that have varied together are taken to be one
                keys.append(key)
            dim, expected = (
                (size, str(size)) if symbol is None else self._symbols.setdefault(symbol, (sizes.fresh(), measured))
            )
            shape.append(dim)
            tests += [f"{measured} == {expected}"] * (measured != expected)
        return tuple(shape), list(keys), [f"{name}.shape == {actual}"] if sizes.is_static(tuple(shape)) else tests

    def _window(self, path: Path, array: np.ndarray[Any, Any]) -> Traced:
        """An array that overlaps another, as a view of the memory that they share."""
        guards, owner = self.guards, memory_of(array)
        where = placement(array)
        guards.require(
            f"{guards.call(placement, path.variable)} == {guards.constant(where)}", f"{path.label} lies where it did"
        )
        owner_now = guards.call(memory_of, path.variable)
        if id(owner) in self._bases:
            first = self._bases[id(owner)].buffer.path
            assert first
            guards.require(
                f"{owner_now} is {guards.call(memory_of, first.variable)}", f"{path.label} overlaps {first.label}"
            )
        else:
            flat = owner.ravel("K")
            whole = guards.follow(f"{owner_now}.ravel('K')", path.label, flat)
            self._bases[id(owner)] = self._add(whole, flat, describe(flat))
        steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True)))
        positions = np.asarray((where[0] + sum(steps)) // array.itemsize)
        base = self._bases[id(owner)]
        with self.trace.inside(self.trace.open[0]), self.trace.unchecked():
            index = self.trace.const(positions)
            (value,) = self.trace.emit(gather, [base.first_value, index], {})
        window = view(base, [Step(gather, (index,), {})], value)
        window.born, window.seen_state = BEFORE_TRACING, base.seen_state
        return window

    def guard_overlap(self) -> None:
        """An array that is written must share no memory with another."""
        arrays = [each for each in self.all if each.buffer and each.value.type.kind is Kind.ARRAY]
        arrays.sort(key=lambda each: each.buffer.written is False)  # type: ignore[union-attr]
        written = sum(each.buffer.written is not False for each in arrays)  # type: ignore[union-attr]
        if not written or len(arrays) < 2:
            return
        on_devices = any(isinstance(each.example, Tensor) and each.example._device for each in arrays)
        find_pair = overlapping_anywhere if on_devices else overlapping
        if pair := find_pair(written, *(each.example for each in arrays)):
            self._restart_with_windows([arrays[k] for k in pair])
        test = self.guards.call(find_pair, str(written), *(each.path.variable for each in arrays))
        self.guards.require(f"{test} is None", "no array that is written overlaps another")

    def _restart_with_windows(self, pair: list[Input]) -> None:
        labels = {each.path.label for each in pair}
        if not _are_parts_of_one_array([each.example for each in pair]) or labels <= self.hints.overlapping:
            raise AliasError(
                f"{' and '.join(sorted(labels))} overlap in memory, and one of them is written to.",
                "pass a `.copy()`, or pass the whole array and slice it inside the function.",
            )
        self.hints.overlapping |= labels
        raise Restart

    def guard_layouts(self) -> None:
        for each in self.all:
            if each.buffer and each.buffer.c_order and each.value.type.ndim:
                data = each.path.variable + "._data" * isinstance(each.example, Tensor)
                self.guards.require(f"{data}.flags.c_contiguous", f"{each.path.label} is in C order")
