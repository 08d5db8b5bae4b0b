"""The Tensor: an array that records how it was computed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ..devices import (
    Device,
    DeviceArray,
    device_holding,
    device_of,
    find_device,
    mixed_devices,
    on_host,
    placed,
    public_name,
)
from ..errors import GradientError, without_library_frames
from ..ir import Attrs, Dispatching, DType, Kind, Op, active
from ..ops.operands.operand import Method, Operand, kind_of
from ..ops.operands.queries import tracking_of
from ..ops.primitives.conversion import cast, track
from ..ops.primitives.elementwise import UFUNCS
from . import refusals, tape, views
from .mode import mode

TensorType = TypeVar("TensorType", bound="Tensor")


HOST_TYPES = frozenset([np.ndarray, *np.ScalarType])


class TensorKernels:
    """The dispatch table of Tensor's methods. Its entries make Tensors themselves, so they register from above."""

    apply: Callable[[Op, Sequence[Any], Attrs], Any]  # recording.py
    assign: Callable[[Tensor, Any], None]  # writes.py
    write: Callable[[Tensor, Op, Sequence[Any], Attrs], None]  # writes.py
    backward: Callable[[Tensor, Any, bool], None]  # engine.py


kernels = TensorKernels()


def _arithmetic(ufunc: np.ufunc, name: str) -> tuple[Method, Method]:
    """An operator and its reflection, with a short cut for the operands that need no look from a composition."""
    op, general, reflected = UFUNCS[ufunc], getattr(Operand, f"__{name}__"), getattr(Operand, f"__r{name}__")
    return (
        lambda self, other: op(self, other) if type(other) in _SIMPLE else general(self, other),
        lambda self, other: op(other, self) if type(other) in _SIMPLE else reflected(self, other),
    )


class TensorClass(type):
    """The metaclass of Tensor. While a function transform runs, `boxes` gives it an `__instancecheck__`."""


