"""Exits: the stores that a call makes when an error leaves it, as they are at one landing pad."""

from __future__ import annotations

from collections.abc import Sequence

from tostatic_runtime.errors import ConversionError, UnsupportedError
from tostatic_runtime.execute.exits import tensor_only_if
from tostatic_runtime.ir import CALLER, ON_ERROR, Attrs, Block, Builder, LandingPad, Tracking, Value
from tostatic_runtime.ops.primitives.exceptions import refuse_failed_call
from tostatic_runtime.signature import Store, Tree

from ..state.arrays import Traced
from ..state.trace import Trace
from ..state.trackings import has_tracking
from .aliasing import computed
from .identities import IdentityDescriber
from .stores import PendingStores

_MOST_VALUES = 500_000  # in all exits, since an unrolled loop that adds to a list has an exit for each length


class Exits:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.all: list[Sequence[Store]] = []
        self._values = 0

    def fill(self, pad: Block) -> Attrs:
        """Make `pad` yield what the writes so far need. Returns the attributes of its node."""
        try:
            with self.trace.inside(pad):
                written, stores, pad.yields = self._describe()
        except ConversionError as error:  # the call may never fail here, so it is refused only if it does
            _refuse_when_taken(pad, error)
            return {"to": CALLER}
        attrs: Attrs = {"to": CALLER, "written": written} if written else {"to": CALLER}
        if pad.yields:
            attrs["trackings"] = tuple(value.type.tracking for value in pad.yields)
        if stores:
            attrs["exit"] = len(self.all)
            self.all.append(stores)
        return attrs

    def _describe(self) -> tuple[tuple[int, ...], Sequence[Store], list[Value]]:
        if self._values > _MOST_VALUES:
            raise UnsupportedError("There are too many places at which it could have failed.")
        pending = PendingStores(_ExitDescriber(self.trace))
        arrays = pending.written_arrays()
        pending.env.inputs.written_on_exits.update(arrays)
        stores, _, values = pending.placed([*pending.flushes(), *pending.to_objects()])
        self._values += len(values)
        return tuple(arrays), stores, [*(new.value for new in arrays.values()), *values]

    def used_in(self, body: Block) -> list[Sequence[Store]]:
        """The exits that the pads in `body` take. The pads are renumbered to suit."""
        numbers: dict[int, int] = {}
        for pad in [LandingPad(node) for node in body.walk() if node.op is ON_ERROR]:
            if pad.exit is not None:
                pad.node.attrs = pad.node.attrs | {"exit": numbers.setdefault(pad.exit, len(numbers))}
        return [self.all[k] for k in numbers]


class _ExitDescriber(IdentityDescriber):
    """Describes what an exit stores. A failed call has no grad node, so its Tensors leave with their history freed."""

    def _array(self, array: Traced) -> Tree:
        if self.trace.environment.holds(array):
            return super()._array(array)
        own, is_tensor = self._elements(array), has_tracking(self.trace, array.value, Tracking.TENSOR)
        is_sure = array.value in self._columns or not isinstance(is_tensor, Value)
        return own if is_sure else tensor_only_if(own, computed(is_tensor))  # type: ignore[arg-type]


def _refuse_when_taken(pad: Block, error: ConversionError) -> None:
    cause = f"what it had written to outer objects before that cannot be stored. {error.args[0]}"
    cure = "test for the error before the write, or make the write after the code that may fail."
    pad.nodes, builder = [], Builder(pad)
    builder.source = error.source
    refuse_failed_call(builder, str(UnsupportedError(cause, cure, source=error.source)), pad.args[0])
