"""Makes the arrays and numbers that a function reads from outside into the inputs of its program."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tostatic_runtime.devices import Device, DeviceArray
from tostatic_runtime.eager import Tensor, grad_enabled
from tostatic_runtime.eager.boxes import Box, unboxed
from tostatic_runtime.errors import AliasError, RunTimeValueError
from tostatic_runtime.ir import INT, MAX_INT, OBJECT, Descriptor, Dim, Kind, Tracking, Value, describe, sizes, weak
from tostatic_runtime.ops.primitives.indexing import gather
from tostatic_runtime.ops.primitives.stores import refuse_self_overlap
from tostatic_runtime.signature import Path
from tostatic_runtime.signature import guards as tests
from tostatic_runtime.signature.layouts import LayoutTable
from tostatic_runtime.signature.overlap import data_of, memory_of, placement

from ...spec import InputSpec
from ..state.aliases import ViewStep
from ..state.arrays import Traced, TracedBuffer, layouts_of, view
from ..state.layouts import ArrayLayout, Layouts
from ..state.storage import Storage
from ..state.trace import Restart, Trace
from ..state.values import BEFORE_TRACING
from .guards import Guards
from .hints import Hints, choices_behind, inputs_behind
from .open_layouts import as_layout, layout_table

_LARGEST_TABLE = 2500  # combinations of the layouts of one op's operands
_UNIT_AXES = tests.Test("unit_axes", "{0}.shape.count(1) == {expected}")
_ON_DEVICE = tests.Test("on_device", "({0}._device, {0}.kind) == {expected}", tests.InFile.IMPLIED)


@dataclass(frozen=True)
class TracedInput:
    path: Path
    example: Any
    value: Value
    buffer: TracedBuffer | None


def _are_parts_of_one_array(arrays: list[Any]) -> bool:
    if any(type(array) is not np.ndarray for array in arrays):
        return False
    owner = memory_of(arrays[0])
    return owner.flags.forc and all(memory_of(array) is owner and array.dtype == owner.dtype for array in arrays)


def _flat(owner: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return owner.ravel("K")


def _layout_of(data: Any) -> ArrayLayout:
    if not isinstance(data, DeviceArray):
        return ArrayLayout.of(np.asarray(data))
    return ArrayLayout(tuple(range(data.ndim)), None if data.flags.c_contiguous else (None,) * data.ndim)


_LAYOUT = tests.Test("layout", "{layout}({0}) == {expected}", uses={"layout": _layout_of})


class Inputs:
    """The inputs of the program being captured, and the guards on their types, sizes, layouts and overlap."""

    def __init__(self, trace: Trace, guards: Guards, hints: Hints, specs: dict[int, InputSpec]) -> None:
        self.trace, self.guards, self.hints, self.specs = trace, guards, hints, specs
        self.all: list[TracedInput] = []
        self.optional: dict[Value, list[Hashable]] = {}  # for an input, the numbers or sizes that could be constants
        self.is_for_saving, self.grad_enabled = False, grad_enabled()
        self.flushed: set[Path] = set()  # the memmaps that the code flushes on some path
        self.written_on_exits: set[int] = set()  # by position, those that some landing pad stores to
        self._symbols: dict[Hashable, tuple[Dim, Path]] = {}
        self._bases: dict[int, Traced] = {}
        # Each array as it came, by its positions in the memory that it shares.
        self.windows: dict[Value, TracedBuffer] = {}
        self._window_arrays: dict[Value, np.ndarray[Any, Any]] = {}
        self._open: set[Storage] = set()  # the arguments whose layout is a run-time value
        self._order_matters: set[Storage] = set()
        self._strides_matter: set[Storage] = set()

    def _add(self, path: Path, example: Any, type: Descriptor, layout: ArrayLayout | None = None) -> Traced:
        value = self.trace.open[0].add_arg(type, path.label if path.label.isidentifier() else "")
        buffer = TracedBuffer(value, born=BEFORE_TRACING)
        buffer.path, buffer.is_outer = path, True
        if layout:
            buffer.layouts = Layouts((layout,), None, frozenset([buffer]))
        self.all.append(TracedInput(path, example, value, buffer))
        return Traced(buffer)

    def opaque(self, path: Path) -> Value:
        """An input that takes any object, for a host call."""
        if found := next((each for each in self.all if each.path is path and not each.buffer), None):
            return found.value
        self.all.append(TracedInput(path, None, self.trace.open[0].add_arg(OBJECT), None))
        return self.all[-1].value

    def resolve_opaque(self, placeholder: Path, path: Path) -> None:
        """Give the opaque input of `placeholder` its real path."""
        self.all = [replace(each, path=path) if each.path is placeholder else each for each in self.all]

    def number(self, path: Path, number: Any, fingerprint: Hashable) -> Traced | None:
        """An input for a number. None if it is a constant: a Python number that has not varied, or specialised."""
        key, is_numpy = (path.label, type(number).__name__), isinstance(number, np.generic)
        if key in self.hints.specialised or type(number) is bool or (type(number) is int and abs(number) > MAX_INT):
            return None
        if not (is_numpy or id(number) in self.specs or self.hints.has_varied(key, fingerprint)):
            return None
        says = f"{path.label} is any {path.type.__name__}"
        self.guards.require(tests.TYPE, path, expected=type(number), says=says)
        if type(number) is int:
            self.guards.require(tests.FITS_64_BITS, path, says=says)
        traced = self._add(path, number, describe(number).but())
        self.optional[traced.value] = [key]
        return traced

    def array(self, path: Path, array: Any) -> Traced:
        """An input for an ndarray or a Tensor, with its guards."""
        data, tracking = array._data if isinstance(array, Tensor) else array, Tracking.PLAIN
        self.guards.require(tests.TYPE, path, expected=type(array), says=f"type({path.label}) is {path.type.__name__}")
        if isinstance(array, Box):  # an eager transform's stand-in for a NumPy value
            self.guard_grad_mode()
        elif isinstance(array, Tensor):
            self._guard_tensor(path, array)
            tracking = Tracking.TENSOR if array.stop_gradient else Tracking.GRADIENT
        elif path.label in self.hints.overlapping:
            return self._window(path, array)
        shape, keys = self._guarded_shape(self._data_path(path, array), data, self.specs.get(id(array)))
        seen = unboxed(array) if isinstance(array, Box) else data
        found = seen.type if isinstance(seen, DeviceArray) else describe(seen)
        kind = self.hints.kinds.get(id(array), found.kind)
        type_ = found.but(kind=kind, shape=shape, tracking=tracking, device=self.device_of(array))
        traced = self._add(path, array, type_, _layout_of(data))
        self.optional[traced.value] = keys
        if id(array) in self.hints.open_layouts and (table := layout_table(shape, self.hints.most_layouts)):
            self._open_layout(traced, path, table)
        if isinstance(array, Box):
            self.trace.differentiated.add(traced.value)
        return traced

    def _open_layout(self, array: Traced, path: Path, table: LayoutTable) -> None:
        """Give an argument every layout in the table, and add the input that picks one."""
        position = self.guards.follow("call", table, path, label=f"the layout of {path.label}")
        which = self._add(position, None, weak(INT)).value
        layouts = array.layouts._replace(options=tuple(map(as_layout, table.orders)), which=which)
        array.layouts = array.buffer.layouts = layouts
        self._open.add(array.buffer)

    def _data_path(self, path: Path, array: Any) -> Path:
        return self.guards.attribute(path, "_data") if isinstance(array, Tensor) else path

    def _guard_tensor(self, path: Path, tensor: Tensor) -> None:
        """Guard whether it needs a gradient, its device, and whether it holds an array or a scalar."""
        self.guard_grad_mode()
        require, stops = self.guards.require, tensor.stop_gradient
        require(tests.STOPS_GRADIENT, path, expected=stops, says=f"{path.label}.stop_gradient is {stops}")
        what = "" if tensor.ndim else f"holds {'an array' if tensor.kind is Kind.ARRAY else 'a scalar'} and "
        says = f"{path.label} {what}is on {tensor.device!r}"
        if tensor._device is None:
            require(tests.TYPE, self._data_path(path, tensor), expected=type(tensor._data), says=says)
        else:
            require(_ON_DEVICE, path, expected=(tensor._device, tensor.kind), says=says)

    def device_of(self, array: Any) -> Device | None:
        return array._device if isinstance(array, Tensor) and not self.is_for_saving else None

    def possible_constants(self) -> set[Hashable]:
        """The keys of the numbers and sizes that have real values, which another capture could use."""
        real = (each for each in self.all if not (self.is_for_saving and id(each.example) in self.specs))
        return {key for each in real for key in self.optional.get(each.value, ())}

    def keep_nonnegative(self, values: list[Value], *, or_constant: bool) -> None:
        """Guard the sign of the Python numbers behind `values`. One that is negative now becomes a constant."""
        behind = choices_behind(values, self.optional)
        for each in self.all:
            if type(each.example) in (int, float) and behind.intersection(self.optional[each.value]):
                if or_constant or not each.example >= 0:
                    raise RunTimeValueError("The type of this power depends on its operands.", values=(each.value,))
                self.guards.require(tests.NOT_NEGATIVE, each.path, says=f"{each.path.label} is not negative")

    def example_of(self, buffer: TracedBuffer) -> Any:
        return next(each.example for each in self.all if each.buffer is buffer)

    def is_leaf(self, buffer: TracedBuffer) -> bool:
        """Whether an input is a Tensor without history."""
        path, example = buffer.path, self.example_of(buffer)
        if path is None or not isinstance(example, Tensor):
            return False
        says = f"{path.label}.is_leaf is {example.is_leaf}"
        self.guards.require(tests.IS_LEAF, path, expected=example.is_leaf, says=says)
        return example.is_leaf

    def require_writable(self, buffer: TracedBuffer, steps: Sequence[ViewStep]) -> None:
        path, example = buffer.path, self.example_of(buffer)
        if steps and steps[0].op is gather:
            path, example = self.windows[steps[0].operands[0]].path, self._window_arrays[steps[0].operands[0]]
        if path and isinstance(example, np.ndarray):
            writable = example.flags.writeable
            says = f"{path.label} is {'writable' if writable else 'read-only'}"
            self.guards.require(tests.WRITABLE, path, expected=writable, says=says)
            if not writable:
                raise ValueError("assignment destination is read-only")
            refuse_self_overlap([example], {0: self.trace.where()})

    def guard_grad_mode(self) -> None:
        enabled = self.grad_enabled
        self.guards.require(tests.GRAD_MODE, expected=enabled, says=f"no_grad is {'off' if enabled else 'on'}")

    def _guarded_shape(self, path: Path, data: Any, spec: InputSpec | None) -> tuple[sizes.Shape, list[Hashable]]:
        """Guard an array's dtype and sizes. Gives the sizes, and the keys of those that need not be run-time ones."""
        guards, actual, keys = self.guards, data.shape, list[Hashable]()
        symbols = [self._symbol((path.label, len(actual), k), n, spec, keys) for k, n in enumerate(actual)]
        shown = ", ".join(str(size) if symbol is None else "?" for size, symbol in zip(actual, symbols, strict=True))
        says = f"{path.label} is {data.dtype}[{shown}]"
        guards.require(tests.DTYPE, path, expected=data.dtype, says=says)
        if all(symbol is None for symbol in symbols):
            guards.require(tests.SHAPE, path, expected=actual, says=says)
            return actual, keys
        guards.require(tests.RANK, path, expected=len(actual), says=says)
        shape = list(actual)
        for axis, symbol in enumerate(symbols):
            measured = guards.follow("item", axis, guards.attribute(path, "shape"))
            if symbol is None:
                guards.require(tests.EQUALS, measured, expected=actual[axis], says=says)
                continue
            shape[axis], first = self._symbols.setdefault(symbol, (sizes.fresh(), measured))
            if first is not measured:
                guards.require(tests.SAME_SIZE, measured, first, says=says)
        return tuple(shape), keys

    def _symbol(self, key: tuple[str, int, int], size: int, spec: InputSpec | None, keys: list[Hashable]) -> Hashable:
        """The name of a run-time size, or None for a constant. `keys` gains one that could be specialised."""
        if spec:
            declared = spec.shape[key[-1]]
            return None if isinstance(declared, int) else declared or key
        if not self.hints.has_varied(key, size) or key in self.hints.specialised:
            return None
        keys.append(key)
        return size, self.hints.first_seen[key]  # sizes that have varied together are taken to be one

    def _window(self, path: Path, array: np.ndarray[Any, Any]) -> Traced:
        """An array that overlaps another, as a view of the memory that they share."""
        guards, owner, where = self.guards, memory_of(array), placement(array)
        says = f"{path.label} lies where it did"
        guards.require(tests.EQUALS, guards.follow("call", placement, path), expected=where, says=says)
        owner_now = guards.follow("call", memory_of, path)
        if id(owner) in self._bases:
            first = self._bases[id(owner)].buffer.path
            assert first
            guards.require(tests.SAME_OBJECT, owner_now, *first.parents, says=f"{path.label} overlaps {first.label}")
        else:
            flat = _flat(owner)
            self._bases[id(owner)] = self._add(
                guards.follow("call", _flat, owner_now, found=flat), flat, describe(flat)
            )
        steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True)))
        positions = np.asarray((where[0] + sum(steps)) // array.itemsize)
        base = self._bases[id(owner)]
        with self.trace.inside(self.trace.open[0]), self.trace.unchecked():
            index = self.trace.const(positions)
            (value,) = self.trace.emit(gather, [base.first_value, index], {})
        window = view(base, [ViewStep(gather, (index,), {})], value)
        window.born, window.seen_state, window.layouts = BEFORE_TRACING, base.seen_state, layouts_of(array)
        self.windows[index] = TracedBuffer(value, born=BEFORE_TRACING)
        self.windows[index].path, self._window_arrays[index] = path, array
        return window

    def arrays(self) -> list[tuple[int, TracedInput]]:
        """The inputs that are arrays, with their positions."""
        return [(k, each) for k, each in enumerate(self.all) if each.buffer and each.value.type.kind is Kind.ARRAY]

    def written(self) -> list[TracedInput]:
        """Those that a call may write to, even if only on its way to an error."""
        arrays = ((k, each, each.buffer) for k, each in enumerate(self.all) if each.buffer)
        return [each for k, each, buffer in arrays if buffer.is_ever_written or k in self.written_on_exits]

    def guard_overlap(self) -> None:
        """Guard that no array that is written shares memory with another."""
        arrays = [each for _, each in self.arrays()]
        changed = {each.value for each in self.written()}
        arrays.sort(key=lambda each: each.value not in changed)
        written = sum(each.value in changed for each in arrays)
        if not written or len(arrays) < 2:
            return
        on_devices = any(isinstance(each.example, Tensor) and each.example._device for each in arrays)
        test = tests.DISJOINT if on_devices else tests.DISJOINT_ON_CPU
        if pair := test.uses["pair"](written, *(each.example for each in arrays)):
            self._restart_with_windows([arrays[k] for k in pair])
        says = "no array that is written overlaps another"
        self.guards.require(test, *(each.path for each in arrays), expected=written, says=says)

    def _restart_with_windows(self, pair: list[TracedInput]) -> None:
        labels = {each.path.label for each in pair}
        if not _are_parts_of_one_array([each.example for each in pair]) or labels <= self.hints.overlapping:
            raise AliasError(
                f"{' and '.join(sorted(labels))} overlap in memory, and one of them is written to.",
                "pass a `.copy()`, or pass the whole array and slice it inside the function.",
            )
        self.hints.overlapping |= labels
        raise Restart

    def _behind(self, layouts: Layouts) -> Iterable[Storage]:
        if layouts.inputs is None:
            return [each.buffer for each in self.all if each.buffer and each.value.type.ndim > 1]
        return [each for each in layouts.inputs if isinstance(each, TracedBuffer) and each.form[1] > 1]

    def will_tabulate_layouts(self, entries: int) -> None:
        """Restart with fewer layouts for the arguments of a saved function, if they need too large a table."""
        if entries <= _LARGEST_TABLE:
            return
        most = max((len(each.buffer.layouts.options) for each in self.all if each.buffer), default=1)
        if most > 1:
            self.hints.most_layouts = most - 1
            raise Restart

    def order_matters(self, layouts: Layouts) -> None:
        """Guard the axis order of the inputs that these layouts follow from, since a result is given in them."""
        self._order_matters.update(self._behind(layouts))

    def rely_on(self, layouts: Layouts, roots: Iterable[Storage]) -> bool:
        """Guard the exact layout behind an array, since the code depends on it. False if a file leaves it open."""
        self.order_matters(layouts)
        exact = [*roots, *(self._behind(layouts) if self.is_for_saving else ())]
        self._strides_matter.update(exact)
        inputs = (each for each in exact if isinstance(each, TracedBuffer) and each.path)
        return not self.is_for_saving or all(
            each not in self._open and each.layouts.options[0].strides is None for each in inputs
        )

    def tracking_matters(self, value: Value, test: tests.Test) -> None:
        """Guard `test` on the inputs behind `value`, when saving. A live program guards every input's class anyway."""
        if not self.is_for_saving:
            return
        what = "a Tensor" if test is tests.IS_TENSOR else "a Tensor that needs a gradient"
        if test is tests.NEEDS_GRADIENT and not value.type.stop_gradient and value not in self.trace.open[0].args:
            self.grad_mode_matters()
        for each in (x for x in self._behind_value(value) if x.value.type.kind in (Kind.ARRAY, Kind.SCALAR)):
            holds = each.value.type.tracking >= tests.TRACKING_TESTS[test]
            says = f"{each.path.label} is {'' if holds else 'not '}{what}"
            self.guards.require(test, each.path, expected=holds, says=says)

    def grad_mode_matters(self) -> None:
        """Guard whether the call is under `no_grad`, in a way that a file keeps."""
        says = f"no_grad is {'off' if self.grad_enabled else 'on'}"
        self.guards.require(tests.GRAD_ENABLED, expected=self.grad_enabled, says=says)

    def stops_because_tensor(self, value: Value) -> None:
        """The code stops this gradient as it is a Tensor's. Of a NumPy value under a transform, it would not."""
        behind = self._behind_value(value) if self.is_for_saving else []
        if any(each.value.type.tracking and id(each.example) in self.specs for each in behind):
            self.require_untransformed(value)

    def require_untransformed(self, value: Value) -> None:
        """When saving, guard that no function transform differentiates the arguments behind `value`."""
        for each in self._behind_value(value) if self.is_for_saving else ():
            if each.value.type.dtype.kind in "fc":
                says = f"{each.path.label} is no NumPy value under a transform, since it was saved as a Tensor"
                self.guards.require(tests.NOT_TRANSFORMED, each.path, says=says)

    def _behind_value(self, value: Value) -> list[TracedInput]:
        sources = inputs_behind(value, [each.value for each in self.all])
        return [each for each in self.all if each.value in sources]

    def guard_layouts(self) -> None:
        for each in self.all:
            is_exact = each.buffer in self._strides_matter
            matters = (is_exact or each.buffer in self._order_matters) and each.buffer not in self._open
            if not (each.buffer and each.value.type.ndim and matters):
                continue
            (layout,), data = each.buffer.layouts.options, self._data_path(each.path, each.example)
            if layout.is_row_major:
                test = tests.C_ORDER if is_exact and layout.is_c_contiguous else tests.ROW_MAJOR
                self.guards.require(test, data, says=f"{each.path.label} is in C order")
            elif not (layout.strides is None and self._guard_fortran(each, data)):
                says = f"{each.path.label} has its axes in the order {layout.order}"
                self.guards.require(_LAYOUT, data, expected=layout, says=says)

    def _guard_fortran(self, array: TracedInput, data: Path) -> bool:
        """Guard Fortran order, if that settles the order of axes. It does not where a run-time size is 1."""
        example, shape, label = data_of(array.example), array.value.type.shape, array.path.label
        may_have_units = len(shape) > 2 and not sizes.is_static(shape) and not self.is_for_saving
        if not example.flags.fnc or (may_have_units and example.shape.count(1) > shape.count(1)):
            return False
        self.guards.require(tests.F_ORDER, data, says=f"{label} is in Fortran order")
        if may_have_units:
            self.guards.require(_UNIT_AXES, data, expected=shape.count(1), says=f"no run-time size of {label} is 1")
        return True