class Tensor(Operand, Dispatching, tape.OnTape, metaclass=TensorClass):
    """An ndarray or NumPy scalar with a gradient. It has ndarray's operators and methods, and works with `np.*`."""

    __slots__ = ("__weakref__", "_buffer", "_data", "_edge", "_grad", "_view")

    _data: Any
    _buffer: tape.TensorStorage
    _edge: tape.Edge | None  # where its gradient goes; a view's may be out of date: see `_current_edge`
    _view: views.View | None
    _grad: Tensor | None

    def __init__(self, data: Any, dtype: Any = None, *, stop_gradient: bool = True, device: Any = None) -> None:
        self._data, self._buffer = _copied(data, dtype, device), tape.TensorStorage()
        self._edge = self._view = self._grad = None
        self.stop_gradient = stop_gradient
        if tape.needs_gradient(data):
            self._edge = data._history_of_copy(self, stop_gradient)
        if active.tracer is not None:
            self._buffer.scope = active.tracer.scope()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return self._data.ndim  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self._data.dtype  # type: ignore[no-any-return]

    @property
    def kind(self) -> Kind:
        data = self._data
        return Kind.ARRAY if isinstance(data, np.ndarray) else data.kind if type(data) is DeviceArray else Kind.SCALAR

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self._data)))

    # Devices

    @property
    def device(self) -> Any:
        """Where it lives: "cpu", "cuda:N", or the device object of an Array API library."""
        return public_name(self._device)

    @property
    def _device(self) -> Device | None:
        return self._data.device if type(self._data) is DeviceArray else None

    def to(self, device: Any) -> Tensor:
        """Itself if it is on `device`, else a copy there, whose gradient comes back."""
        return self._on(find_device(device))

    def _on(self, device: Device | None) -> Tensor:
        if device is self._device:
            return self
        return wrap(placed(self._data, device), (tape.Transfer(self), 0) if tape.needs_gradient(self) else None)

    def _move(self, device: Device | None) -> None:
        """Go to `device`, as the same object with the same hooks. Its `.grad` follows, and its views stay behind."""
        if device is not self._device:
            data, grad = placed(self._data, device), None if self._grad is None else self._grad.detach()._on(device)
            self._edge, self._view = self._edge if self.is_leaf else (tape.Transfer(self), 0), None
            self._data, self._buffer, self._grad = data, tape.TensorStorage(), grad

    # Gradients

    @property
    def stop_gradient(self) -> bool:
        """False if it needs a gradient. Setting it to True cuts the Tensor from its history."""
        return self._current_edge() is None

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        if bool(stop) == self.stop_gradient:
            return
        if self.dtype.kind not in "fc":
            raise TypeError(f"only a Tensor of floats can have a gradient, not one of {self.dtype}")
        self._edge, self._view = None if stop else (tape.Accumulator(self), 0), None

    @property
    def is_leaf(self) -> bool:
        """Whether it has no history. `backward` fills the `.grad` of leaves only."""
        edge = self._current_edge()
        return edge is None or isinstance(edge[0], tape.Accumulator)

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, g: Any) -> None:
        if g is not None:
            g = g if isinstance(g, Tensor) else Tensor(g, self.dtype, device=self.device)
            check_one_device("Setting `.grad`", [self, g])
            if (g.shape, g.dtype) != (self.shape, self.dtype):
                raise ValueError(f"a .grad must be {self.dtype} with shape {self.shape}, not {g.dtype} with {g.shape}")
        self._grad = g

    def clear_grad(self) -> None:
        self._grad = None

    @without_library_frames
    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of `sum(self * grad)` to the `.grad` of every leaf that needs one. None stands for ones."""
        kernels.backward(self, grad, retain_graph)

    def detach(self) -> Tensor:
        """A Tensor on the same memory that needs no gradient."""
        detached = wrap(self._data)
        detached._buffer = self._buffer
        return detached

    def register_hook(self, hook: tape.Hook) -> HookHandle:
        """Call `hook(gradient)` in each backward pass. A result other than None takes the gradient's place."""
        edge = self._current_edge()
        if edge is None:
            raise refusals.idle_hook()
        if not callable(hook):
            raise TypeError(f"a hook must be callable, not {type(hook).__name__}")
        self._edge, unseen = edge[0].observe(edge[1])
        return HookHandle({self._edge: hook, **dict.fromkeys(unseen, refusals.refuse_unseen_dependence)})

    @property
    def _hooks(self) -> dict[object, tape.Hook] | None:
        edge = self._current_edge()
        return edge[0].hooks.get(edge[1]) if edge and edge[0].hooks else None

    def _history_of_copy(self, copy: Tensor, stop_gradient: bool) -> tape.Edge | None:
        """The edge of what `to_tensor` makes of it: a leaf."""
        return copy._edge

    def _as_gradient(self) -> Any:
        """What stands for it in a backward pass that records nothing."""
        return self._data

    def _current_edge(self) -> tape.Edge | None:
        view = self._view
        if view is not None and view.version != self._buffer.version:
            self._edge = view.rebuild_edge()
        return self._edge

    # Ops, views and writes

    @property
    def _version(self) -> int:
        return self._buffer.version

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if op is track and not isinstance(operands[0], Tensor):  # a Tensor like this one, from a plain value
            return wrap(placed(np.array(operands[0])[()], self._device))
        return kernels.apply(op, operands, attrs)

    __add__, __radd__ = _arithmetic(np.add, "add")
    __sub__, __rsub__ = _arithmetic(np.subtract, "sub")
    __mul__, __rmul__ = _arithmetic(np.multiply, "mul")
    __truediv__, __rtruediv__ = _arithmetic(np.divide, "truediv")

    def _assign(self, new: Any) -> None:
        kernels.assign(self, new)

    def _write(self, op: Op, new: Any, /, *operands: Any, **attrs: Any) -> None:
        kernels.write(self, op, (new, *operands), attrs)

    def _restart(self, data: Any) -> None:
        """Become a leaf on other memory, with no `.grad`. Whoever holds this Tensor sees the new data."""
        Tensor.__init__(self, data, stop_gradient=self.stop_gradient, device=self.device)

    def _become_view(self, source: Tensor, step: views.Step) -> None:
        self._buffer = source._buffer
        if mode.enabled or source._edge is None:  # under `no_grad`, a view of what needs a gradient is detached
            self._view = views.View(source, step)

    # Leaving the tape

    def numpy(self) -> Any:
        """A copy of its data, on the CPU."""
        return self._data.numpy() if type(self._data) is DeviceArray else self._data.copy()

    def item(self, *position: Any) -> Any:
        return self._data.item(*position)

    def tolist(self) -> Any:
        return self._data.tolist()

    def _plain(self, conversion: str) -> Any:
        if tape.needs_gradient(self):
            raise GradientError(
                f"Turning a Tensor that needs a gradient into {conversion} would lose the gradient.",
                "use .item(), .numpy() or .detach() if that is what you mean. To write it into an array, make that "
                "array with ts.to_tensor; to gather several, use np.stack; or convert the function with ts.to_static.",
            )
        return self._data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a Tensor does not share its memory with an ndarray")
        return np.array(on_host(self._plain("an ndarray")), dtype)

    def __float__(self) -> float:
        return float(self._plain("a float"))

    def __complex__(self) -> complex:
        return complex(self._plain("a complex"))

    def __int__(self) -> int:
        return int(self._data)

    def __index__(self) -> int:
        return operator.index(self._data)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __str__(self) -> str:
        return str(self._data)

    def __format__(self, spec: str) -> str:
        return format(self._data, spec)

    def __repr__(self) -> str:
        return f"Tensor({self._data}{device_note(self._device)})"

    def __hash__(self) -> int:
        """By identity, but an integer scalar by its value, so that indices work in sets and as keys."""
        return hash(self.item()) if self.kind is Kind.SCALAR and self.dtype.kind in "biu" else id(self)

    def __copy__(self) -> Any:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy has the data, `stop_gradient` and `.grad`, but no hooks."""
        if not self.is_leaf:
            raise GradientError(
                "A pickle or a deep copy of a Tensor that has a history would lose its gradient.",
                "use .copy() to keep the gradient, or .detach() first to drop it.",
            )
        return _restore, (type(self), self._data, self.stop_gradient, self._grad)


class Parameter(Tensor):
    """A leaf that needs a gradient, and that a Layer counts among its parameters."""

    __slots__ = ()

    def __init__(self, data: Any, dtype: Any = None, *, stop_gradient: bool = False, device: Any = None) -> None:
        super().__init__(data, dtype, stop_gradient=stop_gradient, device=device)


_SIMPLE = frozenset([Tensor, Parameter, float, int])
_allocate = object.__new__


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, hooks: dict[tape.Edge, tape.Hook]) -> None:
        self._tables, self._key = [], object()
        for (node, index), hook in hooks.items():
            node.hooks = node.hooks or {}
            self._tables.append(node.hooks.setdefault(index, {}))
            self._tables[-1][self._key] = hook

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self._key, None)


def wrap(data: Any, edge: tape.Edge | None = None) -> Tensor:
    """A Tensor on `data` itself."""
    tensor = _allocate(Tensor)
    tensor._data, tensor._buffer, tensor._edge = data, tape.TensorStorage(), edge
    tensor._view = tensor._grad = None
    return tensor


def check_one_device(what: str, values: Iterable[Any]) -> Device | None:
    """The device that the Tensors among `values` must share. Plain values have none, and go with any."""
    devices = list(dict.fromkeys(x._device for x in values if isinstance(x, Tensor) or _is_traced_tensor(x)))
    if len(devices) > 1:
        raise mixed_devices(what, *devices[:2])
    return devices[0] if devices else None


def _is_traced_tensor(x: Any) -> bool:
    return isinstance(x, Operand) and hasattr(x, "_device") and bool(tracking_of(x))


def device_note(device: Device | None) -> str:
    """What a Tensor's `repr` says of its device."""
    return "" if device is None else f", device={device.name!r}"


