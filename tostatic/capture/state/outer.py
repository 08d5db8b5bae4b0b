"""The interface through which `state/` and `joining/` ask about outer objects. `boundary/` implements it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tostatic_runtime.devices import Device
from tostatic_runtime.ir import Value

if TYPE_CHECKING:
    from .aliases import ViewStep
    from .arrays import TracedBuffer
    from .layouts import Layouts
    from .storage import ObjectStorage, Storage


class OuterArrays(Protocol):
    """The arrays that are inputs of the program. A method guards what its answer depends on."""

    is_for_saving: bool
    windows: dict[Value, TracedBuffer]

    def device_of(self, array: Any) -> Device | None: ...
    def is_leaf(self, buffer: TracedBuffer) -> bool: ...
    def rely_on(self, layouts: Layouts, roots: Iterable[Storage]) -> bool: ...
    def require_writable(self, buffer: TracedBuffer, steps: Sequence[ViewStep]) -> None: ...
    def stops_because_tensor(self, value: Value) -> None: ...
    def will_tabulate_layouts(self, count: int, /) -> None: ...


class OuterAccesses(Protocol):
    """The log of reads and writes that a function with host calls needs."""

    def read_container(self, storage: ObjectStorage, key: Any, *, is_copied: bool = False) -> None: ...
    def write_storage(self, storage: Storage, change: Any = ...) -> None: ...


class OuterState(Protocol):
    @property
    def accesses(self) -> OuterAccesses: ...
    @property
    def inputs(self) -> OuterArrays: ...
    def guard_print_options(self) -> None: ...
    def holds(self, value: Any) -> bool: ...
    def resolved(self, value: Any) -> Any: ...
    def reversed_axes(self, buffer: TracedBuffer) -> str: ...
