"""Traced arrays, and their functionalisation: a handle is a buffer plus view steps, and a write rebinds the buffer.

After `row = m[i]`, `row[0] = 1` emits `m1 = update(m0, update(index(m0, i), 1, 0), i)` and makes `m1` the buffer's
state. The next read of `row`, or of any other view of `m`, follows its steps from `m1`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CellType
from typing import Any

import numpy as np

from tostatic_runtime.devices import Device, find_device, mixed_devices, public_name
from tostatic_runtime.eager import Tensor, grad_enabled, refusals
from tostatic_runtime.errors import AliasError, GradientError, UnsupportedError
from tostatic_runtime.ir import Attrs, Descriptor, Kind, Op, Shape, Tracking, Value, active, python_type, sizes
from tostatic_runtime.ops.numpy.basics import require
from tostatic_runtime.ops.operands.queries import dims_of
from tostatic_runtime.ops.primitives.conversion import cast, detach, overwrite, track, transfer
from tostatic_runtime.ops.primitives.indexing import diagonal_of, gather, index, scatter, update
from tostatic_runtime.ops.primitives.shapes import broadcast, contiguous, reshape
from tostatic_runtime.ops.primitives.signals import windows
from tostatic_runtime.ops.staging.symbolic import Staged, Symbolic, fitted
from tostatic_runtime.signature import Path

from .aliases import Alias, Aliases, ViewStep, WritableBroadcast
from .constants import constant, require_constant
from .journal import Field
from .layouts import (
    ArrayLayout,
    Layouts,
    c_order,
    combined,
    is_contiguous,
    is_dense,
    of_elementwise,
    of_reshaped_view,
    of_view,
    reshapes_in_place,
)
from .overlaps import refuse_hazard
from .storage import NumberedStorage, Storage, alias_poison
from .trace import Trace, current
from .trackings import if_tensor
from .values import Poison, TaggedUnion, TensorUse, next_serial

# Views that no op makes by itself: `.detach()`, and an argument that overlaps another.
_OTHER_VIEWS: dict[Op, Callable[..., Any]] = {detach: lambda base, new, **_: overwrite(base, new), gather: scatter}
_SAME_DATA = (detach, track)


class TracedBuffer(NumberedStorage):
    """The memory behind a traced array. `state` is its current SSA value."""

    path: Path | None = None  # where it came from, if from outside
    grad: CellType | None = None
    tensor_class: type[Tensor] = Tensor  # of one that the function made
    is_outer = False  # whether it is an input on every path
    tracked_write = False  # whether a write to it may be part of a gradient
    is_published = False  # whether a host call finds it up to date
    was_written = False  # before a host call, after which `written` starts anew

    def __init__(
        self, value: Value, roots: Iterable[Storage] = (), *, layouts: Layouts | None = None, born: int | None = None
    ) -> None:
        super().__init__(roots, born)
        self.state: Symbolic | Poison = Symbolic(value)
        self.layouts = layouts or c_order(value.type.ndim)
        self.written: Any = False
        self._aliases: tuple[Aliases, Symbolic | Poison] | None = None  # and the state that they were true of
        self.form = value.type.dtype, value.type.ndim

    def shares(self, aliases: Aliases) -> None:
        """Note that it may be a part of another buffer."""
        self.identity, self._aliases = None, (aliases, self.state)

    @property
    def is_shared(self) -> bool:
        """Whether `shares` was called since its last write."""
        return self._aliases is not None and self._aliases[1] is self.state

    @property
    def aliases(self) -> Aliases:
        """What it may be a view of. A write poisons all that it shared memory with, so after one it is only itself."""
        return self._aliases[0] if self._aliases and self.is_shared else Aliases([Alias(self)])

    def store(self, trace: Trace, state: Symbolic | Poison, written: Any = True) -> None:
        trace.journal.write(Field(self, "state", self.born, "an array"), state)
        if self.path:
            self.tracked_write |= grad_enabled()
            trace.journal.write(Field(self, "written", self.born), written)

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        self.store(trace, poison)

    @property
    def is_ever_written(self) -> bool:
        return self.was_written or self.written is not False

    def write(self, trace: Trace, new: Symbolic) -> None:
        trace.environment.accesses.write_storage(self)
        self.store(trace, new)
        self.update_others(trace, self.others(trace) if trace.sharing else ())

    def refresh(self, trace: Trace, new: Symbolic, choice: Hashable) -> None:
        """Take the elements that a host call has left in the real array. A refusal blames `choice`."""
        trace.journal.write(Field(self, "state", self.born, "an array"), new)
        others = (x for x in self.others(trace) if not (isinstance(x, TracedBuffer) and x.path))
        self.update_others(trace, others, (choice,))

    def update_others(self, trace: Trace, others: Iterable[Storage], blamed: tuple[Hashable, ...] = ()) -> None:
        """Pass its last write on to storages that may alias it, or poison them."""
        assert isinstance(self.state, Symbolic)
        for other in others:
            if isinstance(other, TracedBuffer) and None not in (self.identity, other.identity):
                other._write_if_same(trace, self, self.state)
            else:
                other.invalidate(trace, alias_poison(trace, blamed))

    def is_same(self, trace: Trace, other: TracedBuffer) -> Symbolic:
        with trace.on_values():
            return Symbolic(trace.lift(Symbolic(self.number(trace)) == Symbolic(other.number(trace))))

    def _write_if_same(self, trace: Trace, writer: TracedBuffer, new: Symbolic) -> None:
        old = self.state
        if isinstance(old, Poison) or (old.dtype, old.ndim) != (new.dtype, new.ndim):
            return
        if any(sizes.same(m, n) is False for m, n in zip(old.type.shape, new.type.shape, strict=True)):
            return
        same = self.is_same(trace, writer)
        with trace.on_values(), trace.unchecked():
            state = trace.choose(same, lambda: reshape(new, *old.shape), lambda: old)
            written = (same | self.written).value
        self.store(trace, state, handle(written))


class Traced(Staged):
    """What converted code holds in the place of an array, a NumPy scalar, a run-time Python number or a Tensor."""

    __slots__ = ("born", "buffer", "first_value", "is_memmap", "layouts", "origin", "rereads", "seen_state", "steps")

    def __init__(self, buffer: TracedBuffer, steps: tuple[ViewStep, ...] = (), value: Value | None = None) -> None:
        assert isinstance(buffer.state, Symbolic)
        self.buffer, self.steps, self.born = buffer, steps, next_serial() if steps else buffer.born
        self.seen_state, self.first_value = buffer.state, value or buffer.state.value  # good until a write
        self.layouts = buffer.layouts
        self.rereads: list[tuple[Symbolic | Poison, Value]] = []  # its later values, each with its buffer's state
        self.is_memmap = buffer.path is not None and buffer.path.type is np.memmap
        self.origin: tuple[Any, Any] | None = None  # the array and the key that it was read with

    @property
    def value(self) -> Value:
        return self.value_given(self.buffer.state)

    def value_given(self, state: Symbolic | Poison) -> Value:
        if state is self.seen_state:
            return self.first_value
        value = self._along_path(state)[-1].value
        if self.steps and not value.type.stop_gradient:
            self.rereads.append((state, value))
        return value

    def read_as(self, value: Value) -> None:
        """Let `value`, which has the same elements, stand for this view until the next write."""
        assert isinstance(self.buffer.state, Symbolic)
        self.seen_state, self.first_value = self.buffer.state, value

    def current_rereads(self) -> list[Value]:
        """The values that this view has been recomputed as since its buffer's last write, or since a join."""
        return [value for state, value in self.rereads if state is self.buffer.state]

    def value_to_pass_on(self, state: Symbolic | Poison) -> Value:
        """Its value as the operand of a join, which may run on paths where the user's code would not read it."""
        return self.value_given(state)

    def _along_path(self, state: Symbolic | Poison) -> list[Symbolic]:
        if isinstance(state, Poison):
            state.fail_for(current().variable_holding(lambda held: held is self))
        values = [state]
        if self.steps:
            trace = current()
            with trace.unchecked():
                for op, operands, attrs in self.steps:
                    values.append(Symbolic(trace.stage(op, [values[-1], *operands], attrs)[0]))
        return values

    @property
    def type(self) -> Descriptor:
        """Its descriptor. A view's tracking there may be stale: use `tracking` for that."""
        return self.first_value.type if self.steps else self.value.type

    @property
    def tracking(self) -> Tracking:
        return self.value.type.tracking

    @property
    def aliases(self) -> Aliases:
        if self.steps and self.steps[0].op is gather:
            window = current().environment.inputs.windows.get(self.steps[0].operands[0])
            return Aliases([Alias(window, self.steps[1:]) if window else None])
        return self.buffer.aliases.through(self.steps)

    @property
    def is_read_only(self) -> bool:
        """Whether it is a view that NumPy lets nobody write through."""
        return any(op in (broadcast, diagonal_of, windows) and not attrs.get("writable") for op, _, attrs in self.steps)

    def _assign(self, new: Any) -> None:
        trace = current()
        if any(isinstance(step, WritableBroadcast) for step in self.steps):
            cause = "This writes to a view from `np.broadcast_arrays` or `np.meshgrid`, whose elements may overlap."
            raise AliasError(cause, "write to a `.copy()` of it, or to the array that it was made from.")
        values = self._along_path(self.buffer.state)
        if self.buffer.path:
            trace.environment.inputs.require_writable(self.buffer, self.steps)
        if grad_enabled() and not any(step.op is detach for step in self.steps):
            whole = Traced(self.buffer)
            if not whole.stop_gradient and whole.is_leaf:
                raise refusals.written_leaf()
        result = Symbolic(_operand_value(trace, new))
        if result.type.tracking and values[0].type.tracking and result.type.device is not values[0].type.device:
            raise mixed_devices("An assignment", values[0].type.device, result.type.device)
        with trace.on_values(), trace.unchecked():
            for (op, operands, attrs), base in zip(reversed(self.steps), reversed(values[:-1]), strict=True):
                result = (op.write_back or _OTHER_VIEWS[op])(base, result, *map(Symbolic, operands), **attrs)
            if not grad_enabled() and trace.may_need_gradient(values[0].value):
                result = overwrite(values[0], result)
            elif values[0].type.tracking:
                result = _still_a_tensor(trace, values[0].value, result.value)
            if values[0].type.tracking and result.type.device is not values[0].type.device:
                result = transfer(result, device=values[0].type.device)  # and stays where it is
        self.buffer.write(trace, result)

    def _write(self, op: Op, new: Any, /, *operands: Any, **attrs: Any) -> None:
        if op is update and not attrs.get("add") and may_overlap(self, new) and new.ndim == 1 and not new.type.device:
            refuse_hazard(current(), lambda: index(self, *operands, key=attrs["key"]), new)
        super()._write(op, new, *operands, **attrs)

    def _axes_in_memory(self) -> tuple[tuple[int, ...], bool | None]:
        layout, *others = self.layouts.options
        if others or not rely_on_layout(self) or layout.is_broadcast:
            return super()._axes_in_memory()
        return layout.order, is_dense(layout, self.type.shape)

    def _concrete(self, use: str, *, is_discrete: bool = False) -> Any:
        return require_constant(current(), self.value, use, is_discrete=is_discrete)

    def __bool__(self) -> bool:
        return bool(self._concrete("to choose a path in code that is not converted", is_discrete=True))

    def __index__(self) -> int:
        if not (self.dtype.kind in "iu" and self.ndim == 0) and not (self.kind is Kind.WEAK and self.dtype == bool):
            raise TypeError(f"'{self.type}' object cannot be interpreted as an integer")
        return operator.index(self._concrete("as an int"))

    def __int__(self) -> int:
        return int(self._concrete("as an int", is_discrete=True))

    def __float__(self) -> float:
        return float(self._concrete("as a float"))

    def __complex__(self) -> complex:
        return complex(self._concrete("as a complex"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        data = np.array(self._concrete("as an ndarray"), dtype)
        data.flags.writeable = False  # a write to it would be lost
        return data

    @property
    def is_hashed_by_identity(self) -> bool:
        """True for a Tensor, unless it is an integer scalar."""
        return self.tracking > Tracking.PLAIN and (self.kind is Kind.ARRAY or self.dtype.kind in "fc")

    def __hash__(self) -> int:
        if self.is_hashed_by_identity:
            return id(self)
        return hash(self._concrete("as a key") if self.kind is not Kind.ARRAY else np.empty(0))

    def __format__(self, spec: str) -> str:
        return format(self._concrete("as text"), spec)

    def __str__(self) -> str:
        return str(self._concrete("as text")) if active.tracer else repr(self)

    def __repr__(self) -> str:
        return repr(self._concrete("as text")) if active.tracer else f"<traced {self.first_value.type}>"

    def __copy__(self) -> Any:
        if self.kind is Kind.ARRAY and not self.tracking and any(each.strides for each in self.layouts.options):
            return np.copy(self)  # which orders broadcast axes otherwise than a ufunc does
        return cast(self, dtype=self.dtype, kind=self.kind)

    def __deepcopy__(self, memo: Any) -> Any:
        cls = eager_type(self)
        if not issubclass(cls, Tensor):
            return self.__copy__()
        self.note_use(TensorUse.ASKS_LEAF)
        self.note_use(TensorUse.ASKS_CLASS)
        is_leaf = not self.stop_gradient and self.is_leaf
        made = handle((detach(self, tracking=Tracking.GRADIENT) if is_leaf else self.__copy__()).value)  # in C order
        made.buffer.tensor_class = cls
        if is_leaf or cls is not Tensor:
            made.note_made(is_leaf=is_leaf)
        return made

    def note_made(self, *, is_leaf: bool = False) -> None:
        """Note that this new Tensor has more than its elements and its history."""
        current().made_tensors.setdefault(self.buffer, self.first_value)
        if is_leaf:
            current().leaves[self.buffer] = self.first_value

    def note_use(self, use: TensorUse) -> None:
        """Note a use that is right only if a join has not made it of a leaf or a Parameter."""
        if self.first_value.type.tracking and not (self.steps or self.buffer.path):
            trace = current()
            source = None if use is TensorUse.LEAVES else trace.where()
            trace.tensor_uses.append((trace.made_tensors.get(self.buffer, self.first_value), use, source))

    def numpy(self) -> Any:
        data = detach(self, tracking=Tracking.PLAIN)
        return cast(data, dtype=self.dtype, kind=Kind.SCALAR) if self.kind is Kind.WEAK else data

    def item(self, *position: Any) -> Any:
        element, trace = self.numpy() if self.tracking else self, current()  # only a Tensor's stops the gradient
        if self.tracking and trace.may_need_gradient(element.value):
            trace.environment.inputs.stops_because_tensor(self.value)
            element = handle(
                if_tensor(trace, self.value, lambda: element, lambda: track(self, tracking=Tracking.PLAIN))
            )
        if position:
            element = element[position] if len(position) > 1 else element.ravel()[position[0]]
        elif self.ndim:
            require(element.size == 1, ValueError, "can only convert an array of size 1 to a Python scalar")
            element = element.reshape(())
        weak_dtype = np.dtype(python_type(self.dtype))
        return cast(element, dtype=weak_dtype, kind=Kind.WEAK)

    def _tracked_alike(self, value: Any) -> Any:
        trace = current()
        return handle(if_tensor(trace, self.value, lambda: track(value, tracking=Tracking.TENSOR), lambda: value))

    def detach(self) -> Traced:
        step = ViewStep(detach, (), {"tracking": Tracking.TENSOR})
        return view(self, [step], current().emit(detach, [self.value], step.attrs)[0])

    @property
    def stop_gradient(self) -> bool:
        return self.tracking < Tracking.GRADIENT

    @property
    def is_leaf(self) -> bool:
        trace = current()
        if self.stop_gradient or self.steps:
            return self.stop_gradient
        return trace.environment.inputs.is_leaf(self.buffer) if self.buffer.path else self.buffer in trace.leaves

    @property
    def device(self) -> Any:
        return public_name(self._device)

    @property
    def _device(self) -> Device | None:
        return self.value.type.device  # type: ignore[no-any-return]

    def to(self, device: Any) -> Traced:
        return self._on(find_device(device))

    def _on(self, device: Device | None) -> Traced:
        return self if device is self._device else transfer(self, device=device)

    def _move(self, device: Device | None) -> None:
        raise UnsupportedError("A Layer cannot move to another device in a converted function.", "move it beforehand.")


def handle(value: Value) -> Traced:
    """A handle on a value that nothing else holds."""
    return Traced(TracedBuffer(value))


def view(base: Traced, steps: Sequence[ViewStep], value: Value) -> Traced:
    result = Traced(base.buffer, (*base.steps, *steps), value)
    op, operands, attrs = steps[-1]
    result.is_memmap = base.is_memmap and op not in (broadcast, windows)
    types, shape = [base.type, *(operand.type for operand in operands)], value.type.shape
    if op is reshape:
        result.layouts = base.layouts.each(lambda layout: of_reshaped_view(layout, base.type.shape, shape))
    else:
        result.layouts = base.layouts.each(lambda layout: of_view(layout, op, types, attrs, shape))
    return result


def may_overlap(array: Any, value: Any) -> bool:
    """Whether `value` is an array with axes that may share memory with `array`."""
    are_traced = isinstance(array, Traced) and isinstance(value, Traced)
    return bool(are_traced and value.ndim and value.buffer.roots & array.buffer.roots)


def layouts_of(operand: Any) -> Layouts:
    if isinstance(operand, Traced):
        return operand.layouts
    data = operand._data if isinstance(operand, Tensor) else operand
    if isinstance(data, np.ndarray):
        return Layouts((ArrayLayout.of(data),))
    return c_order(operand.type.ndim if isinstance(operand, Value) else getattr(operand, "ndim", 0))


def rely_on_layout(array: Traced) -> bool:
    """Guard the inputs that determine the layout of `array`. False if that cannot be done."""
    return current().environment.inputs.rely_on(array.layouts, array.buffer.roots)


def _operand_value(trace: Trace, operand: Any) -> Value:
    if isinstance(operand, Poison):
        operand.fail()
    if isinstance(operand, Tensor):
        if not operand.stop_gradient:
            raise GradientError(
                "A Tensor that needs a gradient is a new Parameter, or came through code that is not converted.",
                "make it, or its layer, outside the converted function, and pass it as an argument.",
            )
        made = trace.emit(detach, [trace.lift(operand.numpy())], {"tracking": Tracking.TENSOR})
        device = trace.environment.inputs.device_of(operand)
        return (trace.emit(transfer, made, {"device": device}) if device else made)[0]
    if isinstance(operand, TaggedUnion):
        raise UnsupportedError("A value that may be None is used as a number.", "test it with `is not None` first.")
    if isinstance(operand, Traced):
        operand.buffer.last_read = next_serial()
    value = trace.lift(operand)
    if not grad_enabled() and trace.may_need_gradient(value):
        return trace.emit(detach, [value], {"tracking": min(value.type.tracking, Tracking.TENSOR)})[0]
    return value


def _still_a_tensor(trace: Trace, old: Value, new: Value) -> Symbolic:
    """`new`, as the contents of an array that held `old`. A Tensor stays one, whatever is written to it."""

    def like_old() -> Value:
        return if_tensor(trace, old, lambda: track(new, tracking=Tracking.TENSOR), lambda: new)

    follows_old = new.type.tracking and new.producer and old in new.producer.inputs
    return Symbolic(new if follows_old else if_tensor(trace, new, lambda: new, like_old))


def apply_to_handles(trace: Trace, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    inputs = [_operand_value(trace, operand) for operand in fitted(op, operands, attrs)]
    if op is contiguous:
        return _contiguous(operands[0], inputs[0])
    outputs = trace.stage(op, inputs, attrs)
    base = operands[0] if operands else None
    if op.is_view and isinstance(base, Traced) and base.kind is outputs[0].type.kind is Kind.ARRAY:
        return _view_or_copy(trace, base, op, outputs[0], attrs)
    results = [Traced(TracedBuffer(value, layouts=_of_new(op, operands, value.type.shape))) for value in outputs]
    return tuple(results) if op.many else results[0]


def _of_new(op: Op, operands: Sequence[Any], shape: Shape) -> Layouts:
    if len(shape) < 2 or not (op.elementwise or op in _SAME_DATA):
        return c_order(len(shape))
    arrays = [x for x in operands if isinstance(x, Traced | Tensor | np.ndarray) and x.ndim > 1]
    shapes = list(map(dims_of, arrays))
    return combined(list(map(layouts_of, arrays)), lambda given: of_elementwise(given, shapes, shape))


def _view_or_copy(trace: Trace, base: Traced, op: Op, value: Value, attrs: Attrs) -> Traced:
    assert value.producer
    source, *operands = value.producer.inputs
    steps = [ViewStep(op, tuple(operands), attrs)]
    if not grad_enabled() and source.producer and source.producer.op is detach:
        steps.insert(0, ViewStep(detach, (), source.producer.attrs))
    old, new = base.type.shape, value.type.shape
    is_view: bool | None = True
    if op is reshape and sum(n != 1 for n in old) > 1 and old != new:
        is_view = _on_every_path(base, lambda layout: reshapes_in_place(layout, old, new))
    if is_view is None:
        return _view_or_not(base, steps, value)
    return view(base, steps, value) if is_view else handle(value)


def _contiguous(array: Any, value: Value) -> Traced:
    """`np.ascontiguousarray`. It needs no op, since a copy is just another handle on the same value."""
    is_itself = isinstance(array, Traced) and is_c_contiguous(array)
    if is_itself is None:
        return _view_or_not(array, [ViewStep(contiguous, (), {})], value)
    return array if is_itself else handle(value)


def is_c_contiguous(array: Traced) -> bool | None:
    """`flags.c_contiguous`, guarded. None if that is not known, or depends on the path."""
    return _on_every_path(array, lambda each: is_contiguous(each, array.type.shape))


def _on_every_path(array: Traced, is_view: Callable[[ArrayLayout], bool | None]) -> bool | None:
    """Whether NumPy gives a view and not a copy. None if that is not known, or depends on the path."""
    answer, *others = set(map(is_view, array.layouts.options)) if rely_on_layout(array) else [None]
    return None if others or (array.type.device and not answer) else answer  # a device has layouts of its own


def _view_or_not(base: Traced, steps: Sequence[ViewStep], value: Value) -> Traced:
    """A new handle for a result that NumPy may give as a view of `base` or as a copy."""
    order, old, new = tuple(range(value.type.ndim)), base.type.shape, value.type.shape

    def rule(given: Sequence[ArrayLayout]) -> ArrayLayout:
        if steps[-1].op is contiguous:
            return ArrayLayout(order)
        view = of_reshaped_view(given[0], old, new) if reshapes_in_place(given[0], old, new) else ArrayLayout(order)
        return ArrayLayout(view.order, view.special_strides)

    layouts = combined([base.layouts], rule)._replace(inputs=base.layouts.inputs)
    buffer = TracedBuffer(value, base.buffer.roots, layouts=layouts)
    buffer.shares(base.aliases.through(steps))
    return Traced(buffer)


def eager_type(value: Any) -> type:
    """The class of the object that the undecorated function would hold."""
    if not isinstance(value, Traced):
        return type(value)
    if value.tracking > Tracking.PLAIN and value.kind is not Kind.WEAK:
        cls = value.buffer.path.type if value.buffer.path else value.buffer.tensor_class
        return cls if not value.steps and issubclass(cls, Tensor) else Tensor
    return plain_type(value)


def plain_type(value: Traced) -> type:
    """The class of `value` on the paths where it is not a Tensor."""
    if value.kind is Kind.WEAK:
        return python_type(value.dtype)
    if value.kind is Kind.ARRAY:
        return np.memmap if value.is_memmap else np.ndarray
    return value.dtype.type


def constant_if_known(value: Any) -> Any:
    """The data of a traced value that depends on no input. Anything else is returned as it is."""
    known = constant(current(), value.value) if isinstance(value, Traced) else None
    return value if known is None else known