def _copied(data: Any, dtype: Any, name: Any) -> Any:
    """The array of a new Tensor, on the device of this name, or else on the one where `data` is."""
    source = data._data if isinstance(data, Tensor) else data
    home = None if type(source) in HOST_TYPES else _home(source)
    device = home if name is None else find_device(name)
    if type(source) is DeviceArray and device is home:
        return cast(source, dtype=source.dtype if dtype is None else np.dtype(dtype), kind=Kind.ARRAY)
    array = np.array(home.download(source) if home and device_holding(source) else source, dtype, order="C")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"a Tensor holds numbers, not {array.dtype} made from a {type(data).__name__}")
    return array if device is None else placed(array, device)


def _home(data: Any) -> Device | None:
    """The device of an array, or of the first item in nested lists."""
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return data._device if isinstance(data, Tensor) else device_of(data) or device_holding(data)


def _restore(cls: type[TensorType], data: Any, stop_gradient: bool, grad: Tensor | None) -> TensorType:
    tensor = cls.__new__(cls)
    Tensor.__init__(tensor, data, stop_gradient=stop_gradient)
    tensor._data = tensor._data if kind_of(data) is Kind.ARRAY else data
    tensor._grad = grad
    return tensor


def to_tensor(data: Any, dtype: Any = None, *, stop_gradient: bool = True, device: Any = None) -> Tensor:
    """A leaf that holds a copy of `data`, with the dtype that `np.array` would give it.

    It lives on `device`, or by default where `data` does.
    """
    return Tensor(data, dtype, stop_gradient=stop_gradient, device=device)
