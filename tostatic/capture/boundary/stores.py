"""The stores that bring the real arguments and outer objects up to the state that tracing has reached."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tostatic_runtime.ir import Tracking, Value
from tostatic_runtime.ops.primitives.conversion import detach
from tostatic_runtime.signature import Store, Tree
from tostatic_runtime.signature.stores import flush, overwrite, overwrite_with_history
from tostatic_runtime.signature.trees import constant, outer

from ..state.arrays import Traced, handle
from ..state.journal import Contents
from ..state.values import BEFORE_TRACING, Poison
from .environment import Slot, environment_of
from .made_tensors import add_hook
from .results import Describer, numbered
from .shadows import Shadow


class PendingStores:
    """Describes the writes so far, in the open block."""

    def __init__(self, describer: Describer) -> None:
        self.describer, self.env = describer, environment_of(describer.trace)

    def written_arrays(self, *, published: bool = False) -> dict[int, Traced]:
        """The new elements of each input that has been written to, by its position.

        With `published`, also of those that a host call shares, so that they are donated.
        """
        found = {}
        for k, each in enumerate(list(self.env.inputs.all)):
            if (buffer := each.buffer) and (buffer.written is not False or (published and buffer.is_published)):
                if isinstance(state := buffer.state, Poison):
                    state.fail()
                tracking = Tracking.TENSOR if each.value.type.device else Tracking.PLAIN  # or it would come to the CPU
                found[k] = handle(state.value) if buffer.tracked_write else detach(state, tracking=tracking)
        return found

    def to_arrays(self) -> list[Store]:
        stores, describe = [], self.describer.describe
        for k, new in self.written_arrays(published=True).items():
            buffer: Any = self.env.inputs.all[k].buffer
            write = overwrite_with_history if buffer.tracked_write else overwrite
            stores.append(Store(Tree("input", k), describe(new), describe(buffer.written), write))
        return [*stores, *self.flushes()]

    def flushes(self) -> list[Store]:
        paths = (each.path for each in self.env.inputs.all if each.path in self.env.inputs.flushed)
        return [Store(outer(path), constant(None), constant(True), flush) for path in paths]

    def to_objects(self) -> list[Store]:
        log = self.env.accesses
        if not log.has_barrier:
            removals = [slot.removal(self.describer) for slot in self.env.slots.values() if slot.has_moved]
            return [*removals, *(each.store(self.describer, constant(True)) for each in self._changed())]
        with log.paused():
            return [place.store(self.describer) for place in log.pending()]

    def owners(self) -> list[Any]:
        """The owner of each piece of Python state that is written, even if that is undone or an error follows."""
        written, shadows = self.describer.trace.journal.outer, self.env.shadows.all.values()
        containers = [each.owner for each in shadows if Contents(each.container, BEFORE_TRACING).key in written]
        slots = [each.owner for each in self.env.slots.values() if each.cell.key in written]
        return [*containers, *slots, *(each.owner for each in [*self._changed(), *self.env.accesses.written()])]

    def _changed(self) -> list[Shadow | Slot]:
        state: list[Shadow | Slot] = [*self.env.shadows.all.values(), *self.env.slots_as_bound()]
        return [each for each in state if each.has_changed]

    def of_hooks(self) -> list[Store]:
        describe = self.describer.describe  # a hook may hold Tensors with hooks of their own, which lengthen the list
        return [Store(describe(on), describe(hook), constant(True), add_hook) for on, hook in self.describer.hooks]

    def placed(
        self, stores: Sequence[Store], others: Iterable[Tree] = ()
    ) -> tuple[list[Store], list[Tree], list[Value]]:
        """These stores and trees in terms of numbered outputs, and the values that those outputs are."""
        trees, values = numbered(self.describer.placed([*(tree for store in stores for tree in store[:3]), *others]))
        stores = [Store._make([*trees[3 * k : 3 * k + 3], store.write]) for k, store in enumerate(stores)]
        return stores, trees[3 * len(stores) :], values
